"""The circuit's chapter of the study's page: its graph, and what patching restores."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path

from bconv.report.page import BLUE, GREY, RED, Picture, Section, Table
from bconv.report.spectrum_plots import COLOUR_MAP, literal
from bconv.report.study_figures import short_name
from bconv.stats import Estimate
from bconv.study.candidates import DIRECTIONS, FILTERS_PER_DIRECTION
from bconv.study.circuit import MAZES_PER_DRAW, Circuit, CircuitRow, Restored
from bconv.study.circuit_graph import Graph, Node
from bconv.study.concepts import MOVE_ACTIONS
from bconv.study.steering import STEP_LIMIT

# Thinner edges are not drawn.
LEAST_SHARE = 0.003
_CONTROLS = ("as many random", "turned")
# In inches.
_WIDTH, _SIDE, _ROW, _MARGIN = 10.0, 0.8, 1.6, 1.0
Point = tuple[float, float]


def circuit_section(circuit: Circuit) -> Section:
    graph, mazes = circuit.graph, circuit.intact.count
    layers = [
        [short_name(row.layer), _percent(row.attributed), _percent(row.product), row.count]
        + (_cells(row.restored) if row.restored else [""] * 3)
        for row in circuit.layers
    ]
    rows = _rows("in the convolutions", circuit.convolutions)
    rows += _rows("with the dense layer's", circuit.whole) if circuit.whole else []
    return Section(
        "Circuit",
        [
            "Each maze has a twin with a decoy: the cheese on another branch. Where the two ways "
            "part, the logit difference is that of the move towards the cheese less that towards "
            f"the decoy. It is {circuit.difference:.3g} higher on the real frame than on the "
            "twin's, and attribution splits that over every layer, leaving "
            f"{circuit.unexplained:.0e} of it unexplained.",
            f"Each bilinear layer is decomposed along up to {DIRECTIONS} directions, "
            "those that later layers read the most where the cheese changes it, into up to "
            f"{FILTERS_PER_DIRECTION} filters each. The circuit is the filters with the largest "
            f"shares on {circuit.selection_mazes} mazes. All figures here are from other mazes.",
            Picture(
                "The circuit. Each filter has its share of the logit difference, on "
                f"{graph.mazes} mazes. On its left are its weights, along their strongest mix of "
                "channels. On its right is its response in the maze above: red where its squared "
                "activation is higher with the real cheese, blue with the decoy. A line is the "
                "share that passes through both of its ends, by any path: red for, blue against, "
                f"and left out under {LEAST_SHARE:.1%}. The last lines split a filter's share by "
                "the best move. Skip paths also bring the cheese to every later block.",
                circuit_figure(graph),
            ),
            "A share is not the effect of patching, so the filters are tested. The agent sees the "
            "decoy, and they alone get the values that they have on the real frame. One control "
            "patches as many of the layers' other filters. The other turns the same change to a "
            f"random direction among the channels. Both are drawn anew for each {MAZES_PER_DRAW} "
            "mazes. The dense layer's filters lie next to the logits, so the convolutions' are the "
            "real test.",
            Table(
                f"What patching the circuit restores, in {mazes:,} mazes. Within {STEP_LIMIT} "
                f"steps from the fork, and before the decoy, the agent reaches the cheese in "
                f"{circuit.intact:.1%} if it sees it, and in {circuit.unpatched:.1%} if nothing "
                "is patched.",
                ["filters", "measure", "the circuit", *_CONTROLS],
                rows,
            ),
            Table(
                "One layer at a time: the share of the logit difference that attribution gives to "
                "its product, and the shares that patching restores.",
                ["layer", "attributed", "whole product", "filters", "those", *_CONTROLS],
                layers,
            ),
        ],
    )


def _cells(restored: Restored) -> list[object]:
    return [_percent(each) for each in (restored.filters, restored.random, restored.turned)]


def _percent(share: Estimate | float) -> str:
    return f"{share:.0%}".replace("-0%", "0%")


def _rows(name: str, row: CircuitRow) -> list[list[object]]:
    return [
        [f"{row.count} {name}", "logit difference", *_cells(row.logits)],
        ["", "reaches the cheese", *_cells(row.reached)],
    ]


def circuit_figure(graph: Graph) -> Figure:
    """A row for each layer, from the frames at the top to the moves at the bottom."""
    layers = list(dict.fromkeys(node.layer for node in graph.nodes))
    # A crowded layer takes several rows.
    rows = [
        members[start : start + 4]
        for members in (
            [n for n, node in enumerate(graph.nodes) if node.layer == x] for x in layers
        )
        for start in range(0, len(members), 4)
    ]
    height = _ROW * (len(rows) + 1) + 0.6
    figure = Figure(figsize=(_WIDTH, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _WIDTH), ylim=(height, 0), aspect="equal")
    axes.axis("off")

    frames, middle = np.array(graph.frames), (_WIDTH + _MARGIN) / 2
    for frame, name, shift in zip(frames, ("real frame", "decoy"), (-1.23, 0.03), strict=True):
        _image(axes, frame, middle + shift, 0.85, 1.2)
        axes.text(middle + shift + 0.6, 0.2, name, ha="center", fontsize=9)

    places: dict[int, Point] = {}
    for level, members in enumerate(rows, start=1):
        y = 0.9 + _ROW * level
        layer = literal(short_name(graph.nodes[members[0]].layer))
        axes.text(0.05, y, layer, fontsize=9, va="center")
        # Alternate rows lean left and right, which leaves room for the lines that pass them.
        lean = (-1) ** level * 0.5 * (4 - len(members))
        for column, number in enumerate(members):
            places[number] = middle + lean + 2.2 * (column - (len(members) - 1) / 2), y
            _node(axes, graph.nodes[number], places[number], frames[0])

    moves = [(middle + 2.2 * (column - 1.5), height - 0.2) for column in range(len(MOVE_ACTIONS))]
    for name, (x, y) in zip(MOVE_ACTIONS, moves, strict=True):
        axes.text(x, y, name, ha="center", va="center", bbox=_box(GREY))
    for edge in graph.edges:
        _line(axes, _route(places[edge.source], places[edge.target], places.values()), edge.share)
    for number, node in enumerate(graph.nodes):
        if node.layer == layers[0]:
            _line(axes, [(middle, 1.45), _head(places[number])], node.share)
        for (x, y), share in zip(moves, node.by_move, strict=True):
            if node.layer == layers[-1]:
                _line(axes, [_foot(places[number]), (x, y - 0.12)], share)
    return figure


def _node(axes: Axes, node: Node, place: Point, frame: np.ndarray) -> None:
    x, y = place
    label = _percent(node.share)
    axes.text(
        x, y - _SIDE / 2 - 0.06, label, ha="center", fontsize=8.5, bbox=_box("none"), zorder=4
    )
    if not node.pattern:
        axes.plot(x, y, "o", color=GREY, markersize=45)
        return
    pattern, response = (np.array(each) for each in (node.pattern, node.response))
    pattern, response = (each / (np.abs(each).max() or 1) for each in (pattern, response))
    _image(axes, pattern, x - _SIDE - 0.02, y, _SIDE, cmap=COLOUR_MAP, vmin=-1, vmax=1)
    _image(axes, 0.6 + 0.4 * frame.mean(2) / 255, x + 0.02, y, _SIDE, cmap="gray", vmin=0, vmax=1)
    style = {"cmap": COLOUR_MAP, "vmin": -1, "vmax": 1, "alpha": np.sqrt(np.abs(response))}
    _image(axes, response, x + 0.02, y, _SIDE, **style)


def _image(axes: Axes, image: np.ndarray, left: float, y: float, side: float, **style: Any) -> None:
    extent = (left, left + side, y + side / 2, y - side / 2)
    axes.imshow(image, extent=extent, interpolation="nearest", zorder=2, **style)
    corner = left, y - side / 2
    axes.add_patch(Rectangle(corner, side, side, fill=False, color=GREY, linewidth=0.6, zorder=3))


def _route(start: Point, end: Point, nodes: Collection[Point]) -> list[Point]:
    """From one node to another, through the gaps in the rows between them."""
    points = [_foot(start)]
    for y in sorted({y for _, y in nodes if start[1] < y < end[1]}):
        x = float(np.interp(y, (start[1], end[1]), (start[0], end[0])))
        nearest = min((x for x, row in nodes if row == y), key=lambda other: abs(other - x))
        if abs(offset := x - nearest) < _SIDE + 0.3:
            # In their order, so that two lines do not merge.
            x = nearest + np.copysign(_SIDE + 0.08, offset) + 0.2 * offset
        points += [_head((x, y)), _foot((x, y))]
    return [*points, _head(end)]


def _line(axes: Axes, points: Sequence[Point], share: float) -> None:
    if abs(share) < LEAST_SHARE:
        return
    vertices = [points[0]]
    for start, end in itertools.pairwise(points):
        between = (start[1] + end[1]) / 2
        vertices += [(start[0], between), (end[0], between), end]
    curve = Path(vertices, [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))
    colour, width = RED if share > 0 else BLUE, 12 * min(abs(share), 1) ** 0.6
    axes.add_patch(PathPatch(curve, fill=False, color=colour, linewidth=width, alpha=0.5, zorder=1))


def _head(place: Point) -> Point:
    return place[0], place[1] - _SIDE / 2 - 0.2


def _foot(place: Point) -> Point:
    return place[0], place[1] + _SIDE / 2


def _box(edge: str) -> dict[str, str]:
    return {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": edge}
