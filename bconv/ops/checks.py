"""Argument checks that several operations share."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from bconv.internals import is_any_autocast_enabled


def pair(name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    """An int, or one for each axis, as two ints."""
    if type(value) is tuple and len(value) == 2:
        first, second = value
        if type(first) is int and type(second) is int and first >= least and second >= least:
            return first, second
    has_axes = isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0
    values: Any = value if has_axes else (value,)
    try:
        numbers = [number if isinstance(number, int) else index(number) for number in values]
    except TypeError:
        numbers = []
    if len(numbers) not in (1, 2) or min(numbers) < least:
        raise ValueError(f"{name} must be an int of at least {least}, or two; got {value!r}")
    return numbers[0], numbers[-1]


def check_dimensions(name: str, tensor: Tensor, axes: str, *allowed: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if allowed and tensor.dim() not in allowed:
        raise ValueError(f"{name} must have shape {axes}; got {list(tensor.shape)}")


def check_shape(name: str, tensor: Tensor | None, shape: torch.Size) -> None:
    if tensor is not None and getattr(tensor, "shape", None) != shape:
        check_dimensions(name, tensor, "")
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(tensor.shape)}")


def autocast(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments as a convolution or a matrix product would cast them, in an autocast region."""
    x = tensors[0]
    # torch's quick question leaves some devices out.
    if not isinstance(x, Tensor) or ((x.is_cpu or x.is_cuda) and not is_any_autocast_enabled()):
        return tensors
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    others = {torch.float32, torch.bfloat16, torch.float16} - {dtype}
    return tuple(
        [t.to(dtype) if isinstance(t, Tensor) and t.dtype in others else t for t in tensors]
    )


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if other.device != tensor.device:
        raise ValueError(
            f"{name} is on {tensor.device} but {other_name} is on {other.device}; "
            "move them to one device with .to()"
        )


def check_alike(name: str, tensor: Tensor, **others: Tensor | None) -> None:
    """The tensors share a device and a floating-point dtype."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"{name} must have a floating-point dtype; got {tensor.dtype}")
    for other_name, other in others.items():
        if other is None:
            continue
        if not isinstance(other, Tensor) or other.device != tensor.device:
            check_dimensions(other_name, other, "")
            check_device(name, tensor, other_name, other)
        if other.dtype != tensor.dtype:
            raise TypeError(
                f"{name} is {tensor.dtype} but {other_name} is {other.dtype}; "
                "give them one dtype with .to()"
            )


def check_branches(x: Tensor, u: Tensor, v: Any, bias_u: Any, bias_v: Any) -> None:
    check_shape("weight_v", v, u.shape)
    check_shape("bias_u", bias_u, u.shape[:1])
    check_shape("bias_v", bias_v, u.shape[:1])
    check_alike("x", x, weight_u=u, weight_v=v, bias_u=bias_u, bias_v=bias_v)
