"""Recomputes by the definition what `noise` has flagged in the spectral path, usually nothing.

These kernels read the caller's tensors as they are, and gate and round them in registers, so they
need no launch before them. That makes them slower than `gemm`'s.

Starting thousands of programs just to end them takes tens of microseconds. So the blocks are dealt
out to fewer workers. Each reads the flags of its up to 32 blocks at once, and then takes in turn
those that have any.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation
from .entry import job
from .fourier import Segments
from .gate import Epilogue, Outputs, finish_tile, load_gated, saved_view
from .indexing import (
    Size,
    View,
    Window,
    address,
    block_indices,
    pixel_count,
    read_at,
    size_of,
    unravel,
    view,
)
from .launch import MAX_REGISTERS, PROGRAMS_TO_FILL_GPU, block_for, cdiv, launch
from .precision import dot, on_tensor_cores, round_to
from .problem import Problem
from .reduction import Corrections

TURNS = tl.constexpr(32)
# The pixels or the weights in a block: the rows of one wgmma.
BLOCK = tl.constexpr(64)
# Few taps are flagged as a rule, so many programs share each. This limits their partial sums.
PARTIALS_BYTES = 2**27


@triton.jit
def _turns_with_work(flagged: tl.tensor) -> tl.tensor:
    """A bit for each row of [TURNS, BLOCK] that has a flag."""
    return tl.sum(tl.max(flagged.to(tl.int32), 1) << tl.arange(0, TURNS))


@triton.jit
def sum_taps(
    source: View,
    branches: View | None,
    size: Size,
    weights: tl.tensor,
    wanted: tl.tensor,
    place: tl.tuple,
    group: tl.tensor,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    GATING: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tensor:
    """The sums [pixels, columns] for the `wanted` columns of packed weights, one tap at a time.

    Through a transposed window, a tap that finds no output adds nothing, though its weight be
    infinite. `source` is gated by `branches` as GATING says.
    """
    n, h, w, mask = place[0][:, None], place[1][:, None], place[2][:, None], place[3][:, None]
    PITCH: tl.constexpr = GATING.branches * GROUP
    BLOCKS: tl.constexpr = (GROUP + BLOCK_C - 1) // BLOCK_C
    sums = tl.full((n.shape[0], weights.shape[1]), 0, tl.float32)
    for step in tl.range(WINDOW.height * WINDOW.width * BLOCKS, num_stages=2):
        k, tap = block_indices(tl.cast(step, n.dtype), GROUP, BLOCK_C)
        row, column, exists = read_at(h, w, tap, size.height, size.width, WINDOW)
        c, loaded = group * GROUP + k[None, :], mask & exists & (k < GROUP)[None, :]
        values = load_gated(source, branches, n, c, row, column, loaded, CHANNELS, GATING)
        added = sums
        for branch in tl.static_range(len(values)):
            offset = tap * PITCH + branch * GROUP + k[:, None]
            weight = tl.load(weights + offset, (k < GROUP)[:, None] & wanted[None, :], other=0)
            added = dot(round_to(values[branch], weight.dtype, TF32), weight, added, TF32)
        sums = tl.where(exists, added, sums) if WINDOW.dilation_h < 0 else added
    return sums


@triton.jit
def _flagged_pixels(
    flags: tl.tensor,
    pixel: tl.tensor,
    group: tl.tensor,
    samples: tl.tensor,
    size: Size,
    segments: Segments,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    n, h, w = unravel(pixel, size.height, size.width)
    steps = tl.cdiv(size.width + segments.shift, segments.step)
    line = (h * samples + n) * steps + (w + segments.shift) // segments.step
    return n, h, w, tl.load(flags + line * GROUPS + group, n < samples, other=0) != 0


@job("samples", "workers")
def _recompute_rows_kernel(
    program: tl.tensor,
    source: View,
    branches: View | None,
    packed: tl.tensor,
    outputs: Outputs,
    flags: tl.tensor,
    samples: tl.tensor,
    workers: int,
    source_size: Size,
    size: Size,
    segments: Segments,
    WINDOW: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * GROUP * GATING.branches
    program = program.to(INDEX)
    column, rest = block_indices(program, COLUMNS, BLOCK_COLUMNS)
    group, worker = rest % GROUPS, rest // GROUPS
    weights = packed + (group * COLUMNS + column[None, :]) * DEPTH
    blocks = worker + tl.arange(0, TURNS)[:, None] * workers
    pixels = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    work = _turns_with_work(
        _flagged_pixels(flags, pixels, group, samples, size, segments, GROUPS)[3]
    )
    for turn in range(tl.where(work != 0, TURNS, 0)):
        if work >> turn & 1 != 0:
            pixel = (worker + turn * workers) * BLOCK + tl.arange(0, BLOCK)
            place = _flagged_pixels(flags, pixel, group, samples, size, segments, GROUPS)
            sums = sum_taps(
                source,
                branches,
                source_size,
                weights,
                column < COLUMNS,
                place,
                group,
                WINDOW,
                GROUPS * GROUP,
                GROUP,
                GATING,
                TF32,
                BLOCK_C,
            )
            finish_tile(outputs, sums, place, program, group, GROUPS, COLUMNS, ACTIVATION)


def _workers(blocks: int, programs_per_worker: int) -> int:
    """How many workers share `blocks`: enough to fill the GPU, with at most TURNS blocks each."""
    to_fill = cdiv(PROGRAMS_TO_FILL_GPU, programs_per_worker)
    return max(min(blocks, to_fill), cdiv(blocks, TURNS.value))


def recompute_rows(
    source: Tensor,
    branches: Tensor | None,
    gating: Activation,
    packed: Tensor,
    window: Window,
    epilogue: Epilogue,
    flags: Tensor,
    segments: Segments,
    tf32: bool,
) -> None:
    """Convolve the rows that `inverse_transform` has flagged. `source` is gated by `gating`."""
    groups, columns, _ = packed.shape
    group = source.shape[1] // groups
    block_columns = block_for(columns, 16, 64)
    block_c = block_for(group, 16, 32 if on_tensor_cores(packed.dtype, tf32) else 16)
    blocks = cdiv(pixel_count(epilogue.out), BLOCK.value)
    programs_per_worker = groups * cdiv(columns, block_columns)
    workers = _workers(blocks, programs_per_worker)
    launch(
        _recompute_rows_kernel,
        workers * programs_per_worker,
        source=view(source),
        branches=saved_view(branches),
        packed=packed,
        outputs=epilogue.outputs(),
        flags=flags,
        samples=len(source),
        workers=workers,
        source_size=size_of(source),
        size=size_of(epilogue.out),
        segments=segments,
        WINDOW=window,
        GROUPS=groups,
        GROUP=group,
        COLUMNS=columns,
        GATING=gating,
        ACTIVATION=epilogue.activation,
        TF32=tf32,
        BLOCK_COLUMNS=block_columns,
        BLOCK_C=block_c,
        maxnreg=MAX_REGISTERS,
    )


@job("pixels", "run", "workers")
def _recompute_taps_kernel(
    program: tl.tensor,
    x: View,
    grad: View,
    branches: View | None,
    flags: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    run: tl.tensor,
    workers: int,
    source_size: Size,
    size: Size,
    WINDOW: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    GATING: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * CHANNELS
    BRANCHES: tl.constexpr = GATING.branches
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    o, rest = block_indices(program.to(INDEX), GROUP, BLOCK_O)
    split, worker, group = unravel(rest, workers, GROUPS)
    every = (worker + tl.arange(0, TURNS)[:, None] * workers) * BLOCK + tl.arange(0, BLOCK)[None, :]
    work = _turns_with_work(tl.load(flags + group * DEPTH + every, every < DEPTH, other=0))
    last = tl.minimum(split * run + run, pixels)
    for turn in range(tl.where(work != 0, TURNS, 0)):
        if work >> turn & 1 != 0:
            k = (worker + turn * workers) * BLOCK + tl.arange(0, BLOCK)
            tap, i = k[None, :] // CHANNELS, group * CHANNELS + k[None, :] % CHANNELS
            sums: tl.tuple = ()
            for _ in tl.static_range(BRANCHES):
                sums += (tl.full((BLOCK, BLOCK_O), 0, tl.float32),)
            for start in tl.range(split * run, last, BLOCK_P, num_stages=1):
                pixel = start + tl.arange(0, BLOCK_P).to(INDEX)[:, None]
                n, h, w = unravel(pixel, size.height, size.width)
                row, column, exists = read_at(
                    h, w, tap, source_size.height, source_size.width, WINDOW
                )
                seen = (pixel < last) & exists & (k < DEPTH)[None, :]
                patches = round_to(
                    tl.load(address(x, n, i, row, column), seen, other=0), DTYPE, TF32
                )
                c, mask = group * GROUP + o[None, :], (pixel < last) & (o < GROUP)[None, :]
                values = load_gated(grad, branches, n, c, h, w, mask, GROUPS * GROUP, GATING)
                added: tl.tuple = ()
                for branch in tl.static_range(BRANCHES):
                    gradient = round_to(values[branch], DTYPE, TF32)
                    added += (dot(tl.trans(patches), gradient, sums[branch], TF32),)
                sums = added
            stored = (k < DEPTH)[:, None] & (o < GROUP)[None, :]
            for branch in tl.static_range(BRANCHES):
                own = ((split * GROUPS + group) * BRANCHES + branch) * GROUP + o[None, :]
                tl.store(partials + own * DEPTH + k[:, None], sums[branch], stored)


def recompute_taps(
    problem: Problem, x: Tensor, grad: Tensor, branches: Tensor, flags: Tensor
) -> Corrections:
    """The weights' gradient at the taps that `flag_taps` has flagged."""
    p, pixels, block = problem, pixel_count(grad), BLOCK.value
    group = p.out_channels // p.groups
    shape = (p.groups, p.branches * group, p.patch)
    block_o, block_p = block_for(group, 16, 32), 32 if on_tensor_cores(p.dtype, p.tf32) else 16
    most = min(PROGRAMS_TO_FILL_GPU // 2, cdiv(PARTIALS_BYTES, 4 * math.prod(shape)))
    run = block_p * max(8, cdiv(pixels, block_p * most))
    partials = x.new_empty(cdiv(pixels, run), *shape, dtype=torch.float32)
    matrices, blocks = p.groups * cdiv(group, block_o), cdiv(p.patch, block)
    workers = _workers(blocks, len(partials) * matrices)
    launch(
        _recompute_taps_kernel,
        len(partials) * matrices * workers,
        x=view(x),
        grad=view(grad),
        branches=saved_view(branches),
        flags=flags,
        partials=partials,
        pixels=pixels,
        run=run,
        workers=workers,
        source_size=size_of(x),
        size=size_of(grad),
        WINDOW=p.window,
        GROUPS=p.groups,
        CHANNELS=p.in_channels // p.groups,
        GROUP=group,
        GATING=p.activation,
        TF32=p.tf32,
        BLOCK_O=block_o,
        BLOCK_P=block_p,
        maxnreg=MAX_REGISTERS,
    )
    return Corrections(partials, flags)
