"""Runs the whole study on a Maze agent. Each step is saved, so the same call resumes."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from bconv.agents import Checkpoint
from bconv.agents.stored import architecture_of
from bconv.envs.maze import Maze
from bconv.envs.maze_engine import render
from bconv.records import R, Record
from bconv.storage import FilePath, write_atomically
from bconv.study import concepts
from bconv.study.ablation import Ablation, ablate, fingerprint
from bconv.study.actions import Decision, split_decision
from bconv.study.circuit import MOST_ATTRIBUTED, Circuit, find_circuit
from bconv.study.eigenfilters import probe_filters
from bconv.study.examples import Examples
from bconv.study.layers import (
    bilinear_convolutions,
    check_called_once,
    layer_named,
    maze_logits,
    sample_frames,
    trace_calls,
)
from bconv.study.maze_sets import PROBING, SELECTING, STEERING, MazeSource
from bconv.study.pairs import PairPortrait, PairScores, portray_pair, score_pairs
from bconv.study.probes import Probe, ProbeScores, fit_probe, probe_layers
from bconv.study.protocol_record import ProtocolRecord
from bconv.study.readout import Readout
from bconv.study.steering import Steering, measure_steering
from bconv.study.study_plan import PROTOCOL, TARGETS, StudyPlan
from bconv.study.targets import TargetSpec
from bconv.study.untrained import untrained

# Steering needs a fork, which about one full-size maze in ten lacks.
_SPARE = 1.25
# Each step of a patched episode costs two passes.
_MOST_CIRCUIT_MAZES = 400
# What a study writes into its folder, besides subject.json.
_STEP_FILES = (
    "probes.json",
    "eigenfilters*.json",
    "actions.json",
    "ablation-*",
    "steering.json",
    "circuit.json",
    "cheese-probe.safetensors",
    "report.html",
)


@dataclass(frozen=True)
class Subject(ProtocolRecord):
    """The agent, and the plan of its study."""

    FORMAT = "bconv-study-subject"
    NOUN = "a study's settings"

    fingerprint: str
    architecture: str
    mode: str
    training: list[tuple[str, int]]  # each run's method and steps
    plan: StudyPlan
    protocol: int


@dataclass(frozen=True)
class Probing(Record):
    """The scores of a study's probes, and of their pairs of eigenfilters."""

    FORMAT = "bconv-probing"
    NOUN = "probes' and pairs' scores"

    probes: ProbeScores
    pairs: PairScores


@dataclass(frozen=True)
class Study(Record):
    """What :func:`run_study` measured. `Study.load` reads the output of `bconv study --json`.

    An agent without bilinear convolutions has probes only. The actions' parts need logits that are
    linear in a bilinear dense layer. A part that does not apply is None.

    Attributes:
        subject: the agent, and the plan.
        probing: the scores of the `probes`, and of their `pairs` of eigenfilters.
        portrait: the cheese probe's :func:`portray_pair`.
        decision: one frame's :func:`split_decision`.
        ablations: an :class:`Ablation` for each target.
        steering: from :func:`measure_steering`.
        actions_on_seeds: the actions' ablation on unseen seeds, as in the published figures.
        untrained_portrait: the portrait for fresh weights.
        circuit: from :func:`find_circuit`. Studies of releases before 0.4.0 have none.

    Example:
        >>> from bconv import study
        >>> from bconv.agents import Checkpoint
        >>> from bconv.nn import Stem
        >>> tiny = Checkpoint(nn.Sequential(Stem(3, 1, 3, (16, 16, 0))))
        >>> found = study.run_study(tiny, "study", study.StudyPlan(probe_mazes=40, layer="0"))
        >>> found.save("study.json")
        >>> study.Study.load("study.json").probing.probes.rows[0].concept
        'cheese here, or none'
    """

    FORMAT = "bconv-study"
    NOUN = "a study"
    VERSION = 2

    subject: Subject
    probing: Probing
    portrait: PairPortrait | None = None
    decision: Decision | None = None
    ablations: dict[str, Ablation] = field(default_factory=dict)
    steering: Steering | None = None
    actions_on_seeds: Ablation | None = None
    untrained_portrait: PairPortrait | None = None
    circuit: Circuit | None = None

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        def part(fields: dict[str, Any] | None) -> dict[str, Any] | None:
            return fields and ProtocolRecord.migrate(fields, version)

        parts = {name: part(stored[name]) for name in ("subject", "steering", "actions_on_seeds")}
        return stored | parts | {"ablations": {n: part(a) for n, a in stored["ablations"].items()}}


def run_study(
    checkpoint: Checkpoint, out: FilePath, plan: StudyPlan | None = None, progress: bool = False
) -> Study:
    """Carries out the whole protocol on a Maze agent, as `bconv study` does, but writes no page.

    Args:
        checkpoint: the agent, and the history that tells which mazes it has not seen.
        out: a folder for each step's JSON. Steps that are there are skipped. Those of an earlier
            protocol move to a subfolder, such as `protocol-1`, and are measured again.
        plan: the settings; by default, the full study, which takes minutes.
        progress: show bars.

    Returns:
        A :class:`Study`.

    Example:
        >>> from bconv import study
        >>> from bconv.agents import Checkpoint
        >>> from bconv.nn import Stem
        >>> tiny = Checkpoint(nn.Sequential(Stem(3, 1, 3, (16, 16, 0))))
        >>> found = study.run_study(tiny, "study", study.StudyPlan(probe_mazes=40, layer="0"))
        >>> len(found.probing.probes.rows), found.circuit  # no bilinear layer, so only probes
        (8, None)
    """
    steps = _Steps(checkpoint, plan or StudyPlan(), Path(out), progress)
    probing = steps.saved("probes", Probing, steps.probing)
    if not bilinear_convolutions(checkpoint.agent):
        return Study(steps.subject, probing)

    def ablation(target: str, held_out: str) -> Ablation:
        compute = functools.partial(steps.ablation, target, held_out)
        return steps.saved(f"ablation-{target}-{held_out}", Ablation, compute)

    actions = steps.has_action_spectra()
    targets = [target for target in TARGETS if actions or target != "actions"]
    return Study(
        steps.subject,
        probing,
        steps.saved("eigenfilters", PairPortrait, steps.portrait),
        steps.saved("actions", Decision, steps.decision) if actions else None,
        {target: ablation(target, steps.plan.held_out) for target in targets},
        steps.saved("steering", Steering, steps.steering),
        ablation("actions", "seeds") if actions else None,
        steps.saved("eigenfilters-untrained", PairPortrait, steps.untrained_portrait),
        steps.saved("circuit", Circuit, steps.circuit),
    )


def cheese_probe(agent: nn.Module, source: MazeSource, plan: StudyPlan) -> Probe:
    """The published probe: cheese at one cell, against no cheese."""
    mazes = source.full_size(plan.probe_mazes, PROBING)
    return fit_probe(agent, plan.layer, concepts.cheese_examples(mazes, plan.cell, seed=plan.seed))


def _archive_steps(out: Path, archive: Path) -> None:
    """Moves the steps of an earlier protocol to `archive`.

    subject.json is only copied, so that after an interruption the next call moves the rest.
    """
    steps = [file for pattern in _STEP_FILES for file in out.glob(pattern)]
    if taken := [file.name for file in steps if (archive / file.name).exists()]:
        raise FileExistsError(f"{archive} already holds {taken[0]}; choose a new folder")
    archive.mkdir(exist_ok=True)
    write_atomically(archive / "subject.json", (out / "subject.json").read_bytes())
    for file in steps:
        file.rename(archive / file.name)
    warnings.warn(
        f"{out} was begun by a release whose measures differ; its steps are now in {archive}, "
        "and the study starts again",
        stacklevel=4,
    )


class _Steps:
    """A study's folder, and a method that computes each of its steps."""

    def __init__(self, checkpoint: Checkpoint, plan: StudyPlan, out: Path, progress: bool) -> None:
        agent = self.agent = checkpoint.agent
        self.plan, self.out, self.progress = plan, out, progress
        self.source = MazeSource.of(checkpoint)
        self.source.check(plan.held_out)
        layer_named(agent, plan.layer)
        if (layers := bilinear_convolutions(agent)) and plan.layer not in layers:
            raise ValueError(f"layer must be one of {', '.join(layers)}; got {plan.layer}")
        concepts.cheese_examples(self.source.full_size(40, PROBING), plan.cell)
        # Before the fingerprint, too: whatever the agent keeps of its last input is then the same.
        outputs = trace_calls(agent, sample := sample_frames(agent))[-1].output
        if layers:
            maze_logits(outputs)
            check_called_once(agent, [plan.layer], sample)

        training = [(stage.method, stage.steps) for stage in checkpoint.history]
        identity = fingerprint(agent, self.source)
        architecture = architecture_of(agent).get("name", type(agent).__name__)
        self.subject = Subject(identity, architecture, self.source.mode, training, plan, PROTOCOL)
        file = out / "subject.json"
        if out.exists() and any(out.iterdir()) and not file.exists():
            raise FileExistsError(f"{out} holds other files; choose an empty or new folder")
        begun = Subject.load(file) if file.exists() else self.subject
        if begun.protocol == 1:  # it had no such setting
            begun = replace(begun, plan=replace(begun.plan, action_levels=plan.action_levels))
        if replace(begun, protocol=PROTOCOL) != self.subject:
            raise FileExistsError(
                f"{out} holds a study of another agent, or with other settings; choose a new folder"
            )
        if begun.protocol != PROTOCOL:
            _archive_steps(out, out / f"protocol-{begun.protocol}")
        out.mkdir(parents=True, exist_ok=True)
        self.subject.save(file)

    def saved(self, name: str, kind: type[R], compute: Callable[[], R]) -> R:
        file = self.out / f"{name}.json"
        if not file.exists():
            with tqdm(desc=name, bar_format="{desc}: {elapsed}", disable=not self.progress):
                compute().save(file)
        return kind.load(file)

    @functools.cached_property
    def probe_mazes(self) -> list[Maze]:
        return self.source.full_size(self.plan.probe_mazes, PROBING)

    @functools.cached_property
    def cheese(self) -> Examples:
        return concepts.cheese_examples(self.probe_mazes, self.plan.cell, seed=self.plan.seed)

    @functools.cached_property
    def probe(self) -> Probe:
        probe = fit_probe(self.agent, self.plan.layer, self.cheese)
        probe.save(self.out / "cheese-probe.safetensors")
        return probe

    def probing(self) -> Probing:
        mazes, cell, seed = self.probe_mazes, self.plan.cell, self.plan.seed
        sets = (
            self.cheese,
            concepts.cheese_examples(mazes, cell, elsewhere=True, seed=seed),
            concepts.mouse_examples(mazes, cell, seed),
            concepts.movement_examples(mazes, seed),
        )
        probing = Probing(ProbeScores([]), PairScores([]))
        for examples in sets:
            scores, probes = probe_layers(self.agent, examples)
            probing.probes.rows.extend(scores.rows)
            probing.pairs.rows.extend(score_pairs(self.agent, probes, examples).rows)
        return probing

    def portrait(self) -> PairPortrait:
        return portray_pair(self.agent, self.probe, self.cheese)

    def untrained_portrait(self) -> PairPortrait:
        with untrained(self.agent, self.plan.seed):
            probe = fit_probe(self.agent, self.plan.layer, self.cheese)
            return portray_pair(self.agent, probe, self.cheese)

    def has_action_spectra(self) -> bool:
        try:
            Readout.of(self.agent)
        except ValueError:
            return False
        return True

    def decision(self) -> Decision:
        return split_decision(self.agent, render(self.source.full_size(1, STEERING))[0])

    def ablation(self, target: str, held_out: str) -> Ablation:
        levels = self.plan.levels
        if (target, held_out) == ("actions", "seeds"):
            levels = max(levels, self.plan.action_levels)
        return ablate(
            self.agent,
            target,
            TargetSpec.of(self.agent, target, self.plan.layer).usual_counts(),
            self.source.behaviour(levels, held_out, self.progress),
            maze_set=f"unseen {held_out}",
            remove=target == "probe",
            probe=self.probe if target == "probe" else None,
            greedy=self.plan.greedy,
            seed=self.plan.seed,
            scratch=self.out,
            progress=self.progress,
        )

    def circuit(self) -> Circuit:
        plan, source = self.plan, self.source
        mazes = source.full_size(min(plan.levels + 4, _MOST_CIRCUIT_MAZES), STEERING)
        selection = source.full_size(min(plan.levels + 12, MOST_ATTRIBUTED), SELECTING)
        return find_circuit(self.agent, mazes, selection, greedy=plan.greedy, seed=plan.seed)

    def steering(self) -> Steering:
        plan, source = self.plan, self.source
        mazes = source.full_size(int(plan.levels * _SPARE) + 4, STEERING)
        selection = source.full_size(max(plan.levels // 5, 12), SELECTING)
        filters = probe_filters(self.agent, self.probe)
        return measure_steering(
            self.agent, filters, mazes, selection, greedy=plan.greedy, seed=plan.seed
        )
