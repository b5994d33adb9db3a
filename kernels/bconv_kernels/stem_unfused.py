"""Computes the stem in separate launches, which move more memory but wait for less of it.

Two neighbouring pixels of a row see Kw + 1 columns of the frame. Those values, divided by 255, and
a 1 for the bias are one pair's channels:

    pairs[h, (n, j), (column, colour)] = frames[n, h, 2j − Kw // 2 + column, colour] / 255

What remains is a Kh×1 convolution from them to both pixels' outputs, which `sliding` computes,
forward and backward. Its result is the whole map, with the rows outermost.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .indexing import Dense, View, Window, address, empty_channels_last, load_patches, unravel, view
from .launch import block_for, cdiv, contiguous, launch
from .pool import max_pool_backward, max_pool_forward
from .precision import on_tensor_cores, round_to
from .reduction import sum_partials
from .sliding import can_slide, slide, slide_gradient_partials

BLOCK = 2048


def can_unfuse(frames: Tensor, weight: Tensor, tf32: bool) -> bool:
    """Whether the unfused stem takes these frames [N, H, W, C] and this weight."""
    fits = can_slide(_window(weight), max(_depth(weight), 2 * len(weight)))
    return fits and frames.shape[2] % 2 == 0 and on_tensor_cores(weight.dtype, tf32)


def _window(weight: Tensor) -> Window:
    return Window(weight.shape[2], 1, padding_h=weight.shape[2] // 2)


def _depth(weight: Tensor) -> int:
    """A pair's channels. The last is the 1."""
    return block_for((weight.shape[3] + 1) * weight.shape[1] + 1, smallest=16)


@triton.jit(do_not_specialize=["count", "samples"])
def _gather_pairs_kernel(
    frames: Dense,
    pairs: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    SEEN: tl.constexpr,
    COLOURS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(INDEX) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    k = tl.arange(0, DEPTH).to(INDEX)[None, :]
    h, n, j = unravel(pair, samples, frames.width // 2)
    value = load_patches(frames, 0, n, h, j, pair < count, k, SEEN, COLOURS).to(tl.float32)
    value = tl.where(k == DEPTH - 1, 1.0, value * (1 / 255))
    tl.store(pairs + pair * DEPTH + k, round_to(value, pairs.dtype.element_ty, TF32), pair < count)


def _gather_pairs(frames: Tensor, weight: Tensor, tf32: bool) -> Tensor:
    (samples, height, width, colours), taps, depth = frames.shape, weight.shape[3], _depth(weight)
    pairs = empty_channels_last(weight, (1, depth, height, samples * width // 2))
    launch(
        _gather_pairs_kernel,
        cdiv(pairs.numel(), BLOCK),
        frames=Dense(contiguous(frames), height, width, 1),
        pairs=pairs,
        count=pairs.numel() // depth,
        samples=samples,
        SEEN=Window(1, taps + 1, stride_w=2, padding_w=taps // 2),
        COLOURS=colours,
        DEPTH=depth,
        TF32=tf32,
        BLOCK_P=BLOCK // depth,
    )
    return pairs


@triton.jit
def _pair_weights_kernel(
    weight: View,
    bias: tl.tensor | None,
    paired: tl.tensor,
    OUTS: tl.constexpr,
    COLOURS: tl.constexpr,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
    GRADIENT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Writes paired [pixel, out, row, depth] or, if it is a GRADIENT, sums it into the others."""
    out, row = tl.program_id(0).to(INDEX) // ROWS, tl.program_id(0).to(INDEX) % ROWS
    k = tl.arange(0, DEPTH)
    left = paired + (out * ROWS + row) * DEPTH + k
    right = left + OUTS * ROWS * DEPTH
    own, is_tap = address(weight, out, k % COLOURS, row, k // COLOURS), k < TAPS * COLOURS
    is_bias = k == tl.where(row == ROWS // 2, DEPTH - 1, -1)
    if GRADIENT:
        total = tl.load(left) + tl.load(right + tl.where(is_tap, COLOURS, 0))
        total = round_to(total, own.dtype.element_ty, False)
        tl.store(own, total, is_tap)
        if bias is not None:
            tl.store(bias + out + 0 * k, total, is_bias)
    else:
        offset = 0.0 if bias is None else tl.where(is_bias, tl.load(bias + out), 0.0)
        shifted = tl.load(own - weight.column, (k >= COLOURS) & (k < (TAPS + 1) * COLOURS), other=0)
        DTYPE: tl.constexpr = paired.dtype.element_ty
        tl.store(left, round_to(tl.load(own, is_tap, other=0).to(tl.float32) + offset, DTYPE, TF32))
        tl.store(right, round_to(shifted.to(tl.float32) + offset, DTYPE, TF32))


def _pair_weights(
    weight: Tensor, bias: Tensor | None, paired: Tensor, tf32: bool, *, gradient: bool
) -> None:
    outs, colours, rows, taps = weight.shape
    launch(
        _pair_weights_kernel,
        outs * rows,
        weight=view(weight),
        bias=bias,
        paired=paired,
        OUTS=outs,
        COLOURS=colours,
        ROWS=rows,
        TAPS=taps,
        DEPTH=_depth(weight),
        TF32=tf32,
        GRADIENT=gradient,
        num_warps=1,
    )


def _empty_map(frames: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The same memory as [N, C, H, W], and as the one plane of a sliding product."""
    samples, height, width, _ = frames.shape
    memory = weight.new_empty(height, samples, width, len(weight))
    return memory.permute(1, 3, 0, 2), memory.view(1, height, -1, 2 * len(weight)).movedim(3, 1)


def unfused_stem_forward(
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
    """As `stem_forward`."""
    paired = weight.new_empty(1, 2 * len(weight), weight.shape[2] * _depth(weight))
    _pair_weights(weight, bias if bias is None else contiguous(bias), paired, tf32, gradient=False)
    whole, plane = _empty_map(frames, weight)
    slide(_gather_pairs(frames, weight, tf32), paired, _window(weight), plane, tf32)
    max_pool_forward(whole, kernel, stride, padding, out, argmax)


def unfused_stem_backward(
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
    """As `stem_backward`. `grad_bias` is contiguous."""
    whole, plane = _empty_map(frames, grad_weight)
    max_pool_backward(grad, argmax, kernel, stride, padding, whole, tf32)
    pairs = _gather_pairs(frames, grad_weight, tf32)
    partials = slide_gradient_partials(pairs, plane, _window(grad_weight), 1, tf32)
    paired = partials.new_empty(partials[0].numel(), dtype=torch.float32)
    sum_partials(partials, [paired])
    _pair_weights(grad_weight, grad_bias, paired, tf32, gradient=True)
