"""Trains an agent to imitate Maze's shortest paths, in the states that its own play reaches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bconv.envs.maze import REWARD
from bconv.envs.maze_engine import guide_for
from bconv.envs.vector import GIVE_UP, Environments, Step
from bconv.train.device import upload
from bconv.train.learner import Losses, entropy
from bconv.train.rollout import Rollout
from bconv.train.trainer import Trainer

_COUNT_BYTES = 4
# Added to each step's chance of a mistake, in shares of the mean, so that no weight gets large.
_FLOOR = 0.25


class ImitationSamples(NamedTuple):
    """What imitation learns from, with one row for each step."""

    frames: Tensor
    optimal: Tensor  # a mask of the actions that follow a shortest path
    values: Tensor
    returns: Tensor
    miss: Tensor  # the chance of a wrong action, as played
    weights: Tensor


def priority_sample(sizes: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws `count` different rows, favouring large ones, with weights that keep means unbiased."""
    keys = sizes / upload(1 - torch.rand(len(sizes), generator=generator), sizes.device)
    largest, rows = keys.topk(count + 1)
    chances = (sizes.index_select(0, rows[:-1]) / largest[-1]).clamp_max(1)
    return rows[:-1], count / len(sizes) / chances


class LabelledGames:
    """Wraps Maze games, and records the optimal actions at every step.

    A maze is given up at the agent's `patience`-th wrong move, since a mouse that is stuck would
    otherwise supply the same few frames 500 times.
    """

    def __init__(self, games: Environments, patience: int) -> None:
        self.games, self.patience = games, patience
        self.guide = guide_for(games)
        self.mistakes = np.zeros(len(self.guide.steps_left()), np.int64)
        self._labels: list[tuple[NDArray[np.bool_], NDArray[np.int16]]] = []

    def first_frames(self) -> NDArray[np.uint8]:
        return self.games.first_frames()

    def step(self, actions: NDArray[np.int64]) -> Step:
        optimal = self.guide.optimal_actions()
        self._labels.append((optimal, self.guide.steps_left()))
        self.mistakes += ~optimal[np.arange(len(actions)), actions]
        step = self.games.step(np.where(self.mistakes < self.patience, actions, GIVE_UP))
        self.guide.advance(actions, step.ended)
        self.mistakes[step.ended] = 0
        return step

    def take_labels(self) -> list[NDArray]:
        """The optimal actions, and the steps left, before each step since the last call."""
        labels, self._labels = self._labels, []
        return [np.stack(column) for column in zip(*labels, strict=True)]

    def states(self, indices: Iterable[int] | None = None) -> list[bytes]:
        chosen = list(range(len(self.mistakes)) if indices is None else indices)
        pairs = zip(self.mistakes[chosen].tolist(), self.games.states(chosen), strict=True)
        return [count.to_bytes(_COUNT_BYTES, "little") + state for count, state in pairs]

    def restore(self, states: Sequence[bytes]) -> None:
        self.games.restore([state[_COUNT_BYTES:] for state in states])
        self.mistakes[:] = [int.from_bytes(state[:_COUNT_BYTES], "little") for state in states]
        self.guide = guide_for(self.games)


class Imitation(Trainer):
    """This trainer raises the probability of the optimal actions.

    The value head learns the shortest path's discounted return, in units of one cheese's reward.
    """

    def wrap(self, groups: Sequence[Environments]) -> Sequence[Environments]:
        self.labelled_games = [LabelledGames(games, self.config.patience) for games in groups]
        return self.labelled_games

    @property
    def value_unit(self) -> float:
        return REWARD

    def samples(self, rollout: Rollout) -> ImitationSamples:
        labels = zip(*(games.take_labels() for games in self.labelled_games), strict=True)
        optimal, steps_left = (torch.from_numpy(np.concatenate(parts, 1)) for parts in labels)
        returns = upload(self.config.discount ** (steps_left.float() - 1), self.device)
        optimal = upload(optimal, self.device)
        miss = (rollout.log_policy.exp() * ~optimal).sum(2)
        return ImitationSamples(
            rollout.frames, optimal, rollout.values, returns, miss, torch.ones_like(miss)
        )

    def select(self, samples: ImitationSamples, generator: torch.Generator) -> ImitationSamples:
        """Keeps mostly mistakes, since a step that the agent has mastered has little gradient."""
        played = len(samples.miss)
        count = max(round(self.config.lesson_share * played), self.config.minibatches)
        if count >= played:
            return samples
        sizes = samples.miss + _FLOOR * samples.miss.mean() + torch.finfo(torch.float32).eps
        rows, weights = priority_sample(sizes, count, generator)
        chosen = ImitationSamples._make(column.index_select(0, rows) for column in samples)
        return chosen._replace(weights=weights)

    def losses(self, logits: Tensor, values: Tensor, samples: ImitationSamples) -> Losses:
        log_policy = logits.log_softmax(1)
        # Three actions move left and three right. Any of them is right, so their chances add up.
        likelihood = log_policy.where(samples.optimal, -torch.inf).logsumexp(1)
        terms = -likelihood, (values - samples.returns).square() / 2, entropy(log_policy)
        return Losses._make(samples.weights * term for term in terms)
