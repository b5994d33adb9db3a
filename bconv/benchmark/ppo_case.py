"""PPO's update as a case."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bconv.benchmark.cases import Job, ModelCase, bimpala
from bconv.benchmark.flags import epsilon, under_setting
from bconv.benchmark.plain import BCONV, NAIVE, PLAIN, Implementation
from bconv.benchmark.reference import Reference, Values
from bconv.benchmark.setting import CPU, Setting
from bconv.train.clock import Clock
from bconv.train.config import TrainConfig
from bconv.train.games import make_games
from bconv.train.learner import Learner
from bconv.train.ppo import PPO, Samples, clipped_losses
from bconv.train.ranks import ALONE


@dataclass(frozen=True)
class PPOCase:
    """A whole update on Maze, or only one optimiser step on a rollout made beforehand."""

    description: str
    config: TrainConfig
    plays: bool
    implementations: Sequence[Implementation] = (BCONV, *PLAIN)
    setting: Setting = CPU

    def job(self, implementation: Implementation) -> Job:
        setting, ppo = self.setting, self._trainer(implementation)
        frames = ppo.collector.latest_frames()[0].to("cpu", copy=True)
        acting = ModelCase("", lambda: (self._agent(), frames), backward=False, setting=setting)

        def check() -> dict[str, float]:
            return acting.job(implementation).check() | self._learning.check(implementation)

        if self.plays:
            return Job(
                under_setting(ppo.update, setting, implementation), check, ppo.release_graphs
            )
        rows = torch.arange(self.config.steps_per_update, device=setting.device)
        step = functools.partial(ppo.learner.step, self._samples, rows)
        return Job(under_setting(step, setting, implementation), check)

    def _agent(self) -> nn.Module:
        return bimpala(0, self.config.kernel_size, self.config.width, self.config.hidden)[0]

    def _trainer(self, implementation: Implementation) -> PPO:
        device = torch.device(self.setting.device)
        precision = "bf16" if self.setting.precision == "bfloat16" else "fp32"
        config = replace(self.config, precision=precision)
        games = make_games(config, device, config.envs, config.seed)
        return PPO(implementation.model(self._agent()).to(device), games, config)

    @functools.cached_property
    def _samples(self) -> Samples:
        player = self._trainer(NAIVE)
        return player.play(player.generator(), Clock())[0]

    @functools.cached_property
    def _learning(self) -> Reference:
        """Checks the gradients that the learner hands its optimiser, for one pass of samples."""
        ppo = self._trainer(NAIVE)
        # Clipping would hide a wrong factor.
        config = replace(ppo.config, max_gradient_norm=1e30)
        minibatch = config.steps_per_update // (config.minibatches if self.plays else 1)
        rows = torch.arange(min(minibatch, ppo.learner.pass_size), device=ppo.device)
        samples = Samples(*(column[rows] for column in self._samples))
        # With hardly a reward yet, the values' gradient would be a difference of roundings.
        samples = samples._replace(returns=samples.returns + 1)

        def loss(outputs: Sequence[Tensor], part: slice) -> Tensor:
            logits, values = outputs
            some = Samples(*(column[part] for column in samples))
            policy, value, entropy = clipped_losses(logits, values, some, config.clip)
            terms = policy + config.value_weight * value - config.entropy_weight * entropy
            return terms.sum() / len(rows)

        def evaluate(implementation: Implementation, original: nn.Module) -> Values:
            model = implementation.model(original)
            learner = Learner(model, ppo.losses, config, ALONE)
            under_setting(lambda: learner.step(samples, rows), self.setting, implementation)()
            return (), [p.grad for p in model.parameters() if p.grad is not None]

        agent = self._agent().to(ppo.device)
        return Reference(agent, samples.frames, loss, evaluate, epsilon(self.setting))
