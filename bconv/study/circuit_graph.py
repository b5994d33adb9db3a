"""Describes a circuit as a graph, whose nodes are filters and whose edges are attributions."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.circuits import Attribution
from bconv.spectra import Spectrum
from bconv.study.candidates import Candidates
from bconv.study.concepts import MOVE_ACTIONS
from bconv.study.forks import Forks
from bconv.study.layers import output_shapes
from bconv.study.passes import layer_input
from bconv.study.pictures import Image, Map
from bconv.study.scales import input_scales

# By layer, the numbers of some of its candidates.
Numbers = Mapping[str, Tensor]


@dataclass(frozen=True)
class Node:
    """An eigenfilter. One in a dense layer has pictures only if that reads a flattened map."""

    layer: str
    direction: int
    place: int  # by falling |λ|
    eigenvalue: float
    share: float  # of the logit difference
    by_move: list[float]  # that share, split by the best move, in the order of MOVE_ACTIONS
    pattern: Map = field(repr=False)  # its weights along their strongest mix of channels
    # Its squared activation on the real frame, less that on the decoy's.
    response: Map = field(repr=False)


@dataclass(frozen=True)
class Edge:
    """The share that passes through one node and then another, by any path."""

    source: int
    target: int
    share: float


@dataclass(frozen=True)
class Graph:
    """The filters of a circuit, with their shares averaged over `mazes` mazes."""

    mazes: int
    nodes: list[Node]  # by layer, and by falling share on the selection mazes
    edges: list[Edge]
    # The fork that the responses are to: the real frame, and the decoy's.
    frames: list[Image] = field(repr=False)


def graph_of(
    agent: nn.Module,
    forks: Forks,
    found: Attribution,
    candidates: Mapping[str, Candidates],
    numbers: Numbers,
) -> Graph:
    """The graph of the chosen filters. Its pictures are of the fork with the median difference."""
    total, shown = float(found.total.sum()) or torch.inf, int(found.total.median(0).indices)
    frames = torch.stack([forks.frames[shown], forks.decoy_frames[shown]])
    spectra = {name: candidates[name].chosen(each) for name, each in numbers.items()}
    slots = {name: candidates[name].slots(each) for name, each in numbers.items()}
    shapes, moves = output_shapes(agent, frames), F.one_hot(forks.moves, len(MOVE_ACTIONS))

    nodes: list[Node] = []
    firsts = {}
    for name, spectrum in spectra.items():
        firsts[name], (rows, places) = len(nodes), slots[name]
        shares = found.filters(name, spectrum)[:, rows, places] / total
        by_move, x = (shares.T @ moves.to(shares)).tolist(), layer_input(agent, name, frames)
        units, shape = input_scales(agent, name), _input_map(shapes, name, x, spectrum)
        for number, split in zip(numbers[name].tolist(), by_move, strict=True):
            row, place = divmod(number, candidates[name].spectrum.eigenvalues.shape[1])
            one = candidates[name].spectrum[row].take([place])
            pictures = _pictures(one, x, units, shape) if shape else ([], [])
            nodes.append(
                Node(name, row, place, float(one.eigenvalues), sum(split), split, *pictures)
            )

    edges = []
    for first, second in itertools.combinations(spectra, 2):
        table = found.edges(first, spectra[first], second, spectra[second]).sum(0) / total
        table = table[slots[first]][:, slots[second][0], slots[second][1]]
        for i, j in itertools.product(*map(range, table.shape)):
            edges.append(Edge(firsts[first] + i, firsts[second] + j, float(table[i, j])))
    return Graph(len(forks), nodes, edges, frames.tolist())


def _input_map(
    shapes: Mapping[str, torch.Size], name: str, x: Tensor, spectrum: Spectrum
) -> torch.Size | None:
    """[C, H, W] of the layer's input, or of the latest map that has as many values."""
    if spectrum.patches.is_conv:
        return x.shape[1:]
    if x.dim() > 2:  # tokens
        return None
    earlier = [shapes[each] for each in itertools.takewhile(name.__ne__, shapes)]
    return next((s for s in reversed(earlier) if len(s) == 3 and s.numel() == x[0].numel()), None)


def _pictures(one: Spectrum, x: Tensor, units: Tensor, shape: torch.Size) -> tuple[Map, Map]:
    weights, (real, decoy) = one.filters[0, 0], one.activations(x)[:, 0, 0]
    if one.patches.is_conv:
        response = real.square() - decoy.square()
    else:  # split by the input's places
        response = (real + decoy) * (weights * (x[0] - x[1])).reshape(shape).sum(0)
        weights = weights.view(shape)
    scaled = weights.to(units).flatten() * units[: weights.numel()]
    pattern = torch.linalg.svd(scaled.view(len(weights), -1), full_matrices=False).Vh[0]
    pattern = pattern * pattern[pattern.abs().argmax()].sign()
    return pattern.view(weights.shape[1:]).tolist(), response.tolist()
