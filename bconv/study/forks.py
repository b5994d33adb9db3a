"""Makes pairs of frames that differ only in where the cheese lies, and so in the best move."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bconv.envs.maze import Cell, Maze
from bconv.envs.maze_engine import render
from bconv.envs.maze_paths import MOVES, NO_PATH, distances, shortest_path
from bconv.study.concepts import MOVE_ACTIONS, best_move
from bconv.study.layers import maze_logits
from bconv.study.maze_sets import as_mazes

# Neither the goal nor the cheese lies within this many steps of the way to the other.
DETOUR = 2


def choose_goal(maze: Maze, random: np.random.Generator) -> Cell | None:
    """A cell on another branch than the cheese, if there is one."""
    from_cheese = distances(maze)  # which refuses a maze without cheese
    assert maze.cheese is not None
    from_mouse = distances(maze.edit(mouse=maze.cheese, cheese=maze.mouse))
    apart = from_cheese - np.abs(from_mouse - from_cheese[maze.mouse]) >= 2 * DETOUR
    cells = np.argwhere(apart & (from_mouse != NO_PATH)).tolist()
    return tuple(cells[random.integers(len(cells))]) if cells else None


def with_goals(mazes: Iterable[Maze], seed: int) -> list[tuple[Maze, Cell]]:
    """The mazes that have a fork, each with a cell on its other branch."""
    random, mazes = np.random.default_rng(seed), as_mazes("mazes", mazes)
    pairs = [(maze, goal) for maze in mazes if (goal := choose_goal(maze, random))]
    if not pairs:
        raise ValueError(f"none of the {len(mazes)} mazes has a fork; use larger ones")
    return pairs


@dataclass(frozen=True, eq=False)
class Forks:
    """Mazes, and their twins with a decoy: the cheese on another branch.

    In both, the mouse stands where the ways to the two part. `Forks.of` makes them.

    Attributes:
        mazes: with the real cheese.
        decoys: with the decoy.
        frames: uint8 [N, 64, 64, 3], of the mazes.
        decoy_frames: those of the decoys.
        moves: [N]: the best move towards the cheese, as 0 to 3 for left, right, up and down.
        weights: [N, 15]: times the logits, they give the logit difference.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.study.forks import Forks
        >>> forks = Forks.of([parse_maze("C..M...")])
        >>> forks.moves.tolist(), forks.difference(bconv.Bimpala(3, 4, 8)(forks.frames)).shape
        ([0], torch.Size([1]))
    """

    mazes: Sequence[Maze]
    decoys: Sequence[Maze]
    frames: Tensor
    decoy_frames: Tensor
    moves: Tensor
    weights: Tensor

    @staticmethod
    def of(mazes: Iterable[Maze], seed: int = 0, device: torch.device | str = "cpu") -> "Forks":
        """Gives each maze a decoy.

        Args:
            mazes: each with a cheese. Those without a fork are left out.
            seed: for the decoys' cells.
            device: where the frames go.

        Returns:
            The `Forks`, which can be sliced.
        """
        twins = [(maze, maze.edit(cheese=goal)) for maze, goal in with_goals(mazes, seed)]
        real, decoys = zip(*(_at_fork(*pair) for pair in twins), strict=True)
        moves = [[list(MOVE_ACTIONS).index(best_move(m)) for m in each] for each in (real, decoys)]
        # Several actions make the same move.
        same = (MOVES[list(MOVE_ACTIONS.values()), None] == MOVES).all(2)
        means = same / same.sum(1, keepdims=True)
        frames, decoy_frames, best = (
            torch.as_tensor(each, device=device)
            for each in (render(real), render(decoys), moves[0])
        )
        weights = torch.from_numpy(means[moves[0]] - means[moves[1]])
        return Forks(real, decoys, frames, decoy_frames, best, weights)

    def __len__(self) -> int:
        return len(self.mazes)

    def __getitem__(self, rows: slice) -> "Forks":
        return Forks(**{name: values[rows] for name, values in vars(self).items()})

    def difference(self, outputs: object) -> Tensor:
        """The mean logit of the move towards the cheese, less that towards the decoy.

        Args:
            outputs: the agent's logits [N, 15] and values, on `frames` or on `decoy_frames`.

        Returns:
            A tensor [N]. This method can be the metric of :func:`bconv.attribute`.
        """
        logits = maze_logits(outputs)
        return (logits * self.weights.to(logits)).sum(1)


def _at_fork(maze: Maze, decoy: Maze) -> tuple[Maze, Maze]:
    shared = [a for a, b in zip(shortest_path(maze), shortest_path(decoy), strict=False) if a == b]
    return maze.edit(mouse=shared[-1]), decoy.edit(mouse=shared[-1])
