"""Computes square max-pools and their gradients.

    out[i, j] = the maximum of the window at (i, j)·stride − padding

As in torch, the first of equal maxima wins, and the last NaN. `argmax` is uint8 and channels-last:
((row & 15) << 4) | (column & 15) of the winner, which is unique in a window of at most 16×16.

The maximum is separable. A program walks down a band of rows, takes each row's maxima once, and
keeps the few windows that are still open in registers: for 7×7 at stride 2, 16 comparisons for
an output rather than 48. Rows outside the map are clamped to it, since repeating one changes no
winner.

The backward pass gathers from the windows around a pixel, so it needs no atomics. At an even
stride, a cell of 2×2 pixels shares those windows and loads them once.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from .indexing import (
    Size,
    View,
    address,
    block_indices,
    elementwise_blocks,
    size_of,
    unravel,
    view,
)
from .launch import block_for, cdiv, launch, split_run
from .precision import round_to

LARGEST_POOL = 16


@dataclass(frozen=True)
class Pool:
    """A square max-pool's geometry. Kernels take it as a constant."""

    kernel: int
    stride: int
    padding: int

    @property
    def cell(self) -> int:
        """The side of a square of pixels that look for their gradients in the same windows."""
        return 2 - self.stride % 2

    def cells(self, size: Size) -> Size:
        """How many cells cover a map. They are aligned with the windows, not with the map."""
        return Size(*(cdiv(side + self.padding % self.cell, self.cell) for side in size))


def checked_pool(kernel: int, stride: int, padding: int) -> Pool:
    if kernel > LARGEST_POOL:
        raise ValueError(f"kernel is {kernel}; a max-pool's can be at most {LARGEST_POOL}")
    return Pool(kernel, stride, padding)


def band_rows(out: Tensor, programs_per_band: int) -> int:
    """Output rows for one program. Each band reads again the rows that it shares with the last."""
    return min(out.shape[2], split_run(out.shape[2], 1, programs_per_band, min_steps=4))


@triton.jit
def _winner(entries: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The winning (value, code) of a sequence in row-major order."""
    best, code = entries[0]
    for i in tl.static_range(1, len(entries)):
        value, its_code = entries[i]
        wins = (value > best) | (value != value)
        best = tl.where(wins, value, best)
        code = tl.where(wins, its_code, code)
    return best, code


@triton.jit
def pool_band(
    READ_ROW: tl.constexpr,
    source: tl.tuple,
    SETTINGS: tl.constexpr,
    out: View,
    argmax: View | None,
    n: tl.tensor,
    c: tl.tensor,
    j: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    size: Size,
    POOL: tl.constexpr,
) -> None:
    """Write output rows first..last − 1 at channels c and columns j.

    READ_ROW gives a row's float32 tile for each tile of input columns, with -inf outside the map.
    """
    KERNEL: tl.constexpr = POOL.kernel
    # A step takes the rows that start no earlier than one window and before the next. A window
    # is OPEN whole steps and the first HEAD rows of one more.
    STEP: tl.constexpr = POOL.stride if POOL.stride < KERNEL else KERNEL
    OPEN: tl.constexpr = (KERNEL - 1) // POOL.stride
    HEAD: tl.constexpr = KERNEL - OPEN * POOL.stride
    columns: tl.tuple = ()
    for tap in tl.static_range(KERNEL):
        columns += (j * POOL.stride - POOL.padding + tap,)
    windows: tl.tuple = ()
    for _ in tl.static_range(OPEN):
        windows += ((tl.full(mask.shape, 0, tl.float32), tl.full(mask.shape, 0, tl.int32)),)

    for step in range(first, last + OPEN):
        rows: tl.tuple = ()
        for i in tl.static_range(STEP):
            row = tl.cast(step, first.dtype) * POOL.stride - POOL.padding + i
            row = tl.minimum(tl.maximum(row, 0), size.height - 1)
            values = READ_ROW(source, row, columns, size.width, POOL, SETTINGS)
            entries: tl.tuple = ()
            for tap in tl.static_range(KERNEL):
                # A row of -inf is won by its first column inside the map.
                column = tl.maximum(columns[tap], 0)
                entries += ((values[tap], (column & 15).to(tl.int32)),)
            value, code = _winner(entries)
            code = tl.broadcast_to(code, mask.shape) | ((row & 15) << 4).to(tl.int32)
            rows += ((value, code),)

        best, winner = _winner(windows[:1] + rows[:HEAD])
        if OPEN > 0:
            whole = _winner(rows)
            still_open: tl.tuple = ()
            for i in tl.static_range(1, OPEN):
                still_open += (_winner((windows[i], whole)),)
            still_open += (whole,)
            windows = still_open
        closed = tl.cast(step, first.dtype) - OPEN
        if closed >= first:
            target = address(out, n, c, closed, j)
            tl.store(target, round_to(best, target.dtype.element_ty, False), mask)
            if argmax is not None:
                tl.store(address(argmax, n, c, closed, j), winner.to(tl.uint8), mask)


@triton.jit
def _load_row(
    source: tl.tuple,
    row: tl.tensor,
    columns: tl.tuple,
    width: int,
    POOL: tl.constexpr,
    SETTINGS: tl.constexpr,
) -> tl.tuple:
    corner, row_stride, column_stride, mask = source
    start = corner + row * row_stride
    values: tl.tuple = ()
    for tap in tl.static_range(len(columns)):
        inside = (columns[tap] >= 0) & (columns[tap] < width)
        value = tl.load(start + columns[tap] * column_stride, mask & inside)
        values += (tl.where(inside, value.to(tl.float32), float("-inf")),)
    return values


@triton.jit(do_not_specialize=["band"])
def _max_pool_kernel(
    x: View,
    out: View,
    argmax: View | None,
    size: Size,
    out_size: Size,
    band: int,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_J: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, rest = block_indices(tl.program_id(0).to(INDEX), CHANNELS, BLOCK_C)
    n, i, block = unravel(rest, tl.cdiv(out_size.height, band), tl.cdiv(out_size.width, BLOCK_J))
    c = c[:, None]
    j = block * BLOCK_J + tl.arange(0, BLOCK_J)[None, :]
    mask = (c < CHANNELS) & (j < out_size.width)
    last = tl.minimum(i * band + band, out_size.height)
    source = (address(x, n, c, 0, 0), x.row, x.column, mask)
    pool_band(_load_row, source, None, out, argmax, n, c, j, mask, i * band, last, size, POOL)


def max_pool_forward(
    x: Tensor, kernel: int, stride: int, padding: int, out: Tensor, argmax: Tensor | None
) -> None:
    """Overwrite `out`, and `argmax` unless it is None."""
    batch, channels, height, width = out.shape
    block_c = block_for(channels, largest=32)
    # Many open windows leave fewer registers for each.
    elements = 512 if kernel <= 4 * stride else 128
    block_j = block_for(width, largest=min(64, elements // block_c))
    programs_per_band = batch * cdiv(channels, block_c) * cdiv(width, block_j)
    band = band_rows(out, programs_per_band)
    launch(
        _max_pool_kernel,
        programs_per_band * cdiv(height, band),
        x=view(x),
        out=view(out),
        argmax=None if argmax is None else view(argmax),
        size=size_of(x),
        out_size=size_of(out),
        band=band,
        POOL=checked_pool(kernel, stride, padding),
        CHANNELS=channels,
        BLOCK_C=block_c,
        BLOCK_J=block_j,
        num_warps=max(1, block_c * block_j * 4 // elements),
    )


@triton.jit
def unpool(
    grad: View,
    argmax: View,
    c: tl.tensor,
    cell: tl.tensor,
    mask: tl.tensor,
    cells: Size,
    size: Size,
    out_size: Size,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """The sample of each cell and, for each of its pixels, (row, column, exists, gradient)."""
    CELL: tl.constexpr = POOL.cell
    WINDOWS: tl.constexpr = (POOL.kernel + POOL.stride - 1) // POOL.stride
    n, top, left = unravel(cell, cells.height, cells.width)
    # From here on, positions count from the padding's corner.
    top = (top + POOL.padding // CELL) * CELL
    left = (left + POOL.padding // CELL) * CELL
    # The last window that starts at or before the cell.
    i, j = top // POOL.stride, left // POOL.stride
    totals: tl.tuple = ()
    for _ in tl.static_range(CELL * CELL):
        totals += (tl.full((c + cell).shape, 0, tl.float32),)

    for up in range(WINDOWS):
        in_row = mask & (c < CHANNELS) & (i >= up) & (i - up < out_size.height)
        gradients = address(grad, n, c, i - up, j)
        codes = address(argmax, n, c, i - up, j)
        for back in tl.static_range(WINDOWS):
            inside = in_row & (j >= back) & (j - back < out_size.width)
            code = tl.load(codes - back * argmax.column, inside).to(tl.int32)
            value = tl.load(gradients - back * grad.column, inside, other=0).to(tl.float32)
            updated: tl.tuple = ()
            for pixel in tl.static_range(CELL * CELL):
                h, w = top + pixel // CELL - POOL.padding, left + pixel % CELL - POOL.padding
                won = code == ((h & 15) << 4 | w & 15).to(tl.int32)
                # Only this far past the window's end can another pixel share a winner's code.
                if WINDOWS * POOL.stride > 16:
                    won &= h + POOL.padding - (i - up) * POOL.stride < POOL.kernel
                    won &= w + POOL.padding - (j - back) * POOL.stride < POOL.kernel
                updated += (tl.where(won, totals[pixel] + value, totals[pixel]),)
            totals = updated

    pixels: tl.tuple = ()
    for pixel in tl.static_range(CELL * CELL):
        h, w = top + pixel // CELL - POOL.padding, left + pixel % CELL - POOL.padding
        exists = mask & (h >= 0) & (h < size.height) & (w >= 0) & (w < size.width)
        pixels += ((h, w, exists, totals[pixel]),)
    return n, pixels


@triton.jit(do_not_specialize=["count"])
def _max_pool_gradient_kernel(
    grad: View,
    argmax: View,
    grad_x: View,
    count: tl.tensor,
    cells: Size,
    size: Size,
    out_size: Size,
    POOL: tl.constexpr,
    CHANNELS: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, block = block_indices(tl.program_id(0).to(INDEX), CHANNELS, BLOCK_C)
    c = c[:, None]
    cell = block * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    n, pixels = unpool(grad, argmax, c, cell, cell < count, cells, size, out_size, POOL, CHANNELS)
    for pixel in tl.static_range(len(pixels)):
        h, w, exists, total = pixels[pixel]
        target = address(grad_x, n, c, h, w)
        tl.store(target, round_to(total, target.dtype.element_ty, TF32), exists & (c < CHANNELS))


def max_pool_backward(
    grad: Tensor,
    argmax: Tensor,
    kernel: int,
    stride: int,
    padding: int,
    grad_x: Tensor,
    tf32: bool = False,
) -> None:
    """Overwrite `grad_x`, on request rounded for tl.dot."""
    pool, (batch, channels) = checked_pool(kernel, stride, padding), grad_x.shape[:2]
    cells = pool.cells(size_of(grad_x))
    count = batch * cells.height * cells.width
    block_c, block_p = elementwise_blocks(channels, elements=1024)
    launch(
        _max_pool_gradient_kernel,
        cdiv(channels, block_c) * cdiv(count, block_p),
        grad=view(grad),
        argmax=view(argmax),
        grad_x=view(grad_x),
        count=count,
        cells=cells,
        size=size_of(grad_x),
        out_size=size_of(grad),
        POOL=pool,
        CHANNELS=channels,
        TF32=tf32,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )
