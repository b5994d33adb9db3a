"""Trains each model on each task, and measures it beside the true operator."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from torch import Tensor
from tqdm import tqdm

from bconv.algebra import measures
from bconv.algebra.interactions import from_logits, from_weights
from bconv.algebra.plan import LIMITS, AlgebraPlan
from bconv.algebra.tasks import Task, logarithm_order
from bconv.algebra.training import Trained, check_memory, seeded_model, train_seeds, weight_decay
from bconv.records import Record

TRUTH = "truth"
SHOWN_CLASS, SHOWN_STATES = 1, 40


@dataclass(frozen=True, kw_only=True)
class Measures:
    """One model's measures. Each is None if it does not apply, or if the weights overflowed."""

    entropy: float | None = None
    entropy_without_constant: float | None = None
    diagonal_share: float | None = None
    # The same three, with the non-zero residues in the order of their logarithms.
    log_entropy: float | None = None
    log_entropy_without_constant: float | None = None
    log_diagonal_share: float | None = None
    rank90: float | None = None
    rank99: float | None = None
    column_entropy: float | None = None
    horizon: int | None = None


@dataclass(frozen=True, kw_only=True)
class Row(Measures):
    """One seed of one model, whether or not it `reached` the condition of its `stop`."""

    task: str
    model: str
    seed: int
    stop: str
    reached: bool
    steps: int
    accuracy: float
    loss: float | None


@dataclass(frozen=True)
class Drawing:
    """What the figures show of one model: a curve from each seed, and images from the first."""

    model: str
    stop: str
    curves: dict[str, list[list[float]]] = field(repr=False)
    images: dict[str, list[list[float]]] = field(repr=False)


@dataclass(frozen=True)
class TaskSummary:
    """A task's controls, and the data of its figures."""

    name: str
    size: int
    weight_decay: float
    truth: Measures
    untrained: dict[str, list[Measures]]  # by model and seed
    drawings: list[Drawing]


@dataclass(frozen=True)
class AlgebraStudy(Record):
    """The results of `run_algebra`. `save` writes them as JSON, and `load` reads them back.

    Attributes:
        plan: the settings.
        rows: one for each task, model, stop and seed, with its `steps`, `accuracy` and measures.
        tasks: for each task, the measures of the true operator and of the untrained models.
        centred: whether the classes' mean was taken off the logits before they were measured.

    Example:
        >>> from bconv import algebra
        >>> plan = algebra.AlgebraPlan(models=["relu"], seeds=1, steps=2)
        >>> algebra.run_algebra([algebra.make_task("add", 5)], plan).save("algebra.json")
        >>> [(row.task, row.model) for row in algebra.AlgebraStudy.load("algebra.json").rows]
        [('add', 'relu')]
    """

    FORMAT = "bconv-algebra"
    NOUN = "an algebra study"
    VERSION = 2

    plan: AlgebraPlan
    rows: list[Row]
    tasks: list[TaskSummary]
    # False for version 1, which measured the raw logits, with the part that they share.
    centred: bool = True

    @classmethod
    def migrate(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        # No run comes near these two limits, so a larger value had the same effect.
        capped = {name: min(stored["plan"][name], LIMITS[name]) for name in ("batch", "steps")}
        return stored | {"plan": stored["plan"] | capped, "centred": False}


def run_algebra(
    tasks: Sequence[Task], plan: AlgebraPlan | None = None, progress: bool = False
) -> AlgebraStudy:
    """Trains the plan's models on each task, and measures them.

    The measures depend only on the chances that a model predicts.

    Args:
        tasks: from `make_task` or `load_table`, with different names.
        plan: the models and their training; by default `AlgebraPlan()`.
        progress: show a bar.

    Returns:
        An :class:`AlgebraStudy`.

    Example:
        >>> from bconv import algebra
        >>> plan = algebra.AlgebraPlan(models=["bilinear"], seeds=2, steps=2)
        >>> study = algebra.run_algebra([algebra.make_task("add", 5)], plan)
        >>> [(row.seed, row.steps) for row in study.rows]
        [(0, 2), (1, 2)]
    """
    plan = plan or AlgebraPlan()
    if len({task.name for task in tasks}) < max(1, len(tasks)):
        raise ValueError(f"tasks must list one or more, each once; got {[t.name for t in tasks]}")
    for task, model in product(tasks, plan.models):
        check_memory(task, model, plan)
    rows, summaries = [], []
    for task in tasks:
        drawings = {(TRUTH, TRUTH): Drawing(TRUTH, TRUTH, {}, {})}
        true = task.true_interactions()
        truth = _measure(task, true.log() if task.is_cycle else true, drawings[TRUTH, TRUTH])
        untrained = {
            model: [
                _measure(task, from_logits(seeded_model(task, model, plan, seed), task))
                for seed in range(plan.seeds)
            ]
            for model in plan.models
        }
        for model in tqdm(plan.models, task.name, unit="model", leave=False, disable=not progress):
            for trained in train_seeds(task, model, plan):
                key = model, trained.stop
                drawing = drawings.setdefault(key, Drawing(*key, {}, {}))
                rows.append(_row(task, model, plan, trained, drawing))
        decay = weight_decay(task, plan)
        summaries.append(
            TaskSummary(task.name, task.size, decay, truth, untrained, [*drawings.values()])
        )
    return AlgebraStudy(plan, rows, summaries)


def _row(task: Task, model: str, plan: AlgebraPlan, trained: Trained, drawing: Drawing) -> Row:
    found = Measures()
    if finite := math.isfinite(trained.loss):
        read = from_weights if plan.layers(model) == ["bilinear"] else from_logits
        matrices = read(trained.model, task)
        found = _measure(task, matrices, drawing) if matrices.isfinite().all() else found
    facts = {key: value for key, value in vars(trained).items() if key not in ("model", "loss")}
    loss = trained.loss if finite else None
    return Row(task=task.name, model=model, **facts, loss=loss, **asdict(found))


def _measure(task: Task, matrices: Tensor, drawing: Drawing | None = None) -> Measures:
    """Measures the matrices, and adds their curves and images to the drawing."""
    found: dict[str, Any]
    if task.is_cycle:
        transition = measures.transition_matrix(matrices)
        accuracies, entropies = (
            measures.power_accuracies(transition),
            measures.entropy(transition, 0),
        )
        found = {
            "column_entropy": float(entropies.mean()),
            "horizon": measures.exact_horizon(accuracies),
        }
        curves = {"accuracy": accuracies, "column_entropy": entropies.sort().values.tolist()}
        images = {"transition": transition[:SHOWN_STATES, :SHOWN_STATES]}
    else:
        matrices = measures.centre_classes(matrices)
        values = measures.centred_singular_values(matrices)
        found, power = measures.fourier_measures(matrices)
        for percent in (90, 99):
            ranks = measures.energy_ranks(values, percent / 100)
            found[f"rank{percent}"] = float(ranks.double().mean())
        relative = values / values[:, :1].clamp_min(1e-300)
        curves = {"singular_values": relative.mean(0).tolist()}
        images = {"interaction": matrices[SHOWN_CLASS], "power": power}
        if task.name == "mul" and task.size > 2 and (order := logarithm_order(task.size)):
            ordered = measures.centre_classes(measures.by_logarithm(matrices, order))
            by_logarithm, images["log_power"] = measures.fourier_measures(ordered)
            found |= {f"log_{name}": value for name, value in by_logarithm.items()}
    if drawing is None:
        return Measures(**found)
    for name, curve in curves.items():
        drawing.curves.setdefault(name, []).append(_rounded(curve))
    for name, image in images.items():
        if name not in drawing.images:
            drawing.images[name] = [_rounded(row) for row in image.tolist()]
    return Measures(**found)


def _rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]
