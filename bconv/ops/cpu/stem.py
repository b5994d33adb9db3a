"""The plan for the fused stem, which takes RGB frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import native
from bconv.ops.cpu.pool import LARGEST_PLANE
from bconv.ops.cpu.shapes import LARGEST_TILE, Axis, AxisShape, axis_choices
from bconv.ops.reference.call import CPU_KERNEL_DTYPES, Plan
from bconv.ops.reference.stem import StemCall

# Frames whose gradient one thread sums. Fixed, so that the result does not depend on the threads.
_FRAMES_PER_PART = 8


def prepare(call: StemCall, needs: Sequence[bool], forced: bool) -> Plan | None:
    (count, height, width, colours), taps = call.x.shape, call.weight.shape[2:]
    fits = colours == 3 and height * width <= LARGEST_PLANE and max(taps) <= LARGEST_TILE
    wins = call.x.numel() * len(call.weight) >= 100_000
    if not (fits and call.weight.dtype in CPU_KERNEL_DTYPES and (wins or forced)):
        return None
    tiling = tiles_for(height, taps[0]), tiles_for(width, taps[1]), call.window()
    convolve, correlate = (native.bind(k, *tiling) for k in (_cpu.stem_forward, _cpu.stem_backward))
    parts = -(-count // _FRAMES_PER_PART)

    def forward(tensors: Any, out: Tensor, saved: Tensor | None) -> None:
        frames, weight, bias = tensors
        convolve(
            frames.contiguous().permute(0, 3, 1, 2), weight, bias.float().contiguous(), out, saved
        )

    def backward(tensors: Any, grad: Tensor, saved: Tensor, outs: Any) -> None:
        frames = tensors[0].contiguous().permute(0, 3, 1, 2)
        shares = [grad.new_empty(parts, *t.shape, dtype=torch.float32) for t in tensors[1:]]
        argmax = saved.contiguous(memory_format=torch.channels_last)
        correlate(frames, grad, argmax, shares[0].flatten(0, 1), shares[1].flatten())
        for out, share in zip(outs[1:], shares, strict=True):
            if out is not None:
                out.copy_(share.sum(0))

    return Plan(forward, backward)


def tiles_for(side: int, taps: int) -> Axis:
    choices = axis_choices(AxisShape(side, taps, taps // 2, 1))
    return min(choices, key=lambda choice: choice[0].transform * choice[1])[0]
