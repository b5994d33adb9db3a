"""Epochs of gradient steps on one rollout's samples. Nothing here waits for the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bconv.train.config import TrainConfig
from bconv.train.device import Graphed, at_precision, device_of, upload
from bconv.train.optimiser import Optimiser
from bconv.train.ranks import Ranks

_SAMPLES_PER_PASS = {"cpu": 256, "cuda": 4096}
# Each holds a pass's memory for good.
_MOST_GRAPHS = 2


class Losses(NamedTuple):
    """Each sample's terms of the loss."""

    policy: Tensor
    value: Tensor
    entropy: Tensor


def entropy(log_policy: Tensor) -> Tensor:
    return -(log_policy.exp() * log_policy).sum(1)


class Learner:
    """Samples are a named tuple of tensors with one row per step, `frames` among them."""

    def __init__(
        self,
        agent: nn.Module,
        losses: Callable[[Tensor, Tensor, Any], Losses],
        config: TrainConfig,
        ranks: Ranks,
    ) -> None:
        self.losses, self.config, self.ranks = losses, config, ranks
        self.forward, self.device = at_precision(agent, config.precision), device_of(agent)
        self.pass_size = config.samples_per_pass or _SAMPLES_PER_PASS[self.device.type]
        self.parameters = dict(agent.named_parameters())
        self.optimiser = Optimiser(self.parameters, config)
        self.most_graphs = _MOST_GRAPHS if self.device.type == "cuda" else 0
        self._passes: dict[tuple[int, int], Graphed] = {}

    def learn(self, samples: Any, generator: torch.Generator, learning_rate: float) -> Tensor:
        """The mean of what `step` returns, so one non-finite step shows in it."""
        self.optimiser.set_learning_rate(learning_rate)
        results = []
        for _ in range(self.config.epochs):
            order = upload(torch.randperm(len(samples.frames), generator=generator), self.device)
            results += [
                self.step(samples, rows) for rows in order.tensor_split(self.config.minibatches)
            ]
        return self.ranks.average(torch.stack(results).mean(0))

    def step(self, samples: Any, rows: Tensor) -> Tensor:
        """One optimiser step on a minibatch. Returns its three losses and the gradient's norm."""
        config, parts = self.config, rows.split(self.pass_size)
        totals: list[Tensor] = []
        for part_rows in parts:
            run = self._pass_for(type(samples), len(part_rows), len(rows))
            results = run(*(column.index_select(0, part_rows) for column in samples))
            if totals:
                torch._foreach_add_(totals, list(results))
            else:  # a graph's next replay would overwrite them
                totals = [each.clone() if len(parts) > 1 else each for each in results]
        terms, *gradients = totals
        for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        if self.ranks.count > 1:
            self._average_gradients()
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), config.max_gradient_norm)
        self.optimiser.step()
        return torch.cat([terms, norm[None]])

    def _pass_for(self, kind: Any, rows: int, minibatch: int) -> Callable[..., Sequence[Tensor]]:
        """On a GPU, a pass is one CUDA graph: its launches take Python longer than they run."""
        if (rows, minibatch) not in self._passes:
            run = functools.partial(self._gradients, kind, minibatch)
            if len(self._passes) == self.most_graphs:
                return run
            self._passes[rows, minibatch] = Graphed(run)
        return self._passes[rows, minibatch]

    def _gradients(self, kind: Any, minibatch: int, *columns: Tensor) -> Sequence[Tensor]:
        """These samples' shares of the minibatch's three losses, and then of each gradient."""
        config, part = self.config, kind(*columns)
        parameters: list[Any] = list(self.parameters.values())
        for parameter in parameters:
            parameter.grad = None
        terms = torch.stack(self.losses(*self.forward(part.frames), part)).sum(1) / minibatch
        policy, value, bonus = terms
        (policy + config.value_weight * value - config.entropy_weight * bonus).backward()
        return [terms.detach(), *(parameter.grad for parameter in parameters)]

    def _average_gradients(self) -> None:
        # One buffer in a fixed order. DistributedDataParallel regroups its buffers after a step,
        # so a resumed run would sum in another order.
        parameters: list[Any] = list(self.parameters.values())
        flat = self.ranks.average(torch.cat([p.grad.flatten() for p in parameters]))
        for p, grad in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            p.grad = grad.view_as(p)
