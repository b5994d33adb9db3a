"""Computes a convolution and its weights' gradient as implicit matrix products.

    sums[pixel, column]   = Σ_k     patch[pixel, k] · packed[column, k]
    partials[column, k]   = Σ_pixel patch[pixel, k] · gated[pixel, column]

Sources are channels-last and k runs over (row, column, channel) without padding between taps, so
a block of k is a few runs of adjacent memory, and three channels fill a block as well as 32 do.
Pixels run through the whole batch, so small maps fill blocks too. A tile's columns hold both
branches: each patch is loaded once. Through a transposed window, the first product is also the
input's gradient.

Programs that read the same pixels have adjacent numbers, so they meet in the L2 cache. With
`planes`, the batch is that many problems, each with weights of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .entry import job
from .fallback import sum_taps
from .gate import Epilogue, Outputs, finish_tile
from .generation import generation_of
from .indexing import (
    Dense,
    Size,
    View,
    Window,
    block_indices,
    dense,
    load_patches,
    pixel_count,
    size_of,
    unravel,
    view,
)
from .launch import MAX_REGISTERS, block_for, cdiv, launch, split_run
from .precision import dot, on_tensor_cores, via_registers


class Tile(NamedTuple):
    """The largest block of sums that a program holds, and the depth of its pipeline of loads."""

    rows: int
    columns: int
    stages: int


SMALL = Tile(rows=64, columns=64, stages=4)
MEDIUM = Tile(rows=128, columns=128, stages=3)
LARGE = Tile(rows=256, columns=64, stages=3)


def _fit(size: int, smallest: int, largest: int) -> int:
    """The largest block that pads `size` at most 8% more than the smallest block does."""
    least = cdiv(size, smallest) * smallest
    block = max(smallest, largest)
    while cdiv(size, block) * block > 1.08 * least:
        block //= 2
    return block


def _step(source: Tensor, tf32: bool) -> int:
    """How much of the summed axis one product takes: 128 bytes, or less without tensor cores."""
    return 128 // source.element_size() if on_tensor_cores(source.dtype, tf32) else 16


@job("pixels")
def _convolve_kernel(
    program: tl.tensor,
    source: Dense,
    packed: tl.tensor,
    outputs: Outputs,
    nan_source: View | None,
    pixels: tl.tensor,
    size: Size,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * CHANNELS
    program = program.to(INDEX)
    column, rest = block_indices(program, COLUMNS, BLOCK_COLUMNS)
    group, block = rest % source.groups, rest // source.groups
    plane = block // tl.cdiv(pixels, BLOCK_P)
    pixel = (block - plane * tl.cdiv(pixels, BLOCK_P)) * BLOCK_P + tl.arange(0, BLOCK_P)
    n, h, w = unravel(plane * pixels + pixel, size.height, size.width)
    mask = pixel < pixels
    weights = packed + ((plane * source.groups + group) * COLUMNS + column[None, :]) * DEPTH
    sums = tl.full((BLOCK_P, BLOCK_COLUMNS), 0, tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K).to(INDEX)
        place = n[:, None], h[:, None], w[:, None], mask[:, None], k[None, :]
        patches = load_patches(source, group, *place, WINDOW, CHANNELS)
        inside = (k < DEPTH)[:, None] & (column < COLUMNS)[None, :]
        sums = dot(patches, tl.load(weights + k[:, None], inside, other=0), sums, TF32)
    if nan_source is not None:  # noqa: SIM102 (the outer test is decided at compile time)
        if tl.max((mask[:, None] & (sums != sums)).to(tl.int32)) != 0:
            sums = sum_taps(
                nan_source,
                None,
                source,
                weights,
                column < COLUMNS,
                (n, h, w, mask),
                group,
                WINDOW,
                CHANNELS=None,
                GROUP=CHANNELS,
                GATING=ACTIVATION,
                TF32=TF32,
                BLOCK_C=16,
            )
    finish_tile(outputs, sums, (n, h, w, mask), program, group, source.groups, COLUMNS, ACTIVATION)


def convolve(
    source: Tensor,
    packed: Tensor,
    window: Window,
    epilogue: Epilogue,
    tile: Tile,
    tf32: bool,
    planes: int = 1,
    recompute_nans: bool = False,
) -> None:
    """Convolve a source from `pack_input` with packed weights [planes·groups, columns, depth].

    If `recompute_nans`, a tile with a NaN is summed again without the taps that read outside the
    source. That is for a gradient, whose epilogue has no gate.
    """
    groups, (columns, depth) = len(packed) // planes, packed.shape[1:]
    pixels = pixel_count(epilogue.out) // planes
    block_columns = _fit(columns, 16, tile.columns)
    block_k = _fit(depth, 16, _step(source, tf32))
    # Where operands go through registers, the pipeline has a buffer less than it has stages.
    buffered = (tile.stages - 1) * (tile.rows + block_columns) * block_k * source.element_size()
    generation = generation_of(source.device)
    if not generation.fits_twice(buffered):
        block_k //= 2
    blocks = cdiv(pixels, tile.rows) * len(packed) * cdiv(columns, block_columns)
    launch(
        _convolve_kernel,
        blocks,
        source=dense(source, groups),
        packed=packed,
        outputs=epilogue.outputs(),
        nan_source=view(source) if recompute_nans else None,
        pixels=pixels,
        size=size_of(epilogue.out),
        WINDOW=window,
        CHANNELS=source.shape[1] // groups,
        COLUMNS=columns,
        ACTIVATION=epilogue.activation,
        TF32=tf32,
        BLOCK_P=tile.rows,
        BLOCK_COLUMNS=block_columns,
        BLOCK_K=block_k,
        # Four warps run a wgmma of 64 rows. A second four leave registers for the epilogue.
        num_warps=8 if tile.rows > 64 else 4,
        # Given more, this one tile takes just too many for a second program to fit.
        maxnreg=None if (tile.rows, block_columns) == (128, 64) else generation.max_registers,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["pixels", "run"])
def _weight_gradient_kernel(
    source: Dense,
    gated: Dense,
    partials: tl.tensor,
    pixels: tl.tensor,
    run: tl.tensor,
    planes: int,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TF32: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * CHANNELS
    k, rest = block_indices(tl.program_id(0).to(INDEX), DEPTH, BLOCK_K)
    column, matrix = block_indices(rest, COLUMNS, BLOCK_COLUMNS)
    top = matrix // source.groups % planes * pixels
    first = top + matrix // source.groups // planes * run
    last = tl.minimum(first + run, top + pixels)
    group = matrix % source.groups
    sums = tl.full((BLOCK_K, BLOCK_COLUMNS), 0, tl.float32)
    for start in tl.range(first, last, BLOCK_P, num_stages=1 if TRANSPOSES else None):
        pixel = start + tl.arange(0, BLOCK_P).to(INDEX)[:, None]
        n, h, w = unravel(pixel, gated.height, gated.width)
        mask = pixel < last
        patches = load_patches(source, group, n, h, w, mask, k[None, :], WINDOW, CHANNELS)
        place = (pixel * gated.groups + group) * COLUMNS + column[None, :]
        gradient = tl.load(gated.data + place, mask & (column < COLUMNS)[None, :], other=0)
        left = tl.trans(via_registers(patches, TRANSPOSES))
        sums = dot(left, via_registers(gradient, TRANSPOSES), sums, TF32)
    offset = (matrix * COLUMNS + column[None, :]) * DEPTH + k[:, None]
    tl.store(partials + offset, sums, (k < DEPTH)[:, None] & (column < COLUMNS)[None, :])


def weight_gradient_partials(
    source: Tensor,
    gated: Tensor,
    window: Window,
    groups: int,
    tile: Tile,
    tf32: bool,
    planes: int = 1,
) -> Tensor:
    """Return float32 [splits, planes·groups, columns, depth]."""
    channels, columns = source.shape[1] // groups, gated.shape[1] // groups
    depth, pixels = window.height * window.width * channels, pixel_count(gated) // planes
    block_k = _fit(depth, block_for(depth, 16, 64), tile.rows)
    block_columns = _fit(columns, 16, tile.columns)
    block_p = _step(source, tf32)
    matrices = planes * groups
    blocks = matrices * cdiv(depth, block_k) * cdiv(columns, block_columns)
    run = split_run(pixels, block_p, blocks, min_steps=8)
    splits = cdiv(pixels, run)
    partials = source.new_empty(splits, matrices, columns, depth, dtype=torch.float32)
    launch(
        _weight_gradient_kernel,
        splits * blocks,
        source=dense(source, groups),
        gated=dense(gated, groups),
        partials=partials,
        pixels=pixels,
        run=run,
        planes=planes,
        WINDOW=window,
        CHANNELS=channels,
        COLUMNS=columns,
        TF32=tf32,
        TRANSPOSES=tf32 and generation_of(source.device).reads_shared_operands,
        BLOCK_P=block_p,
        BLOCK_COLUMNS=block_columns,
        BLOCK_K=block_k,
        num_warps=8 if block_k * block_columns > 128 * 64 else 4,
        maxnreg=MAX_REGISTERS,
        num_stages=tile.stages,
    )
    return partials
