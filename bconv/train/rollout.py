"""Plays the agent's policy and records what happened."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bconv.agents.impala import ACTIONS
from bconv.envs.vector import Environments
from bconv.train.clock import Clock
from bconv.train.device import Forward, Graphed, staged, upload


class Rollout(NamedTuple):
    """[steps, envs, ...]. The tensors are on the agent's device, and the frames stay uint8."""

    frames: Tensor
    actions: Tensor
    log_policy: Tensor  # of every action
    values: Tensor
    rewards: NDArray[np.float32]
    ended: NDArray[np.bool_]


def decide(forward: Forward, frames: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sampled actions, the log-probabilities of all, and the values.

    By the Gumbel trick, which keeps random numbers out of a CUDA graph and, unlike `multinomial`,
    lets a NaN through to the loss's check.
    """
    logits, values = forward(frames)
    log_policy = logits.log_softmax(1)
    return (log_policy + noise).argmax(1), log_policy, values


class Collector:
    def __init__(
        self, forward: Forward, environments: Environments, steps: int, device: torch.device
    ) -> None:
        self.environments, self.steps, self.device = environments, steps, device
        self.decide = Graphed(functools.partial(decide, forward), device)
        first = environments.first_frames()
        # The last row is where the next rollout starts.
        self.frames = torch.empty(steps + 1, *first.shape, dtype=torch.uint8, device=device)
        self._arrivals = staged(torch.empty(first.shape, dtype=torch.uint8), device)
        self._keep(first, -1)

    def restore(self, states: Sequence[bytes]) -> None:
        self.environments.restore(states)
        self._keep(self.environments.first_frames(), -1)

    @torch.no_grad()
    def collect(self, generator: torch.Generator, clock: Clock) -> Rollout:
        """The next call overwrites the rollout's frames."""
        frames, shape = self.frames, (self.steps, self.frames.shape[1])
        actions = torch.empty(shape, dtype=torch.int64, device=self.device)
        log_policy = torch.empty(*shape, ACTIONS, device=self.device)
        values = torch.empty(shape, device=self.device)
        rewards, ended = np.empty(shape, np.float32), np.empty(shape, np.bool_)
        exponential = torch.empty(*shape, ACTIONS).exponential_(generator=generator)
        noise = upload(exponential.log_().neg_(), self.device)

        frames[0] = frames[-1]
        for t in range(self.steps):
            with clock.timing("inference"):
                actions[t], log_policy[t], values[t] = self.decide(frames[t], noise[t])
                chosen = actions[t].cpu().numpy()  # a step's only wait for the device
            with clock.timing("environment"):
                next_frames, rewards[t], ended[t] = self.environments.step(chosen)
                self._keep(next_frames, t + 1)
        return Rollout(frames[:-1], actions, log_policy, values, rewards, ended)

    def _keep(self, frames: NDArray[np.uint8], row: int) -> None:
        # The wait for a step's actions has let the last upload end. torch's own copy would wake
        # threads that then spin beside the games'.
        np.copyto(self._arrivals.numpy(), frames)
        self.frames[row].copy_(self._arrivals, non_blocking=True)
