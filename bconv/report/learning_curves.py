"""Draws a sweep's learning curves, and tabulates their last points."""

import itertools
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from tabulate import tabulate

from bconv.envs.maze import REWARD
from bconv.envs.maze_paths import MOVES
from bconv.stats import CONFIDENCE, Estimate
from bconv.study.curves import METRICS, Curve, Curves

TITLES = {
    "mean_return": "return",
    "entropy": "entropy (nats)",
    "unexplained_variance": "unexplained variance",
}
COLOURS = {"bimpala": "#2b6cb0", "bimpala-bias": "#2f855a", "relu": "#dd6b20", "swiglu": "#805ad5"}
# For users' agents, in the order of their curves.
_OWN_COLOURS = ("#1a202c", "#c53030", "#00a3c4", "#b7791f", "#d53f8c", "#718096")
# Before the first rewards, the returns have next to no variance and the ratio is huge.
_HIGHEST_VARIANCE = 2.0
# These games pay once, on success. Only FruitBot can take points away.
_ONE_REWARD = ("maze", "heist", "coinrun", "jumper", "leaper", "ninja")
_PENALTIES = ("fruitbot",)


def plot_learning_curves(results: Curves) -> Figure:
    """Draws a row of panels for each game, with a panel for each metric."""
    games = list(dict.fromkeys(curve.game for curve in results.curves))
    figure = Figure(figsize=(11, 1.1 + 2.2 * len(games)), layout="constrained")
    panels = figure.subplots(len(games), len(METRICS), sharex=True, squeeze=False)
    colours = _colours(results)
    for game, row in zip(games, panels, strict=True):
        curves = [curve for curve in results.curves if curve.game == game]
        short = [c for c in curves if c.finished_seeds < c.seeds]
        notes = [f"{c.architecture}: {c.finished_seeds} of {c.seeds} finished" for c in short]
        row[0].set_ylabel("\n".join([game, *notes]))
        for name, axes in zip(METRICS, row, strict=True):
            for curve in curves:
                _draw(axes, curve, _points(results, curve, name), colours[curve.architecture])
            _style(axes, name, curves[0].steps[-1])
    for name, top, bottom in zip(METRICS, panels[0], panels[-1], strict=True):
        top.set_title(TITLES[name], fontsize=11)
        bottom.set_xlabel("environment steps")
    keys = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel(_caption(results), fontsize=9, color="#4a5568")
    return figure


def final_table(results: Curves) -> str:
    rows = [
        [curve.game, curve.architecture, f"{curve.finished_seeds} of {curve.seeds}"]
        + [f"{last:.2f}" if (last := _points(results, curve, name)[-1]) else "" for name in METRICS]
        for curve in results.curves
    ]
    headers = ["game", "architecture", "finished", *(TITLES[name] for name in METRICS)]
    table = tabulate(rows, headers, disable_numparse=True)
    return f"{table}\nAt the curves' last point. {_caption(results)}"


def _caption(results: Curves) -> str:
    seeds, settings = results.curves[0].seeds, results.settings
    spread = f"Mean of {seeds} seeds, with {CONFIDENCE:.0%} t intervals"
    levels = f"{settings['levels']:,} {settings['mode']} training levels"
    played = settings.get("env") or levels
    return f"{spread if seeds > 1 else 'One seed, so no intervals'}; {played}."


def _colours(results: Curves) -> dict[str, str]:
    names = dict.fromkeys(curve.architecture for curve in results.curves)
    own = itertools.cycle(_OWN_COLOURS)
    return {name: COLOURS.get(name) or next(own) for name in names}


def _points(results: Curves, curve: Curve, name: str) -> list[Estimate | None]:
    """A metric's points, with their intervals cut off at what the game allows."""
    least, most = 0.0, math.inf
    if results.settings.get("env"):
        least = -math.inf if name == "mean_return" else 0
    elif name == "entropy":
        most = math.log(len(MOVES))
    elif name == "mean_return":
        least = -math.inf if curve.game in _PENALTIES else 0
        most = REWARD if curve.game in _ONE_REWARD else math.inf
    return [point and point.within(least, most) for point in curve.points[name]]


def _draw(axes: Axes, curve: Curve, points: list[Estimate | None], colour: str) -> None:
    known = [(s, p) for s, p in zip(curve.steps, points, strict=True) if p]
    rows = [(steps, point.value, point.low, point.high) for steps, point in known]
    steps, mean, low, high = np.array(rows, np.float64).reshape(-1, 4).T
    axes.plot(steps, mean, color=colour, marker="." if len(steps) < 10 else None)
    axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)


def _style(axes: Axes, name: str, last_step: int) -> None:
    axes.set_xlim(0, last_step * 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    means = np.concatenate([line.get_ydata() for line in axes.lines])
    if not len(means):
        axes.set_yticks([])
        axes.text(0.5, 0.5, "too few steps so far", ha="center", transform=axes.transAxes)
    elif name == "unexplained_variance":
        top = axes.get_ylim()[1]
        axes.set_ylim(0, min(top, _HIGHEST_VARIANCE) if (means < _HIGHEST_VARIANCE).any() else top)
