"""Computes a K×1 convolution at stride 1, with weights for each plane n, loading each row once.

    out[n, (g, o), h, w] = Σ_t Σ_c packed[(n, g), o, (t, c)] · source[n, (g, c), h − padding + t, w]

Both tensors are channels-last. The implicit product loads every input K times from the L2 cache,
which limits it when there are few channels. Here a program keeps one group's weights in shared
memory and walks down 64 lines w at once. Its sums are K slots side by side, one for each
output row that is still open. One wide product adds an input row to them all; the first is then
complete, and the others move up, from register to register.

The weights' gradient multiplies two rows of the output's gradient with the K + 1 input rows that
they saw, so it fills all eight slots at K = 7, and loads each input four times rather than seven.

With `paired`, planes 2m and 2m + 1 multiply as the points of a paired plan in `fourier` do, except
for the last two, which stay apart. The programs that read a pair are adjacent, and meet in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .entry import job
from .generation import generation_of
from .indexing import Dense, Window, dense
from .launch import PROGRAMS_TO_FILL_GPU, block_for, cdiv, launch
from .precision import dot, round_to, via_registers

# Eight slots of 32 columns are the widest wgmma, and half of a thread's registers.
BLOCK_LINES = 64
MAX_TAPS = 8
MAX_CHANNELS = 64


def can_slide(window: Window, channels: int) -> bool:
    """Whether `slide` takes this window and its transpose, at `channels` in a group."""
    plain = window.width == window.stride_h == window.dilation_h == 1
    return plain and window.padding_h < window.height <= MAX_TAPS and channels <= MAX_CHANNELS


def _rows(tensor: Tensor, groups: int) -> Dense:
    """Without the width, which follows the batch, so that a new batch compiles nothing."""
    return dense(tensor, groups)._replace(width=0)


@triton.jit
def _split_columns(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """A tile's columns in equal parts, from the left."""
    if PARTS == 1:
        parts = (tile,)
    else:
        halves = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        parts = _split_columns(left, PARTS // 2) + _split_columns(right, PARTS // 2)
    return parts


@triton.jit
def _concat_columns(parts: tl.tuple) -> tl.tensor:
    """The inverse of `_split_columns`."""
    if len(parts) == 1:
        tile = parts[0]
    else:
        HALF: tl.constexpr = len(parts) // 2
        halves = tl.permute(
            tl.join(_concat_columns(parts[:HALF]), _concat_columns(parts[HALF:])), (0, 2, 1)
        )
        tile = tl.reshape(halves, (halves.shape[0], 2 * halves.shape[2]))
    return tile


@triton.jit
def _store_row(top: tl.tensor, pitch: int, h: int, sums: tl.tensor, mask: tl.tensor) -> None:
    if h >= 0:
        tl.store(top + h * pitch, round_to(sums, top.dtype.element_ty, False), mask)


@triton.jit
def _paired_factor(n: tl.tensor, part: tl.tensor, planes: int) -> tuple[tl.tensor, tl.tensor]:
    """Plane n of a product adds up sign · plane `part` of its pair · the other factor's plane."""
    last = n // 2 == (planes - 1) // 2
    sign = tl.where(last, tl.where(part == n % 2, 1.0, 0.0), tl.where(part + n % 2 == 0, 1.0, -1.0))
    return tl.where(last, n, n ^ part), sign


@job("lines", "planes")
def _slide_kernel(
    program: tl.tensor,
    source: Dense,
    packed: tl.tensor,
    out: Dense,
    lines: tl.tensor,
    planes: int,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    TF32: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = WINDOW.height
    TRANSPOSED: tl.constexpr = WINDOW.dilation_h < 0
    # Input row r completes output row r − LAG.
    LAG: tl.constexpr = -WINDOW.padding_h if TRANSPOSED else TAPS - 1 - WINDOW.padding_h
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    program = program.to(INDEX)
    first_column = program % BLOCKS * BLOCK_COLUMNS
    group = program // BLOCKS % source.groups
    block, per_plane = program // BLOCKS // source.groups, tl.cdiv(lines, BLOCK_LINES)
    n = block // PARTS // per_plane * PARTS + block % PARTS
    line = block // PARTS % per_plane * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
    c = tl.arange(0, PARTS * BLOCK_C) % BLOCK_C
    source_n, weights_n = n, n
    if PARTS == 2:
        part = tl.arange(0, 2 * BLOCK_C) // BLOCK_C
        source_n = n // 2 * 2 + part[None, :]
        weights_n, sign = _paired_factor(n, part[:, None], planes)

    wide = tl.arange(0, SLOTS * BLOCK_COLUMNS)[None, :]
    slot, slot_column = wide // BLOCK_COLUMNS, first_column + wide % BLOCK_COLUMNS
    tap = slot if TRANSPOSED else TAPS - 1 - slot
    matrix = weights_n * source.groups + group
    offset = ((matrix * COLUMNS + slot_column) * TAPS + tap) * CHANNELS + c[:, None]
    inside = (c < CHANNELS)[:, None] & (slot_column < COLUMNS) & (slot < TAPS)
    weights = tl.load(packed + offset, inside, other=0)
    if PARTS == 2:
        weights = (weights.to(tl.float32) * sign).to(weights.dtype)

    # Offsets in units of a group's channels or columns.
    pitch, within_row = lines.to(INDEX) * source.groups, line * source.groups + group
    column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    top = source.data + ((source_n * source.height * pitch + within_row) * CHANNELS + c[None, :])
    out_top = out.data + ((n * out.height * pitch + within_row) * COLUMNS + column)
    loaded = (line < lines) & (c < CHANNELS)[None, :]
    stored = (line < lines) & (column < COLUMNS)

    sums = tl.full((BLOCK_LINES, SLOTS * BLOCK_COLUMNS), 0, tl.float32)
    for r in range(source.height):
        row = tl.load(top + r * pitch * CHANNELS, loaded, other=0)
        slots = _split_columns(dot(row, weights, sums, TF32), SLOTS)
        _store_row(out_top, pitch * COLUMNS, r - LAG, slots[0], stored)
        moved = slots[1:]
        moved += (tl.full((BLOCK_LINES, BLOCK_COLUMNS), 0, tl.float32),)
        sums = _concat_columns(moved)
    last_rows = _split_columns(sums, SLOTS)
    for i in tl.static_range(TAPS - 1 - LAG):
        _store_row(out_top, pitch * COLUMNS, source.height + i - LAG, last_rows[i], stored)


def slide(
    source: Tensor, packed: Tensor, window: Window, out: Tensor, tf32: bool, paired: bool = False
) -> None:
    """Convolve `source` with packed weights [planes·groups, columns, depth] into `out`."""
    groups, columns = len(packed) // len(source), packed.shape[1]
    channels, lines = source.shape[1] // groups, source.shape[3]
    slots, block_c = block_for(window.height), block_for(channels, smallest=16)
    generation, parts = generation_of(source.device), 1 + paired
    row_bytes = parts * block_c * source.element_size()
    # At most 32 KB of weights, so that several programs share a multiprocessor, or 16 KB if they
    # have to pass through registers.
    widest = 128 if generation.reads_shared_operands else 64
    block_columns = block_for(columns, 16, 32 if row_bytes <= widest else 16)
    # With one slot no sum outlives a step, and Triton 3.6 fails to pipeline the loop.
    stages = 1 if slots == 1 else 4 if row_bytes <= 128 else 3
    buffered = row_bytes * (slots * block_columns + (stages - 1) * BLOCK_LINES)
    if stages > 2 and not generation.fits_twice(buffered):
        stages -= 1
    programs = cdiv(lines, BLOCK_LINES) * len(packed) * cdiv(columns, block_columns)
    launch(
        _slide_kernel,
        programs,
        source=_rows(source, groups),
        packed=packed,
        out=_rows(out, groups),
        lines=lines,
        planes=len(source),
        WINDOW=window,
        CHANNELS=channels,
        COLUMNS=columns,
        PARTS=parts,
        TF32=tf32,
        SLOTS=slots,
        BLOCK_LINES=BLOCK_LINES,
        BLOCK_COLUMNS=block_columns,
        BLOCK_C=block_c,
        num_stages=stages,
    )


@triton.jit(do_not_specialize=["lines", "run"])
def _slide_gradient_kernel(
    source: Dense,
    gated: Dense,
    partials: tl.tensor,
    lines: tl.tensor,
    run: int,
    matrices: int,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
    TF32: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    C_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    matrix, split = program // C_BLOCKS % matrices, program // C_BLOCKS // matrices
    n, group = matrix // source.groups, matrix % source.groups
    # In pairs, a plane's two terms count as splits of their own.
    gated_n, source_n, number = n, n, split // PARTS
    if PARTS == 2:
        source_n, sign = _paired_factor(n, split % 2, matrices // source.groups)
        gated_n = n // 2 * 2 + split % 2
    tall, wide = tl.arange(0, ROWS * BLOCK_COLUMNS), tl.arange(0, SLOTS * BLOCK_C)[None, :]
    row, column = tall // BLOCK_COLUMNS, tall % BLOCK_COLUMNS
    slot, c = wide // BLOCK_C, program % C_BLOCKS * BLOCK_C + wide % BLOCK_C

    # Steps go down the rows first, while the input rows that they share are in the L2 cache.
    down = tl.cdiv(gated.height, ROWS)
    end = tl.minimum(number * run + run, down * tl.cdiv(lines, BLOCK_LINES))
    if PARTS == 2:
        end = tl.where(sign == 0, 0, end)
    sums = tl.full((ROWS * BLOCK_COLUMNS, SLOTS * BLOCK_C), 0, tl.float32)
    # wgmma takes its left operand from registers, so the wider one goes there.
    if TRANSPOSES:
        sums = tl.trans(sums)
    for step in tl.range(number * run, end, num_stages=1 if TRANSPOSES else None):
        line = step // down * BLOCK_LINES + tl.arange(0, BLOCK_LINES).to(INDEX)[:, None]
        top = step % down * ROWS
        h = top + row[None, :]
        offset = (((gated_n * gated.height + h) * lines + line) * source.groups + group) * COLUMNS
        inside = (line < lines) & ((h < gated.height) & (column < COLUMNS)[None, :])
        gradient = tl.load(gated.data + (offset + column[None, :]), inside, other=0)
        r = top - WINDOW.padding_h + slot
        line_x = (source_n * source.height + r) * lines + line
        offset_x = (line_x * source.groups + group) * CHANNELS
        seen = (line < lines) & ((r >= 0) & (r < source.height) & (c < CHANNELS))
        inputs = tl.load(source.data + (offset_x + c), seen, other=0)
        left, right = (inputs, gradient) if TRANSPOSES else (gradient, inputs)
        left = tl.trans(via_registers(left, TRANSPOSES))
        sums = dot(left, via_registers(right, TRANSPOSES), sums, TF32)
    if TRANSPOSES:
        sums = tl.trans(sums)
    if PARTS == 2:
        sums *= sign

    # Each of the rows counts as a split of its own.
    tap, part = slot - row[:, None], (split * ROWS + row[:, None]) * matrices + matrix
    target = partials + (((part * COLUMNS + column[:, None]) * WINDOW.height + tap) * CHANNELS + c)
    stored = (tap >= 0) & (tap < WINDOW.height) & (column < COLUMNS)[:, None] & (c < CHANNELS)
    tl.store(target, sums, stored)


def slide_gradient_partials(
    source: Tensor, gated: Tensor, window: Window, groups: int, tf32: bool, paired: bool = False
) -> Tensor:
    """Return the weights' gradient as float32 [splits, planes·groups, columns, depth]."""
    channels, columns = source.shape[1] // groups, gated.shape[1] // groups
    matrices, lines, slots = len(source) * groups, source.shape[3], block_for(window.height)
    rows = 2 if window.height < slots else 1
    block_columns, block_c = block_for(columns, smallest=16), block_for(channels, 16, 32)
    block_lines = 128 // source.element_size()
    steps = cdiv(gated.shape[2], rows) * cdiv(lines, block_lines)
    parts = 1 + paired
    blocks = parts * matrices * cdiv(channels, block_c)
    # A program fills its multiprocessor, and leaves a large sum. Two rounds are enough.
    run = max(8, cdiv(steps, max(1, PROGRAMS_TO_FILL_GPU // 2 // blocks)))
    splits, depth = cdiv(steps, run), window.height * channels
    shape = (splits * parts * rows, matrices, columns, depth)
    partials = source.new_empty(shape, dtype=torch.float32)
    launch(
        _slide_gradient_kernel,
        splits * blocks,
        source=_rows(source, groups),
        gated=_rows(gated, groups),
        partials=partials,
        lines=lines,
        run=run,
        matrices=matrices,
        WINDOW=window,
        CHANNELS=channels,
        COLUMNS=columns,
        PARTS=parts,
        TF32=tf32,
        TRANSPOSES=tf32 and generation_of(source.device).reads_shared_operands,
        ROWS=rows,
        SLOTS=slots,
        BLOCK_LINES=block_lines,
        BLOCK_COLUMNS=block_columns,
        BLOCK_C=block_c,
        num_warps=8 if rows * block_columns > 64 else 4,
        num_stages=3,
    )
    return partials
