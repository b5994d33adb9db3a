"""Has ProcGen itself generate, draw and play mazes."""

import operator
from collections.abc import Iterable, Iterator

import numpy as np

from bconv.envs.games import Levels
from bconv.envs.maze import Maze
from bconv.envs.maze_paths import MOVES, MazeGuide, solvable_distances
from bconv.envs.maze_state import read_maze, write_maze
from bconv.envs.state import with_next_level
from bconv.envs.vector import GIVE_UP, Environments, Frames, make_environments

# Generating a level costs more than drawing it, and a batch of mazes is drawn again and again.
_CACHED_LEVELS = 128


class MazeGame:
    """One Maze game that can be set to any level or maze, at any time.

    Args:
        mode: "easy" or "hard".

    Example:
        >>> from bconv.envs.maze_engine import MazeGame
        >>> from bconv.envs.maze_paths import RIGHT
        >>> from bconv.envs.maze_text import parse_maze
        >>> game = MazeGame()
        >>> frame = game.start(parse_maze("MC"))
        >>> frame, reward, ended = game.step(RIGHT)
        >>> reward, ended
        (10.0, True)
    """

    def __init__(self, mode: str = "easy") -> None:
        self.mode = mode
        self._game = make_environments(Levels("maze", 0, 1, mode), count=1, seed=0)
        self._initial_state = self._game.states()[0]
        self._first_states: dict[int, bytes] = {}

    def level(self, seed: int) -> Maze:
        """The maze that ProcGen generates from `seed`. It ends the episode in progress."""
        return read_maze(self._first_state(seed))

    def start(self, maze: Maze, *, allow_unreachable: bool = False) -> Frames:
        """Begins an episode in `maze`, and gives its first frame, [64, 64, 3]."""
        if maze.cheese is not None and not allow_unreachable:
            solvable_distances(maze)
        self._game.restore([write_maze(self._first_state(maze.seed), maze)])
        return self._game.first_frames()[0]

    def step(self, action: int) -> tuple[Frames, float, bool]:
        """The frame, the reward, and whether the episode ended; if so, call `start` again."""
        if not 0 <= operator.index(action) < len(MOVES):
            raise ValueError(f"action must be 0 to {len(MOVES) - 1}; got {action}")
        frames, rewards, ended = self._game.step(np.array([action]))
        return frames[0], float(rewards[0]), bool(ended[0])

    def maze(self) -> Maze:
        """The position now."""
        return read_maze(self._game.states()[0])

    def _first_state(self, seed: int) -> bytes:
        """ProcGen generates a level only when an episode ends, so this ends one."""
        if seed not in self._first_states:
            level = Levels("maze", operator.index(seed), 1, self.mode)
            self._game.restore([with_next_level(self._initial_state, level.first)])
            self._game.step(np.array([GIVE_UP]))
            if len(self._first_states) == _CACHED_LEVELS:
                self._first_states.clear()
            self._first_states[seed] = self._game.states()[0]
        return self._first_states[seed]


def level_mazes(seeds: Iterable[int], mode: str = "easy") -> Iterator[Maze]:
    """ProcGen's own mazes.

    Args:
        seeds: the levels' seeds.
        mode: "easy" or "hard".

    Returns:
        An iterator with a :class:`~bconv.envs.maze.Maze` for each seed, generated as it is read.

    Example:
        >>> from bconv.envs.maze_engine import level_mazes
        >>> [(maze.seed, maze.walls.shape) for maze in level_mazes([7, 8])]
        [(7, (15, 15)), (8, (15, 15))]
    """
    return map(MazeGame(mode).level, seeds)


def render(mazes: Iterable[Maze], *, allow_unreachable: bool = False) -> Frames:
    """Draws mazes as an agent sees them.

    Args:
        mazes: N of them.
        allow_unreachable: draw a maze whose cheese is walled off, instead of refusing it.

    Returns:
        A uint8 array [N, 64, 64, 3].

    Example:
        >>> from bconv.envs.maze_engine import level_mazes, render
        >>> (maze,) = level_mazes([7])
        >>> render([maze, maze.edit(cheese=None)]).shape
        (2, 64, 64, 3)
    """
    if isinstance(mazes, Maze):
        raise TypeError("render takes a batch of mazes; for one, call render([maze])[0]")
    games: dict[str, MazeGame] = {}
    frames = []
    for maze in mazes:
        if maze.mode not in games:
            games[maze.mode] = MazeGame(maze.mode)
        frames.append(games[maze.mode].start(maze, allow_unreachable=allow_unreachable))
    return np.array(frames, np.uint8).reshape(-1, 64, 64, 3)


def guide_for(games: Environments) -> MazeGuide:
    """The shortest-path policy for a batch of Maze games, from where they stand now.

    Args:
        games: Maze games from `make_environments`.

    Returns:
        A :class:`~bconv.envs.maze_paths.MazeGuide`. Call its `advance` after every step.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.envs.maze_engine import guide_for
        >>> from bconv.envs.vector import make_environments
        >>> games = make_environments(Levels("maze"), count=4, seed=0)
        >>> guide = guide_for(games)
        >>> actions = guide.optimal_actions().argmax(1)
        >>> guide.advance(actions, games.step(actions).ended)
        >>> guide.steps_left().shape
        (4,)
    """
    return MazeGuide(lambda index: read_maze(games.states([index])[0]), len(games.states()))
