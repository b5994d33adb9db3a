"""Applies the gate to a layer's sums, and computes its gradient.

    y = gate(u + b_u)·(v + b_v) + x,  or with one branch  y = gate(u + b_u) + x

`finish` is the epilogue of every algorithm, applied to sums that are still in registers.

For the direct kernels, the gated gradient, g·v·gate′(u) for u and g·gate(u) for v, is written once,
channels last, in the order (group, branch, channel). Forming it on loading would read three tiles
for two at each of K² taps, and send them through registers rather than straight to shared memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import Activation, gate_and_gradient
from .entry import job
from .indexing import (
    Size,
    View,
    address,
    block_indices,
    elementwise_blocks,
    empty_channels_last,
    pixel_count,
    size_of,
    unravel,
    view,
)
from .launch import cdiv, contiguous, launch, split_run
from .precision import round_to
from .problem import PerBranch, Problem


def saved_view(branches: Tensor | None) -> View | None:
    """A plain convolution saves a tensor without channels, which no kernel is given."""
    return None if branches is None or branches.shape[1] == 0 else view(branches)


class Outputs(NamedTuple):
    """An `Epilogue`'s tensors, in the form that kernels take."""

    out: View
    branches: View | None
    addend: View | None
    bias_u: Any
    bias_v: Any
    # Triton 3.6 loses the unit strides of nested tuples unless a constant follows them.
    end: None = None


class Epilogue(NamedTuple):
    """The steps after a kernel's sums: add the biases, save the branches, gate, add `addend`.

    A layer's has one bias (or None) for each branch. A gradient's has none.
    """

    out: Tensor
    addend: Tensor | None = None
    biases: PerBranch = ()
    branches: Tensor | None = None
    gate: str = "none"

    @property
    def activation(self) -> Activation:
        return Activation(self.gate, max(1, len(self.biases)))

    def outputs(self) -> Outputs:
        biases = [None if bias is None else contiguous(bias) for bias in self.biases]
        bias_u, bias_v = biases + [None] * (2 - len(biases))
        addend = None if self.addend is None else view(self.addend)
        return Outputs(view(self.out), saved_view(self.branches), addend, bias_u, bias_v)


@triton.jit
def stacked_channel(
    index: tl.tensor, CHANNELS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """Where u's channel index % CHANNELS lies in the order (group, branch, channel).

    v's is GROUP further. Triton vectorises a remainder only if it is taken of a whole range.
    """
    PITCH: tl.constexpr = ACTIVATION.branches * GROUP
    return index // GROUP % (CHANNELS // GROUP) * PITCH + index % GROUP


@triton.jit
def finish(
    outputs: Outputs,
    u: tl.tensor,
    v: tl.tensor,
    n: tl.tensor,
    c: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    mask: tl.tensor,
    channels: int,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store what the float32 sums u and v give, and return the branches and the output.

    With one branch, v is not read.
    """
    if outputs.bias_u is not None:
        u += tl.load(outputs.bias_u + c, c < channels, other=0).to(tl.float32)
    if outputs.bias_v is not None:
        v += tl.load(outputs.bias_v + c, c < channels, other=0).to(tl.float32)
    if outputs.branches is not None:
        saved = address(outputs.branches, n, c, h, w)
        tl.store(saved, round_to(u, saved.dtype.element_ty, False), mask)
        if ACTIVATION.branches == 2:
            saved += channels * outputs.branches.channel
            tl.store(saved, round_to(v, saved.dtype.element_ty, False), mask)
    y = gate_and_gradient(u, u, ACTIVATION)[0]
    if ACTIVATION.branches == 2:
        y *= v
    if outputs.addend is not None:
        y += tl.load(address(outputs.addend, n, c, h, w), mask, other=0).to(tl.float32)
    out = address(outputs.out, n, c, h, w)
    tl.store(out, round_to(y, out.dtype.element_ty, False), mask)
    return u, v, y


@triton.jit
def finish_tile(
    outputs: Outputs,
    sums: tl.tensor,
    place: tl.tuple,
    block: tl.tensor,
    group: tl.tensor,
    groups: int,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finish sums [pixels, a block of a group's columns], in which the branches alternate."""
    n, h, w, mask = place
    if ACTIVATION.branches == 2:
        u, v = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    else:
        u, v = sums, sums
    GROUP: tl.constexpr = COLUMNS // ACTIVATION.branches
    c = block_indices(block, GROUP, u.shape[1])[0][:, None]
    finish(
        *(outputs, tl.trans(u), tl.trans(v)),
        *(n[None, :], group * GROUP + c, h[None, :], w[None, :], mask[None, :] & (c < GROUP)),
        groups * GROUP,
        ACTIVATION,
    )


@job("pixels")
def _gate_kernel(
    program: tl.tensor,
    sums: View,
    outputs: Outputs,
    pixels: tl.tensor,
    size: Size,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    c, block = block_indices(program.to(INDEX), CHANNELS, BLOCK_C)
    c = c[:, None]
    pixel = block * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    n, h, w = unravel(pixel, size.height, size.width)
    mask = (c < CHANNELS) & (pixel < pixels)
    stacked_c = stacked_channel(c, CHANNELS, GROUP, ACTIVATION)
    u = tl.load(address(sums, n, stacked_c, h, w), mask).to(tl.float32)
    v = u
    if ACTIVATION.branches == 2:
        v = tl.load(address(sums, n, stacked_c + GROUP, h, w), mask).to(tl.float32)
    finish(outputs, u, v, n, c, h, w, mask, CHANNELS, ACTIVATION)


def apply_epilogue(sums: Tensor, epilogue: Epilogue, groups: int = 1) -> None:
    """Finish sums that lie in memory, in the order (group, branch, channel)."""
    channels, pixels = epilogue.out.shape[1], pixel_count(sums)
    block_c, block_p = elementwise_blocks(channels)
    launch(
        _gate_kernel,
        cdiv(channels, block_c) * cdiv(pixels, block_p),
        sums=view(sums),
        outputs=epilogue.outputs(),
        pixels=pixels,
        size=size_of(sums),
        CHANNELS=channels,
        GROUP=channels // groups,
        ACTIVATION=epilogue.activation,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )


@triton.jit
def load_gated(
    grad: View,
    branches: View,
    n: tl.tensor,
    c: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """The float32 gradient of each branch's sums."""
    g = tl.load(address(grad, n, c, h, w), mask, other=0).to(tl.float32)
    if ACTIVATION.is_identity:
        gated = (g,)
    else:
        saved = address(branches, n, c, h, w)
        u = tl.load(saved, mask, other=0).to(tl.float32)
        if ACTIVATION.branches == 1:
            gated = (gate_and_gradient(u, g, ACTIVATION)[1],)
        else:
            v = tl.load(saved + CHANNELS * branches.channel, mask, other=0).to(tl.float32)
            gate, grad_u = gate_and_gradient(u, g * v, ACTIVATION)
            gated = grad_u, g * gate  # type: ignore[assignment]
    return gated


@job("pixels", "run")
def _gate_gradient_kernel(
    program: tl.tensor,
    grad: View,
    branches: View | None,
    gated: View,
    bias_partials: tl.tensor | None,
    pixels: tl.tensor,
    run: tl.tensor,
    size: Size,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    channel, split = block_indices(program.to(INDEX), CHANNELS, BLOCK_C)
    c = channel[:, None]
    stacked_c = stacked_channel(c, CHANNELS, GROUP, ACTIVATION)
    DTYPE: tl.constexpr = gated.data.dtype.element_ty
    total_u = tl.full((BLOCK_C, BLOCK_P), 0, tl.float32)
    total_v = total_u
    end = tl.minimum(split * run + run, pixels)
    for start in range(split * run, end, BLOCK_P):
        pixel = start + tl.arange(0, BLOCK_P).to(INDEX)[None, :]
        n, h, w = unravel(pixel, size.height, size.width)
        mask = (c < CHANNELS) & (pixel < pixels)
        values = load_gated(grad, branches, n, c, h, w, mask, CHANNELS, ACTIVATION)
        target = address(gated, n, stacked_c, h, w)
        tl.store(target, round_to(values[0], DTYPE, TF32), mask)
        total_u += values[0]
        if ACTIVATION.branches == 2:
            tl.store(target + GROUP * gated.channel, round_to(values[1], DTYPE, TF32), mask)
            total_v += values[1]
    if bias_partials is not None:
        partial = bias_partials + split * (ACTIVATION.branches * CHANNELS) + channel
        tl.store(partial, tl.sum(total_u, 1), channel < CHANNELS)
        if ACTIVATION.branches == 2:
            tl.store(partial + CHANNELS, tl.sum(total_v, 1), channel < CHANNELS)


def gate_gradient(
    problem: Problem, grad: Tensor, branches: Tensor, biased: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the sums' gradient, rounded for tl.dot, and if `biased` the biases' in partials."""
    channels, pixels = problem.out_channels, pixel_count(grad)
    shape = (len(grad), problem.branches * channels, *grad.shape[2:])
    gated = empty_channels_last(grad, shape, problem.dtype)
    block_c, block_p = elementwise_blocks(channels)
    # Without a sum to keep, more and shorter programs hide more latency.
    run, partials = block_p, None
    if biased:
        run = split_run(pixels, block_p, cdiv(channels, block_c), min_steps=1)
        partials = grad.new_empty(cdiv(pixels, run), gated.shape[1], dtype=torch.float32)
    launch(
        _gate_gradient_kernel,
        cdiv(channels, block_c) * cdiv(pixels, run),
        grad=view(grad),
        branches=saved_view(branches),
        gated=view(gated),
        bias_partials=partials,
        pixels=pixels,
        run=run,
        size=size_of(grad),
        CHANNELS=channels,
        GROUP=channels // problem.groups,
        ACTIVATION=problem.activation,
        TF32=problem.tf32,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
    )
    return gated, partials
