"""Defines how kernels address tensors.

Helpers take index tensors that broadcast against each other, so the caller picks a tile's shape.
Tiles of a `View` put the pixels on their last axis. Triton then lays threads along the channels
where it can prove them adjacent, and otherwise along that axis: both formats are coalesced.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import block_for


class View(NamedTuple):
    """An [N, C, H, W] tensor with any strides. In a kernel, `data` is a pointer."""

    data: Any
    sample: int
    channel: int
    row: int
    column: int


class Dense(NamedTuple):
    """A channels-last tensor without gaps, whose channels come in `groups` equal parts."""

    data: Any
    height: int
    width: int
    groups: int


class Size(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Window:
    """A convolution's geometry: which pixels of the source each output reads.

    Along each axis, tap t of position p reads (p·stride − padding + t·dilation) / spacing.

    It reads zero where that is outside the source or not whole.
    """

    height: int
    width: int
    stride_h: int = 1
    stride_w: int = 1
    padding_h: int = 0
    padding_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    spacing_h: int = 1
    spacing_w: int = 1

    @property
    def may_leave_rows(self) -> bool:
        return _may_leave(self.height, self.padding_h, self.dilation_h, self.spacing_h)

    @property
    def may_leave_columns(self) -> bool:
        return _may_leave(self.width, self.padding_w, self.dilation_w, self.spacing_w)

    def transposed(self) -> "Window":
        """The window through which an input pixel finds the outputs that saw it."""
        return Window(
            *(self.height, self.width, self.spacing_h, self.spacing_w),
            *(-self.padding_h, -self.padding_w, -self.dilation_h, -self.dilation_w),
            *(self.stride_h, self.stride_w),
        )


def _may_leave(taps: int, padding: int, dilation: int, spacing: int) -> bool:
    """Whether a window can reach outside its source. Negative dilation marks a transposed one."""
    return padding != 0 or spacing != 1 or (dilation < 0 and taps > 1)


def view(tensor: Tensor) -> View:
    return View(tensor, *tensor.stride())


def dense(tensor: Tensor, groups: int = 1) -> Dense:
    return Dense(tensor, tensor.shape[2], tensor.shape[3], groups)


def empty_channels_last(like: Tensor, shape: Sequence[int], dtype: Any = None) -> Tensor:
    samples, channels, height, width = shape
    return like.new_empty(samples, height, width, channels, dtype=dtype).permute(0, 3, 1, 2)


def size_of(tensor: Tensor) -> Size:
    return Size(*tensor.shape[2:])


def pixel_count(tensor: Tensor) -> int:
    return tensor.shape[0] * tensor.shape[2] * tensor.shape[3]


def elementwise_blocks(channels: int, elements: int = 2048) -> tuple[int, int]:
    """The channels and pixels in a tile of a kernel that only streams memory."""
    block_channels = block_for(channels, largest=64)
    return block_channels, elements // block_channels


@triton.jit
def address(source: View, n: tl.tensor, c: tl.tensor, h: tl.tensor, w: tl.tensor) -> tl.tensor:
    pixel = n * source.sample + h * source.row + w * source.column
    return source.data + (pixel + c * source.channel)


@triton.jit
def unravel(pixel: tl.tensor, height: int, width: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sample, row and column of a pixel counted through the whole batch."""
    # Unsigned division takes fewer instructions.
    UNSIGNED: tl.constexpr = tl.uint64 if pixel.dtype.is_int64() else tl.uint32
    line = pixel.to(UNSIGNED) // tl.cast(width, UNSIGNED)
    n = line // tl.cast(height, UNSIGNED)
    h = line % tl.cast(height, UNSIGNED)
    w = pixel.to(UNSIGNED) % tl.cast(width, UNSIGNED)
    return n.to(pixel.dtype), h.to(pixel.dtype), w.to(pixel.dtype)


@triton.jit
def block_indices(
    program: tl.tensor, CHANNELS: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Split a program's number into a block of channels, which varies fastest, and the rest."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    return program % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C), program // BLOCKS


@triton.jit
def strided_offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offset, under `strides`, of the element that a row-major count calls `index`."""
    offset = index * 0
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        offset += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return offset


@triton.jit
def read_at(
    h: tl.tensor, w: tl.tensor, tap: tl.tensor, height: int, width: int, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row and column that a tap of the window at (h, w) reads, and whether they exist."""
    row = h * WINDOW.stride_h - WINDOW.padding_h + tap // WINDOW.width * WINDOW.dilation_h
    column = w * WINDOW.stride_w - WINDOW.padding_w + tap % WINDOW.width * WINDOW.dilation_w
    exists = (row >= 0) & (row % WINDOW.spacing_h == 0)
    exists &= (column >= 0) & (column % WINDOW.spacing_w == 0)
    row, column = row // WINDOW.spacing_h, column // WINDOW.spacing_w
    return row, column, exists & (row < height) & (column < width)


@triton.jit
def load_patches(
    source: Dense,
    group: tl.tensor,
    n: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    mask: tl.tensor,
    k: tl.tensor,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Element k of the window at (n, h, w), flattened as (row, column, channel of the group)."""
    tap = k // CHANNELS
    top = h * WINDOW.stride_h - WINDOW.padding_h
    left = w * WINDOW.stride_w - WINDOW.padding_w
    down = tap // WINDOW.width * WINDOW.dilation_h
    across = tap % WINDOW.width * WINDOW.dilation_w
    row = top + down
    column = left + across
    pitch = source.groups * CHANNELS
    if WINDOW.spacing_h * WINDOW.spacing_w == 1:
        # A pixel's part plus a tap's part: one of the two is constant in the caller's loop.
        corner = ((n * source.height + top) * source.width + left) * pitch + group * CHANNELS
        offset = corner + ((down * source.width + across) * pitch + k % CHANNELS)
    else:
        mask &= (row % WINDOW.spacing_h == 0) & (column % WINDOW.spacing_w == 0)
        row //= WINDOW.spacing_h
        column //= WINDOW.spacing_w
        pixel = (n * source.height + row) * source.width + column
        offset = pixel * pitch + group * CHANNELS + k % CHANNELS
    # Unsigned, one comparison tests both ends. These run for every load of the inner loops.
    UNSIGNED: tl.constexpr = tl.uint64 if k.dtype.is_int64() else tl.uint32
    if WINDOW.may_leave_rows:
        mask = row.to(UNSIGNED) < tl.where(mask, source.height, 0).to(UNSIGNED)
    in_depth = k < WINDOW.height * WINDOW.width * CHANNELS
    if WINDOW.may_leave_columns:
        mask &= column.to(UNSIGNED) < tl.where(in_depth, source.width, 0).to(UNSIGNED)
    else:
        mask &= in_depth
    return tl.load(source.data + offset, mask, other=0)
