"""Sends the mouse to another cell by editing a few eigenfilters' activations.

The filters get the activations that they would have if the cheese lay at the goal. Everything
else, the skip path included, still sees the real frame.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from bconv.envs.maze import Cell, Maze
from bconv.envs.maze_engine import Frames, render
from bconv.envs.maze_paths import MOVES
from bconv.evaluate import Episode, Policy
from bconv.evaluate.walks import Logits, Position, Views, walk
from bconv.spectra import Spectrum
from bconv.stats import Estimate, wilson_interval
from bconv.study.ablation import MAZES_PER_BLOCK
from bconv.study.eigenfilters import ProbeFilters
from bconv.study.forks import with_goals
from bconv.study.interventions import intervene, record
from bconv.study.layers import check_called_once, evaluating, mix_channels
from bconv.study.maze_sets import as_mazes
from bconv.study.passes import Tap, layer_input, read
from bconv.study.pictures import Image
from bconv.study.prefix_cache import ActivationCache, PrefixCache
from bconv.study.protocol_record import ProtocolRecord
from bconv.study.scales import random_rotation
from bconv.study.study_plan import PROTOCOL
from bconv.train.trainer import derived_seed

GAINS = (1.0, 2.0, 4.0, 8.0)
FILTER_COUNTS = (2, 16)
STEP_LIMIT = 100
# Bounds the activations that are kept: about 0.3 MB for each position visited, in Bimpala.
_MAZES_AT_ONCE = MAZES_PER_BLOCK // 2


@dataclass(frozen=True)
class SteeringRow:
    """The shares of the mazes in which the mouse reached the goal."""

    filters: int
    gain: float
    steered: Estimate
    random: Estimate  # the same edit, turned to a random direction among the channels


@dataclass(frozen=True)
class Steering(ProtocolRecord):
    """The result of `measure_steering`."""

    FORMAT = "bconv-steering"
    NOUN = "steering results"

    layer: str
    selection_mazes: int
    unedited: Estimate
    moved_cheese: Estimate  # the agent is shown the cheese at the goal
    rows: list[SteeringRow]
    # One maze, under the row that did best on the selection mazes: the first in which that edit
    # alone leads to the goal, if there is one.
    shown_row: int
    frame: Image = field(repr=False)
    side: int
    goal: Cell
    cells: list[Cell] = field(repr=False)
    # The mean move, down and right, in each of those cells.
    fields: dict[str, list[tuple[float, float]]] = field(repr=False)
    protocol: int
    # The cells of the episode that was counted, in the order of first visits. Protocol 1 has none.
    paths: dict[str, list[Cell]] = field(default_factory=dict)


@contextmanager
def steer(
    agent: nn.Module,
    filters: ProbeFilters,
    like: Frames | Tensor,
    count: int = 2,
    gain: float = 1.0,
    turn: Tensor | None = None,
) -> Iterator[None]:
    """A context in which a probe's top filters respond as they would to other frames.

    The rest of the network, the skip path included, sees the real frames.

    Args:
        agent: the module that the filters are of.
        filters: such as :func:`probe_filters` gives.
        like: the other frames, [N, ...]. The agent must then be called on N frames.
        count: 2 for the top pair, or any other number for that many of the most important.
        gain: scales the change.
        turn: a matrix [C, C] that is applied to the change's channels, in `filters.scales` units.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> probe = study.Probe(block, "any", [0, 1], torch.randn(1, 4, 32, 32), torch.zeros(1))
        >>> filters = study.probe_filters(agent, probe)
        >>> frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
        >>> with study.steer(agent, filters, like=frames.flip(0), gain=4):
        ...     steered, _ = agent(frames)
        >>> torch.equal(steered, agent(frames)[0])
        False
    """
    if not 1 <= count <= filters.importance.numel():
        raise ValueError(f"count must be 1 to {filters.importance.numel()}; got {count}")
    check_called_once(agent, [filters.layer], like)
    chosen = filters.chosen(_numbers(filters, count))
    wanted = chosen.contributions(layer_input(agent, filters.layer, like))[:, :, 0]

    def change(y: Tensor) -> Tensor:
        if len(y) != len(wanted):
            raise ValueError(f"the batch must be as long as `like`, {len(wanted)}; got {len(y)}")
        present = chosen.contributions(seen[filters.layer])[:, :, 0]
        return _edited(y, gain * (wanted - present), chosen, filters.scales, turn)

    with record(agent, filters.layer, inputs=True) as seen, intervene(agent, filters.layer, change):
        yield


def _numbers(filters: ProbeFilters, count: int) -> Tensor:
    return filters.pair() if count == 2 else filters.ranking()[:count]


def _edited(
    y: Tensor, difference: Tensor, chosen: Spectrum, scales: Tensor, turn: Tensor | None
) -> Tensor:
    """The layer's output, with each chosen filter's contribution changed by its `difference`."""
    assert chosen.directions is not None
    steps = chosen.directions * scales
    return y + mix_channels(difference, (steps if turn is None else steps @ turn.to(y)) * scales)


def measure_steering(
    agent: nn.Module,
    filters: ProbeFilters,
    mazes: Iterable[Maze],
    selection: Iterable[Maze],
    *,
    greedy: bool = False,
    seed: int = 0,
) -> Steering:
    """Measures how often :func:`steer` sends the mouse to a goal on another branch than the cheese.

    Args:
        agent: any module from uint8 frames [N, 64, 64, 3] to logits [N, 15] and values.
        filters: such as :func:`probe_filters` gives for a cheese probe.
        mazes: those to measure on. Mazes without a fork are left out.
        selection: other mazes, on which the gains are chosen.
        greedy: take the likeliest action instead of drawing one.
        seed: for the goals, the actions and the controls.

    Returns:
        A record with `rows` for 2 and 16 `filters`. Each has its `gain`, and the shares of goals
        reached within 100 steps when `steered` and under a `random` edit. `unedited` and
        `moved_cheese` are the shares with no edit, and with the cheese shown at the goal.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> probe = study.Probe(block, "any", [0, 1], torch.randn(1, 4, 32, 32), torch.zeros(1))
        >>> filters = study.probe_filters(agent, probe)
        >>> from bconv.envs.maze_text import parse_maze
        >>> mazes, selection = [parse_maze("C..M...")], [parse_maze("...M..C")]
        >>> [row.filters for row in study.measure_steering(agent, filters, mazes, selection).rows]
        [2, 16]
    """
    sampler, selection = Policy(None, seed, greedy), as_mazes("selection", selection)
    trial, test = (_GoalMazes(agent, filters, each, sampler) for each in (selection, mazes))
    counts = [count for count in FILTER_COUNTS if count <= filters.importance.numel()]
    tried = trial.reach([_Edit(count, gain) for count in counts for gain in GAINS])

    def merit(edit: _Edit) -> float:
        return tried[edit].value

    best = [max((edit for edit in tried if edit.count == count), key=merit) for count in counts]
    turned = [_Edit(edit.count, edit.gain, random=True) for edit in best]
    found = test.reach(["unedited", "moved cheese", *best, *turned])
    rows = [
        SteeringRow(edit.count, edit.gain, found[edit], found[control])
        for edit, control in zip(best, turned, strict=True)
    ]
    shown = best.index(max(best, key=merit))
    conditions = {"unedited": "unedited", "steered": best[shown], "random edit": turned[shown]}
    outcomes = [
        [path[-1] == goal for path, goal in zip(test.paths[each], test.goals, strict=True)]
        for each in conditions.values()
    ]
    number = int((np.array(outcomes).T == [False, True, False]).all(1).argmax())
    return Steering(
        filters.layer,
        len(trial.mazes),
        found["unedited"],
        found["moved cheese"],
        rows,
        shown,
        *test.fields(number, conditions),
        PROTOCOL,
        {name: test.paths[condition][number] for name, condition in conditions.items()},
    )


@dataclass(frozen=True)
class _Edit:
    count: int
    gain: float
    random: bool = False


class _GoalMazes:
    """Mazes that each have a goal, and the means to play them under several conditions."""

    def __init__(
        self, agent: nn.Module, filters: ProbeFilters, mazes: Iterable[Maze], sampler: Policy
    ):
        self.agent, self.filters, self.sampler = agent, filters, sampler
        pairs = with_goals(mazes, sampler.seed)
        self.mazes, self.goals = [maze for maze, _ in pairs], [goal for _, goal in pairs]
        self.paths: dict[object, list[list[Cell]]] = {}

    def reach(self, conditions: Sequence) -> dict:
        """The share of goals reached under each condition. It also fills `paths`."""
        episodes: dict[object, list[Episode]] = {condition: [] for condition in conditions}
        self.paths = {condition: [] for condition in conditions}
        for start in range(0, len(self.mazes), _MAZES_AT_ONCE):
            block = slice(start, start + _MAZES_AT_ONCE)
            steered = self._steered(block, conditions)
            for condition, played in episodes.items():
                logits: Logits = functools.partial(steered.logits, condition, self._rotation(start))
                new, paths = self._walk(logits, block)
                played += new
                self.paths[condition] += paths
        return {
            condition: wilson_interval(sum(bool(e.solved) for e in played), len(played))
            for condition, played in episodes.items()
        }

    def _walk(self, logits: Logits, block: slice) -> tuple[list[Episode], list[list[Cell]]]:
        mazes, goals = self.mazes[block], self.goals[block]
        paths: list[list[Cell]] = [[] for _ in mazes]

        def noted(asked: Sequence[Position]) -> Tensor:
            for number, mouse, _ in asked:
                if mouse not in paths[number]:
                    paths[number].append(mouse)
            return logits(asked)

        with evaluating(self.agent):  # once, which spares each step the switch
            episodes = walk(noted, mazes, self.sampler, block.start, goals, STEP_LIMIT)
        for path, episode, maze, goal in zip(paths, episodes, mazes, goals, strict=True):
            if episode.solved:
                path.append(goal)
            elif maze.cheese and episode.steps < STEP_LIMIT:
                path.append(maze.cheese)
        return episodes, paths

    def fields(self, number: int, conditions: dict) -> tuple[list, int, Cell, list[Cell], dict]:
        maze, goal, rotation = self.mazes[number], self.goals[number], self._rotation(number)
        steered = self._steered(slice(number, number + 1), [*conditions.values()])
        cells = [cell for cell in maze.open_cells() if cell not in (goal, maze.cheese)]
        asked, fields = [Position(0, cell, False) for cell in cells], {}
        for name, condition in conditions.items():
            chances = steered.logits(condition, rotation, asked).softmax(1).nan_to_num()
            fields[name] = [tuple(move) for move in (chances.cpu().numpy() @ MOVES).tolist()]
        frame = render([maze.edit(faces_right=False)])[0]
        return frame.tolist(), len(maze.walls), goal, cells, fields

    def _steered(self, block: slice, conditions: Sequence) -> "_SteeredAgent":
        counts = {condition.count for condition in conditions if isinstance(condition, _Edit)}
        return _SteeredAgent(self.agent, self.filters, self.mazes[block], self.goals[block], counts)

    def _rotation(self, start: int) -> Tensor:
        seed = derived_seed(self.sampler.seed, start - start % MAZES_PER_BLOCK)
        return random_rotation(len(self.filters.scales), torch.Generator().manual_seed(seed))


class _SteeredAgent:
    """Gives the logits that `steer` would, with all before the edit shared by the conditions."""

    def __init__(
        self,
        agent: nn.Module,
        filters: ProbeFilters,
        mazes: Sequence[Maze],
        goals: Sequence[Cell],
        counts: set[int],
    ) -> None:
        self.agent, self.layer = agent, filters.layer
        sample = torch.from_numpy(render(mazes[:3]))
        check_called_once(agent, [filters.layer], sample)
        self.prefix = PrefixCache(agent, sample, [filters.layer], through=True)
        numbers = {count: _numbers(filters, count) for count in counts}
        self.chosen = {count: filters.chosen(each) for count, each in numbers.items()}
        union = torch.cat([*numbers.values()]).unique()
        self.rows = {count: torch.searchsorted(union, each) for count, each in numbers.items()}
        self.spectrum, self.scales = filters.chosen(union), filters.scales
        moved = [maze.edit(cheese=goal) for maze, goal in zip(mazes, goals, strict=True)]
        # A bound method would form a cycle, and keep the activations until garbage is collected.
        see = functools.partial(_read_frames, agent, filters.layer, self.spectrum)
        self.real = ActivationCache(mazes, functools.partial(see, self.prefix.taps))
        self.at_goal = ActivationCache(moved, functools.partial(see, []))
        self.moved_cheese = Views(moved, self.prefix.logits)

    @torch.no_grad()
    def logits(self, condition: object, rotation: Tensor, asked: Sequence[Position]) -> Tensor:
        if condition == "moved cheese":
            return self.moved_cheese(asked)
        frames, present, *kept = self.real(asked)
        edit: AbstractContextManager[None] = nullcontext()
        if isinstance(condition, _Edit):
            rows, chosen = self.rows[condition.count], self.chosen[condition.count]
            change = condition.gain * (self.at_goal(asked)[1] - present)[:, rows]
            turn = rotation if condition.random else None
            edit = intervene(
                self.agent, self.layer, lambda y: _edited(y, change, chosen, self.scales, turn)
            )
        with self.prefix.resumed(*kept), edit:
            return self.prefix.logits(frames)


def _read_frames(
    agent: nn.Module, layer: str, spectrum: Spectrum, taps: list[Tap], frames: Tensor
) -> list[Tensor]:
    """The filters' contributions, and then what the taps read."""
    x, *others = read(agent, frames, [Tap(layer, is_input=True), *taps])
    return [spectrum.contributions(x)[:, :, 0], *others]
