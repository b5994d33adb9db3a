"""Reads and writes mazes as text: # is a wall, . an open cell, M the mouse and C the cheese."""

import json
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bconv.envs.maze import WORLD_SIDES, Cell, Maze, world_side

WALL, OPEN, MOUSE, CHEESE = SYMBOLS = ("#", ".", "M", "C")
_LEGEND = "write # for a wall, . for an open cell, M for the mouse and C for the cheese"
_SEPARATOR = re.compile(r"[,;\t|]")
# A Markdown fence, or Excel's note of its separator.
_WRAPPING = re.compile(r"^(```\w*|sep=.)", re.MULTILINE)


def format_maze(maze: Maze) -> str:
    """Writes a maze as the text that `parse_maze` reads.

    Args:
        maze: any maze.

    Returns:
        The whole world, with a line for each of its 15 or 25 rows.

    Example:
        >>> from bconv.envs.maze_text import format_maze, parse_maze
        >>> format_maze(parse_maze("M.C")).splitlines()[7]
        '######M.C######'
    """
    grid = np.where(maze.walls, WALL, OPEN)
    grid[maze.mouse] = MOUSE
    if maze.cheese is not None:
        grid[maze.cheese] = CHEESE
    return "".join("".join(row) + "\n" for row in grid)


def parse_maze(text: str, mode: str | None = None) -> Maze:
    """Reads a maze from text.

    Args:
        text: a grid of # for a wall, . for an open cell, M for the mouse and C for the cheese.
        mode: "easy" or "hard". By default, the world is the smallest that holds the grid.

    Returns:
        A :class:`~bconv.envs.maze.Maze`. A grid smaller than the world is centred in it, as
        ProcGen's own mazes are.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> parse_maze("M.C")
        Maze(easy, size=3, mouse=(7, 6), cheese=(7, 8), seed=0)
    """
    world = _centre(_read_grid(text), mode)
    mice, cheeses = (_find(world, symbol) for symbol in (MOUSE, CHEESE))
    if len(mice) != 1:
        raise ValueError(f"a maze needs exactly one mouse (M); found {len(mice)}")
    if len(cheeses) > 1:
        raise ValueError(f"a maze holds at most one cheese (C); found {len(cheeses)}")
    return Maze(world == WALL, mice[0], cheeses[0] if cheeses else None)


def load_maze(path: str | os.PathLike[str], mode: str | None = None) -> Maze:
    """Reads a maze from a text file.

    Args:
        path: a file in UTF-8 or UTF-16, with a grid as for :func:`parse_maze`.
        mode: "easy" or "hard". By default, the world is the smallest that holds the grid.

    Returns:
        A :class:`~bconv.envs.maze.Maze`.

    Example:
        >>> from bconv.envs.maze_text import load_maze
        >>> np.savetxt("maze.txt", ["C..", "##.", "M.."], fmt="%s")
        >>> load_maze("maze.txt")
        Maze(easy, size=3, mouse=(8, 6), cheese=(6, 6), seed=0)
    """
    data = Path(path).read_bytes()
    try:
        return parse_maze(data.decode(json.detect_encoding(data), errors="replace"), mode)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _find(world: NDArray[np.str_], symbol: str) -> list[Cell]:
    return [(row, column) for row, column in np.argwhere(world == symbol).tolist()]


def _split(line: str) -> list[str]:
    """One entry per cell, "" for a blank one."""
    if not _SEPARATOR.search(line):
        return [symbol.strip() for symbol in line.replace('"', "")]
    fields = (field.strip().strip('"') for field in _SEPARATOR.split(line))
    return [symbol.strip() for field in fields for symbol in field or " "]


def _read_grid(text: str) -> NDArray[np.str_]:
    lines = enumerate(_WRAPPING.sub("", text).splitlines(), start=1)
    rows = {number: cells for number, line in lines if any(cells := _split(line))}
    if not rows:
        raise ValueError(f"the grid is empty; {_LEGEND}")
    for number, cells in rows.items():
        for symbol in cells:
            if symbol and symbol.upper() not in SYMBOLS:
                raise ValueError(f"line {number} holds {symbol!r}; {_LEGEND}")
    # A column that is blank in every row is an indent or spacing. Any other blank could mean an
    # open cell or a slip, so it is refused.
    columns = sorted({i for cells in rows.values() for i, symbol in enumerate(cells) if symbol})
    for number, cells in rows.items():
        filled = sum(map(bool, cells))
        if filled < len(columns):
            raise ValueError(
                f"line {number} fills {filled} of the grid's {len(columns)} columns; make the "
                f"rows equally long and aligned, and {_LEGEND}"
            )
    return np.array([[cells[i].upper() for i in columns] for cells in rows.values()])


def _centre(grid: NDArray[np.str_], mode: str | None) -> NDArray[np.str_]:
    sides = WORLD_SIDES.values() if mode is None else [world_side(mode)]
    # The world's edge is a wall already, so a drawn outer wall need not fit.
    inside = grid[1:-1, 1:-1]
    walled = (grid != WALL).sum() == (inside != WALL).sum()
    for side in sides:
        for part in (grid, inside) if walled else (grid,):
            if max(part.shape) <= side:
                spare = [side - length for length in part.shape]
                margins = [(n // 2, n - n // 2) for n in spare]
                return np.pad(part, margins, constant_values=WALL)
    raise ValueError(
        f"a grid of {grid.shape[0]}×{grid.shape[1]} does not fit: the easy world is 15×15 and "
        "the hard one 25×25"
    )
