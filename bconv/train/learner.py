"""Takes the gradient steps on one rollout's samples. Nothing here waits for the device."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.internals import add_to_each
from bconv.train.config import MOST_SAMPLES, TrainConfig
from bconv.train.cuda_graphs import Graphed
from bconv.train.device import upload
from bconv.train.forward import at_precision
from bconv.train.optimiser import Optimiser
from bconv.train.ranks import Ranks

_SAMPLES_PER_PASS = {"cpu": 256, "mps": 256, "cuda": 4096}


class Losses(NamedTuple):
    """Each sample's terms of the loss."""

    policy: Tensor
    value: Tensor
    entropy: Tensor


def entropy(log_policy: Tensor) -> Tensor:
    return -(log_policy.exp() * log_policy).sum(1)


def pass_size(config: TrainConfig, device: torch.device) -> int:
    """The most samples in one call of the agent."""
    return min(config.samples_per_pass or _SAMPLES_PER_PASS[device.type], MOST_SAMPLES)


class Learner:
    """A learner minimises `losses` over epochs of minibatches.

    Samples are a named tuple of tensors with one row per step, `frames` among them. `diagnose`
    gives further metrics for each sample from its logits. Muon trains the weights that are named in
    `hidden`.
    """

    def __init__(
        self,
        agent: nn.Module,
        losses: Callable[[Tensor, Tensor, Any], Losses],
        config: TrainConfig,
        ranks: Ranks,
        diagnose: Callable[[Tensor, Any], Sequence[Tensor]] = lambda logits, samples: (),
        hidden: Collection[str] = (),
    ) -> None:
        self.losses, self.diagnose, self.config, self.ranks = losses, diagnose, config, ranks
        self.forward, self.device = at_precision(agent, config.precision), device_of(agent)
        self.pass_size = pass_size(config, self.device)
        self.parameters = dict(agent.named_parameters())
        self.optimiser = Optimiser(self.parameters, hidden, config)
        # On a GPU, the small layers' launches take Python longer than they run.
        self.gradients = Graphed(self._gradients, self.device)

    def learn(self, samples: Any, generator: torch.Generator, learning_rate: float) -> Tensor:
        """Runs all epochs. Returns the mean of `step`'s results, which shows any non-finite one."""
        self.optimiser.set_learning_rate(learning_rate)
        results = []
        for _ in range(self.config.epochs):
            order = upload(torch.randperm(len(samples.frames), generator=generator), self.device)
            results += [
                self.step(samples, rows) for rows in order.tensor_split(self.config.minibatches)
            ]
        return self.ranks.average(torch.stack(results).mean(0))

    def step(self, samples: Any, rows: Tensor) -> Tensor:
        """Takes one optimiser step. Returns the gradient's norm, the losses and the diagnostics."""
        # Even passes, since a batch norm cannot learn from a remainder of one sample.
        config, parts = self.config, rows.tensor_split(-(-len(rows) // self.pass_size))
        totals: list[Tensor] = []
        for part_rows in parts:
            columns = (column.index_select(0, part_rows) for column in samples)
            results = self.gradients(type(samples), len(rows), *columns)
            if totals:
                add_to_each(totals, list(results))
            else:  # a graph's next replay would overwrite them
                totals = [each.clone() if len(parts) > 1 else each for each in results]
        terms, *gradients = totals
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            parameter.grad = gradient
        if self.ranks.count > 1:
            self._average_gradients()
        norm = nn.utils.clip_grad_norm_(self._trained, config.max_gradient_norm)
        self.optimiser.step()
        return torch.cat([norm[None], terms])

    @property
    def _trained(self) -> list[Any]:
        return [parameter for parameter in self.parameters.values() if parameter.requires_grad]

    def _gradients(self, kind: Any, minibatch: int, *columns: Tensor) -> Sequence[Tensor]:
        """These samples' shares of the minibatch's metrics, and then of each gradient."""
        config, part = self.config, kind(*columns)
        for parameter in self._trained:
            parameter.grad = None
        logits, values = self.forward(part.frames)
        measured = (*self.losses(logits, values, part), *self.diagnose(logits.detach(), part))
        terms = torch.stack(measured).sum(1) / minibatch
        policy, value, bonus, *_ = terms
        (policy + config.value_weight * value - config.entropy_weight * bonus).backward()
        # An agent may have weights that it does not use, and embeddings with sparse gradients.
        gradients = (
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self._trained
        )
        return [terms.detach(), *gradients]

    def _average_gradients(self) -> None:
        # One buffer in a fixed order. DistributedDataParallel regroups its buffers after a step,
        # so a resumed run would sum in another order.
        parameters = self._trained
        flat = self.ranks.average(torch.cat([p.grad.flatten() for p in parameters]))
        for p, grad in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            grad = grad if p.is_complex() else grad.real  # one complex weight makes all so
            p.grad.copy_(grad.view_as(p))  # which keeps the layout that the optimiser needs
