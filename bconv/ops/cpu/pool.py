"""Max-pooling."""

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.call import Gradients, is_channels_last
from bconv.ops.cpu import native
from bconv.ops.pool import PoolCall

# The kernels number a plane's pixels with 32 bits.
LARGEST_PLANE = 1 << 26


def covers(call: PoolCall) -> bool:
    return call.may_use_kernels() and call.x.shape[2] * call.x.shape[3] <= LARGEST_PLANE


def pays_off(call: PoolCall, training: bool) -> bool:
    return call.kept_bytes() * call.size**2 >= 100_000


def loses_to_eager_torch(call: PoolCall, training: bool) -> bool:
    """torch takes all of a pixel's channels at once, which wins where windows hardly overlap."""
    overlap, channels = (2, 16) if training else (1, 64)
    small = call.size <= min(4, overlap * call.stride)
    return small and call.x.shape[1] >= channels and is_channels_last(call.x)


def forward(call: PoolCall, out: Tensor, kept: Tensor | None) -> None:
    native.launch(_cpu.pool_forward, call.x, call.window(), out, kept)


def backward(call: PoolCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
    argmax = kept.contiguous(memory_format=torch.channels_last)
    native.launch(_cpu.pool_backward, grad, argmax, call.window(), *outs)
