"""Implements proximal policy optimisation: clipped updates on normalised rewards."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bconv.train.clock import Clock
from bconv.train.device import upload
from bconv.train.learner import Losses, entropy
from bconv.train.returns import RewardNormaliser, advantages
from bconv.train.rollout import Rollout
from bconv.train.trainer import Trainer

# Steps of each environment that measure the rewards' scale for an agent trained elsewhere.
_CALIBRATION_STEPS = 128


class Samples(NamedTuple):
    """What PPO learns from, with one row for each step."""

    frames: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def _log_ratio(log_policy: Tensor, samples: Samples) -> Tensor:
    """The log of each action's probability now over that with which it was played."""
    return log_policy.gather(1, samples.actions[:, None]).squeeze(1) - samples.log_probabilities


def clipped_losses(logits: Tensor, values: Tensor, samples: Samples, clip: float) -> Losses:
    log_policy = logits.log_softmax(1)
    ratio = _log_ratio(log_policy, samples).exp()
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    clipped_values = samples.values + (values - samples.values).clamp(-clip, clip)
    errors = (values - samples.returns).square(), (clipped_values - samples.returns).square()
    return Losses(
        policy=-torch.minimum(ratio * samples.advantages, clipped_ratio * samples.advantages),
        value=torch.maximum(*errors) / 2,
        entropy=entropy(log_policy),
    )


class PPO(Trainer):
    """This trainer maximises PPO's clipped objective, with generalised advantage estimates."""

    BOOTSTRAPS = True
    DIAGNOSTICS = ("approximate_kl", "clipped_share")

    @functools.cached_property
    def normalise(self) -> RewardNormaliser:
        return RewardNormaliser(self.config.envs, self.config.reward_discount)

    @property
    def value_unit(self) -> float:
        return self.normalise.deviation

    def statistics(self) -> dict[str, NDArray]:
        own = {"returns": self.normalise.returns, "moments": self.normalise.moments}
        return super().statistics() | own

    def losses(self, logits: Tensor, values: Tensor, samples: Samples) -> Losses:
        return clipped_losses(logits, values, samples, self.config.clip)

    def diagnose(self, logits: Tensor, samples: Samples) -> Sequence[Tensor]:
        log_ratio = _log_ratio(logits.log_softmax(1), samples)
        change = log_ratio.expm1()
        # r − 1 − ln r has the mean KL(played ‖ now), and unlike −ln r it is never negative.
        return change - log_ratio, (change.abs() > self.config.clip).float()

    def samples(self, rollout: Rollout) -> Samples:
        config, mine = self.config, self.ranks.share(self.config.envs)
        scaled = np.array(list(map(self.normalise, rollout.rewards, rollout.ended)), np.float32)
        rewards, ended = (
            upload(torch.from_numpy(array[:, mine]).contiguous(), self.device)
            for array in (scaled, rollout.ended)
        )
        # A truncated episode would have gone on, and its last frame's value stands for the rest.
        rewards = rewards + config.discount * rollout.truncated_values
        gains = advantages(rewards, ended, rollout.values, config.discount, config.gae_lambda)
        mean, variance = self.ranks.moments(gains)
        return Samples(
            rollout.frames,
            rollout.actions,
            rollout.log_policy.gather(2, rollout.actions[..., None]).squeeze(2),
            rollout.values[:-1],
            advantages=(gains - mean) / (variance.sqrt() + 1e-8),
            returns=gains + rollout.values[:-1],
        )

    def rescale_values(self, unit: float) -> None:
        generator = self.generator(0)
        for _ in range(0, _CALIBRATION_STEPS, self.config.rollout):
            self.play(generator, Clock())
        # With no reward in sight, the scale is still unknown.
        if not self.normalise.moments[1]:
            return
        if self.config.agent:
            # Its value head is unknown, so the rewards start on the head's scale instead.
            self.normalise.moments[2] = unit**2
        else:
            super().rescale_values(unit)
