"""The paper's claims, each judged from a study's results by a stated rule.

A claim holds if its whole 95% interval lies on the right side of the threshold, and fails if it
lies on the other. Between the two it is inconclusive.
"""

from collections.abc import Iterable

import numpy as np

from bconv.report.ablation_table import success_of
from bconv.report.page import Verdict
from bconv.report.study_figures import VALUE, explained_variance, is_block, short_name
from bconv.stats import difference_interval
from bconv.study.ablation import Ablation
from bconv.study.actions import Decision
from bconv.study.circuit import Circuit
from bconv.study.concepts import CHEESE, CHEESE_PLACE
from bconv.study.pairs import DETECTOR_AUC, PairPortrait
from bconv.study.probes import ProbeScore
from bconv.study.protocol import Study
from bconv.study.steering import STEP_LIMIT, Steering, SteeringRow
from bconv.study.study_plan import PROTOCOL

# The published figures: the lowest F1 of a block, and the lowest success with one eigenvector.
PROBE_F1, KEPT_SUCCESS = 0.99, 0.97
# Of what the cheese does, by both measures.
CIRCUIT_SHARE = 0.5


def study_verdicts(study: Study) -> list[Verdict]:
    if study.subject.protocol != PROTOCOL:
        raise ValueError(
            f"this study was measured by protocol {study.subject.protocol}, and the verdicts need "
            f"protocol {PROTOCOL}; run `bconv study` again"
        )
    rows = study.probing.probes.rows
    verdicts = [_probes(rows, each, study.subject.plan.layer) for each in (CHEESE, CHEESE_PLACE)]
    if (portrait := study.portrait) and (fresh := study.untrained_portrait):
        verdicts += [_low_rank(portrait, fresh), _detector(portrait, fresh)]
    if study.decision and study.actions_on_seeds:
        verdicts += [_one_eigenvalue(study.decision), _one_eigenvector(study.actions_on_seeds)]
    if study.steering:
        verdicts.append(_pair_matters(study.ablations["probe"]))
        verdicts += [_steers(study.steering, row) for row in study.steering.rows]
    if study.circuit:
        verdicts.append(_circuit(study.circuit))
    return verdicts


def _all(parts: Iterable[bool | None]) -> bool | None:
    """One part that fails decides; otherwise one that is open leaves the whole open."""
    found = set(parts)
    return False if False in found else None if None in found else True


def _probes(rows: list[ProbeScore], concept: str, layer: str) -> Verdict:
    """An agent without Bimpala's blocks is judged by the layer that the study examines."""
    own = [row for row in rows if row.concept == concept]
    blocks = [row for row in own if is_block(row.layer)]
    subject = "Every residual block" if blocks else f"The layer {layer}"
    blocks = blocks or [row for row in own if row.layer == layer]
    worst = min(blocks, key=lambda row: row.f1.value)
    value = "".join(f"The value head has {row.f1:.1%}. " for row in own if row.layer == VALUE)
    untrained = [row.untrained.value for row in blocks]
    published = "Published: 99–100%, and 2.73% on the value head. " if concept == CHEESE else ""
    return Verdict(
        f"{subject} can be probed for “{concept}” with an F1 of {PROBE_F1:.0%}.",
        _all(row.f1.at_least(PROBE_F1) for row in blocks),
        f"{published}Here the best block has {max(row.f1.value for row in blocks):.1%}, and the "
        f"worst, {short_name(worst.layer)}, {worst.f1:.1%}. {value}An "
        f"untrained network's blocks give {min(untrained):.1%} to {max(untrained):.1%}.",
        f"worst block {worst.f1:.1%}; untrained {min(untrained):.1%}",
    )


def _low_rank(portrait: PairPortrait, fresh: PairPortrait) -> Verdict:
    shares = explained_variance(portrait)
    needed, untrained = (
        int((explained_variance(each) < 0.9).sum()) + 1 for each in (portrait, fresh)
    )
    return Verdict(
        "Sixteen singular components hold 90% of the cheese probe's variance.",
        needed <= 16 if len(shares) > 16 else None,
        f"Published: 30% in the first, and 90% in 16. Here the first holds {shares[0]:.0%}, and "
        f"90% takes {needed} of {len(shares)}; in an untrained network, {untrained}. This is read "
        "from one probe's weights, so it has no interval, and it needs more than 16 channels.",
        f"it takes {needed} of {len(shares)}; untrained {untrained}",
    )


def _detector(portrait: PairPortrait, fresh: PairPortrait) -> Verdict:
    score = portrait.score
    return Verdict(
        "The top positive and negative eigenfilter form a cheese detector.",
        score.auc.at_least(DETECTOR_AUC),
        f"In {short_name(score.layer)}, their share of the probe's score alone separates the test "
        f"mazes with an AUC of {score.auc:.2f}, against {score.random_auc:.2f} for random pairs "
        f"and {fresh.score.auc:.2f} in an untrained network. A detector needs {DETECTOR_AUC}.",
        f"AUC {score.auc:.2f}; untrained {fresh.score.auc.value:.2f}",
    )


def _one_eigenvalue(decision: Decision) -> Verdict:
    values = np.array(decision.eigenvalues)
    positive = values[:, 0] > 0
    leads = positive & (values[:, 0] >= 2 * np.abs(values[:, 1]))
    ratio = np.median(np.abs(values[:, 0]) / np.maximum(np.abs(values[:, 1]), 1e-30))
    return Verdict(
        "An action's spectrum has one large positive eigenvalue.",
        bool(leads.mean() > 0.5),
        f"In {leads.sum()} of {len(leads)} actions, the largest is positive and at least twice the "
        f"next in size; the claim holds if most are. The median ratio is {ratio:.2f}, and the "
        f"largest is positive in {positive.sum()}. This is read from the weights, so it "
        "has no interval.",
        f"the largest is positive in {positive.sum()} of {len(leads)}, and twice the next in "
        f"{leads.sum()} of those",
    )


def _one_eigenvector(ablation: Ablation) -> Verdict:
    none, one = (success_of(row) for row in ablation.rows[:2])
    intact, floor = success_of(ablation.intact), success_of(ablation.floor)
    margin = difference_interval(one, intact, KEPT_SUCCESS)
    skilled = difference_interval(intact, floor).at_least(0)
    return Verdict(
        f"One eigenvector for each action keeps {KEPT_SUCCESS:.0%} of the agent's success.",
        margin.at_least(0) if skilled else None,
        "Published: 97–100% at k ≥ 1, and about 48% at k = 0. On unseen seeds, k = 1 solves "
        f"{one:.1%} in {ablation.rows[1].steps:.0f} steps, and k = 0 {none:.1%}. The intact agent "
        f"solves {intact:.1%} in {ablation.intact.steps:.0f} steps, and the random policy "
        f"{floor:.1%}. The claim needs an agent above that floor, and a positive margin over "
        f"{KEPT_SUCCESS:.0%} of its success; the margin is {margin:+.1%}.",
        f"solves {one:.1%}; intact {intact.value:.1%}, with none {none.value:.1%}",
    )


def _pair_matters(ablation: Ablation) -> Verdict:
    row = next(row for row in ablation.rows if row.k == 2)
    removed, control = success_of(row), success_of(row.control)
    harm = difference_interval(control, removed)
    return Verdict(
        "Removing the probe's top two filters loses more mazes than a random edit does.",
        harm.at_least(0),
        f"Without them the agent solves {removed:.1%} in {row.steps:.1f} steps; under the control, "
        f"{control:.1%} in {row.control.steps:.1f}; and intact, {success_of(ablation.intact):.1%} "
        f"in {ablation.intact.steps:.1f}. The claim needs the control's success less the "
        f"removal's to be positive; it is {harm:+.1%}.",
        f"solves {removed:.1%}; random edit {control.value:.1%}",
    )


def _steers(steering: Steering, row: SteeringRow) -> Verdict:
    filters = "the pair's" if row.filters == 2 else f"the top {row.filters} filters'"
    gains = [difference_interval(row.steered, each) for each in (row.random, steering.unedited)]
    return Verdict(
        f"Editing {filters} activations steers the agent to another cell.",
        _all(gain.at_least(0) for gain in gains),
        f"The mouse reaches the goal within {STEP_LIMIT} steps in {row.steered:.1%} of "
        f"{row.steered.count} mazes, against {row.random:.1%} under a random edit and "
        f"{steering.unedited:.1%} under none; the claim needs both differences to be positive. "
        f"Shown the cheese at the goal, it gets there in {steering.moved_cheese:.1%}.",
        f"reaches it in {row.steered:.1%}; random edit {row.random.value:.1%}",
    )


def _circuit(circuit: Circuit) -> Verdict:
    row = circuit.convolutions
    logits, reached = row.logits, row.reached
    gains = [
        difference_interval(each.filters, control)
        for each in (logits, reached)
        for control in (each.random, each.turned)
    ]
    gains.append(difference_interval(reached.filters, circuit.intact, CIRCUIT_SHARE))
    enough = _all([logits.filters.at_least(CIRCUIT_SHARE), *(gain.at_least(0) for gain in gains)])
    follows = difference_interval(circuit.intact, circuit.unpatched).at_least(0)
    return Verdict(
        f"{row.count} eigenfilters in the convolutions carry most of the cheese's effect.",
        enough if follows else None,
        f"Patching them restores {logits.filters:.0%} of the logit difference, and as many random "
        f"filters {logits.random:.0%}. The mouse then reaches the cheese that it does not see in "
        f"{reached.filters:.1%} of {reached.filters.count} mazes, against {reached.random:.1%}; if "
        f"it sees it, in {circuit.intact:.1%}. The claim needs an agent that follows the cheese, "
        f"{CIRCUIT_SHARE:.0%} of both measures, and more than under both controls.",
        f"{logits.filters:.0%} of the logit difference, reaches it in {reached.filters:.0%}; "
        f"random filters {reached.random.value:.0%}",
    )
