"""Defines `Maze`, a position in ProcGen's Maze game, and that game's constants."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bconv.display import Displayed
from bconv.envs.games import LARGEST_SEED

Cell = tuple[int, int]

WORLD_SIDES = {"easy": 15, "hard": 25}
REWARD = 10.0
TIME_LIMIT = 500
_UNCHANGED: Any = object()


def world_side(mode: str) -> int:
    if mode not in WORLD_SIDES:
        raise ValueError(f"mode must be 'easy' or 'hard'; got {mode!r}")
    return WORLD_SIDES[mode]


@dataclass(frozen=True, eq=False, repr=False)
class Maze(Displayed):
    """A position in ProcGen's Maze game: the walls, the mouse and the cheese.

    It is immutable, and checked when made, so that ProcGen never sees a malformed one. A cell is
    (row, column) in the whole world, from the top left. `==` ignores `seed` and `faces_right`,
    which only change the picture.

    Args:
        walls: booleans, [15, 15] in easy mode or [25, 25] in hard mode.
        mouse: an open cell.
        cheese: another; or None, as probes need.
        seed: the level that lends its background.
        faces_right: the way that the mouse is turned.

    Example:
        >>> from bconv.envs.maze import Maze
        >>> maze = Maze(np.zeros((15, 15), bool), mouse=(14, 0), cheese=(0, 14))
        >>> maze.edit(cheese=(3, 4), add_walls=[(7, 7)])
        Maze(easy, size=15, mouse=(14, 0), cheese=(3, 4), seed=0)
    """

    walls: NDArray[np.bool_]
    mouse: Cell
    cheese: Cell | None
    seed: int = 0
    faces_right: bool = False

    def __post_init__(self) -> None:
        given = np.asarray(self.walls)
        if given.shape not in [(side, side) for side in WORLD_SIDES.values()]:
            raise ValueError(f"walls must be 15×15 (easy) or 25×25 (hard); got {given.shape}")
        walls = given.astype(np.bool_)
        if (walls != given).any():
            raise ValueError("walls must hold only True and False, or 1 and 0")
        walls.flags.writeable = False
        object.__setattr__(self, "walls", walls)
        object.__setattr__(self, "mouse", self._open_cell("the mouse", self.mouse))
        if self.cheese is not None:
            object.__setattr__(self, "cheese", self._open_cell("the cheese", self.cheese))
        if self.mouse == self.cheese:
            raise ValueError(f"the mouse and the cheese are both at {self.mouse}; move one")
        if not 0 <= operator.index(self.seed) < LARGEST_SEED:
            raise ValueError(f"seed must be 0 to {LARGEST_SEED - 1}; got {self.seed}")

    @property
    def mode(self) -> str:
        """The mode, "easy" or "hard", which the world's side decides."""
        return next(mode for mode, side in WORLD_SIDES.items() if side == len(self.walls))

    @property
    def size(self) -> int:
        """The side of the smallest square around the open cells."""
        return int(np.ptp(np.argwhere(~self.walls), axis=0).max()) + 1

    @property
    def layout(self) -> bytes:
        """A key that is equal for mazes with the same walls and cheese."""
        return np.packbits(self.walls).tobytes() + bytes(self.cheese or ())

    def open_cells(self) -> list[Cell]:
        """Every cell without a wall, row by row."""
        return [(row, column) for row, column in np.argwhere(~self.walls).tolist()]

    def edit(
        self,
        *,
        mouse: Cell = _UNCHANGED,
        cheese: Cell | None = _UNCHANGED,
        add_walls: Iterable[Cell] = (),
        remove_walls: Iterable[Cell] = (),
        faces_right: bool = _UNCHANGED,
    ) -> "Maze":
        """A copy with all the changes made at once. `cheese=None` takes the cheese away."""
        walls = self.walls.copy()
        added = {self._cell("a wall", cell) for cell in add_walls}
        removed = {self._cell("a wall", cell) for cell in remove_walls}
        if added & removed:
            raise ValueError(f"{min(added & removed)} is in both add_walls and remove_walls")
        for cell in added | removed:
            walls[cell] = cell in added
        return replace(
            self,
            walls=walls,
            mouse=self.mouse if mouse is _UNCHANGED else mouse,
            cheese=self.cheese if cheese is _UNCHANGED else cheese,
            faces_right=self.faces_right if faces_right is _UNCHANGED else faces_right,
        )

    def __eq__(self, other: object) -> bool:
        """Mazes are equal if their walls, mouse and cheese are."""
        return isinstance(other, Maze) and (self.layout, self.mouse) == (other.layout, other.mouse)

    def __hash__(self) -> int:
        return hash((self.layout, self.mouse))

    def __repr__(self) -> str:
        return (
            f"Maze({self.mode}, size={self.size}, mouse={self.mouse}, cheese={self.cheese}, "
            f"seed={self.seed})"
        )

    def _cell(self, name: str, cell: Cell) -> Cell:
        try:
            row, column = map(operator.index, cell)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} needs a cell (row, column) of two whole numbers; got {cell!r}"
            ) from None
        side = len(self.walls)
        if not (0 <= row < side and 0 <= column < side):
            raise ValueError(
                f"{name} at {(row, column)} is outside the world; rows and columns are 0 to "
                f"{side - 1}"
            )
        return row, column

    def _open_cell(self, name: str, cell: Cell) -> Cell:
        cell = self._cell(name, cell)
        if self.walls[cell]:
            raise ValueError(f"{name} at {cell} is inside a wall; move it or remove that wall")
        return cell
