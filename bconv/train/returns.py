"""Turns rewards into episodes' scores, normalised rewards and advantages."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_REWARD_LIMIT = 10.0


class FinishedEpisode(NamedTuple):
    score: float
    length: float


class EpisodeStatistics:
    """Adds up the score and length of the episode under way in each environment."""

    def __init__(self, envs: int) -> None:
        self.running = np.zeros((envs, len(FinishedEpisode._fields)))

    def __call__(
        self, rewards: NDArray[np.float32], ended: NDArray[np.bool_]
    ) -> list[FinishedEpisode]:
        """Takes a rollout's arrays [steps, envs], and returns the episodes that ended in it."""
        finished: list[FinishedEpisode] = []
        for step_rewards, step_ended in zip(rewards, ended, strict=True):
            self.running[:, 0] += step_rewards
            self.running[:, 1] += 1
            finished += map(FinishedEpisode._make, self.running[step_ended].tolist())
            self.running[step_ended] = 0
        return finished

    def count_at_least(self, steps: int) -> int:
        """How many of the episodes under way have taken at least `steps`."""
        return int((self.running[:, 1] >= steps).sum())


class RewardNormaliser:
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self, envs: int, discount: float) -> None:
        self.discount = discount
        self.returns = np.zeros(envs)
        # Count, mean and variance. A prior of next to no weight keeps the first variance positive.
        self.moments = np.array([1e-4, 0.0, 1.0])

    @property
    def deviation(self) -> float:
        return float(np.sqrt(self.moments[2] + 1e-8))

    def __call__(self, rewards: NDArray[np.float32], ended: NDArray[np.bool_]) -> NDArray:
        """Takes one step of every environment, and returns its normalised rewards."""
        self.returns = self.discount * self.returns + rewards
        count, mean, variance = self.moments
        share = len(rewards) / (count + len(rewards))
        shift = self.returns.mean() - mean
        variance = (1 - share) * (variance + share * shift**2) + share * self.returns.var()
        self.moments[:] = count + len(rewards), mean + share * shift, variance
        self.returns[ended] = 0
        return np.clip(rewards / self.deviation, -_REWARD_LIMIT, _REWARD_LIMIT)


def advantages(
    rewards: Tensor, ended: Tensor, values: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates, [T, envs]. `values` has one more row than the others."""
    carried = discount * ~ended
    result = rewards + carried * values[1:] - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        result[step].addcmul_(carried[step], result[step + 1], value=gae_lambda)
    return result
