"""Finds levels that an agent has not been trained on.

Different seeds often give the same small maze, so new seeds alone do not make new mazes.
"""

import contextlib
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from tqdm import tqdm

from bconv.envs.games import FIRST_TEST_SEED, LARGEST_SEED, MOST_EPISODES, Levels
from bconv.envs.maze import Maze, world_side
from bconv.envs.maze_engine import level_mazes
from bconv.limits import check_size
from bconv.storage import FileFormat, cache_folder

# Listing more training levels than this would take many minutes.
MOST_LISTED = 1_000_000
# A small size runs out of new layouts; the search ends after this many seeds without one.
PATIENCE = 5_000
# Copies of the cache files for the default levels and those of the shipped agent.
SHIPPED_LAYOUTS = Path(__file__).parent
_FORMAT = FileFormat("bconv-layouts", version=2, noun="list of layouts")


def unseen_range(trained_on: Iterable[Levels], game: str, mode: str) -> Levels:
    """The widest run of seeds outside training, from FIRST_TEST_SEED on if that is left free."""
    gaps, start = [], 0
    for first, count in sorted((t.first, t.count) for t in trained_on if t.game == game):
        gaps.append(range(start, first))
        start = max(start, first + count)
    gaps.append(range(start, LARGEST_SEED))
    gap = max(gaps, key=len)
    if not gap:
        raise ValueError(f"the agent was trained on every seed of {game}, so none is unseen")
    if FIRST_TEST_SEED in gap[: -len(gap) // 4]:
        gap = range(FIRST_TEST_SEED, gap.stop)
    return Levels(game, gap.start, len(gap), mode)


def unseen_seeds(
    trained_on: Sequence[Levels], count: int, mode: str = "easy", size: int | None = None
) -> list[Maze]:
    """The mazes of the first seeds outside training. Some repeat a layout from training.

    Args:
        trained_on: the levels to leave out.
        count: the number of mazes.
        mode: "easy" or "hard".
        size: take only mazes of this side, an odd number.

    Returns:
        A list of :class:`~bconv.envs.maze.Maze`.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.evaluate import unseen_seeds
        >>> [maze.seed for maze in unseen_seeds([Levels("maze")], 2)]
        [1000000000, 1000000001]
    """
    check_size("count", count, MOST_EPISODES, least=0)
    return list(islice(_candidates(trained_on, mode, size, seen=None), count))


def unseen_layouts(
    trained_on: Sequence[Levels],
    count: int,
    mode: str = "easy",
    size: int | None = None,
    progress: bool = False,
) -> list[Maze]:
    """Mazes whose layouts, the walls and the cheese, differ from each other and from training's.

    Args:
        trained_on: the levels whose layouts to leave out, 1,000,000 at most.
        count: the number of mazes.
        mode: "easy" or "hard".
        size: take only mazes of this side, an odd number.
        progress: show a bar while the training levels are listed, which happens once.

    Returns:
        A list of :class:`~bconv.envs.maze.Maze`. It is shorter than `count` where a small size runs
        out of layouts.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.evaluate import unseen_layouts
        >>> [maze.size for maze in unseen_layouts([Levels("maze")], 2, size=15)]
        [15, 15]
    """
    # The small sizes run out of layouts, so there any count asks for them all.
    check_size("count", count, sys.maxsize if size in (3, 5, 7) else MOST_EPISODES, least=0)
    listed = {levels for levels in trained_on if (levels.game, levels.mode) == ("maze", mode)}
    if (total := sum(levels.count for levels in listed)) > MOST_LISTED:
        raise TooManyLevelsError(
            f"{total:,} training levels are too many to list the layouts of; "
            f"the most is {MOST_LISTED:,}"
        )
    seen = {layout for levels in listed for layout in layouts_of(levels, progress)}
    return list(islice(_candidates(trained_on, mode, size, seen), count))


class TooManyLevelsError(ValueError):
    """The training levels are too many to list their layouts."""


def layout_key(maze: Maze) -> int:
    """A hash of the layout. A collision may skip a new maze, but never admits a seen one."""
    return zlib.crc32(maze.layout) >> 1  # fits int32


def layouts_of(levels: Levels, progress: bool = False) -> set[int]:
    """The levels' layout keys. They are cached, since 100,000 levels take up to a minute."""
    # RuntimeError: there is no home folder.
    harmless = contextlib.suppress(OSError, ValueError, KeyError, RuntimeError)
    name = f"layouts-{levels.mode}-{levels.first}-{levels.count}.safetensors"
    with harmless:
        folder = SHIPPED_LAYOUTS if (SHIPPED_LAYOUTS / name).exists() else cache_folder()
        return set(_FORMAT.load(folder / name)[0]["keys"].tolist())
    seeds = range(levels.first, levels.first + levels.count)
    bar = tqdm(seeds, "listing the training mazes, once", leave=False, disable=not progress)
    keys = set(map(layout_key, level_mazes(bar, levels.mode)))
    with harmless:
        cache_folder().mkdir(parents=True, exist_ok=True)
        stored = torch.tensor(sorted(keys), dtype=torch.int32)
        _FORMAT.save(cache_folder() / name, {"keys": stored}, {})
    return keys


def _candidates(
    trained_on: Sequence[Levels], mode: str, size: int | None, seen: set[int] | None
) -> Iterator[Maze]:
    """Yields the mazes of unseen seeds. With `seen`, it yields only new layouts and adds them."""
    if size is not None and size not in range(3, world_side(mode) + 1, 2):
        raise ValueError(
            f"size must be odd, from 3 to {world_side(mode)} in {mode} mode; got {size}"
        )
    free = unseen_range(trained_on, "maze", mode)
    last_found = free.first
    for maze in level_mazes(range(free.first, free.first + free.count), mode):
        if size in (None, maze.size) and (seen is None or layout_key(maze) not in seen):
            if seen is not None:
                seen.add(layout_key(maze))
            last_found = maze.seed
            yield maze
        elif maze.seed - last_found > PATIENCE:
            return
