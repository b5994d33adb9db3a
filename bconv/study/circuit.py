"""Finds the circuit from the cheese to the action by attribution, and tests it by patching."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.circuits import Attribution, Part, attribute, patch
from bconv.envs.maze import Maze
from bconv.evaluate import Episode, Policy
from bconv.evaluate.walks import Position, Views, walk
from bconv.records import Record
from bconv.spectra import Spectrum
from bconv.stats import Estimate, bootstrap_interval, wilson_interval
from bconv.study.candidates import Candidates, find_candidates
from bconv.study.circuit_graph import Graph, Numbers, graph_of
from bconv.study.forks import Forks
from bconv.study.layers import bilinear_convolutions, bilinear_named, evaluating, logits_of
from bconv.study.maze_sets import as_mazes
from bconv.study.scales import random_rotation
from bconv.study.steering import STEP_LIMIT
from bconv.train.trainer import derived_seed

# The circuit's size, fixed beforehand so that its graph can be read.
CONVOLUTION_FILTERS, DENSE_FILTERS = 8, 4
# Attribution holds about 3 MB for each pair of frames, in Bimpala.
MOST_ATTRIBUTED = 128
MAZES_PER_DRAW = 50
_BATCH_STEP = 4

# What is patched in the block of mazes that starts at this number.
_Parts = Callable[[int], list[Part]]


@dataclass(frozen=True)
class Restored:
    """What patching some filters restores, beside both controls."""

    filters: Estimate
    random: Estimate  # as many of the other candidates, in the same layers
    turned: Estimate  # the same change, in random directions among the channels


@dataclass(frozen=True)
class LayerRow:
    """One layer's shares of the logit difference."""

    layer: str
    count: int  # of the circuit's filters in it
    attributed: Estimate  # to its product
    product: Estimate  # restored by patching that
    restored: Restored | None  # by patching those filters


@dataclass(frozen=True)
class CircuitRow:
    """What patching `count` filters together restores."""

    count: int
    logits: Restored  # the share of the logit difference
    reached: Restored  # the share of the mazes in which the mouse reaches the cheese


@dataclass(frozen=True)
class Circuit(Record):
    """What :func:`find_circuit` found. It saves as JSON, and draws its graph in a notebook.

    Every figure is from other mazes than those on which the filters were chosen. A share has a
    `value`, and a 95% interval from `low` to `high`.

    Attributes:
        selection_mazes: the number of mazes on which the filters were chosen.
        difference: the mean logit difference between the real frames and the decoys'.
        unexplained: the share of that which attribution leaves out.
        graph: `nodes`, each with its `layer`, `eigenvalue` and `share`; and `edges` between them.
        layers: for each bilinear layer, the shares `attributed` to its product, restored by
            patching the whole `product`, and `restored` by the circuit's filters in it.
        convolutions: what patching the convolutions' filters restores of the `logits`, and how
            often the cheese is `reached`: each for the `filters`, and for the controls `random`
            and `turned`.
        whole: the same with the dense layers' filters, if there are any. These lie next to the
            logits, so they restore much anyway.
        unpatched: how often the mouse reaches the cheese while it sees the decoy.
        intact: how often it does while it sees the cheese.
        directions: by layer, the [m, C] directions that it was decomposed along.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.maze_text import parse_maze
        >>> agent = bconv.Bimpala(3, [4], 8).eval()
        >>> mazes, selection = [parse_maze("C..M...")], [parse_maze("...M..C")]
        >>> spectra = study.find_circuit(agent, mazes, selection, greedy=True).spectra(agent)
        >>> parts = [bconv.Part(name, filters=filters) for name, filters in spectra.items()]
        >>> source, frames = torch.randint(256, (2, 1, 64, 64, 3), dtype=torch.uint8)
        >>> logits, values = bconv.patch(agent, source, *parts)(frames)
    """

    FORMAT = "bconv-circuit"
    NOUN = "a circuit"

    selection_mazes: int
    difference: float
    unexplained: float
    graph: Graph
    layers: list[LayerRow]
    convolutions: CircuitRow
    whole: CircuitRow | None
    unpatched: Estimate
    intact: Estimate
    directions: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)

    @torch.no_grad()
    def spectra(self, agent: nn.Module) -> dict[str, Spectrum]:
        """The circuit's filters, to patch with, to attribute to, or to show in the maze widget.

        Args:
            agent: the one that the circuit was found in, with the same weights.

        Returns:
            By layer, a :class:`~bconv.Spectrum` with a row for each direction in use. A row with
            fewer of the circuit's filters than the others is padded with λ = 0.
        """
        if not self.directions:
            raise ValueError(
                "this circuit was saved without its directions; call find_circuit again"
            )
        return {name: self._spectrum(agent, name) for name in self.directions}

    def _spectrum(self, agent: nn.Module, name: str) -> Spectrum:
        weights = bilinear_named(agent, name).weight_u
        steps = weights.new_tensor(self.directions[name])
        nodes = [node for node in self.graph.nodes if node.layer == name]
        if steps.shape[1] == len(weights):
            candidates = Candidates.along(agent, name, steps)
            values = candidates.spectrum.eigenvalues
            numbers = torch.tensor([n.direction * values.shape[1] + n.place for n in nodes])
            stored = values.new_tensor([node.eigenvalue for node in nodes])
            if numbers.max() < len(candidates) and torch.allclose(
                values.flatten()[numbers], stored, rtol=0, atol=1e-3 * float(values.abs().max())
            ):
                return candidates.chosen(numbers)
        raise ValueError(f"agent must be the one that the circuit was found in; its {name} differs")


@torch.no_grad()
def find_circuit(
    agent: nn.Module,
    mazes: Iterable[Maze],
    selection: Iterable[Maze],
    *,
    greedy: bool = False,
    seed: int = 0,
) -> Circuit:
    """Finds the eigenfilters that carry the cheese's place to the action, and tests them.

    The circuit is the filters with the largest shares of the logit difference at a fork. In the
    test, the agent sees the cheese on the wrong branch, while those filters alone get the values
    that they have on the real frame.

    Args:
        agent: a module from uint8 frames [N, 64, 64, 3] to logits [N, 15] and values, with a
            `BConv2D` without a gate.
        mazes: those to test on. Mazes without a fork are left out.
        selection: other mazes, on up to 128 of which the filters are chosen.
        greedy: take the likeliest action instead of drawing one.
        seed: for the decoys, the actions and the controls.

    Returns:
        A :class:`Circuit`, of 8 filters in the convolutions and 4 in the dense layers.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.maze_text import parse_maze
        >>> mazes, selection = [parse_maze("C..M...")], [parse_maze("...M..C")]
        >>> circuit = study.find_circuit(bconv.Bimpala(3, [4], 8), mazes, selection, greedy=True)
        >>> circuit.convolutions.count, len(circuit.graph.nodes)
        (8, 12)
    """
    convolutions, sampler = bilinear_convolutions(agent), Policy(None, seed, greedy)
    if not convolutions:
        raise ValueError("a circuit needs a BConv2D without a gate; this agent has no such layer")
    mazes, selection = as_mazes("mazes", mazes), as_mazes("selection", selection)
    chosen_on = {(maze.walls.tobytes(), maze.cheese) for maze in selection}
    if shared := sum((maze.walls.tobytes(), maze.cheese) in chosen_on for maze in mazes):
        raise ValueError(
            f"{shared} of the mazes are also in selection, which would flatter the circuit; take "
            "the two sets from different parts of MazeSource.full_size"
        )
    trial, test = (Forks.of(each, seed, device_of(agent)) for each in (selection, mazes))
    trial, shown = trial[:MOST_ATTRIBUTED], test[:MOST_ATTRIBUTED]
    with evaluating(agent):
        candidates, numbers = _choose(agent, trial, convolutions)
        found = _attribute(agent, shown)
        graph = graph_of(agent, shown, found, candidates, numbers)
        shares = {n: _share(found.products[n].flatten(1).sum(1), found.total) for n in candidates}
        unexplained = float(found.unexplained.abs().sum() / (found.total.abs().sum() or 1))
        del found

        tests = _PatchingTests(agent, test, candidates, sampler)
        layers = [tests.layer_row(name, numbers.get(name), shares[name]) for name in candidates]
        early = {name: each for name, each in numbers.items() if name in convolutions}
        return Circuit(
            len(trial),
            float(tests.total.mean()),
            unexplained,
            graph,
            layers,
            tests.circuit_row(early),
            tests.circuit_row(numbers) if len(numbers) > len(early) else None,
            tests.reached(lambda start: []),
            tests.reached(None),
            {name: candidates[name].steps.tolist() for name in numbers},
        )


def _attribute(agent: nn.Module, forks: Forks) -> Attribution:
    return attribute(agent, forks.frames, forks.decoy_frames, forks.difference)


def _choose(
    agent: nn.Module, forks: Forks, convolutions: Sequence[str]
) -> tuple[dict[str, Candidates], Numbers]:
    found = _attribute(agent, forks)
    candidates, sign = find_candidates(agent, forks, found), -1 if found.total.sum() < 0 else 1
    shares = {
        (name, number): sign * share
        for name, each in candidates.items()
        for number, share in enumerate(
            found.filters(name, each.chosen(torch.arange(len(each)))).sum(0).flatten().tolist()
        )
    }
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    best = [key for key in ranked if key[0] in convolutions][:CONVOLUTION_FILTERS]
    best += [key for key in ranked if key[0] not in convolutions][:DENSE_FILTERS]
    numbers = {name: [number for layer, number in best if layer == name] for name in candidates}
    return candidates, {name: torch.tensor(each) for name, each in numbers.items() if each}


def _share(parts: Tensor, totals: Tensor) -> Estimate:
    """The mean part over the mean total. A part that overflowed counts as none."""
    part, total = (each.nan_to_num(0, 0, 0).cpu().double().numpy() for each in (parts, totals))

    def share(weights: np.ndarray) -> np.ndarray:
        return weights @ part / np.where(weights @ total, weights @ total, np.inf)

    return bootstrap_interval(share, np.arange(len(part)))


class _PatchingTests:
    """Shows the agent the decoys, with some parts patched from the real frames."""

    def __init__(
        self, agent: nn.Module, forks: Forks, candidates: Mapping[str, Candidates], sampler: Policy
    ) -> None:
        self.agent, self.candidates, self.sampler = agent, candidates, sampler
        starts = range(0, len(forks), MAZES_PER_DRAW)
        self.blocks = {start: forks[start : start + MAZES_PER_DRAW] for start in starts}
        self.baseline = self._differences(lambda start: [])
        self.total = self._differences(None) - self.baseline

    def layer_row(self, name: str, numbers: Tensor | None, attributed: Estimate) -> LayerRow:
        product = self.restored(lambda start: [Part(name, product=True)])
        if numbers is None:
            return LayerRow(name, 0, attributed, product, None)
        filters = self._beside_controls(self.restored, {name: numbers})
        return LayerRow(name, len(numbers), attributed, product, filters)

    def circuit_row(self, numbers: Numbers) -> CircuitRow:
        both = (self._beside_controls(each, numbers) for each in (self.restored, self.reached))
        return CircuitRow(sum(map(len, numbers.values())), *both)

    def restored(self, parts: _Parts) -> Estimate:
        return _share(self._differences(parts) - self.baseline, self.total)

    def reached(self, parts: _Parts | None) -> Estimate:
        solved = [
            bool(episode.solved)
            for start, block in self.blocks.items()
            for episode in self._walk(block, start, parts and parts(start))
        ]
        return wilson_interval(sum(solved), len(solved))

    def _beside_controls(self, measure: Callable[[_Parts], Estimate], numbers: Numbers) -> Restored:
        def parts(control: str) -> _Parts:
            return lambda start: [
                self._part(n, each, control, start) for n, each in numbers.items()
            ]

        return Restored(*(measure(parts(control)) for control in ("", "random", "turned")))

    def _part(self, name: str, numbers: Tensor, control: str, start: int) -> Part:
        candidates, turn = self.candidates[name], None
        seed = derived_seed(self.sampler.seed, start, list(self.candidates).index(name))
        generator = torch.Generator().manual_seed(seed)
        if control == "random":
            # The circuit's own come last, and are drawn only if there are too few others.
            order = torch.rand(len(candidates), generator=generator)
            numbers = order.index_fill(0, numbers, 1).argsort(stable=True)[: len(numbers)]
        elif control == "turned":
            turn = random_rotation(len(candidates.scales), generator)
        return Part(name, filters=candidates.chosen(numbers, turn))

    def _outputs(self, real: Tensor, decoy: Tensor, parts: list[Part] | None) -> object:
        """With None for parts, the agent sees the real frames."""
        if not parts:
            return self.agent(real if parts is None else decoy)
        return patch(self.agent, real, *parts)(decoy)

    def _differences(self, parts: _Parts | None) -> Tensor:
        return torch.cat(
            [
                b.difference(self._outputs(b.frames, b.decoy_frames, parts and parts(start)))
                for start, b in self.blocks.items()
            ]
        )

    def _walk(self, forks: Forks, start: int, parts: list[Part] | None) -> list[Episode]:
        real, decoys, device = Views(forks.mazes), Views(forks.decoys), forks.frames.device

        def logits(asked: Sequence[Position]) -> Tensor:
            # The kernels plan anew for each size of batch, and a walk asks for nearly every size.
            rows = torch.arange(len(asked) + -len(asked) % _BATCH_STEP) % len(asked)
            source, seen = (views(asked)[rows].to(device) for views in (real, decoys))
            return logits_of(self._outputs(source, seen, parts))[: len(asked)]

        goals = [maze.cheese for maze in forks.mazes if maze.cheese]
        return walk(logits, forks.decoys, self.sampler, start, goals, STEP_LIMIT)
