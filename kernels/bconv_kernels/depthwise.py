"""Computes convolutions whose groups are too small for a matrix product, such as depthwise ones.

These kernels use plain multiply-adds on tiles [pixels, channels] that run across the groups, so a
tap is one load of adjacent memory. The gated gradient lies in the order (branch, group, channel)
for the same reason. Nothing is rounded to TF32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .entry import job
from .gate import Epilogue, Outputs, finish, gate_gradient
from .indexing import (
    Size,
    View,
    Window,
    address,
    block_indices,
    elementwise_blocks,
    pixel_count,
    read_at,
    size_of,
    unravel,
    view,
)
from .launch import MAX_REGISTERS, cdiv, launch, split_run, together
from .packing import pack_input, pack_weights
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_partials, sum_weight_partials

# The most input channels in a group.
LARGEST_GROUP = 7
# For each of its channels, a program sums the gradient of up to this many weights of each branch.
MAX_WEIGHTS = 9


@job("pixels")
def _depthwise_kernel(
    program: tl.tensor,
    source: View,
    packed: tl.tensor,
    outputs: Outputs,
    pixels: tl.tensor,
    source_size: Size,
    size: Size,
    WINDOW: tl.constexpr,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BRANCHES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = GROUPS * OUTPUTS
    # Then the source has the branches, and they add up.
    TRANSPOSED: tl.constexpr = WINDOW.dilation_h < 0
    channel, block = block_indices(program.to(INDEX), CHANNELS, BLOCK_C)
    c = channel[None, :]
    pixel = block * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    n, h, w = unravel(pixel, size.height, size.width)
    mask = (pixel < pixels) & (c < CHANNELS)
    first = c if OUTPUTS == 1 else c // OUTPUTS
    u = tl.full((BLOCK_P, BLOCK_C), 0, tl.float32)
    v = u
    for step in range(WINDOW.height * WINDOW.width * INPUTS):
        k = tl.cast(step, INDEX)
        row, column, exists = read_at(
            h, w, k // INPUTS, source_size.height, source_size.width, WINDOW
        )
        values = address(source, n, first * INPUTS + k % INPUTS, row, column)
        value = tl.load(values, mask & exists, other=0).to(tl.float32)
        for branch in tl.static_range(BRANCHES):
            weight = tl.load(packed + (k * BRANCHES + branch) * CHANNELS + c, c < CHANNELS, other=0)
            if TRANSPOSED:
                if branch == 1:
                    values += GROUPS * INPUTS * source.channel
                    value = tl.load(values, mask & exists, other=0).to(tl.float32)
                # A tap that finds no output adds nothing, though its weight be infinite.
                u = tl.where(exists, u + value * weight, u)
            elif branch == 0:
                u += value * weight
            else:
                v += value * weight
    place = tl.trans(n), channel[:, None], tl.trans(h), tl.trans(w), tl.trans(mask)
    finish(outputs, tl.trans(u), tl.trans(v), *place, CHANNELS, ACTIVATION)


def _convolve(
    source: Tensor, packed: Tensor, window: Window, groups: int, epilogue: Epilogue
) -> None:
    """With packed weights [taps·inputs of a group, branches, channels]."""
    (depth, branches, channels), pixels = packed.shape, pixel_count(epilogue.out)
    block_c, block_p = elementwise_blocks(channels)
    launch(
        _depthwise_kernel,
        cdiv(channels, block_c) * cdiv(pixels, block_p),
        source=view(source),
        packed=packed,
        outputs=epilogue.outputs(),
        pixels=pixels,
        source_size=size_of(source),
        size=size_of(epilogue.out),
        WINDOW=window,
        GROUPS=groups,
        INPUTS=depth // (window.height * window.width),
        OUTPUTS=channels // groups,
        BRANCHES=branches,
        ACTIVATION=epilogue.activation,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
        maxnreg=MAX_REGISTERS,
    )


@triton.jit(do_not_specialize=["pixels", "run"])
def _depthwise_gradient_kernel(
    source: View,
    gated: View,
    partials: tl.tensor,
    pixels: tl.tensor,
    run: tl.tensor,
    source_size: Size,
    size: Size,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BRANCHES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = WINDOW.height * WINDOW.width * INPUTS
    BLOCKS: tl.constexpr = (DEPTH + BLOCK_K - 1) // BLOCK_K
    channel, rest = block_indices(tl.program_id(0).to(INDEX), CHANNELS, BLOCK_C)
    first_k, split = rest % BLOCKS * BLOCK_K, rest // BLOCKS
    c = channel[None, :]
    first = c if OUTPUTS == 1 else c // OUTPUTS
    sums: tl.tuple = ()
    for _ in tl.static_range(BLOCK_K * BRANCHES):
        sums += (tl.full((BLOCK_P, BLOCK_C), 0, tl.float32),)
    last = tl.minimum(split * run + run, pixels)
    for start in range(split * run, last, BLOCK_P):
        pixel = start + tl.arange(0, BLOCK_P).to(INDEX)[:, None]
        n, h, w = unravel(pixel, size.height, size.width)
        mask = (pixel < last) & (c < CHANNELS)
        gradients: tl.tuple = ()
        for branch in tl.static_range(BRANCHES):
            gradient = tl.load(address(gated, n, branch * CHANNELS + c, h, w), mask, other=0)
            gradients += (gradient.to(tl.float32),)
        added: tl.tuple = ()
        for j in tl.static_range(BLOCK_K):
            k = first_k + j
            row, column, exists = read_at(
                h, w, k // INPUTS, source_size.height, source_size.width, WINDOW
            )
            values = address(source, n, first * INPUTS + k % INPUTS, row, column)
            value = tl.load(values, mask & exists, other=0).to(tl.float32)
            for branch in tl.static_range(BRANCHES):
                added += (sums[j * BRANCHES + branch] + value * gradients[branch],)
        sums = added
    for j in tl.static_range(BLOCK_K):
        for branch in tl.static_range(BRANCHES):
            own = ((split * BRANCHES + branch) * CHANNELS + channel) * DEPTH + first_k + j
            total = tl.sum(sums[j * BRANCHES + branch], 0)
            tl.store(partials + own, total, channel < tl.where(first_k + j < DEPTH, CHANNELS, 0))


def _weight_gradient_partials(p: Problem, source: Tensor, gated: Tensor) -> Tensor:
    """Return float32 [splits, branches·channels, depth]."""
    pixels, block_k = pixel_count(gated), cdiv(p.patch, cdiv(p.patch, MAX_WEIGHTS))
    block_c, block_p = elementwise_blocks(p.out_channels, elements=512)
    blocks = cdiv(p.out_channels, block_c) * cdiv(p.patch, block_k)
    run = split_run(pixels, block_p, blocks, min_steps=8)
    partials = source.new_empty(cdiv(pixels, run), gated.shape[1], p.patch, dtype=torch.float32)
    launch(
        _depthwise_gradient_kernel,
        len(partials) * blocks,
        source=view(source),
        gated=view(gated),
        partials=partials,
        pixels=pixels,
        run=run,
        source_size=size_of(source),
        size=size_of(gated),
        WINDOW=p.window,
        CHANNELS=p.out_channels,
        INPUTS=p.in_channels // p.groups,
        OUTPUTS=p.out_channels // p.groups,
        BRANCHES=p.branches,
        BLOCK_K=block_k,
        BLOCK_C=block_c,
        BLOCK_P=block_p,
        maxnreg=MAX_REGISTERS,
    )
    return partials


@dataclass(frozen=True)
class Depthwise:
    """The `depthwise` candidate."""

    problem: Problem
    name = "depthwise"

    def forward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: PerBranch,
        out: Tensor,
        branches: Tensor | None,
    ) -> None:
        p = self.problem
        with together():
            packed = pack_weights(weights, "hwi b go", p.groups, torch.float32, tf32=False)
            source = pack_input(x, tf32=False)
        epilogue = Epilogue(out, x if p.residual else None, biases, branches, p.activation.gate)
        _convolve(source, packed, p.window, p.groups, epilogue)

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weights: Sequence[Tensor],
        branches: Tensor,
        grad_x: Tensor | None,
        grad_weights: PerBranch,
        grad_biases: PerBranch,
    ) -> None:
        p, has_weights = self.problem, any_wanted(grad_weights)
        with together():
            if grad_x is not None:
                packed = pack_weights(weights, "hwo b gi", p.groups, torch.float32, tf32=False)
            if has_weights:
                source = pack_input(x, tf32=False)
            ungrouped = replace(p, groups=1, tf32=False)
            gated, bias_partials = gate_gradient(ungrouped, grad, branches, any_wanted(grad_biases))
        partials = _weight_gradient_partials(p, source, gated) if has_weights else None
        with together():
            sum_partials(bias_partials, grad_biases)
            sum_weight_partials(partials, grad_weights, groups=1)
            if grad_x is not None:
                epilogue = Epilogue(grad_x, grad if p.residual else None)
                _convolve(gated, packed, p.window.transposed(), p.groups, epilogue)


def depthwise_candidates(problem: Problem) -> list[Depthwise]:
    """None for a layer of one group, however few its channels."""
    small = problem.groups > 1 and problem.in_channels <= LARGEST_GROUP * problem.groups
    return [Depthwise(problem)] if small else []
