"""Turns whatever a user passes as directions or indices into checked tensors."""

from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bconv.spectra.patches import check_finite

Directions = Tensor | NDArray[Any] | Sequence[Tensor] | Sequence[Sequence[float]]
Indices = Tensor | NDArray[Any] | Sequence[int] | Sequence[Sequence[int]]


def as_directions(
    directions: Directions, channels: int, rows: Tensor, spatial: bool = False
) -> Tensor:
    """[m, channels], or if `spatial` also [m, channels, h, w], with the rows' dtype and device."""
    wanted = f"shape [m, {channels}], one row of weights on the output channels per direction"
    wanted += f", or [m, {channels}, h, w]" if spatial else ""
    ranks = (2, 4) if spatial else (2,)
    tensor = as_tensor("directions", directions, f"a tensor of {wanted}")
    if tensor.is_complex():
        raise TypeError(f"directions must be real; got {tensor.dtype}")
    if tensor.dim() not in ranks or tensor.shape[1] != channels or 0 in tensor.shape[2:]:
        hint = "; for one direction, pass directions[None]" if tensor.dim() + 1 in ranks else ""
        raise ValueError(f"directions must have {wanted}; got {list(tensor.shape)}{hint}")
    tensor = tensor.to(rows)
    check_finite("directions", tensor)
    return tensor


def as_indices(name: str, indices: int | Indices, size: int, device: torch.device) -> Tensor:
    """Positions in range(size). Negative ones count from the end."""
    tensor = as_tensor(name, indices, "a list of ints")
    if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must hold ints; got {tensor.dtype}")
    tensor = tensor.to(device, torch.int64)
    outside = tensor[(tensor < -size) | (tensor >= size)]
    if len(outside):
        raise IndexError(f"{name} must be from 0 to {size - 1}; got {int(outside[0])}")
    return torch.where(tensor < 0, tensor + size, tensor)


def as_filter_indices(name: str, indices: Indices, eigenvalues: Tensor) -> Tensor:
    """[m, k], for eigenvalues [m, r], from indices [m, k] or [k]."""
    count, rank = eigenvalues.shape
    tensor = as_indices(name, indices, rank, eigenvalues.device)
    if tensor.dim() == 0 or tensor.shape[:-1] not in ((), (count,)):
        raise ValueError(f"{name} must have shape [k] or [{count}, k]; got {list(tensor.shape)}")
    return tensor.expand(count, tensor.shape[-1])


def as_count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or isinstance(value, bool):
        raise TypeError(f"{name} must be an int; got {value!r}")
    if index(value) < 0:
        raise ValueError(f"{name} must be 0 or more; got {value}")
    return index(value)


def as_tensor(name: str, value: Any, wanted: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        # A copy, since torch refuses reversed arrays such as argsort(...)[::-1].
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be {wanted}; got {type(value).__name__}: {error}") from error
