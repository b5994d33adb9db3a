"""Plays the agent's policy and records what happened.

Beside a GPU the games are split in two groups, and one steps while the other's frames are inferred.
Every action still comes from the current weights and its own game's latest frame, with a random
number drawn beforehand, so the order of the work changes no result.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bconv.envs.gymnasium import GymnasiumGames
from bconv.envs.vector import Environments, Frames
from bconv.train.actor import Actor
from bconv.train.clock import Clock
from bconv.train.device import download, pinned, upload


class Rollout(NamedTuple):
    """The steps that were played between two updates, as arrays [steps, envs, ...].

    The tensors are on the agent's device, and frames keep their dtype.
    """

    frames: Tensor
    actions: Tensor
    log_policy: Tensor  # of every action
    values: Tensor  # with `bootstrap`, one more row: for the frames after the last step
    rewards: NDArray[np.float32]
    ended: NDArray[np.bool_]
    truncated_values: Tensor  # of the last frame where an episode was truncated, and else 0


class Collector:
    """A collector plays rollouts, whose columns are the games of all `groups` in their order."""

    def __init__(
        self, actor: Actor, groups: Sequence[Environments], steps: int, bootstrap: bool
    ) -> None:
        self.actor, self.groups, self.steps, self.bootstrap = actor, groups, steps, bootstrap
        firsts = [games.first_frames() for games in groups]
        edges = [0, *itertools.accumulate(map(len, firsts))]
        self._columns = [slice(*ends) for ends in itertools.pairwise(edges)]
        # The last row is where the next rollout starts.
        shape = (steps + 1, edges[-1], *firsts[0].shape[1:])
        self.frames = torch.from_numpy(firsts[0]).new_zeros(shape, device=actor.device)
        for columns, first in zip(self._columns, firsts, strict=True):
            self._store_frames(first, -1, columns)

    def states(self) -> list[bytes]:
        return [state for games in self.groups for state in games.states()]

    def restore(self, states: Sequence[bytes]) -> None:
        """Takes one state per game, however the games were grouped when they were saved."""
        for columns, games in zip(self._columns, self.groups, strict=True):
            try:
                games.restore(states[columns])
            finally:  # games that fail may have begun new episodes
                self._store_frames(games.first_frames(), -1, columns)

    def latest_frames(self) -> list[Tensor]:
        """Each group's frames after its last step."""
        return [self.frames[-1, columns] for columns in self._columns]

    def collect(self, generator: torch.Generator, clock: Clock) -> Rollout:
        """Plays one rollout. The next call overwrites its frames."""
        device, shape = self.actor.device, (self.steps, self.frames.shape[1])
        actions = np.empty(shape, np.int64)
        rewards, ended = np.empty(shape, np.float32), np.empty(shape, np.bool_)
        truncated: dict[tuple[int, int], Frames] = {}

        def infer(t: int, columns: slice) -> Callable[[], None]:
            return download(self.actor(self.frames[t, columns]), outputs[t, columns])

        self.frames[0] = self.frames[-1]
        with self.actor.prepared():
            with clock.timing("inference"):
                first, *others = self._columns
                row = self.actor(self.frames[0, first])  # it tells the number of actions
                size = (self.steps + self.bootstrap, shape[1], row.shape[1])
                outputs = pinned(torch.empty(size), device)
                waits = [download(row, outputs[0, first]), *(infer(0, c) for c in others)]
                logits = outputs.numpy()[..., :-1]
                # Unlike `multinomial`, the Gumbel trick lets a NaN through to the loss's check.
                draws = torch.empty(*shape, logits.shape[2]).exponential_(generator=generator)
                noise = draws.log_().neg_().numpy()
            for t, group in itertools.product(range(self.steps), range(len(self.groups))):
                games, columns = self.groups[group], self._columns[group]
                here = t, columns
                with clock.timing("inference"):
                    # It also ends the upload from the memory that these games now draw into.
                    waits[group]()
                    actions[here] = (logits[here] + noise[here]).argmax(1)
                with clock.timing("environment"):
                    frames, rewards[here], ended[here] = games.step(actions[here])
                    self._store_frames(frames, t + 1, columns)
                    # ProcGen tells no time-out from any other end.
                    if isinstance(games, GymnasiumGames):
                        for index, last in games.truncated().items():
                            truncated[t, columns.start + index] = last
                if t + 1 < len(outputs):
                    with clock.timing("inference"):
                        waits[group] = infer(t + 1, columns)
        with clock.timing("inference"):
            truncated_values = self._values_of(truncated)
            for wait in waits:
                wait()
            played = upload(outputs, device)
            log_policy = played[: self.steps, :, :-1].log_softmax(2)
        chosen = upload(torch.from_numpy(actions), device)
        values = played[..., -1].contiguous()
        return Rollout(
            self.frames[:-1], chosen, log_policy, values, rewards, ended, truncated_values
        )

    @torch.no_grad()
    def _values_of(self, frames: Mapping[tuple[int, int], Frames]) -> Tensor:
        """The frames' values, each at its (step, env) in a tensor [steps, envs] of zeros."""
        device = self.actor.device
        values = torch.zeros(self.steps, self.frames.shape[1], device=device)
        if frames:
            steps, games = upload(torch.tensor(list(frames)), device).T
            batch = upload(torch.from_numpy(np.stack(list(frames.values()))), device)
            values[steps, games] = self.actor.forward(batch)[1]
        return values

    def _store_frames(self, frames: NDArray[np.uint8], row: int, columns: slice) -> None:
        self.frames[row, columns].copy_(torch.from_numpy(frames), non_blocking=self.frames.is_cuda)
