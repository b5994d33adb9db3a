"""The results of an evaluation: scores with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bconv.envs.games import Levels
from bconv.evaluate.episodes import Episode
from bconv.records import Record
from bconv.stats import Estimate, mean_interval, wilson_interval


@dataclass(frozen=True)
class Score:
    """A summary of some episodes, with 95% intervals: Wilson's for success, Student's for means.

    `Score.of(episodes)` makes it. All but `episodes` are :class:`~bconv.stats.Estimate` objects.

    Attributes:
        episodes: their number.
        mean_return: the mean sum of rewards.
        success: the share that were solved; None where the engine does not say.
        steps: the mean over all episodes, time-outs included.
        path_ratio: the steps over the shortest path's, in the mazes that were solved; or None.

    Example:
        >>> from bconv.evaluate import Episode, Score
        >>> score = Score.of([Episode(12, 10.0, True, 8), Episode(500, 0.0, False, 20)])
        >>> score.success.value, score.path_ratio.value
        (0.5, 1.5)
    """

    episodes: int
    mean_return: Estimate
    success: Estimate | None
    steps: Estimate
    path_ratio: Estimate | None

    @staticmethod
    def of(episodes: Sequence[Episode]) -> "Score":
        solved = [episode.solved for episode in episodes]
        ratios = [e.steps / e.shortest for e in episodes if e.solved and e.shortest]
        return Score(
            episodes=len(episodes),
            mean_return=mean_interval(episode.reward for episode in episodes),
            success=None if None in solved else wilson_interval(solved.count(True), len(solved)),
            steps=mean_interval(episode.steps for episode in episodes).within(1),
            path_ratio=mean_interval(ratios).within(1) if ratios else None,
        )


@dataclass(frozen=True)
class Comparison:
    """The agent's score beside the random policy's, on the same levels.

    Attributes:
        agent: its :class:`Score`.
        random: the random policy's.
        shortest: the mean length of the mazes' shortest paths; None in other games.
        by_size: a comparison for each size of maze.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, evaluate_mazes
        >>> found = evaluate_mazes(Policy(None), [parse_maze("M.C"), parse_maze("M...C")])
        >>> comparison = found.sets["given_mazes"]
        >>> comparison.shortest, list(comparison.by_size)
        (3.0, [3, 5])
    """

    agent: Score
    random: Score
    shortest: float | None = None
    by_size: "dict[int, Comparison]" = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation(Record):
    """A policy's scores on each set of levels, and how they were played.

    `Evaluation.load` reads what `save` or `bconv eval --json` wrote.

    Attributes:
        game: ProcGen's game, or the Gymnasium environment's name.
        mode: "easy" or "hard"; None in a Gymnasium environment.
        seed: the policy's.
        greedy: whether it took the likeliest actions.
        trained_on: the levels that were left out.
        first_test_seed: where the unseen seeds begin; None for given mazes.
        sets: a :class:`Comparison` for each set, by name.
        notes: what was left out or fell short, and why.
        engine: the package that played; None in a file of release 0.2.0.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, evaluate_mazes
        >>> found = evaluate_mazes(Policy(None, seed=3), [parse_maze("M.C")])
        >>> found.game, found.seed, list(found.sets)
        ('maze', 3, ['given_mazes'])
    """

    FORMAT = "bconv-evaluation"
    NOUN = "an evaluation"
    NEEDS_NAME = False
    INDENT = 1

    game: str
    mode: str | None
    seed: int
    greedy: bool
    trained_on: Sequence[Levels]
    first_test_seed: int | None
    sets: dict[str, Comparison]
    notes: Sequence[str] = ()
    engine: str | None = None
