"""Gives an agent fresh weights for a while, as the control for what training adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from bconv.agents.structure import loose_tensors
from bconv.evaluate.any_agent import in_eval_mode

_POWER_ITERATIONS = 15  # as many as torch gives a new spectral norm


@contextmanager
def untrained(agent: nn.Module, seed: int) -> Iterator[None]:
    """For the length of the block, the agent itself has fresh weights.

    They come from its layers' `reset_parameters`. A matrix that none of those draws gets the
    default of `nn.Linear`, and such a vector is shuffled.
    """
    # A reset may also draw plain attributes. One from inference mode is only a kept result.
    loose = [t for t in loose_tensors(agent).values() if not (t.is_inference() or t.is_sparse)]
    tensors = list({*agent.parameters(), *agent.buffers(), *loose})
    trained = [tensor.data for tensor in tensors]
    try:
        # On the CPU and in float32, so that a seed draws the same weights everywhere.
        for tensor in tensors:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to("cpu", dtype).clone(memory_format=torch.contiguous_format)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            _draw(agent)
            _settle_parametrisations(agent)
        for tensor, data in zip(tensors, trained, strict=True):
            tensor.data = torch.empty_like(data).copy_(tensor.data)
        yield
    finally:
        for tensor, data in zip(tensors, trained, strict=True):
            tensor.data = data


def _reset(layer: nn.Module) -> None:
    """Its `reset_parameters`, in place: what that assigns anew goes into the old tensor."""
    if not hasattr(layer, "reset_parameters"):
        return
    owners = [
        (part, name, tensor)
        for part in layer.modules()
        for name, tensor in (
            *part.named_parameters(recurse=False),
            *part.named_buffers(recurse=False),
            *vars(part).items(),
        )
        if isinstance(tensor, Tensor)
    ]
    try:
        cast(Any, layer).reset_parameters()
    finally:
        for part, name, tensor in owners:
            if (new := getattr(part, name, None)) is not tensor:
                setattr(part, name, tensor)
                if isinstance(new, Tensor) and new.shape == tensor.shape and tensor.is_leaf:
                    tensor.copy_(new)


def _draw(agent: nn.Module) -> None:
    before = {weight: weight.clone() for weight in agent.parameters()}
    for weight in before:
        weight.fill_(torch.nan)
    with in_eval_mode(agent):  # or a spectral norm would learn from the NaN
        agent.apply(_reset)
    for weight, old in before.items():
        if not weight.isnan().any():
            continue
        if weight.dim() > 1:
            nn.init.kaiming_uniform_(weight, a=5**0.5)
        else:
            weight.copy_(old.flatten()[torch.randperm(old.numel())].view_as(old))


def _settle_parametrisations(agent: nn.Module) -> None:
    """A spectral norm's vectors still fit the old weights. They move in training mode only."""
    for weight in (layer for layer in agent.modules() if isinstance(layer, ParametrizationList)):
        modes = {part: part.training for part in weight.modules()}
        try:
            weight.train()
            for _ in range(_POWER_ITERATIONS):
                weight()
        finally:
            for part, mode in modes.items():
                part.training = mode
