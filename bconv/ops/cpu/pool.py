"""The plan for max-pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import native
from bconv.ops.reference.call import CPU_KERNEL_DTYPES, Plan
from bconv.ops.reference.pool import PoolCall

# The kernels number a plane's pixels with 32 bits.
LARGEST_PLANE = 1 << 26


def prepare(call: PoolCall, needs: Sequence[bool], forced: bool) -> Plan | None:
    covered = (
        call.x.dtype in CPU_KERNEL_DTYPES and call.x.shape[2] * call.x.shape[3] <= LARGEST_PLANE
    )
    wins = call.saved_bytes() * call.size**2 >= 100_000 and not call.suits_torch(any(needs))
    if not (covered and (wins or forced)):
        return None
    pool, unpool = (native.bind(k, call.window()) for k in (_cpu.pool_forward, _cpu.pool_backward))

    def backward(tensors: Any, grad: Tensor, saved: Tensor, outs: Any) -> None:
        unpool(grad, saved.contiguous(memory_format=torch.channels_last), *outs)

    return Plan(lambda tensors, out, saved: pool(*tensors, out, saved), backward)
