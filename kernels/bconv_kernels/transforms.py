"""Transforms rows to and from the Fourier basis, as products with its tables.

    forward:  coefficients[p, c, h, (n, t)] = Σ_j table[j, p] · source[n, c, h, t·step − shift + j]
    inverse:  the transpose, adding segments where they overlap, then the epilogue

The Fourier coefficients form a channels-last tensor whose samples are the points p and whose
columns are the lines (n, t): segment t of sample n. So the direct kernels take it as it is, and one
point's row is one run of memory. The rows of each product are (h, n, t, c), flattened: there are
always enough to fill a wgmma, whatever the map's size and channel count.

A gradient is gated as it is loaded. After the points comes a plane of energies, from which the
inverse transforms estimate their rounding error; see `noise`.
"""

import torch
import triton.language as tl
from torch import Tensor

from .activation import Activation
from .entry import job
from .fourier import RowPlan, Segments
from .gate import Epilogue, Outputs, finish, load_gated, saved_view
from .generation import generation_of
from .indexing import Size, View, empty_channels_last, size_of, unravel, view
from .launch import block_for, cdiv, launch
from .noise import (
    MIN_ENERGY,
    Limits,
    energy,
    fail_for_gradient,
    fail_near_zero,
    fails,
    pixel_excess,
    row_level,
)
from .precision import dot, on_tensor_cores, round_to
from .problem import Problem


def _blocking(dtype: torch.dtype, tf32: bool, row_elements: int) -> tuple[int, int]:
    """A program's rows and warps. Small tiles let a multiprocessor hold many programs' loads."""
    if not on_tensor_cores(dtype, tf32):
        return 32, 8
    return 128 if row_elements * dtype.itemsize <= 128 else 64, 4


@job("count", "samples", "points")
def _forward_transform_kernel(
    program: tl.tensor,
    source: View,
    branches: View | None,
    table: tl.tensor,
    coefficients: tl.tensor,
    totals: tl.tensor | None,
    count: tl.tensor,
    samples: tl.tensor,
    points: int,
    size: Size,
    segments: Segments,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ENERGIES: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = coefficients.dtype.element_ty
    ROWS: tl.constexpr = BLOCK_LINES * BLOCK_C
    PITCH: tl.constexpr = ACTIVATION.branches * CHANNELS
    first = program.to(INDEX) * BLOCK_LINES
    row = tl.arange(0, ROWS)[:, None]
    line = first + row // BLOCK_C
    h, n, segment = unravel(line, samples, segments.total)
    j = tl.arange(0, BLOCK_J)
    point = tl.arange(0, BLOCK_POINTS)[None, :]
    w = segment * segments.step - segments.shift + j[None, :]
    exists = (j < segments.span)[None, :] & (w >= 0) & (w < size.width)
    basis = round_to(tl.load(table + j[:, None] * BLOCK_POINTS + point), DTYPE, TF32)

    for start in tl.range(0, CHANNELS, BLOCK_C, num_stages=1):
        c = start + row % BLOCK_C
        mask = (line < count) & (c < CHANNELS)
        values = load_gated(source, branches, n, c, h, w, mask & exists, CHANNELS, ACTIVATION)
        stacked_c = c + c // GROUP * GROUP if PITCH > CHANNELS and GROUP < CHANNELS else c
        target = coefficients + ((point.to(INDEX) * count + line) * PITCH + stacked_c)
        place = line * PITCH + stacked_c
        energies = coefficients + (tl.cast(points, INDEX) * count * PITCH + place)
        for branch in tl.static_range(len(values)):
            sums = tl.full((ROWS, BLOCK_POINTS), 0, tl.float32)
            sums = dot(round_to(values[branch], DTYPE, TF32), basis, sums, TF32)
            tl.store(target + branch * GROUP, round_to(sums, DTYPE, TF32), mask & (point < points))
            if ENERGIES:
                total = tl.sum(energy(values[branch], MIN_ENERGY), 1)[:, None]
                tl.store(energies + branch * GROUP, round_to(total, DTYPE, TF32), mask)
            if totals is not None:
                tl.store(totals + place + branch * GROUP, tl.sum(values[branch], 1)[:, None], mask)


def empty_coefficients(
    like: Tensor, planes: int, channels: int, segments: Segments, dtype: torch.dtype
) -> Tensor:
    """An empty tensor for the Fourier coefficients of the samples and rows of `like`."""
    shape = (planes, channels, like.shape[2], len(like) * segments.total)
    return empty_channels_last(like, shape, dtype)


def forward_transform(
    source: Tensor,
    branches: Tensor | None,
    activation: Activation,
    table: Tensor,
    segments: Segments,
    points: int,
    groups: int,
    dtype: torch.dtype,
    tf32: bool,
    energies: bool,
    totals: Tensor | None = None,
) -> Tensor:
    """Transform `source`, rounded for tl.dot. A gradient is gated by `activation` at `branches`.

    `energies` adds their plane. `totals`, float32 [lines, channels], takes each segment's sum.
    """
    channels, results = source.shape[1], activation.branches
    coefficients = empty_coefficients(
        source, points + energies, results * channels, segments, dtype
    )
    count = coefficients.shape[2] * coefficients.shape[3]
    block_rows, warps = _blocking(dtype, tf32, results * table.shape[1])
    block_c, block_j = block_for(channels, largest=32), block_for(segments.span, smallest=16)
    programs = cdiv(count * block_c, block_rows)
    launch(
        _forward_transform_kernel,
        programs,
        source=view(source),
        branches=saved_view(branches),
        table=table,
        coefficients=coefficients,
        totals=totals,
        count=count,
        samples=len(source),
        points=points,
        size=size_of(source),
        segments=segments,
        CHANNELS=channels,
        GROUP=channels // groups,
        ACTIVATION=activation,
        ENERGIES=energies,
        TF32=tf32,
        BLOCK_LINES=block_rows // block_c,
        BLOCK_C=block_c,
        BLOCK_J=block_j,
        BLOCK_POINTS=table.shape[1],
        num_warps=warps,
        maxnreg=generation_of(source.device).max_registers,
    )
    return coefficients


@job("count", "samples", "points", "period")
def _inverse_transform_kernel(
    program: tl.tensor,
    coefficients: tl.tensor,
    table: tl.tensor,
    outputs: Outputs,
    sparse: tl.tensor | None,
    flags: tl.tensor,
    limits: Limits,
    count: tl.tensor,
    samples: tl.tensor,
    points: int,
    period: int,
    size: Size,
    segments: Segments,
    steps: int,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_J: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = coefficients.dtype.element_ty
    ROWS: tl.constexpr = BLOCK_LINES * BLOCK_C
    SUMS: tl.constexpr = ACTIVATION.branches
    first = program.to(INDEX) * BLOCK_LINES
    row = tl.arange(0, ROWS)[:, None]
    # Here each group has lines of its own.
    line = first + row // BLOCK_C
    group = line % GROUPS
    h, n, step = unravel(line // GROUPS, samples, steps)
    j = tl.arange(0, BLOCK_J)[None, :]
    w = step * segments.step - segments.shift + j
    exists = (j < segments.step) & (w >= 0) & (w < size.width)
    point = tl.arange(0, BLOCK_POINTS)
    plane = tl.cast(size.height, INDEX) * samples * segments.total * (GROUPS * SUMS * GROUP)

    excesses = tl.full((BLOCK_LINES, BLOCK_J), 0, tl.float32)
    for start in tl.range(0, GROUP, BLOCK_C, num_stages=1):
        k = start + row % BLOCK_C
        c, mask = group * GROUP + k, (line < count) & (k < GROUP)
        sums: tl.tuple = ()
        levels: tl.tuple = ()
        for branch in tl.static_range(SUMS):
            value = tl.full((ROWS, BLOCK_J), 0, tl.float32)
            energies = tl.full((ROWS, 1), 0, tl.float32)
            squares = energies
            for back in tl.static_range(OVERLAP):
                position = j + back * segments.step
                entries = table + position * BLOCK_POINTS + point[:, None]
                basis = round_to(tl.load(entries, position < segments.span, other=0), DTYPE, TF32)
                segment = step - back
                source = ((h * samples + n) * segments.total + segment) * GROUPS + group
                source = coefficients + ((source * SUMS + branch) * GROUP + k)
                inside = mask & (segment >= 0) & (segment < segments.total)
                wanted = inside & (point < points)[None, :]
                terms = tl.load(source + point[None, :] * plane, wanted, other=0)
                value = dot(round_to(terms, DTYPE, TF32), basis, value, TF32)
                energies += tl.load(source + points * plane, inside, other=0).to(tl.float32)
                if OVERLAP > 1:
                    # Most of a segment's outputs may lie in another line, but not its noise.
                    terms = terms.to(tl.float32)
                    squares += tl.sum(terms * terms, 1)[:, None] * (0.5 * period)
            if OVERLAP == 1:
                squares = tl.sum(value * value, 1)[:, None]
            sums += (value,)
            levels += (row_level(energies, squares, period),)
        results = finish(
            outputs, sums[0], sums[SUMS - 1], n, c, h, w, mask & exists, GROUPS * GROUP, ACTIVATION
        )

        excess = pixel_excess(sums, levels, results, limits, ACTIVATION)
        for branch in tl.static_range(SUMS):
            level = levels[branch]
            if sparse is not None:
                strict = tl.load(sparse + c * SUMS + branch, mask, other=0) != 0
                level = tl.where(strict, level, 0.0)
            else:
                own = sums[branch], results[branch], level
                excess = fail_for_gradient(excess, own, exists, limits, branch, ACTIVATION)
            excess = fail_near_zero(excess, sums[branch], level, limits)
        excesses += tl.sum(tl.reshape(excess, (BLOCK_LINES, BLOCK_C, BLOCK_J)), 1)

    lines = first + tl.arange(0, BLOCK_LINES)
    w = (lines // GROUPS % steps * segments.step - segments.shift)[:, None] + j
    noisy = tl.where((j < segments.step) & (w >= 0) & (w < size.width), fails(excesses), 0)
    tl.store(flags + lines, tl.max(noisy, 1).to(tl.uint8), lines < count)


def inverse_transform(
    coefficients: Tensor,
    table: Tensor,
    segments: Segments,
    epilogue: Epilogue,
    groups: int,
    tf32: bool,
    period: int,
    limits: Limits,
    sparse: Tensor | None,
) -> Tensor:
    """Finish the rows whose coefficients have their channels as (group, branch, channel).

    Return uint8 [rows, samples, steps along a row, groups]: 1 where they are too noisy to keep.
    `sparse` is that of `noise.sparse_filters`, or None in float32.
    """
    batch, channels, height, width = epilogue.out.shape
    steps, group = cdiv(width + segments.shift, segments.step), channels // groups
    flags = coefficients.new_empty(height, batch, steps, groups, dtype=torch.uint8)
    # In a larger tile, Triton sums the excess over channels in a layout that doubles the work.
    block_rows, warps = _blocking(coefficients.dtype, tf32, 2 * table.shape[1])
    # Triton 3.6 makes no wgmma of fewer than 16 columns.
    block_c, block_j = block_for(group, largest=32), block_for(segments.step, smallest=16)
    programs = cdiv(flags.numel() * block_c, block_rows)
    overlap = cdiv(segments.span, segments.step)
    launch(
        _inverse_transform_kernel,
        programs,
        coefficients=coefficients,
        table=table,
        outputs=epilogue.outputs(),
        sparse=sparse,
        flags=flags,
        limits=limits,
        count=flags.numel(),
        samples=batch,
        points=len(coefficients) - 1,
        period=period,
        size=size_of(epilogue.out),
        segments=segments,
        steps=steps,
        GROUPS=groups,
        GROUP=group,
        OVERLAP=overlap,
        ACTIVATION=epilogue.activation,
        TF32=tf32,
        BLOCK_LINES=block_rows // block_c,
        BLOCK_C=block_c,
        BLOCK_J=block_j,
        BLOCK_POINTS=table.shape[1],
        num_warps=warps,
    )
    return flags


@job("splits", "points", "planes", "period")
def _inverse_transform_taps_kernel(
    program: tl.tensor,
    partials: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    splits: int,
    points: int,
    planes: int,
    period: int,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ENERGIES: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index = program.to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    point = tl.arange(0, BLOCK_POINTS).to(INDEX)[:, None]
    mask = (point < points) & (index < count)[None, :]
    total = tl.full((BLOCK_POINTS, BLOCK), 0, tl.float32)
    energies = tl.full((BLOCK,), 0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=8):
        first = partials + tl.cast(split, INDEX) * planes * count
        total += tl.load(first + point * count + index[None, :], mask, other=0)
        if ENERGIES:
            energies += tl.load(first + tl.cast(points, INDEX) * count + index, index < count)
    for tap in range(TAPS):
        terms = total * tl.load(table + tap * BLOCK_POINTS + point)
        offset = (index // CHANNELS * TAPS + tap) * CHANNELS + index % CHANNELS
        tl.store(out + offset, tl.sum(terms, 0), index < count)
        level = energies / period + tl.sum(energy(terms, MIN_ENERGY), 0)
        tl.store(levels + offset, level, index < count)


def inverse_transform_taps(
    partials: Tensor, table: Tensor, plan: RowPlan, problem: Problem, out: Tensor, levels: Tensor
) -> None:
    """Sum partials [splits, plane, ..., channel] into float32 `out` [..., tap, channel].

    `levels`, of the same shape, takes their noise levels.
    """
    taps, channels = problem.kernel[1], problem.in_channels // problem.groups
    planes = partials.shape[1] // problem.groups
    count, block = out.numel() // taps, 1024 // table.shape[1]
    launch(
        _inverse_transform_taps_kernel,
        cdiv(count, block),
        partials=partials,
        table=table,
        out=out,
        levels=levels,
        splits=len(partials),
        points=plan.points,
        planes=planes,
        period=plan.period,
        count=count,
        CHANNELS=channels,
        TAPS=taps,
        ENERGIES=planes > plan.points,
        BLOCK_POINTS=table.shape[1],
        BLOCK=block,
    )
