"""Scores an agent on held-out levels, beside the random policy."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from tqdm import tqdm

from bconv.envs.games import GYMNASIUM, MOST_EPISODES, Levels, installed_engine
from bconv.envs.gymnasium import TEST_SEEDS, GymnasiumEnv
from bconv.envs.maze import Maze
from bconv.envs.maze_engine import Frames
from bconv.envs.vector import NoGameStateError
from bconv.evaluate.any_agent import check_fit
from bconv.evaluate.episodes import (
    Episode,
    Watcher,
    play_levels,
    play_mazes,
    unwatched,
)
from bconv.evaluate.held_out import TooManyLevelsError, unseen_layouts, unseen_range, unseen_seeds
from bconv.evaluate.policy import Policy
from bconv.evaluate.scores import Comparison, Evaluation, Score
from bconv.evaluate.walks import walk_randomly
from bconv.limits import check_size

SEEDS, LAYOUTS, GIVEN = "unseen_seeds", "unseen_layouts", "given_mazes"


def evaluate(
    policy: Policy,
    trained_on: Sequence[Levels],
    count: int = 1000,
    *,
    game: str = "maze",
    mode: str = "easy",
    size: int | None = None,
    watch: Watcher = unwatched,
    progress: bool = False,
) -> Evaluation:
    """Scores a policy on ProcGen levels that it was not trained on, beside the random policy.

    Args:
        policy: who plays.
        trained_on: the levels to leave out.
        count: the unseen seeds to play. In Maze, as many unseen layouts are played too.
        game: one of ProcGen's 16.
        mode: "easy" or "hard".
        size: play only mazes of this side.
        watch: as for :func:`play_mazes`.
        progress: show a bar.

    Returns:
        An :class:`Evaluation` with the set "unseen_seeds", and in Maze "unseen_layouts".

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.evaluate import Policy, evaluate
        >>> found = evaluate(Policy(None), [Levels("maze", count=10)], count=2, size=5)
        >>> found.sets["unseen_layouts"].agent.episodes
        2
    """
    check_size("count", count, MOST_EPISODES)
    if size is not None and game != "maze":
        raise ValueError(f"only mazes have a size; got game {game!r}")
    free = unseen_range(trained_on, game, mode)
    notes: list[str] = []
    mazes = _maze_sets(trained_on, count, mode, size, progress, notes) if game == "maze" else None
    if mazes:
        sets = _compare_in_mazes(policy, mazes, watch, progress)
    else:
        sets = {SEEDS: _compare_on_levels(policy, free, count, watch, progress)}
        if sets[SEEDS].agent.success is None:
            notes.append(f"Only returns and steps are reported. For more: {NoGameStateError()}.")
    seed, greedy, engine = policy.seed, policy.greedy, installed_engine()
    return Evaluation(game, mode, seed, greedy, trained_on, free.first, sets, notes, engine)


def evaluate_env(
    policy: Policy,
    env: str | Callable[[], Any],
    count: int = 1000,
    *,
    watch: Watcher = unwatched,
    progress: bool = False,
) -> Evaluation:
    """Scores a policy in a Gymnasium environment, from seeds that no training uses.

    Gymnasium defines no success, so only returns and steps are scored.

    Args:
        policy: who plays.
        env: an ID, or a function that makes the environment, as in `train`. Its episodes must end.
        count: the number of episodes.
        watch: as for :func:`play_mazes`.
        progress: show a bar.

    Returns:
        An :class:`Evaluation` with the one set "unseen_seeds".

    Example:
        >>> from bconv.evaluate import Policy, evaluate_env
        >>> env = "minigrid:MiniGrid-Empty-5x5-v0"  # needs the package minigrid
        >>> found = evaluate_env(Policy(None), env, count=2)
        >>> found.sets["unseen_seeds"].agent.mean_return.count
        2
    """
    check_size("count", count, MOST_EPISODES)
    source = GymnasiumEnv(env)
    if isinstance(policy.agent, nn.Module):
        check_fit(policy.agent, source.spaces)
    sets = {SEEDS: _compare_on_levels(policy, source, count, watch, progress)}
    seed, first = policy.seed, TEST_SEEDS.start
    return Evaluation(source.name, None, seed, policy.greedy, (), first, sets, engine=GYMNASIUM)


def evaluate_mazes(
    policy: Policy,
    mazes: Sequence[Maze],
    repeats: int = 1,
    *,
    watch: Watcher = unwatched,
    progress: bool = False,
) -> Evaluation:
    """Scores a policy in the given mazes, beside the random policy.

    Args:
        policy: who plays.
        mazes: all easy or all hard, each with a cheese that the mouse can reach.
        repeats: the episodes in each maze.
        watch: as for :func:`play_mazes`.
        progress: show a bar.

    Returns:
        An :class:`Evaluation` with the one set "given_mazes".

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, evaluate_mazes
        >>> found = evaluate_mazes(Policy(None), [parse_maze("M.C")], repeats=4)
        >>> f"{found.sets['given_mazes'].agent.success:.0%}"
        '100% [51%, 100%]'
    """
    check_size("repeats × mazes", repeats * len(mazes), MOST_EPISODES)
    sets = _compare_in_mazes(policy, {GIVEN: list(mazes) * repeats}, watch, progress)
    mode, engine = mazes[0].mode, installed_engine()
    return Evaluation("maze", mode, policy.seed, policy.greedy, (), None, sets, engine=engine)


def _maze_sets(
    trained_on: Sequence[Levels],
    count: int,
    mode: str,
    size: int | None,
    progress: bool,
    notes: list[str],
) -> dict[str, list[Maze]] | None:
    """The held-out mazes, or None if the engine cannot show any. Shortfalls go into `notes`."""
    try:
        sets = {SEEDS: unseen_seeds(trained_on, count, mode, size)}
    except NoGameStateError:
        if size is not None:
            raise
        return None
    try:
        sets[LAYOUTS] = unseen_layouts(trained_on, count, mode, size, progress)
    except TooManyLevelsError as error:
        notes.append(f"Unseen layouts are left out: {error}.")
    for name, mazes in sets.items():
        if len(mazes) < count:
            notes.append(f"Found {len(mazes):,} {name.replace('_', ' ')}, not {count:,}.")
    return {name: mazes for name, mazes in sets.items() if mazes}


def _compare_on_levels(
    policy: Policy, levels: Levels | GymnasiumEnv, count: int, watch: Watcher, progress: bool
) -> Comparison:
    with _counting(watch, count, progress) as watcher:
        played = play_levels(policy, levels, count, watcher)
    baseline = play_levels(Policy(None, policy.seed), levels, count)
    return Comparison(Score.of(played), Score.of(baseline))


def _compare_in_mazes(
    policy: Policy, sets: Mapping[str, Sequence[Maze]], watch: Watcher, progress: bool
) -> dict[str, Comparison]:
    # A level in both sets is played once. A maze given twice has no seed of its own to tell by.
    keys = {
        name: [place if name == GIVEN else maze.seed for place, maze in enumerate(mazes)]
        for name, mazes in sets.items()
    }
    distinct = {
        key: maze for name in sets for key, maze in zip(keys[name], sets[name], strict=True)
    }
    mazes = list(distinct.values())
    with _counting(watch, len(mazes), progress) as watcher:
        played = dict(zip(distinct, play_mazes(policy, mazes, watcher), strict=True))
    baseline = dict(zip(distinct, walk_randomly(mazes, policy.seed), strict=True))

    def compare(chosen: Sequence[int]) -> Comparison:
        episodes: list[Episode] = [played[key] for key in chosen]
        shortest = statistics.fmean(episode.shortest or 0 for episode in episodes)
        return Comparison(Score.of(episodes), Score.of([baseline[key] for key in chosen]), shortest)

    def with_sizes(chosen: Sequence[int]) -> Comparison:
        groups: dict[int, list[int]] = {}
        for key in chosen:
            groups.setdefault(distinct[key].size, []).append(key)
        return replace(compare(chosen), by_size={s: compare(groups[s]) for s in sorted(groups)})

    return {name: with_sizes(chosen) for name, chosen in keys.items()}


@contextmanager
def _counting(watch: Watcher, total: int, progress: bool) -> Iterator[Watcher]:
    with tqdm(
        desc="playing", total=total, unit="episode", leave=False, disable=not progress
    ) as bar:

        def watcher(episode: int, frame: Frames | None) -> None:
            watch(episode, frame)
            if frame is None:
                bar.update()

        yield watcher
