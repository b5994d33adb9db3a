"""The study's figures."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, ScalarFormatter

from bconv.envs.maze import Cell
from bconv.envs.maze_paths import MOVES
from bconv.report.page import BLUE, GREEN, GREY, ORANGE, RED, panels
from bconv.report.spectrum_plots import COLOUR_MAP, draw_eigenvalues, literal
from bconv.study.ablation import Ablation, Outcome
from bconv.study.actions import Decision
from bconv.study.concepts import CHEESE, MOVE_ACTIONS
from bconv.study.pairs import PairPortrait
from bconv.study.probes import ProbeScore
from bconv.study.steering import Steering

SHOWN_CONTRIBUTIONS = 6
VALUE = "value_fc"  # the published name
_STEP_FIELDS = ("steps", "steps_low", "steps_high")
_SIGNS = ("positive filter", "negative filter")


def is_block(layer: str) -> bool:
    """Whether it is named as the paper's residual blocks are."""
    return bool(re.search(r"res_block\d+$", layer))


def short_name(layer: str) -> str:
    """Shortens conv_seqs.0.res_block1 to 0.block1, and leaves other agents' names as they are."""
    return re.sub(r"^conv_seqs\.(\d+\.?)(?:res_(?=block))?", r"\1", layer)


def action_name(action: int) -> str:
    names = (name for name, move in MOVE_ACTIONS.items() if (MOVES[move] == MOVES[action]).all())
    return f"{action}: {next(names, 'stay')}"


def probe_figure(rows: Sequence[ProbeScore]) -> Figure:
    concepts = list(dict.fromkeys(row.concept for row in rows))
    figure, grid = panels(2, -(-len(concepts) // 2), 5.8, sharex=True, sharey=True)
    series = {"f1": ("agent", BLUE), "untrained": ("untrained network", ORANGE)}
    series["shuffled"] = ("shuffled labels", GREY)
    for axes, concept in zip(grid, concepts, strict=False):
        own = [row for row in rows if row.concept == concept]
        names = [literal(short_name(row.layer)) for row in own]
        for field, (label, colour) in series.items():
            scores = [getattr(row, field) for row in own]
            value, low, high = np.array([(s.value, s.low, s.high) for s in scores], float).T
            axes.plot(names, value, ".-", color=colour, label=label)
            axes.fill_between(names, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.set_title(concept, fontsize=10)
        axes.set_ylim(0, 1.03)
        axes.tick_params("x", rotation=90, labelsize=8)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("layer", fontsize=10)
    figure.supylabel("F1 on the test mazes", fontsize=10)
    return figure


def pair_figure(portrait: PairPortrait) -> Figure:
    maps = np.array(portrait.activations)
    shares = np.einsum("f,nfhw->nhw", portrait.pair_eigenvalues, maps**2)
    columns = [*maps.swapaxes(0, 1), shares]
    titles = [f"{s}, λ = {v:+.3g}" for s, v in zip(_SIGNS, portrait.pair_eigenvalues, strict=True)]
    figure, grid = panels(3, 4, 6.4)
    rows = np.array(grid).reshape(3, 4)
    frames = np.array(portrait.frames)
    pictures = *frames, np.abs(frames[0] - frames[1])
    present = "with cheese" if portrait.score.concept == CHEESE else "with the concept"
    names = present, "without", "difference"
    for axes, frame, name in zip(rows[:, 0], pictures, names, strict=True):
        _picture(axes, frame).set_ylabel(name)
    rows[0, 0].set_title("frame", fontsize=10)
    for column, both, title in zip(
        rows.T[1:], columns, [*titles, "Σ λ · activation²"], strict=True
    ):
        column[0].set_title(title, fontsize=10)
        for axes, image in zip(column, (*both, both[0] - both[1]), strict=True):
            limit = np.abs(image if axes is column[2] else both).max() or 1
            drawn = _picture(axes, image, cmap=COLOUR_MAP, vmin=-limit, vmax=limit).images[0]
            figure.colorbar(drawn, shrink=0.85).ax.tick_params(labelsize=8)
    return figure


def patch_figure(portrait: PairPortrait) -> Figure:
    count = len(portrait.patches[0])
    figure, grid = panels(2, count, 3.6)
    for axes, patch in zip(grid, [*portrait.patches[0], *portrait.patches[1]], strict=True):
        _picture(axes, np.array(patch))
    for axes, name in zip(grid[::count], _SIGNS, strict=True):
        axes.set_ylabel(name)
    for place, axes in enumerate(grid[:count], 1):
        axes.set_title(f"rank {place}", fontsize=10)
    return figure


def explained_variance(portrait: PairPortrait) -> np.ndarray:
    """The share of the probe's variance in its first 1, 2, ... components."""
    energy = np.cumsum(np.square(portrait.singular_values))
    return energy / (energy[-1] or 1)


def singular_value_figure(portrait: PairPortrait) -> Figure:
    figure, (left, right) = panels(1, 2, 3)
    places = np.arange(len(portrait.singular_values)) + 1
    left.bar(places, portrait.singular_values, color=BLUE)
    left.set(xlabel="component", ylabel="singular value")
    right.plot(places, explained_variance(portrait), ".-", color=BLUE, label="this probe")
    right.plot([1, 16], [0.3, 0.9], "x", color=RED, label="published")
    right.set(xlabel="components", ylabel="variance explained", ylim=(0, 1.03))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    right.legend(loc="lower right")
    return figure


def direction_figure(portrait: PairPortrait) -> Figure:
    figure, grid = panels(1, 2, 3, sharey=True)
    spectra = {
        "along the probe's first direction": portrait.eigenvalues,
        f"channel {portrait.channel} alone": portrait.channel_eigenvalues,
    }
    for axes, (title, values) in zip(grid, spectra.items(), strict=True):
        padding = [0.0] * (len(portrait.eigenvalues) - len(values))
        draw_eigenvalues(axes, [*values, *padding], title)
        axes.set_xlabel("eigenvalues, from highest to lowest")
    grid[0].set_ylabel("λ")
    return figure


def action_figure(decision: Decision) -> Figure:
    figure, grid = panels(3, 5, 5.4, sharex=True, sharey=True)
    for action, (axes, values) in enumerate(zip(grid, decision.eigenvalues, strict=True)):
        draw_eigenvalues(axes, values, action_name(action))
        # One eigenvalue among hundreds is a bar too thin to see.
        axes.plot([1, len(values)], [max(values), min(values)], "k.", markersize=4)
    figure.supxlabel("eigenvalues, from highest to lowest; dots mark the extremes", fontsize=10)
    figure.supylabel("λ")
    return figure


def decision_figure(decision: Decision, logit: str) -> Figure:
    """Shows the four moves of an agent with ProcGen's actions, and any other's four likeliest."""
    if len(decision.logits) == len(MOVES):
        names = {action: action_name(action) for action in MOVE_ACTIONS.values()}
    else:
        names = {int(n): f"action {n}" for n in np.argsort(decision.logits)[::-1][:4]}
    figure, grid = panels(1, 1 + len(names), 3.2)
    _picture(grid[0], np.array(decision.frame)).set_title("frame", fontsize=10)
    for axes, (action, name) in zip(grid[1:], names.items(), strict=True):
        shares = np.array(decision.contributions[action])
        order = np.argsort(-np.abs(shares))
        top, rest = order[:SHOWN_CONTRIBUTIONS], shares[order[SHOWN_CONTRIBUTIONS:]]
        bars = {f"#{place + 1}": shares[place] for place in top}
        bars |= {"other +": rest.clip(min=0).sum(), "other −": rest.clip(max=0).sum()}
        bars["bias"] = decision.biases[action]
        colours = [RED if value > 0 else BLUE for value in bars.values()]
        axes.barh(list(bars), list(bars.values()), color=colours)
        axes.set_title(f"{name}, logit {decision.logits[action]:+.2f}", fontsize=10)
        axes.axvline(0, color="black", linewidth=0.6)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel(f"share of the {logit}; #1 is the eigenvector of largest |λ|", fontsize=10)
    return figure


def ablation_figure(ablation: Ablation) -> Figure:
    figure, (left, right) = panels(1, 2, 3.3)
    places = np.arange(len(ablation.rows))
    series: dict[str, tuple[Sequence[Outcome], str, float]] = {
        "top k": (ablation.rows, BLUE, -0.04),
        "control": ([row.control for row in ablation.rows], ORANGE, 0.04),
    }
    lines = {"intact": (ablation.intact, GREEN), "random policy": (ablation.floor, GREY)}
    for axes, fields in ((left, ("success", "low", "high")), (right, _STEP_FIELDS)):
        for label, (outcomes, colour, shift) in series.items():
            value, low, high = _columns(outcomes, fields)
            spread = np.clip([value - low, high - value], 0, None)
            axes.errorbar(places + shift, value, spread, fmt="o-", color=colour, label=label, ms=4)
        for label, (outcome, colour) in lines.items():
            (value,), (low,), (high,) = _columns([outcome], fields)
            axes.axhline(value, color=colour, linestyle="--", linewidth=1, label=label)
            axes.axhspan(low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set_xticks(places, [str(row.k) for row in ablation.rows])
        axes.set_xlabel(f"k {'removed' if ablation.remove else 'kept'}")
    left.set(ylabel="mazes solved", ylim=(-0.03, 1.03))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    right.set(ylabel="mean steps; a failure counts 500", yscale="log", yticks=[10, 30, 100, 500])
    right.yaxis.set_major_formatter(ScalarFormatter())
    right.minorticks_off()
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def steering_figure(steering: Steering) -> Figure:
    """The mouse's way under each condition, and below it how each edit changes the policy."""
    figure, grid = panels(2, len(steering.fields), 6.9)
    rows, columns = np.array(steering.cells).T
    edge, unedited = steering.side - 0.5, np.array(steering.fields["unedited"])
    # Pale, so that what is drawn on it stands out.
    backdrop = 0.45 + 0.55 * np.array(steering.frame) / 255
    for axes in grid:
        _picture(axes, backdrop, extent=(-0.5, edge, edge, -0.5))
        axes.plot(*steering.goal[::-1], "*", color=RED, ms=17, markeredgecolor="white", zorder=4)
    above, below = np.array(grid).reshape(2, -1)
    for top, bottom, (name, field) in zip(above, below, steering.fields.items(), strict=True):
        top.set_title(name, fontsize=11)
        if steering.paths:  # protocol 1 kept none
            _draw_path(top, steering.paths[name])
        edited = name != "unedited"
        down, right = (np.array(field) - edited * unedited).T
        bottom.quiver(
            columns,
            rows,
            right,
            down,
            color=RED if edited else "black",
            angles="xy",
            scale_units="xy",
            scale=1.3,
            pivot="mid",
            width=0.009,
            minlength=0,
        )
        bottom.set_xlabel("change in the mean move" if edited else "mean move")
    above[0].set_ylabel("the mouse's path")
    below[0].set_ylabel("the policy in each cell")
    return figure


def _draw_path(axes: Axes, path: Sequence[Cell]) -> None:
    """The cells come in the order of first visits, so each joins the latest one next to it."""
    cells = np.array(path)
    for number in range(1, len(cells)):
        before = np.flatnonzero(np.abs(cells[:number] - cells[number]).sum(1) == 1)[-1]
        rows, columns = cells[[before, number]].T
        axes.plot(columns, rows, color=BLUE, linewidth=3, solid_capstyle="round")
    axes.plot(*cells[0, ::-1], "o", color=BLUE, ms=10, markeredgecolor="white")


def _columns(outcomes: Sequence[Outcome], fields: Sequence[str]) -> np.ndarray:
    """Values, lows and highs. One episode gives no interval."""
    table = np.array([[getattr(outcome, name) for outcome in outcomes] for name in fields], float)
    return np.where(np.isnan(table), table[0], table)


def _picture(axes: Axes, image: np.ndarray, **style: Any) -> Axes:
    axes.imshow(image, interpolation="nearest", **style)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color=GREY)
    return axes
