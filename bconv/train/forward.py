"""Wraps an agent as the function that rollouts and learning passes call."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from bconv.evaluate.any_agent import call_agent

# Maps frames to float32 logits [N, actions] and values [N].
Forward = Callable[[Tensor], tuple[Tensor, Tensor]]


class DivergedError(RuntimeError):
    """The loss, its gradient or the agent's output is no longer finite."""


def at_precision(agent: nn.Module, precision: str) -> Forward:
    """Runs the agent in "fp32", or under autocast in "bf16". Weights and outputs stay float32."""

    def forward(frames: Tensor) -> tuple[Tensor, Tensor]:
        # A CUDA graph of a learning pass must cast the weights afresh in every replay.
        autocast = partial(torch.autocast, frames.device.type, torch.bfloat16, cache_enabled=False)
        try:
            with nullcontext() if precision == "fp32" else autocast():
                logits, values = call_agent(agent, frames)
        except FloatingPointError as error:
            raise DivergedError("the agent's output is not finite") from error
        return logits.float(), values.float().flatten()

    return forward


def in_passes(forward: Forward, size: int) -> Forward:
    """Infers `size` frames at a time. On the CPU, parts that stay in the cache are faster."""

    def in_parts(frames: Tensor) -> tuple[Tensor, Tensor]:
        if len(frames) <= size:
            return forward(frames)
        logits, values = zip(*map(forward, frames.split(size)), strict=True)
        return torch.cat(logits), torch.cat(values)

    return in_parts
