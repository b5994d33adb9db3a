"""Computes a network's stem: a convolution of 8-bit images, fused with a max-pool.

    out = max_pool(conv(frames / 255, weight) + bias), with "same" padding at stride 1

Frames are uint8 [N, H, W, C]. They are first widened: to the weight's type, in which bytes are
exact, to a multiple of four channels, and by the padding. Patches then load as aligned vectors
without bounds checks, and the sums are divided by 255.

A program convolves one row at a time and hands it to the max-pool's walk down the band, so the
full-size map exists only as that row, in registers. Backward, a program gathers the map's gradient
for a block of cells and multiplies it with their patches. That gather is the expensive part, so
one program takes as much of the patch as its registers hold.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .entry import job
from .generation import generation_of
from .indexing import (
    Dense,
    Size,
    View,
    Window,
    block_indices,
    elementwise_blocks,
    load_patches,
    size_of,
    unravel,
    view,
)
from .launch import block_for, cdiv, contiguous, launch, split_run, together
from .packing import STACKED, pack_weights
from .pool import band_rows, checked_pool, pool_band, unpool
from .precision import dot, on_tensor_cores, round_to
from .reduction import sum_partials, sum_weight_partials

# Columns of the map in one row of a program: the rows of one wgmma.
BLOCK_W = tl.constexpr(64)
BLOCK_DEPTH = tl.constexpr(32)
BYTE_SCALE = tl.constexpr(1 / 255)


@dataclass(frozen=True)
class _Convolution:
    """The stem's convolution, without its tensors. Kernels take it as a constant."""

    window: Window
    in_channels: int
    out_channels: int
    tf32: bool

    @property
    def wide_channels(self) -> int:
        return cdiv(self.in_channels, 4) * 4

    @property
    def depth(self) -> int:
        return self.window.height * self.window.width * self.wide_channels


def _describe(weight: Tensor, tf32: bool) -> _Convolution:
    out_channels, in_channels, height, width = weight.shape
    return _Convolution(Window(height, width), in_channels, out_channels, tf32)


@job("pixels")
def _widen_kernel(
    program: tl.tensor,
    frames: Dense,
    wide: Dense,
    pixels: tl.tensor,
    BORDER: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE_CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, block = block_indices(program.to(INDEX), WIDE_CHANNELS, BLOCK_C)
    c = c[None, :]
    pixel = block * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    n, h, w = unravel(pixel, wide.height, wide.width)
    value = load_patches(frames, 0, n, h, w, pixel < pixels, c, BORDER, CHANNELS).to(tl.float32)
    tl.store(wide.data + pixel * WIDE_CHANNELS + c, value, (pixel < pixels) & (c < WIDE_CHANNELS))


def _widen(frames: Tensor, conv: _Convolution, dtype: torch.dtype) -> Dense:
    batch, height, width, channels = frames.shape
    size = Size(height + conv.window.height - 1, width + conv.window.width - 1)
    wide = Dense(frames.new_empty(batch, *size, conv.wide_channels, dtype=dtype), *size, 1)
    pixels = batch * size.height * size.width
    block_c, block_p = elementwise_blocks(conv.wide_channels)
    launch(
        _widen_kernel,
        cdiv(conv.wide_channels, block_c) * cdiv(pixels, block_p),
        frames=Dense(contiguous(frames), height, width, 1),
        wide=wide,
        pixels=pixels,
        BORDER=Window(1, 1, padding_h=conv.window.height // 2, padding_w=conv.window.width // 2),
        CHANNELS=channels,
        WIDE_CHANNELS=conv.wide_channels,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )
    return wide


@triton.jit
def _convolve_row(
    source: tl.tuple,
    row: tl.tensor,
    columns: tl.tuple,
    width: int,
    POOL: tl.constexpr,
    CONV: tl.constexpr,
) -> tl.tuple:
    frames, packed, bias, n, c, left = source
    WINDOW: tl.constexpr = CONV.window
    w = left + tl.arange(0, BLOCK_W)[:, None]
    sums = tl.full((BLOCK_W, c.shape[1]), 0, tl.float32)
    for start in range(0, CONV.depth, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH).to(n.dtype)
        patches = load_patches(
            frames, 0, n, row, w, w < width, k[None, :], WINDOW, CONV.wide_channels
        )
        inside = (k < CONV.depth)[:, None] & (c < CONV.out_channels)
        weights = tl.load(packed + c * CONV.depth + k[:, None], inside, other=0)
        sums = dot(patches, weights, sums, CONV.tf32)
    sums = sums * BYTE_SCALE + bias
    # At an even stride a tap reads one parity of columns. Half a row has a column for each lane
    # of a warp, which makes the gather a single shuffle.
    PARTS: tl.constexpr = POOL.cell
    if PARTS == 2:
        parts = tl.split(tl.permute(tl.reshape(sums, (BLOCK_W // 2, 2, c.shape[1])), (0, 2, 1)))
    else:
        parts = (sums,)
    values: tl.tuple = ()
    for tap in tl.static_range(len(columns)):
        index = tl.minimum(tl.maximum(columns[tap] - left, 0), BLOCK_W - 1).to(tl.int32) // PARTS
        index = tl.broadcast_to(index, (index.shape[0], c.shape[1]))
        value = tl.gather(parts[(tap + POOL.padding) % PARTS], index, 0)
        values += (tl.where((columns[tap] >= 0) & (columns[tap] < width), value, float("-inf")),)
    return values


@triton.jit(do_not_specialize=["band", "strip"])
def _stem_kernel(
    frames: Dense,
    packed: tl.tensor,
    bias: tl.tensor | None,
    out: View,
    argmax: View | None,
    size: Size,
    out_size: Size,
    band: int,
    strip: int,
    CONV: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_J: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, rest = block_indices(tl.program_id(0).to(INDEX), CONV.out_channels, BLOCK_C)
    n, i, block = unravel(rest, tl.cdiv(out_size.height, band), tl.cdiv(out_size.width, strip))
    c = c[None, :]
    j = block * strip + tl.arange(0, BLOCK_J)[:, None]
    mask = (c < CONV.out_channels) & (j < tl.minimum(block * strip + strip, out_size.width))
    offset = 0.0 if bias is None else tl.load(bias + c, c < CONV.out_channels).to(tl.float32)
    left = tl.maximum(block * strip * POOL.stride - POOL.padding, 0) // 2 * 2
    source = (frames, packed, offset, n, c, left)
    last = tl.minimum(i * band + band, out_size.height)
    pool_band(_convolve_row, source, CONV, out, argmax, n, c, j, mask, i * band, last, size, POOL)


def stem_forward(
    frames: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: int,
    stride: int,
    padding: int,
    out: Tensor,
    argmax: Tensor | None,
    tf32: bool = False,
) -> None:
    """Overwrite `out`, and `argmax` unless it is None. `kernel` and what follows are the pool's."""
    conv, pool = _describe(weight, tf32), checked_pool(kernel, stride, padding)
    zeros = conv.wide_channels - conv.in_channels
    with together():
        packed = pack_weights([weight], STACKED, 1, weight.dtype, conv.tf32, zeros=zeros)
        wide = _widen(frames, conv, weight.dtype)
    batch, channels, height, width = out.shape
    size, block_w = Size(*frames.shape[1:3]), BLOCK_W.value
    # The output columns whose windows lie within a program's row, which starts at an even column.
    strip = width if size.width <= block_w else (block_w - 1 - kernel) // stride + 1
    block_c = block_for(channels, 16, 32 if kernel <= 4 * stride else 16)
    programs_per_band = batch * cdiv(channels, block_c) * cdiv(width, strip)
    band = band_rows(out, programs_per_band)
    launch(
        _stem_kernel,
        programs_per_band * cdiv(height, band),
        frames=wide,
        packed=packed,
        bias=None if bias is None else contiguous(bias),
        out=view(out),
        argmax=None if argmax is None else view(argmax),
        size=size,
        out_size=size_of(out),
        band=band,
        strip=strip,
        CONV=conv,
        POOL=pool,
        BLOCK_C=block_c,
        BLOCK_J=block_for(strip),
        num_warps=4 if on_tensor_cores(weight.dtype, conv.tf32) else 8,
    )


@triton.jit(do_not_specialize=["count", "run"])
def _stem_gradient_kernel(
    grad: View,
    argmax: View,
    frames: Dense,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    cells: Size,
    size: Size,
    out_size: Size,
    CONV: tl.constexpr,
    POOL: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    WINDOW: tl.constexpr = CONV.window
    channel, rest = block_indices(tl.program_id(0).to(INDEX), CONV.out_channels, BLOCK_C)
    k, split = block_indices(rest, CONV.depth, BLOCK_K)
    c = channel[None, :]
    sums = tl.full((BLOCK_K, BLOCK_C), 0, tl.float32)
    bias_sums = tl.full((BLOCK_DEPTH, BLOCK_C), 0, tl.float32)
    for start in range(split * run, tl.minimum(split * run + run, count), BLOCK_DEPTH):
        cell = start + tl.arange(0, BLOCK_DEPTH).to(INDEX)[:, None]
        n, pixels = unpool(
            grad, argmax, c, cell, cell < count, cells, size, out_size, POOL, CONV.out_channels
        )
        for pixel in tl.static_range(len(pixels)):
            h, w, exists, gradient = pixels[pixel]
            patches = load_patches(
                frames, 0, n, h, w, exists, k[None, :], WINDOW, CONV.wide_channels
            )
            operand = round_to(gradient, patches.dtype, CONV.tf32)
            sums = dot(tl.trans(patches), operand, sums, CONV.tf32)
            bias_sums += gradient

    tap, wide_c = k[:, None] // CONV.wide_channels, k[:, None] % CONV.wide_channels
    taps = WINDOW.height * WINDOW.width
    offset = ((split * CONV.out_channels + c) * taps + tap) * CONV.in_channels + wide_c
    inside = (tap < taps) & (wide_c < CONV.in_channels) & (c < CONV.out_channels)
    tl.store(weight_partials + offset, sums * BYTE_SCALE, inside)
    if tl.min(k) == 0:
        bias_partial = bias_partials + split * CONV.out_channels + channel
        tl.store(bias_partial, tl.sum(bias_sums, 0), channel < CONV.out_channels)


def stem_backward(
    grad: Tensor,
    frames: Tensor,
    argmax: Tensor,
    kernel: int,
    stride: int,
    padding: int,
    grad_weight: Tensor,
    grad_bias: Tensor | None,
    tf32: bool = False,
) -> None:
    """Overwrite `grad_weight`, and `grad_bias` unless it is None."""
    conv, pool = _describe(grad_weight, tf32), checked_pool(kernel, stride, padding)
    size, block_cells = Size(*frames.shape[1:3]), BLOCK_DEPTH.value
    cells = pool.cells(size)
    count = len(frames) * cells.height * cells.width
    block_c = block_for(conv.out_channels, 16, 32)
    block_k = block_for(conv.depth, 64, 256 if on_tensor_cores(grad.dtype, conv.tf32) else 128)
    warps = 8 if block_k > 64 else 4
    # Without wgmma, a thread also holds its part of both TF32 operands.
    if conv.tf32 and block_k > 128 and not generation_of(grad.device).reads_shared_operands:
        warps = 16
    blocks = cdiv(conv.out_channels, block_c) * cdiv(conv.depth, block_k)
    run = split_run(count, block_cells, blocks, min_steps=2)
    splits = cdiv(count, run)
    weight_partials = grad.new_empty(splits, grad_weight.numel(), dtype=torch.float32)
    bias_partials = grad.new_empty(splits, conv.out_channels, dtype=torch.float32)
    launch(
        _stem_gradient_kernel,
        splits * blocks,
        grad=view(grad),
        argmax=view(argmax),
        frames=_widen(frames, conv, grad.dtype),
        weight_partials=weight_partials,
        bias_partials=bias_partials,
        count=count,
        run=run,
        cells=cells,
        size=size,
        out_size=size_of(grad),
        CONV=conv,
        POOL=pool,
        BLOCK_C=block_c,
        BLOCK_K=block_k,
        num_warps=warps,
    )
    with together():
        sum_weight_partials(weight_partials, [grad_weight], groups=1)
        sum_partials(bias_partials, [grad_bias])
