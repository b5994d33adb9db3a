"""Makes one update, for PPO and imitation alike: play a rollout, make samples, learn from them."""

import math
import statistics
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.games import LARGEST_SEED
from bconv.envs.vector import Environments
from bconv.evaluate.any_agent import in_eval_mode
from bconv.evaluate.episodes import check_rewards
from bconv.train.actor import Actor
from bconv.train.clock import Clock
from bconv.train.config import TrainConfig
from bconv.train.forward import DivergedError, Forward, in_passes
from bconv.train.hidden_weights import hidden_weights
from bconv.train.learner import Learner, Losses
from bconv.train.metrics import ACTIVITIES, Metrics
from bconv.train.ranks import ALONE, Ranks
from bconv.train.returns import EpisodeStatistics, FinishedEpisode
from bconv.train.rollout import Collector, Rollout

_LOSS_METRICS = ("gradient_norm", "policy_loss", "value_loss", "entropy")


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) & LARGEST_SEED


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's own generator on the CPU, and puts it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Trainer(ABC):
    """The base of the training methods. A subclass defines the samples and their losses.

    `environments` are this process's share: one batch of games, or groups that take turns.
    Statistics cover every process's games.
    """

    # Whether `samples` needs the values of the frames after the last step.
    BOOTSTRAPS = False
    # The metrics that `diagnose` gives.
    DIAGNOSTICS: Sequence[str] = ()

    def __init__(
        self,
        agent: nn.Module,
        environments: Environments | Sequence[Environments],
        config: TrainConfig,
        ranks: Ranks = ALONE,
    ) -> None:
        self.agent, self.config, self.ranks = agent, config, ranks
        self.device = device_of(agent)
        groups = environments if isinstance(environments, Sequence) else [environments]
        hidden = self._hidden_weights(groups[0]) if config.optimiser == "muon" else ()
        self.learner = Learner(agent, self.losses, config, ranks, self.diagnose, hidden)
        infer = in_passes(self.learner.forward, self.learner.pass_size)
        # A user's agent may scale its frames in place, and the rollout keeps them.
        self.infer: Forward = (lambda frames: infer(frames.clone())) if config.agent else infer
        actor = Actor(agent, self.infer, config.precision)
        if config.agent:  # a graph would freeze the decisions of a user's Python code
            actor.graphed.enabled = self.learner.gradients.enabled = False
        self.collector = Collector(actor, self.wrap(groups), config.rollout, self.BOOTSTRAPS)
        self.episode_statistics = EpisodeStatistics(config.envs)
        self.updates = 0

    def _hidden_weights(self, games: Environments) -> set[str]:
        frames = torch.tensor(games.first_frames()[:2], device=self.device)
        if not (hidden := hidden_weights(self.agent, frames)):
            message = "the agent has no layer between its first and its heads, so Adam trains all"
            warnings.warn(f"muon has nothing to train: {message}", stacklevel=1)
        return hidden

    @abstractmethod
    def samples(self, rollout: Rollout) -> Any:
        """Turns a rollout into samples, with `values` as played and `returns` as their targets.

        The rollout's `rewards` and `ended` have the columns of every process.
        """

    @abstractmethod
    def losses(self, logits: Tensor, values: Tensor, samples: Any) -> Losses: ...

    def diagnose(self, logits: Tensor, samples: Any) -> Sequence[Tensor]:
        """Computes each of `DIAGNOSTICS` for each sample."""
        return ()

    @property
    @abstractmethod
    def value_unit(self) -> float:
        """The game's points that a value of 1 stands for."""

    def release_graphs(self) -> None:
        """Frees a GPU's graphs and the gradients in them. Another update would capture anew."""
        self.agent.zero_grad()
        self.learner.gradients.graphs.clear()
        self.collector.actor.release_graphs()

    def wrap(self, groups: Sequence[Environments]) -> Sequence[Environments]:
        """The games as the agent plays them."""
        return groups

    def select(self, samples: Any, generator: torch.Generator) -> Any:
        """The samples to learn from."""
        return samples

    @property
    def steps(self) -> int:
        return self.updates * self.config.steps_per_update

    def statistics(self) -> dict[str, NDArray]:
        """The arrays that carry over between updates. Writing to them restores them."""
        return {"episodes": self.episode_statistics.running}

    def rescale_values(self, unit: float) -> None:
        """Rescales a value head that was fitted in units of `unit` points, if it is ours."""
        if self.config.agent:
            return
        with torch.no_grad():
            for parameter in self.agent.get_submodule("value_fc").parameters():
                parameter.mul_(unit / self.value_unit)

    def generator(self, *stream: int) -> torch.Generator:
        """A newly seeded generator, so that a saved run holds none and fits any device."""
        return torch.Generator().manual_seed(
            derived_seed(self.config.seed, self.ranks.rank, *stream)
        )

    def play(self, generator: torch.Generator, clock: Clock) -> tuple[Any, list[FinishedEpisode]]:
        """The next rollout's samples, and the episodes that ended in it."""
        with in_eval_mode(self.agent):
            rollout = self.collector.collect(generator, clock)
        shares = self.ranks.gather((rollout.rewards, rollout.ended))
        rewards, ended = (np.concatenate(columns, 1) for columns in zip(*shares, strict=True))
        check_rewards(rewards)
        with torch.no_grad():
            samples = self.samples(rollout._replace(rewards=rewards, ended=ended))
        rows = samples._make(column.flatten(0, 1) for column in samples)
        return rows, self.episode_statistics(rewards, ended)

    def update(self) -> Metrics:
        """Plays and learns once. After a DivergedError the weights must not be saved."""
        clock, start = Clock(), time.perf_counter()
        generator = self.generator(self.updates + 1)
        learning_rate = self.config.learning_rate_after(self.updates)
        with seeded(derived_seed(generator.initial_seed())):  # for the agent's dropout
            samples, episodes = self.play(generator, clock)
            with clock.timing("learning"):
                chosen = self.select(samples, generator)
                results = self.learner.learn(chosen, generator, learning_rate)
        with clock.timing("learning"):
            self.ranks.broadcast(self.agent.buffers())  # such as a batch norm's statistics
            errors = samples.returns - samples.values
            share = self.ranks.moments(errors)[1] / self.ranks.moments(samples.returns)[1]
            # The only wait for the device since the rollout ended.
            numbers = torch.cat([results, share[None]]).tolist()
        names = (*_LOSS_METRICS, *self.DIAGNOSTICS, "unexplained_variance")
        measured: dict[str, Any] = {
            name: x if math.isfinite(x) else None for name, x in zip(names, numbers, strict=True)
        }
        if any(measured[name] is None for name in _LOSS_METRICS):
            raise DivergedError("the loss or its gradient is not finite")
        self.updates += 1
        return Metrics(
            update=self.updates,
            steps=self.steps,
            episodes=len(episodes),
            first_episodes=self.episode_statistics.count_at_least(
                self.updates * self.config.rollout
            ),
            mean_return=statistics.fmean(e.score for e in episodes) if episodes else None,
            mean_length=statistics.fmean(e.length for e in episodes) if episodes else None,
            **measured,
            learning_rate=learning_rate,
            steps_per_second=self.config.steps_per_update / (time.perf_counter() - start),
            **{f"{activity}_seconds": clock.seconds[activity] for activity in ACTIVITIES},
        )

    @torch.no_grad()
    def check_outputs(self) -> None:
        """Raises a DivergedError unless the outputs on the latest frames are finite.

        No loss has seen the last step's weights yet, and Bimpala, a polynomial of degree 128,
        overflows easily.
        """
        with in_eval_mode(self.agent):
            outputs = [y for frames in self.collector.latest_frames() for y in self.infer(frames)]
        if not all(self.ranks.gather(all(bool(out.isfinite().all()) for out in outputs))):
            raise DivergedError("the agent's output is not finite")
