"""Plays Maze episodes quickly, by asking the agent about each position only once.

A frame depends on the mouse's cell and heading alone, and a lost mouse passes the same few cells
for 500 steps. So each episode runs ahead by the game's rule until it meets a new position, and the
new positions of all episodes make one batch.
"""

from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bconv.envs.maze import REWARD, TIME_LIMIT, Cell, Maze
from bconv.envs.maze_engine import MazeGame
from bconv.envs.maze_paths import MOVES
from bconv.evaluate.episodes import Episode, shortest_lengths
from bconv.evaluate.policy import ACTIONS, Policy

_MOVES = MOVES.tolist()


class Position(NamedTuple):
    """All that a frame depends on: the maze's number, and the mouse's cell and heading."""

    maze: int
    mouse: Cell
    faces_right: bool


Logits = Callable[[Sequence[Position]], Tensor]


class Views:
    """A cache of `see(frame)` for each position, so that no frame is drawn twice."""

    def __init__(self, mazes: Sequence[Maze], see: Callable[[Tensor], Tensor] = lambda x: x):
        self.mazes, self.see = mazes, see
        self._game = MazeGame(mazes[0].mode)
        self._known: dict[Position, Tensor] = {}

    def __call__(self, positions: Sequence[Position]) -> Tensor:
        if new := [position for position in positions if position not in self._known]:
            frames = np.stack([self._frame(*position) for position in new])
            self._known.update(zip(new, self.see(torch.from_numpy(frames)), strict=True))
        return torch.stack([self._known[position] for position in positions])

    def _frame(self, maze: int, mouse: Cell, faces_right: bool) -> np.ndarray:
        there = self.mazes[maze].edit(mouse=mouse, faces_right=faces_right)
        return self._game.start(there, allow_unreachable=True)


@torch.no_grad()
def walk(
    logits: Logits,
    mazes: Sequence[Maze],
    sampler: Policy,
    first: int = 0,
    goals: Sequence[Cell] | None = None,
    limit: int = TIME_LIMIT,
) -> list[Episode]:
    """The episodes that `play_mazes` gives, numbered from `first`, with `sampler`'s random numbers.

    With `goals`, an episode is solved on reaching its goal, and lost on eating the cheese.
    An episode whose logits overflow is lost, and counts `limit` steps.
    """
    shortest = shortest_lengths(mazes)
    running = {
        n: _episode(
            n, maze, goals[n] if goals else maze.cheese, sampler.generator(first + n), limit
        )
        for n, maze in enumerate(mazes)
    }
    waiting = [next(episode) for episode in running.values()]
    done: dict[int, Episode] = {}
    while waiting:
        asked, waiting = waiting, []
        for (number, _, _), bounds in zip(asked, sampler.bounds(logits(asked)), strict=True):
            if np.isnan(bounds[-1]):
                done[number] = Episode(limit, 0.0, False, shortest[number], overflowed=True)
                continue
            try:
                waiting.append(running[number].send(bounds.tolist()))
            except StopIteration as end:
                steps, solved = end.value
                done[number] = Episode(steps, REWARD * solved, solved, shortest[number])
    return [done[number] for number in range(len(mazes))]


def walk_randomly(mazes: Sequence[Maze], seed: int = 0) -> list[Episode]:
    """Plays the random policy in each maze, without drawing frames that nobody reads.

    Args:
        mazes: all easy or all hard, each with a cheese that the mouse can reach.
        seed: the policy's.

    Returns:
        An :class:`Episode` for each maze, the same as from `play_mazes(Policy(None, seed), mazes)`.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, play_mazes, walk_randomly
        >>> mazes = [parse_maze("M..C")]
        >>> walk_randomly(mazes, seed=1) == play_mazes(Policy(None, 1), mazes)
        True
    """
    return walk(lambda asked: torch.zeros(len(asked), ACTIONS), mazes, Policy(None, seed))


def _episode(
    number: int, maze: Maze, goal: Cell | None, generator: np.random.Generator, limit: int
) -> Generator[Position, list[float], tuple[int, bool]]:
    """Yields each new position for its `Policy.bounds`, and returns the steps and the outcome."""
    free = set(maze.open_cells())
    known: dict[tuple[Cell, bool], list[float]] = {}
    mouse, faces_right = maze.mouse, bool(maze.faces_right)
    for step, draw in enumerate(generator.random(limit).tolist(), start=1):
        if (bounds := known.get((mouse, faces_right))) is None:
            bounds = known[mouse, faces_right] = yield Position(number, mouse, faces_right)
        down, right = _MOVES[bisect_right(bounds, draw)]
        faces_right = right > 0 if right else faces_right
        if (ahead := (mouse[0] + down, mouse[1] + right)) in free:
            mouse = ahead
        if mouse in (goal, maze.cheese):
            return step, mouse == goal
    return limit, False
