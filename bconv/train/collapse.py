"""Tells from a run's metrics when its policy has collapsed."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from bconv.train.metrics import Metrics

# A stretch is the fewest updates in a row that hold this many updates and episodes.
_UPDATES, _EPISODES = 8, 200
# Many stretches are compared, so a fall must be far outside their noise.
_STANDARD_ERRORS = 5
_LOW_ENTROPY = 0.05  # as a share of the first update's entropy


class _Stretch(NamedTuple):
    """The mean return of some updates in a row, with its standard error."""

    steps: int
    score: float
    error: float

    @staticmethod
    def of(rows: Sequence[Metrics]) -> "_Stretch":
        episodes = sum(row.episodes for row in rows)
        score = sum(row.episodes * (row.mean_return or 0) for row in rows) / episodes
        spread = math.hypot(*(row.episodes * ((row.mean_return or 0) - score) for row in rows))
        return _Stretch(rows[-1].steps, score, spread / episodes)

    def is_below(self, other: "_Stretch") -> bool:
        return other.score - self.score > _STANDARD_ERRORS * math.hypot(self.error, other.error)


class CollapseDetector:
    """Call it with every update's metrics in order. It reports each collapse once, in a sentence.

    A run has collapsed if its return has clearly lost over half of what it had gained, and a fifth
    of its best; or if a policy that began by exploring has next to no entropy left, and its return
    is no higher than at first.
    """

    def __init__(self, actions: int) -> None:
        self._uniform_entropy = math.log(actions)
        self._first_entropy: float | None = None
        self._rows: list[Metrics] = []
        self._first: _Stretch | None = None
        self._best: _Stretch | None = None
        self._collapsed = False

    def __call__(self, metrics: Metrics) -> str | None:
        if self._first_entropy is None:
            self._first_entropy = metrics.entropy
        rows = self._rows
        rows.append(metrics)
        # Before the slow episodes are in, the mean is that of the quick ones.
        if metrics.first_episodes or len(rows) < _UPDATES:
            return None
        if sum(row.episodes for row in rows) < _EPISODES:
            return None
        self._rows = []
        symptom = self._symptom(_Stretch.of(rows), statistics.fmean(row.entropy for row in rows))
        is_new, self._collapsed = not self._collapsed, symptom is not None
        if not (symptom and is_new):
            return None
        largest = max(row.approximate_kl or 0 for row in rows)
        return (
            f"the run has collapsed by step {metrics.steps:,}: {symptom}. The approximate KL was "
            f"lately up to {largest:.2g}; try a lower learning rate or a higher entropy weight"
        )

    def _symptom(self, now: _Stretch, entropy: float) -> str | None:
        first = self._first = self._first or now
        best = self._best = max(self._best or now, now, key=lambda stretch: stretch.score)
        fall = max((best.score - first.score) / 2, abs(best.score) / 5)
        if now.is_below(best) and best.score - now.score > fall:
            return f"its return fell to {now.score:.3g}, from {best.score:.3g} at {best.steps:,}"
        start = self._first_entropy or 0
        explored = start > self._uniform_entropy / 2
        gained = now.score - first.score > 2 * now.error
        if explored and entropy < _LOW_ENTROPY * start and now is not first and not gained:
            return f"its entropy fell to {entropy:.2g}, while its return stayed at {now.score:.3g}"
        return None
