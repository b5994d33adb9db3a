"""Plays whole episodes. Which ones count is fixed beforehand, and each is played to its end.

Keeping the first N that finish would favour short episodes, which in Maze are the successes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bconv.envs.games import MOST_EPISODES, Levels
from bconv.envs.gymnasium import TEST_SEEDS, GymnasiumEnv, GymnasiumGames
from bconv.envs.maze import Maze
from bconv.envs.maze_engine import Frames, MazeGame
from bconv.envs.maze_paths import solvable_distances
from bconv.envs.state import completed_level
from bconv.envs.vector import Environments, NoGameStateError, make_environments
from bconv.evaluate.policy import Policy
from bconv.limits import check_size

BATCH = 64
# Called with an episode's number and each frame it acts on, and with None at its end.
Watcher = Callable[[int, Frames | None], None]


@dataclass(frozen=True)
class Episode:
    """The outcome of one episode.

    Attributes:
        steps: the actions taken.
        reward: the sum of the rewards.
        solved: whether the level was completed; None where the engine does not say.
        shortest: the steps that a maze needs; None in other games.
        overflowed: whether an edited agent's logits were not finite.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import walk_randomly
        >>> walk_randomly([parse_maze("M.C")])
        [Episode(steps=..., reward=10.0, solved=True, shortest=2, overflowed=False)]
    """

    steps: int
    reward: float
    solved: bool | None
    shortest: int | None = None
    overflowed: bool = False


def unwatched(episode: int, frame: Frames | None) -> None:
    """The default `Watcher`, which does nothing."""


def play_mazes(
    policy: Policy, mazes: Sequence[Maze], watch: Watcher = unwatched, batch: int = BATCH
) -> list[Episode]:
    """Plays one episode in each maze, in the real engine.

    Args:
        policy: who plays.
        mazes: all easy or all hard, each with a cheese that the mouse can reach.
        watch: is called with an episode's number and each frame that it acts on, and with None at
            its end.
        batch: the episodes that run side by side.

    Returns:
        An :class:`Episode` for each maze, in their order.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, play_mazes
        >>> (episode,) = play_mazes(Policy(None), [parse_maze("M.C")])
        >>> episode.solved, episode.shortest
        (True, 2)
    """
    shortest = shortest_lengths(mazes)
    episodes: dict[int, Episode] = {}
    idle = [MazeGame(mazes[0].mode) for _ in range(min(_checked(batch), len(mazes)))]
    running: list[_Running] = []
    while len(episodes) < len(mazes):
        while idle and (number := len(episodes) + len(running)) < len(mazes):
            game = idle.pop()
            running.append(
                _Running(number, game, game.start(mazes[number]), policy.generator(number))
            )
        actions = policy.act(np.stack([r.frame for r in running]), [r.generator for r in running])
        for run, action in zip(running, actions.tolist(), strict=True):
            watch(run.number, run.frame)
            run.frame, reward, ended = run.game.step(action)
            run.steps += 1
            if ended:
                episodes[run.number] = Episode(run.steps, reward, reward > 0, shortest[run.number])
                idle.append(run.game)
                watch(run.number, None)
        running = [run for run in running if run.number not in episodes]
    return [episodes[number] for number in range(len(mazes))]


def play_levels(
    policy: Policy,
    levels: Levels | GymnasiumEnv,
    count: int,
    watch: Watcher = unwatched,
    batch: int = BATCH,
) -> list[Episode]:
    """Plays episodes of any game, on levels that the policy's seed alone draws.

    Args:
        policy: who plays.
        levels: ProcGen's levels to draw from; or a Gymnasium environment, which is reset with seeds
            that no training uses.
        count: the number of episodes.
        watch: as for :func:`play_mazes`.
        batch: the episodes that run side by side.

    Returns:
        A list with an :class:`Episode` for each.

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.evaluate import Policy, play_levels
        >>> len(play_levels(Policy(None), Levels("starpilot"), count=2))
        2
    """
    check_size("count", count, MOST_EPISODES)
    width = min(_checked(batch), count)
    games: Environments
    if isinstance(levels, GymnasiumEnv):
        games = levels.batch(width, policy.seed, TEST_SEEDS)
        policy = replace(policy, actions=levels.spaces.actions)
    else:
        games = make_environments(levels, width, policy.seed)
    frames, episodes = games.first_frames(), {}
    # Game i plays the episodes i, i + width, ..., and then idles.
    numbers = np.arange(width)
    generators = [policy.generator(number) for number in range(width)]
    steps, rewards, actions = np.zeros(width, int), np.zeros(width), np.zeros(width, np.int64)
    while len(active := np.flatnonzero(numbers < count)):
        actions[active] = policy.act(frames[active], [generators[i] for i in active])
        for i in active:
            watch(int(numbers[i]), frames[i])
        frames, gained, ended = games.step(actions)
        check_rewards(gained)
        steps += 1
        rewards += gained
        for i in active[ended[active]].tolist():
            episodes[numbers[i]] = Episode(int(steps[i]), float(rewards[i]), _completed(games, i))
            watch(int(numbers[i]), None)
            numbers[i] += width
            steps[i], rewards[i], generators[i] = 0, 0, policy.generator(numbers[i])
    return [episodes[number] for number in range(count)]


@dataclass
class _Running:
    number: int
    game: MazeGame
    frame: Frames
    generator: np.random.Generator
    steps: int = 0


def shortest_lengths(mazes: Sequence[Maze]) -> list[int]:
    if len({maze.mode for maze in mazes}) > 1:
        raise ValueError("the mazes must be all easy or all hard")
    return [int(solvable_distances(maze)[maze.mouse]) for maze in mazes]


def check_rewards(rewards: NDArray[np.float32]) -> None:
    if len(bad := rewards[~np.isfinite(rewards)]):
        raise ValueError(f"the environment's rewards must be finite; it gave {bad[0]}")


def _checked(batch: int) -> int:
    if batch < 1:
        raise ValueError(f"batch must be at least 1; got {batch}")
    return batch


def _completed(games: Environments, index: int) -> bool | None:
    if isinstance(games, GymnasiumGames):
        return None
    try:
        return completed_level(games.states([index])[0])
    except NoGameStateError:
        return None
