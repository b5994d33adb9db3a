"""The algebra study's report."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure

from bconv.algebra.measures import HORIZON
from bconv.algebra.study import SHOWN_CLASS, SHOWN_STATES, TRUTH, AlgebraStudy, Drawing, TaskSummary
from bconv.report.algebra_tables import RAW_LOGITS, summaries, task_verdicts
from bconv.report.page import (
    BLUE,
    GREEN,
    ORANGE,
    RED,
    Picture,
    Section,
    Table,
    VerdictTable,
    panels,
    write_page,
)
from bconv.report.spectrum_plots import COLOUR_MAP

TITLES = {"add": "Addition", "mul": "Multiplication", "cycle": "The cycle"}
_COLOURS = (BLUE, GREEN, ORANGE, RED, "#6b46c1", "#b83280")
_POWER = "The share of the power in each Fourier bin, as the mean over the classes"
_CENTRED = (
    "Softmax ignores whatever all logits share, so Fourier measures, ranks and images are of the "
    "logits less their mean over the classes. The published figures state no such centring."
)
# Each image's caption, axis labels and colour bar.
_IMAGES = {
    "interaction": (f"Class {SHOWN_CLASS}'s logit over all inputs", "b", "a", ""),
    "power": (_POWER, "frequency in b", "frequency in a", "share"),
    "log_power": (f"{_POWER}, by discrete logarithm", "frequency in b", "frequency in a", "share"),
    "transition": (f"T on the first {SHOWN_STATES} states", "from", "to", "chance"),
}
# Each curve's axis labels, from its first point at 1.
_CURVES = {
    "singular_values": ("singular value of the centred matrix", "size, relative to the first"),
    "accuracy": ("k", "accuracy of Tᵏ"),
    "column_entropy": ("column of T, sorted", "entropy (nats)"),
}


def write_algebra_page(path: Path, study: AlgebraStudy) -> None:
    plan = study.plan
    verdicts = [verdict for task in study.tasks for verdict in task_verdicts(study, task)]
    caption = "The verdicts. A claim is inconclusive if its interval spans its threshold."
    findings = Section(
        "Findings",
        [
            *([VerdictTable(caption, verdicts)] if verdicts else []),
            f"Each model has embeddings of {plan.embedding} and layers of width {plan.hidden}, "
            f"and was trained from {plan.seeds} seeds by AdamW at {plan.learning_rate:g}, in "
            f"batches of {plan.batch}, for at most {plan.steps:,} steps. Brackets are 95% t "
            "intervals across seeds, including any that fell short. An ordering is judged by the "
            "intervals of the differences, if four in five seeds reached their stop. Published "
            "values come from one seed, in the order bilinear, SwiGLU, ReLU.",
        ],
    )
    sections = [findings, *(_task_section(study, task) for task in study.tasks)]
    write_page(path, "MLPs on algebraic tasks", sections)


def _task_section(study: AlgebraStudy, task: TaskSummary) -> Section:
    width = study.plan.embedding
    if task.truth.horizon is None:
        text = (
            f"The models see 90% of the table, with a weight decay of {task.weight_decay:g}. One "
            f"bilinear layer's matrices have a rank of at most {width} by construction, so a low "
            "rank is no finding, and power on the diagonal alone has an entropy of at most ln "
            f"{width} = {math.log(width):.2f}. A higher entropy means power off the diagonal. "
            f"{_CENTRED if study.centred else RAW_LOGITS}"
        )
    else:
        text = (
            f"The models see every step, with a weight decay of {task.weight_decay:g}. Stopping "
            "at an accuracy leaves the logits' scale free, and T's sharpness with it, so the "
            f"models are compared at equal loss too. Powers are followed up to k = {HORIZON}."
        )
    blocks: list[str | Table | Picture] = [text]
    for summary in summaries(study, task):
        drawn = [d for d in task.drawings if d.stop in (TRUTH, summary.stop) and d.images]
        when = summary.when
        blocks.append(summary.table())
        blocks += [
            Picture(f"{_IMAGES[name][0]}, {when}; the first seed.", _image_figure(drawn, name))
            for name in drawn[0].images
        ]
        blocks.append(Picture(f"One line for each seed, {when}.", _curve_figure(drawn, width)))
    return Section(TITLES.get(task.name, task.name), blocks)


def _image_figure(drawings: Sequence[Drawing], name: str) -> Figure:
    columns = min(4, len(drawings))
    rows = -(-len(drawings) // columns)
    figure, grid = panels(rows, columns, 2.7 * rows)
    _, across, down, unit = _IMAGES[name]
    for axes, drawing in zip(grid, drawings, strict=False):
        image = np.array(drawing.images[name])
        if name == "interaction":
            drawn = axes.imshow(image, COLOUR_MAP, CenteredNorm(), interpolation="nearest")
            figure.colorbar(drawn, shrink=0.7)
        else:
            norm = Normalize(0, 1) if name == "transition" else LogNorm(1e-6, 1e-1)
            drawn = axes.imshow(image.clip(1e-6), "magma", norm, interpolation="nearest")
        axes.set(title=drawing.model, xlabel=across)
    if unit:
        figure.colorbar(drawn, ax=grid, label=unit, shrink=0.8)
    grid[0].set_ylabel(down)
    for axes in grid[len(drawings) :]:
        axes.set_axis_off()
    return figure


def _curve_figure(drawings: Sequence[Drawing], embedding: int) -> Figure:
    figure, grid = panels(1, len(drawings[0].curves), 3.2)
    for axes, name in zip(grid, drawings[0].curves, strict=True):
        for number, drawing in enumerate(drawings):
            _draw_seeds(axes, drawing, name, _COLOURS[(number - 1) % len(_COLOURS)])
        if name == "singular_values" and embedding < axes.get_xlim()[1]:
            axes.axvline(
                embedding + 0.5, color=BLUE, linestyle=":", label="one bilinear layer's cap"
            )
        axes.set(xlabel=_CURVES[name][0], ylabel=_CURVES[name][1])
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _draw_seeds(axes: Axes, drawing: Drawing, name: str, colour: str) -> None:
    curves = np.array(drawing.curves[name]).T
    is_truth = drawing.model == TRUTH
    lines = axes.plot(
        np.arange(len(curves)) + 1,
        curves,
        "--" if is_truth else "-",
        color="black" if is_truth else colour,
        linewidth=1,
        alpha=0.8,
    )
    lines[0].set_label(drawing.model)
