"""Runs one call of torch's convolution or max-pool on the kernels."""

import functools
import os
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv import internals
from bconv.ops.backends import forced_backend
from bconv.ops.checks import autocast
from bconv.ops.conv import conv2d
from bconv.ops.dispatch import find
from bconv.ops.pool import max_pool2d
from bconv.ops.prepared import Prepared
from bconv.ops.reference.call import Tensors
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.pool import LARGEST_WINDOW, PoolCall

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# With less work than this, the kernels cannot repay the Python around them.
_FEWEST_PRODUCTS, _FEWEST_POOLED = 1 << 21, 1 << 14
_BACKEND = os.environ.encodekey("BCONV_BACKEND")


class Convolution(NamedTuple):
    """The arguments of `F.conv2d`. `geometry` is the stride, padding, dilation and groups."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: tuple[Any, ...]

    def run(self) -> Tensor:
        try:
            y = conv2d(*self[:3], *self.geometry)
        except (TypeError, ValueError):
            F.conv2d(*self[:3], *self.geometry)  # raises what the user's code may expect
            raise
        return _laid_out(y, self.x, self.weight)

    def has_kernels(self) -> bool:
        tensors = autocast((_batched(self.x), self.weight, None, self.bias, None))
        return prepared(ConvCall, tensors, (*self.geometry, False, None)) is not None


class Pooling(NamedTuple):
    """The arguments of `F.max_pool2d`. `window` is the size, stride and padding."""

    x: Tensor
    window: tuple[int, int, int]

    def run(self) -> Tensor:
        try:
            y = max_pool2d(self.x, *self.window)
        except (TypeError, ValueError):
            F.max_pool2d(self.x, *self.window)
            raise
        return _laid_out(y, self.x)

    def has_kernels(self) -> bool:
        return prepared(PoolCall, (_batched(self.x),), self.window) is not None


def prepared(kind: Any, tensors: Tensors, options: tuple[Any, ...]) -> Prepared | None:
    """The call's plan on the kernels, or None if the call is bad or torch is faster."""
    try:
        found = find(kind, tensors, options)
    except (TypeError, ValueError):
        forced_backend()  # a bad setting is no bad call, and must be reported
        return None
    return found if isinstance(found, Prepared) else None


def is_small(layer: Any, x: Any, weight: Any = None, bias: Any = None) -> bool:
    """Whether a call is torch's for its size alone. A forced backend takes every call."""
    is_known = type(x) is Tensor and type(weight) in internals.ORDINARY_TYPES
    if not is_known or internals.raw_variable(_BACKEND) or torch.jit.is_tracing():
        return False
    if weight is None:
        return x.numel() < _FEWEST_POOLED
    return bool(x.numel() * weight.numel() < _FEWEST_PRODUCTS * layer.in_channels)


def signature_of(x: Any) -> Hashable:
    """What mostly decides between torch and the kernels, for one layer. None for an unusual x."""
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        return None
    modes = torch.is_grad_enabled(), internals.is_any_autocast_enabled()
    return x.shape, x.stride(), x.dtype, x.is_cpu, modes, internals.raw_variable(_BACKEND)


def geometry_of(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.stride, conv.padding, conv.dilation, conv.groups


def convolution(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Any) -> Convolution | None:
    """The layer's call for the kernels, or None if it is left to torch."""
    if not _suits_kernels(x, weight, bias):
        return None
    if conv.padding_mode == "zeros":
        return Convolution(x, weight, bias, geometry_of(conv))
    padded = F.pad(x, internals.padding_of(conv), conv.padding_mode)
    return Convolution(padded, weight, bias, (conv.stride, 0, conv.dilation, conv.groups))


def window_of(pool: nn.MaxPool2d) -> tuple[int, int, int] | str:
    """Its size, stride and padding; or why the kernels cannot take it."""
    if pool.return_indices or pool.ceil_mode or _side(pool.dilation) != 1:
        return "the kernels have no return_indices, ceil_mode or dilation"
    size, stride, padding = _side(pool.kernel_size), _side(pool.stride), _side(pool.padding)
    if size is None or stride is None or padding is None or size > LARGEST_WINDOW:
        return f"the kernels take square windows of up to {LARGEST_WINDOW} pixels"
    return size, stride, padding


def pooling(pool: nn.MaxPool2d, x: Tensor) -> Pooling | None:
    """The layer's call for the kernels, or None if it is left to torch."""
    if not _suits_kernels(x):
        return None
    window = window_of(pool)
    return None if isinstance(window, str) else Pooling(x, window)


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """The layout that torch gives the output of a convolution or a pool of these."""
    for tensor in tensors:
        if _reads_as_channels_last(tensor.shape, tensor.stride()):
            return torch.channels_last
    return torch.contiguous_format


def _laid_out(y: Tensor, *tensors: Tensor) -> Tensor:
    """y in the layout that torch would give it, so that the user's `view` of it works."""
    if torch.compiler.is_compiling() or y.dim() != 4:
        return y
    layout = layout_of(*tensors)
    return y if y.is_contiguous(memory_format=layout) else y.clone(memory_format=layout)


@functools.lru_cache(maxsize=1024)
def _reads_as_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """torch's rule: the strides grow from channels to samples, and not merely by ties."""
    least = 0
    for axis in (1, 3, 2):
        if strides[axis] < least:
            return False
        least = strides[axis] * max(1, shape[axis])
    return 0 < strides[1] < least <= strides[0]


def _batched(x: Tensor) -> Tensor:
    return x[None] if x.dim() == 3 else x


def _suits_kernels(*tensors: Any) -> bool:
    # An export's tensors are stand-ins. Elsewhere, a subclass may know torch's functions only.
    known = internals.ORDINARY_TYPES.issuperset(map(type, tensors)) or torch.compiler.is_exporting()
    x = tensors[0]
    if not known or x is None or torch.jit.is_tracing():
        return False
    return x.dtype in DTYPES and x.layout == torch.strided and not x.is_nested


def _side(value: Any) -> int | None:
    if type(value) is int:
        return value
    is_square = isinstance(value, (tuple, list)) and 0 < len(value) <= 2 and value[0] == value[-1]
    return _side(value[0]) if is_square else None
