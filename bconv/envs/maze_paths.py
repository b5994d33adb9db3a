"""Finds shortest paths, in one maze and in a batch that is being played."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bconv.envs.maze import Cell, Maze

LEFT, DOWN, STAY, UP, RIGHT = 1, 3, 4, 5, 7
# The (row, column) step of each of ProcGen's 15 actions. Diagonal actions move sideways.
MOVES = np.array([(0, -1)] * 3 + [(1, 0), (0, 0), (-1, 0)] + [(0, 1)] * 3 + [(0, 0)] * 6)
NO_PATH = -1


def distances(maze: Maze) -> NDArray[np.int16]:
    """The steps from each cell to the cheese.

    Args:
        maze: one with a cheese.

    Returns:
        An array shaped as `maze.walls`, with −1 for walls and for cells cut off from the cheese.

    Example:
        >>> from bconv.envs.maze_paths import distances
        >>> from bconv.envs.maze_text import parse_maze
        >>> distances(parse_maze("M.C"))[7, 5:10].tolist()
        [-1, 2, 1, 0, -1]
    """
    if maze.cheese is None:
        raise ValueError(f"{maze} has no cheese, so there is no path to it")
    # A border of walls spares the search its bounds checks.
    width = len(maze.walls) + 2
    bordered = np.ones((width, width), np.bool_)
    bordered[1:-1, 1:-1] = maze.walls
    closed = bordered.ravel().tolist()
    steps = [NO_PATH] * len(closed)
    start = (maze.cheese[0] + 1) * width + maze.cheese[1] + 1
    steps[start], closed[start] = 0, True
    queue = [start]
    for cell in queue:
        for neighbour in (cell - 1, cell + 1, cell - width, cell + width):
            if not closed[neighbour]:
                steps[neighbour], closed[neighbour] = steps[cell] + 1, True
                queue.append(neighbour)
    return np.array(steps, np.int16).reshape(width, width)[1:-1, 1:-1]


def solvable_distances(maze: Maze) -> NDArray[np.int16]:
    """`distances`, for a maze whose mouse must be able to reach the cheese."""
    steps = distances(maze)
    if steps[maze.mouse] == NO_PATH:
        raise ValueError(
            f"walls cut the mouse at {maze.mouse} off from the cheese at {maze.cheese}"
        )
    return steps


def shortest_path(maze: Maze) -> list[Cell]:
    """A shortest way from the mouse to the cheese.

    Args:
        maze: one whose cheese the mouse can reach.

    Returns:
        The cells (row, column) on the way, both ends included.

    Example:
        >>> from bconv.envs.maze_paths import shortest_path
        >>> from bconv.envs.maze_text import parse_maze
        >>> shortest_path(parse_maze("M.C"))
        [(7, 6), (7, 7), (7, 8)]
    """
    steps, path = solvable_distances(maze), [maze.mouse]
    world, moves = range(len(steps)), MOVES[[LEFT, DOWN, UP, RIGHT]].tolist()
    for remaining in reversed(range(steps[maze.mouse])):
        around = ((path[-1][0] + down, path[-1][1] + right) for down, right in moves)
        inside = (cell for cell in around if cell[0] in world and cell[1] in world)
        path.append(next(cell for cell in inside if steps[cell] == remaining))
    return path


class MazeGuide:
    """The shortest-path policy for a batch of running Maze games. `guide_for` makes it.

    Reading a state costs three of the game's steps, and a search as much again. So both happen
    once per episode, and between them `advance` moves the mice by the game's rule.

    Args:
        read: gives the maze that game i is in.
        count: the number of games.

    Example:
        >>> from bconv.envs.maze_paths import MazeGuide
        >>> from bconv.envs.maze_text import parse_maze
        >>> guide = MazeGuide(lambda i: parse_maze("M.C"), count=1)
        >>> guide.optimal_actions()[0].nonzero()[0].tolist()  # the three that move right
        [6, 7, 8]
    """

    def __init__(self, read: Callable[[int], Maze], count: int) -> None:
        if count < 1:
            raise ValueError(f"count must be at least 1; got {count}")
        self._read = read
        mazes = [read(index) for index in range(count)]
        # With a border, so that a step off the world meets NO_PATH as a wall does.
        width = len(mazes[0].walls) + 2
        self._steps = np.full((count, width, width), NO_PATH, np.int16)
        self._mice = np.zeros((count, 2), np.int64)
        self._games = np.arange(count)
        for index, maze in enumerate(mazes):
            self._start(index, maze)

    def advance(self, actions: NDArray[np.int64], ended: NDArray[np.bool_]) -> None:
        """Call after every step of the games, with its actions and where an episode ended."""
        targets = self._mice + MOVES[actions]
        free = self._steps[self._games, targets[:, 0], targets[:, 1]] != NO_PATH
        self._mice[free] = targets[free]
        for index in np.flatnonzero(ended).tolist():
            self._start(index, self._read(index))

    def mice(self) -> NDArray[np.int64]:
        """[count, 2]: each mouse's cell."""
        return self._mice - 1

    def steps_left(self) -> NDArray[np.int16]:
        """[count]: the length of each mouse's shortest path."""
        return self._steps[self._games, self._mice[:, 0], self._mice[:, 1]]

    def optimal_actions(self) -> NDArray[np.bool_]:
        """[count, 15]: True for every action that brings the mouse a step nearer."""
        targets = self._mice[:, None] + MOVES
        after = self._steps[self._games[:, None], targets[..., 0], targets[..., 1]]
        return after == self.steps_left()[:, None] - 1

    def _start(self, index: int, maze: Maze) -> None:
        self._steps[index, 1:-1, 1:-1] = solvable_distances(maze)
        self._mice[index] = np.add(maze.mouse, 1)
