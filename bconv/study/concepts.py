"""Labels Maze frames with concepts, for probes. Mazes with the same walls form a group."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from bconv.envs.maze import Cell, Maze
from bconv.envs.maze_engine import render
from bconv.envs.maze_paths import DOWN, LEFT, MOVES, RIGHT, UP, shortest_path
from bconv.study.examples import Examples
from bconv.study.maze_sets import as_mazes
from bconv.study.study_plan import StudyPlan

PUBLISHED_CELL = StudyPlan.cell
CHEESE, CHEESE_PLACE = "cheese here, or none", "cheese here, or elsewhere"
MOUSE_PLACE, NEXT_MOVE = "mouse here, or elsewhere", "next best move"
MOVE_ACTIONS = {"left": LEFT, "right": RIGHT, "up": UP, "down": DOWN}
_STEPS = {name: tuple(MOVES[action].tolist()) for name, action in MOVE_ACTIONS.items()}


def maze_examples(mazes: Iterable[Maze], **labels: Callable[[Maze], object]) -> Examples:
    """Labels one frame of each maze with concepts of your own.

    Args:
        mazes: those with the same walls form a group.
        **labels: for each concept, a function from a maze to its class.

    Returns:
        :class:`Examples` with frames [len(mazes), 64, 64, 3].

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> source = study.MazeSource([Levels("maze")], "easy")
        >>> mazes = source.full_size(8, part=1)
        >>> twins = [each for maze in mazes for each in (maze, maze.edit(cheese=None))]
        >>> study.maze_examples(twins, empty=lambda maze: maze.cheese is None).frames.shape
        (16, 64, 64, 3)
    """
    mazes = as_mazes("mazes", mazes)
    values = {name: np.array([label(maze) for maze in mazes]) for name, label in labels.items()}
    groups = np.array([np.packbits(maze.walls).tobytes().hex() for maze in mazes])
    return Examples(render(mazes, allow_unreachable=True), values, groups)


def cheese_examples(
    mazes: Iterable[Maze], cell: Cell = PUBLISHED_CELL, elsewhere: bool = False, seed: int = 0
) -> Examples:
    """Examples for the published probe: each maze with its cheese at `cell`, and again without.

    Args:
        mazes: those in which `cell` is a wall are left out.
        cell: its row and column.
        elsewhere: in the second frame, move the cheese instead of removing it.
        seed: for the mouse's cell, and the cheese's other one.

    Returns:
        :class:`Examples` with one concept, and two frames [64, 64, 3] for each maze.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> source = study.MazeSource([Levels("maze")], "easy")
        >>> mazes = source.full_size(8, part=1)
        >>> list(study.cheese_examples(mazes).labels)
        ['cheese here, or none']
    """
    twins = []
    for maze, (mouse, other) in _with_spare_cells(mazes, cell, seed):
        places = cell, other if elsewhere else None
        twins += [maze.edit(mouse=mouse, cheese=place) for place in places]
    name = CHEESE_PLACE if elsewhere else CHEESE
    return maze_examples(twins, **{name: lambda maze: maze.cheese == tuple(cell)})


def mouse_examples(mazes: Iterable[Maze], cell: Cell = PUBLISHED_CELL, seed: int = 0) -> Examples:
    """Examples of the mouse's place: each maze with its mouse at `cell`, and again elsewhere.

    Args:
        mazes: those in which `cell` is a wall are left out.
        cell: its row and column.
        seed: for the cheese's cell, and the mouse's other one.

    Returns:
        :class:`Examples` with one concept, and two frames [64, 64, 3] for each maze.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> source = study.MazeSource([Levels("maze")], "easy")
        >>> mazes = source.full_size(8, part=1)
        >>> study.mouse_examples(mazes, cell=(4, 6)).frames.shape
        (16, 64, 64, 3)
    """
    twins = []
    for maze, (cheese, other) in _with_spare_cells(mazes, cell, seed):
        twins += [maze.edit(mouse=place, cheese=cheese) for place in (cell, other)]
    return maze_examples(twins, **{MOUSE_PLACE: lambda maze: maze.mouse == tuple(cell)})


def movement_examples(mazes: Iterable[Maze], seed: int = 0) -> Examples:
    """Examples of the mouse's adjacent walls and its best move, at two random cells of each maze.

    Args:
        mazes: enough of them that each move occurs in each part: a few dozen.
        seed: for those cells.

    Returns:
        :class:`Examples` with five concepts, and frames [2 · len(mazes), 64, 64, 3].

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> source = study.MazeSource([Levels("maze")], "easy")
        >>> mazes = source.full_size(40, part=1)
        >>> list(study.movement_examples(mazes).labels)
        ['wall left', 'wall right', 'wall up', 'wall down', 'next best move']
    """
    random = np.random.default_rng(seed)
    mazes = as_mazes("mazes", mazes)
    moved = [
        maze.edit(mouse=mouse) for maze in mazes for mouse in _two_cells(maze, maze.cheese, random)
    ]
    walls = {f"wall {name}": _wall_label(step) for name, step in _STEPS.items()}
    return maze_examples(moved, **walls, **{NEXT_MOVE: best_move})


def best_move(maze: Maze) -> str:
    step = tuple(np.subtract(shortest_path(maze)[1], maze.mouse))
    return next(name for name, each in _STEPS.items() if each == step)


def _wall_label(step: Sequence[int]) -> Callable[[Maze], bool]:
    def label(maze: Maze) -> bool:
        bordered = np.pad(maze.walls, 1, constant_values=True)
        return bool(bordered[maze.mouse[0] + step[0] + 1, maze.mouse[1] + step[1] + 1])

    return label


def _two_cells(maze: Maze, taken: Cell | None, random: np.random.Generator) -> list[Cell]:
    free = [cell for cell in maze.open_cells() if cell != taken]
    return [free[place] for place in random.permutation(len(free))[:2]]


def _with_spare_cells(
    mazes: Iterable[Maze], cell: Cell, seed: int
) -> list[tuple[Maze, list[Cell]]]:
    """The mazes in which `cell` is open, each with two other open cells."""
    mazes = as_mazes("mazes", mazes)
    random, cell = np.random.default_rng(seed), (cell[0], cell[1])
    usable = [maze for maze in mazes if cell in (free := maze.open_cells()) and len(free) > 2]
    if not usable:
        raise ValueError(
            f"cell {cell} is open in none of the {len(mazes)} mazes, so the concept would have "
            "one class only; cells with an even row and column are open in every full-size maze"
        )
    return [(maze, _two_cells(maze, cell, random)) for maze in usable]
