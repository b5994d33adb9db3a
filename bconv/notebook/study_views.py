"""What the studies' results show in a notebook: the figures and tables of their pages."""

from collections.abc import Sequence
from functools import singledispatch

from bconv.algebra.study import AlgebraStudy
from bconv.notebook.markup import Block
from bconv.records import Record
from bconv.report import study_figures as figures
from bconv.report.algebra_tables import summaries, task_verdicts
from bconv.report.learning_curves import plot_learning_curves
from bconv.report.page import Picture, Section, Table, Verdict
from bconv.report.study_circuit import circuit_section
from bconv.report.study_page import ablation_blocks, pair_table, steering_section
from bconv.report.study_verdicts import study_verdicts
from bconv.study.ablation import Ablation
from bconv.study.actions import Decision
from bconv.study.circuit import Circuit
from bconv.study.curves import Curves
from bconv.study.pairs import PairPortrait, PairScores
from bconv.study.probes import ProbeScores
from bconv.study.protocol import Study
from bconv.study.steering import Steering
from bconv.study.study_plan import PROTOCOL


@singledispatch
def blocks_of(record: Record) -> Sequence[Block]:
    return []


@blocks_of.register
def _study(study: Study) -> Sequence[Block]:
    if study.subject.protocol != PROTOCOL:
        return ["A study of an earlier protocol, which has no verdicts."]
    return [_verdict_table(study_verdicts(study))]


@blocks_of.register
def _probes(scores: ProbeScores) -> Sequence[Block]:
    rows = [
        [row.concept, row.layer, *(f"{f1:.1%}" for f1 in (row.f1, row.shuffled, row.untrained))]
        for row in scores.rows
    ]
    headers = ["concept", "layer", "F1", "shuffled labels", "untrained network"]
    return [Table("The probes' scores, with 95% intervals.", headers, rows)]


@blocks_of.register
def _pair(portrait: PairPortrait) -> Sequence[Block]:
    caption = (
        f"The top pair's activations for “{portrait.score.concept}” in {portrait.score.layer}."
    )
    return [Picture(caption, figures.pair_figure(portrait))]


@blocks_of.register
def _pair_scores(scores: PairScores) -> Sequence[Block]:
    return [pair_table(scores)]


@blocks_of.register
def _decision(decision: Decision) -> Sequence[Block]:
    return [
        Picture("One decision, by eigenvector.", figures.decision_figure(decision, "centred logit"))
    ]


@blocks_of.register
def _ablation(ablation: Ablation) -> Sequence[Block]:
    return ablation_blocks(ablation)


@blocks_of.register
def _steering(steering: Steering) -> Sequence[Block]:
    return _blocks(steering_section(steering))


@blocks_of.register
def _circuit(circuit: Circuit) -> Sequence[Block]:
    return _blocks(circuit_section(circuit))


@blocks_of.register
def _algebra(study: AlgebraStudy) -> Sequence[Block]:
    tables = [each.table() for task in study.tasks for each in summaries(study, task)]
    verdicts = [verdict for task in study.tasks for verdict in task_verdicts(study, task)]
    return [*tables, _verdict_table(verdicts)] if verdicts else tables


@blocks_of.register
def _curves(curves: Curves) -> Sequence[Block]:
    return [Picture("Learning curves.", plot_learning_curves(curves))]


def _blocks(section: Section) -> list[Block]:
    return [block for block in section.blocks if isinstance(block, Block)]


def _verdict_table(verdicts: Sequence[Verdict]) -> Table:
    rows = [[each.word, each.claim, each.measured] for each in verdicts]
    return Table("The study's verdicts.", ["verdict", "claim", "measured"], rows)
