"""Computes a sweep's learning curves, with intervals across seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bconv.records import Record
from bconv.stats import Estimate, mean_interval
from bconv.train.config import TrainConfig
from bconv.train.metrics import Metrics

METRICS = ("mean_return", "entropy", "unexplained_variance")
MOST_POINTS = 40


@dataclass(frozen=True)
class Curve:
    """The metrics of one game and architecture. A point is None where no seed has a value.

    For a user's agent, `architecture` is its label.
    """

    game: str
    architecture: str
    seeds: int
    finished_seeds: int
    steps: list[int]
    points: dict[str, list[Estimate | None]]

    @staticmethod
    def across(config: TrainConfig, runs: Sequence[Sequence[Metrics]]) -> "Curve":
        """Averages over the seeds. A point covers some updates, in each run that finished them."""
        count = min(config.updates, MOST_POINTS)
        edges = [config.updates * i // count for i in range(count + 1)]
        return Curve(
            config.game,
            config.architecture,
            seeds=len(runs),
            finished_seeds=sum(_reached(run, config.updates) for run in runs),
            steps=[end * config.steps_per_update for end in edges[1:]],
            points={
                name: [_estimate(runs, name, *ends) for ends in pairwise(edges)] for name in METRICS
            },
        )


@dataclass(frozen=True)
class Curves(Record):
    """All curves of a sweep, as curves.json holds them."""

    FORMAT = "bconv-curves"
    NOUN = "a sweep's curves"

    settings: dict[str, Any]  # those that the runs share; "agent" lists the user's agents
    curves: list[Curve]


def _reached(run: Sequence[Metrics], update: int) -> bool:
    return bool(run) and run[-1].update >= update


def _estimate(
    runs: Sequence[Sequence[Metrics]], name: str, start: int, end: int
) -> Estimate | None:
    means = [_mean(run, name, start, end) for run in runs if _reached(run, end)]
    known = [mean for mean in means if mean is not None]
    return mean_interval(known) if known else None


def _mean(run: Sequence[Metrics], name: str, start: int, end: int) -> float | None:
    is_return = name == "mean_return"
    if is_return:
        # Returns are held back until the slow episodes are in, and then count together.
        last_early = max((m.update for m in run if m.first_episodes), default=0)
        if end <= last_early:
            return None
        start = 0 if start <= last_early else start
    rows = [m for m in run if start < m.update <= end and getattr(m, name) is not None]
    weights = [m.episodes if is_return else 1 for m in rows]
    return float(np.average([getattr(m, name) for m in rows], weights=weights)) if rows else None
