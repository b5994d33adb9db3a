"""Tells where a module's weights lie, so that its inputs can follow, and fetches results back."""

import torch
from torch import Tensor, nn


def first_weight(module: nn.Module) -> Tensor:
    """Its first parameter. For a module without any, an empty tensor of torch's defaults."""
    return next(module.parameters(), torch.empty(0))


def device_of(module: nn.Module) -> torch.device:
    return first_weight(module).device


def as_float64(tensor: Tensor) -> Tensor:
    """Its values alone, on the CPU, since not every device has float64."""
    return torch.as_tensor(tensor).detach().to("cpu", torch.float64)
