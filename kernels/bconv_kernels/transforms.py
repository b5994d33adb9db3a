"""Rows to and from the Fourier basis, as products with its tables.

    analyse:     spectrum[p, c, h, (n, t)] = Σ_j table[j, p] · source[n, c, h, t·step − shift + j]
    synthesise:  the transpose, adding segments where they overlap, then the epilogue

A spectrum is a channels-last tensor whose samples are the points p and whose columns are the lines
(n, t). So the direct kernels take it as it is, and one point's row is one run of memory. The rows
of each product are (h, n, t, c), flattened: there are always enough to fill a wgmma, whatever the
map's size and channel count.

A gradient is gated as it is loaded, and each segment is summed up for `outliers` on the way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fourier import Segments
from .gate import GATE, Epilogue, Outputs, finish, load_gated, stacked_channel
from .indexing import Size, View, empty_channels_last, size_of, unravel, view
from .launch import Dots, block_for, cdiv, launch
from .outliers import Analysis, magnitude, summarise
from .precision import dot, narrow, on_tensor_cores


def _blocking(dtype: torch.dtype, tf32: bool, row_elements: int) -> tuple[int, int]:
    """A program's rows and warps. Small tiles let a multiprocessor hold many programs' loads."""
    if not on_tensor_cores(dtype, tf32):
        return 32, 8
    return 128 if row_elements * dtype.itemsize <= 128 else 64, 4


@triton.jit(do_not_specialize=["count", "samples", "points"])
def _analyse_kernel(
    source: View,
    branches: View | None,
    table: tl.tensor,
    spectrum: tl.tensor,
    summaries: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    points: int,
    size: Size,
    segments: Segments,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = spectrum.dtype.element_ty
    ROWS: tl.constexpr = BLOCK_LINES * BLOCK_C
    PITCH: tl.constexpr = 2 * CHANNELS if ACTIVATION == GATE else CHANNELS
    first = tl.program_id(0).to(INDEX) * BLOCK_LINES
    row = tl.arange(0, ROWS)[:, None]
    line = first + row // BLOCK_C
    h, n, segment = unravel(line, samples, segments.total)
    j = tl.arange(0, BLOCK_J)
    point = tl.arange(0, BLOCK_POINTS)[None, :]
    w, exists = _positions(segment, j, segments, size.width)
    basis = narrow(tl.load(table + j[:, None] * BLOCK_POINTS + point), DTYPE, TF32)

    largest = tl.full((ROWS, BLOCK_J), 0, tl.int32)
    for start in tl.range(0, CHANNELS, BLOCK_C, num_stages=1):
        c = start + row % BLOCK_C
        live = (line < count) & (c < CHANNELS)
        values = load_gated(source, branches, n, c, h, w, live & exists, CHANNELS, ACTIVATION)
        stacked_c = c + c // GROUP * GROUP if ACTIVATION == GATE and GROUP < CHANNELS else c
        target = spectrum + ((point.to(INDEX) * count + line) * PITCH + stacked_c)
        for branch in tl.static_range(len(values)):
            largest = tl.maximum(largest, magnitude(values[branch]))
            sums = tl.full((ROWS, BLOCK_POINTS), 0, tl.float32)
            sums = dot(narrow(values[branch], DTYPE, TF32), basis, sums, TF32)
            tl.store(target + branch * GROUP, narrow(sums, DTYPE, TF32), live & (point < points))

    lines = first + tl.arange(0, BLOCK_LINES)
    pixels = tl.max(tl.reshape(largest, (BLOCK_LINES, BLOCK_C, BLOCK_J)), 1)
    _, in_row = _positions((lines % segments.total)[:, None], j, segments, size.width)
    tl.store(summaries + lines, summarise(pixels, in_row), lines < count)


@triton.jit
def _positions(
    segment: tl.tensor, j: tl.tensor, segments: Segments, width: int
) -> tuple[tl.tensor, tl.tensor]:
    """The columns that a segment reads, and which of them exist."""
    w = segment * segments.step - segments.shift + j[None, :]
    return w, (j < segments.span)[None, :] & (w >= 0) & (w < width)


def new_spectrum(
    like: Tensor, points: int, channels: int, segments: Segments, dtype: torch.dtype
) -> Tensor:
    """An empty spectrum for the samples and rows of `like`."""
    shape = (points, channels, like.shape[2], len(like) * segments.total)
    return empty_channels_last(like, shape, dtype)


def analyse(
    source: Tensor,
    branches: Tensor | None,
    table: Tensor,
    segments: Segments,
    points: int,
    groups: int,
    dtype: torch.dtype,
    tf32: bool,
) -> Analysis:
    """Transform `source`, rounded for tl.dot. With `branches`, it is a gradient to gate by them."""
    channels = source.shape[1]
    activation = 0 if branches is None else branches.shape[1] // channels
    results = max(1, activation)
    spectrum = new_spectrum(source, points, results * channels, segments, dtype)
    count = spectrum.shape[2] * spectrum.shape[3]
    summaries = source.new_empty(count, dtype=torch.int32)
    block_rows, warps = _blocking(dtype, tf32, results * table.shape[1])
    block_c, block_j = block_for(channels, largest=32), block_for(segments.span, smallest=16)
    programs = cdiv(count * block_c, block_rows)
    products = programs * cdiv(channels, block_c) * results
    launch(
        _analyse_kernel,
        programs,
        dots=Dots(products, block_rows, block_j, table.shape[1], dtype, tf32),
        source=view(source),
        branches=None if branches is None else view(branches),
        table=table,
        spectrum=spectrum,
        summaries=summaries,
        count=count,
        samples=len(source),
        points=points,
        size=size_of(source),
        segments=segments,
        CHANNELS=channels,
        GROUP=channels // groups,
        ACTIVATION=activation,
        TF32=tf32,
        BLOCK_LINES=block_rows // block_c,
        BLOCK_C=block_c,
        BLOCK_J=block_j,
        BLOCK_POINTS=table.shape[1],
        num_warps=warps,
    )
    return Analysis(spectrum, summaries)


@triton.jit(do_not_specialize=["rows", "samples", "points"])
def _synthesise_kernel(
    spectrum: tl.tensor,
    table: tl.tensor,
    outputs: Outputs,
    rows: tl.tensor,
    samples: tl.tensor,
    points: int,
    size: Size,
    segments: Segments,
    steps: int,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = spectrum.dtype.element_ty
    PITCH: tl.constexpr = 2 * CHANNELS if ACTIVATION == GATE else CHANNELS
    row = tl.program_id(0).to(INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    live = row // CHANNELS < rows // CHANNELS
    c = row % CHANNELS
    h, n, step = unravel(row // CHANNELS, samples, steps)
    j = tl.arange(0, BLOCK_J)[None, :]
    point = tl.arange(0, BLOCK_POINTS)

    u = tl.full((BLOCK_ROWS, BLOCK_J), 0, tl.float32)
    v = u
    for back in tl.static_range(OVERLAP):
        position = j + back * segments.step
        basis = tl.load(
            table + position * BLOCK_POINTS + point[:, None], position < segments.span, other=0
        )
        basis = narrow(basis, DTYPE, TF32)
        segment = step - back
        line = (
            (point[None, :].to(INDEX) * size.height + h) * samples + n
        ) * segments.total + segment
        source = spectrum + line * PITCH
        source += stacked_channel(row, CHANNELS, GROUP, ACTIVATION)
        inside = live & (segment >= 0) & (segment < segments.total) & (point < points)[None, :]
        u = dot(narrow(tl.load(source, inside, other=0), DTYPE, TF32), basis, u, TF32)
        if ACTIVATION == GATE:
            v = dot(narrow(tl.load(source + GROUP, inside, other=0), DTYPE, TF32), basis, v, TF32)

    w = step * segments.step - segments.shift + j
    inside = live & (j < segments.step) & (w >= 0) & (w < size.width)
    finish(outputs, u, v, n, c, h, w, inside, CHANNELS, ACTIVATION)


def synthesise(
    spectrum: Tensor, table: Tensor, segments: Segments, epilogue: Epilogue, groups: int, tf32: bool
) -> None:
    """Finish the rows whose spectrum has its channels as (group, branch, channel)."""
    batch, channels, height, width = epilogue.out.shape
    steps = cdiv(width + segments.shift, segments.step)
    rows = batch * height * steps * channels
    block_rows, warps = _blocking(spectrum.dtype, tf32, epilogue.sums_per_output * table.shape[1])
    # Triton 3.6 makes no wgmma of fewer than 16 columns.
    programs, block_j = cdiv(rows, block_rows), block_for(segments.step, smallest=16)
    overlap = cdiv(segments.span, segments.step)
    products = programs * overlap * epilogue.sums_per_output
    launch(
        _synthesise_kernel,
        programs,
        dots=Dots(products, block_rows, table.shape[1], block_j, spectrum.dtype, tf32),
        spectrum=spectrum,
        table=table,
        outputs=epilogue.outputs(),
        rows=rows,
        samples=batch,
        points=len(spectrum),
        size=size_of(epilogue.out),
        segments=segments,
        steps=steps,
        CHANNELS=channels,
        GROUP=channels // groups,
        OVERLAP=overlap,
        ACTIVATION=epilogue.activation,
        TF32=tf32,
        BLOCK_ROWS=block_rows,
        BLOCK_J=block_j,
        BLOCK_POINTS=table.shape[1],
        num_warps=warps,
    )


@triton.jit(do_not_specialize=["splits", "points"])
def _synthesise_taps_kernel(
    partials: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    splits: int,
    points: int,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    point = tl.arange(0, BLOCK_POINTS).to(INDEX)[:, None]
    live = (point < points) & (index < count)[None, :]
    total = tl.full((BLOCK_POINTS, BLOCK), 0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=8):
        total += tl.load(
            partials + (split * points + point) * count + index[None, :], live, other=0
        )
    for tap in range(TAPS):
        value = tl.sum(total * tl.load(table + tap * BLOCK_POINTS + point), 0)
        offset = (index // CHANNELS * TAPS + tap) * CHANNELS + index % CHANNELS
        tl.store(out + offset, value, index < count)


def synthesise_taps(
    partials: Tensor, table: Tensor, points: int, taps: int, channels: int, out: Tensor
) -> None:
    """Sum partials [splits, point, ..., channel] into `out` [..., tap, channel], in float32."""
    count, block = out.numel() // taps, 1024 // table.shape[1]
    launch(
        _synthesise_taps_kernel,
        cdiv(count, block),
        partials=partials,
        table=table,
        out=out,
        splits=len(partials),
        points=points,
        count=count,
        CHANNELS=channels,
        TAPS=taps,
        BLOCK_POINTS=table.shape[1],
        BLOCK=block,
    )
