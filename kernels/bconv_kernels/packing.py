"""Packs operands as the tensor cores want them: rounded, with the summed axis adjacent.

Weights become one matrix [columns, depth] for each group, on every call, so no copy can go stale.
An input is copied only if it is not channels-last or needs rounding to TF32. The products read it
K² times, and a plain 16-byte load is the only kind that goes straight to shared memory.
"""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from .entry import job
from .indexing import (
    Size,
    View,
    address,
    block_indices,
    elementwise_blocks,
    pixel_count,
    size_of,
    strided_offset,
    unravel,
    view,
)
from .launch import block_for, cdiv, launch
from .noise import MIN_WEIGHT_ENERGY, WEIGHTS_GAIN, energy
from .precision import round_to

# Orders of the axes g(roup), b(ranch), o(ut channel), i(n channel), h and w: group, columns, depth.
# A tensor core leaves two adjacent columns in one thread, so interleaved branches gate for free.
INTERLEAVED = "g ob hwi"
STACKED = "g bo hwi"
TRANSPOSED = "g i hwbo"


@job()
def _pack_weights_kernel(
    program: tl.tensor,
    weights: tl.tuple,
    strides: tl.tuple,
    packed: tl.tensor,
    basis: tl.tensor | None,
    points: int,
    count: tl.tensor,
    sizes: tl.tuple,
    branch_step: tl.tensor,
    filled: int,
    tap_strides: tl.tuple,
    TAPS: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index = program.to(INDEX) * BLOCK + tl.arange(0, BLOCK)[None, :]
    point = tl.arange(0, BLOCK_POINTS).to(INDEX)[:, None]
    value = tl.full((BLOCK_POINTS, BLOCK), 0, tl.float32)
    energies = tl.full((1, BLOCK), 0, tl.float32)
    for branch in tl.static_range(len(weights)):
        source = weights[branch] + strided_offset(index, sizes, strides[branch])
        mask = (index < count) & (index // branch_step % len(weights) == branch)
        mask &= index % sizes[5] < filled
        for tap in range(TAPS):
            weight = tl.load(source, mask, other=0).to(tl.float32)
            if basis is None:
                value += weight
            else:
                value += weight * tl.load(basis + tap * BLOCK_POINTS + point)
                energies += energy(weight, MIN_WEIGHT_ENERGY)
            source += tap_strides[branch]
    DTYPE: tl.constexpr = packed.dtype.element_ty
    stored = (point < points) & (index < count)
    tl.store(packed + point * count + index, round_to(value, DTYPE, TF32), stored)
    if basis is not None:
        last = packed + tl.cast(points, INDEX) * count
        tl.store(last + index, round_to(energies * WEIGHTS_GAIN, DTYPE, TF32), index < count)


def pack_weights(
    weights: Sequence[Tensor],
    order: str,
    groups: int,
    dtype: torch.dtype,
    tf32: bool,
    basis: Tensor | None = None,
    points: int = 1,
    zeros: int = 0,
) -> Tensor:
    """Return [planes·groups, columns, depth] with the axes in `order`, whose parts are those three.

    With a `basis` [taps, a power of two], each row of taps is replaced by its values at `points`,
    a plane for each, and by its energy, in one more plane. The last axis is lengthened by `zeros`.
    """
    out_channels, in_channels, height, width = weights[0].shape
    taps = 1 if basis is None else width
    size = {"g": groups, "b": len(weights), "o": out_channels // groups, "i": in_channels}
    size |= {"h": height, "w": width // taps}
    axes = order.replace(" ", "")
    size[axes[-1]] += zeros
    sizes = tuple(size[axis] for axis in axes)

    def strides(weight: Tensor) -> tuple[int, ...]:
        stride = dict(zip("oihw", weight.stride(), strict=True))
        stride |= {"g": stride["o"] * size["o"], "b": 0}
        return tuple(stride[axis] for axis in axes)

    matrices, columns, depth = (math.prod(size[axis] for axis in part) for part in order.split())
    planes = 1 if basis is None else points + 1
    packed = weights[0].new_empty(planes * matrices, columns, depth, dtype=dtype)
    count, block_points = math.prod(sizes), 1 if basis is None else basis.shape[1]
    block = block_for(4096 // block_points, largest=1024)
    launch(
        _pack_weights_kernel,
        cdiv(count, block),
        weights=tuple(weights),
        strides=tuple(strides(weight) for weight in weights),
        packed=packed,
        basis=basis,
        points=points,
        count=count,
        sizes=sizes,
        branch_step=math.prod(sizes[axes.index("b") + 1 :]),
        filled=sizes[-1] - zeros,
        tap_strides=tuple(weight.stride(3) for weight in weights),
        TAPS=taps,
        TF32=tf32,
        BLOCK_POINTS=block_points,
        BLOCK=block,
    )
    return packed


@job("pixels")
def _pack_input_kernel(
    program: tl.tensor,
    source: View,
    packed: View,
    pixels: tl.tensor,
    size: Size,
    CHANNELS: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, block = block_indices(program.to(INDEX), CHANNELS, BLOCK_C)
    c = c[:, None]
    pixel = block * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    n, h, w = unravel(pixel, size.height, size.width)
    inside = (pixel < pixels) & (c < CHANNELS)
    value = tl.load(address(source, n, c, h, w), inside)
    tl.store(address(packed, n, c, h, w), round_to(value, value.dtype, TF32), inside)


def pack_input(x: Tensor, tf32: bool) -> Tensor:
    """Return x, channels-last and rounded for tl.dot."""
    if not tf32 and x.is_contiguous(memory_format=torch.channels_last):
        return x
    packed = torch.empty_like(x, memory_format=torch.channels_last)
    block_c, block_p = elementwise_blocks(x.shape[1], elements=4096)
    launch(
        _pack_input_kernel,
        cdiv(x.shape[1], block_c) * cdiv(pixel_count(x), block_p),
        source=view(x),
        packed=view(packed),
        pixels=pixel_count(x),
        size=size_of(x),
        CHANNELS=x.shape[1],
        TF32=tf32,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )
    return packed
