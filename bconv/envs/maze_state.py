"""Reads and writes the maze in ProcGen's state bytes.

The mouse comes after the part that all games share, and the grid stands at the end.
"""

import struct
from typing import NamedTuple

import numpy as np

from bconv.envs.maze import WORLD_SIDES, Maze
from bconv.envs.state import WORD, after_generators, level_seed, word

CHEESE, WALL, EMPTY = 2, 51, 100
_HEADER = struct.pack("<ii4s", 0, 4, b"maze")  # the format's version and the game's name
_END = b"\xfe\xca\xfe\xca"
# Byte offsets from `after_generators`.
_ENTITY_COUNT, _MOUSE, _FACES_RIGHT = 64, 68, 128
_AFTER_GRID = 3 * WORD  # the maze's side, the world's side and _END


class _Offsets(NamedTuple):
    """Where the parts of a state begin, in bytes, and the side of its grid."""

    game: int  # where the second generator ends
    grid: int
    side: int


def read_maze(state: bytes) -> Maze:
    """Reads the maze from a game's saved state.

    Args:
        state: one entry of ProcGen's `get_state()`.

    Returns:
        The :class:`~bconv.envs.maze.Maze` as it stands.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.envs.maze_state import read_maze
        >>> from bconv.envs.vector import make_environments
        >>> games = make_environments(Levels("maze", first=7, count=1), count=1, seed=0)
        >>> read_maze(games.states()[0]).seed
        7
    """
    at = _locate(state)
    # ProcGen counts rows from the bottom.
    grid = np.frombuffer(state, "<i4", at.side**2, at.grid).reshape(at.side, at.side)[::-1]
    x, y = struct.unpack_from("<ff", state, at.game + _MOUSE)
    cheeses = np.flatnonzero(grid == CHEESE)
    if len(cheeses) > 1:
        raise ValueError(f"the state holds {len(cheeses)} cheeses, and a Maze at most one")
    return Maze(
        walls=grid == WALL,
        mouse=(at.side - 1 - int(y), int(x)),
        cheese=divmod(int(cheeses[0]), at.side) if len(cheeses) else None,
        seed=level_seed(state),
        faces_right=bool(word(state, at.game + _FACES_RIGHT)),
    )


def write_maze(state: bytes, maze: Maze) -> bytes:
    """Writes a maze into a copy of a game's saved state.

    Args:
        state: one entry of ProcGen's `get_state()`. It lends its background and clock.
        maze: one of the same mode.

    Returns:
        The bytes for `set_state()`.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.envs.maze_state import read_maze, write_maze
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.envs.vector import make_environments
        >>> (state,) = make_environments(Levels("maze"), count=1, seed=0).states()
        >>> read_maze(write_maze(state, parse_maze("M.C"))) == parse_maze("M.C")
        True
    """
    at = _locate(state)
    if len(maze.walls) != at.side:
        raise ValueError(f"{maze} does not fit the state's world of {at.side}×{at.side}")
    grid = np.where(maze.walls, WALL, EMPTY).astype("<i4")
    if maze.cheese is not None:
        grid[maze.cheese] = CHEESE
    edited = bytearray(state)
    edited[at.grid : -_AFTER_GRID] = grid[::-1].tobytes()
    row, column = maze.mouse
    struct.pack_into("<ff", edited, at.game + _MOUSE, column + 0.5, at.side - row - 0.5)
    struct.pack_into("<i", edited, at.game + _FACES_RIGHT, bool(maze.faces_right))
    return bytes(edited)


def _locate(state: bytes) -> _Offsets:
    if not isinstance(state, bytes):
        raise TypeError(f"a state is the bytes of one game; got {type(state).__name__}")
    if not state.startswith(_HEADER):
        raise ValueError("these bytes are not a state of ProcGen's maze game")
    side = word(state, len(state) - 2 * WORD)
    if not state.endswith(_END) or side not in WORLD_SIDES.values():
        raise ValueError("the state is cut off, or its mode is neither easy nor hard")
    game = after_generators(state)
    grid = len(state) - _AFTER_GRID - WORD * side**2
    if (
        grid < game
        or state[grid - 3 * WORD : grid] != struct.pack("<iii", side, side, side**2)
        or word(state, game + _ENTITY_COUNT) != 1
    ):
        raise ValueError("the state is damaged, or comes from a ProcGen other than 0.10.7")
    return _Offsets(game, grid, side)
