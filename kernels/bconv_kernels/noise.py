"""Estimates the spectral path's rounding error, and finds the results in which it is too large.

A transform spreads its rounding over a whole row. For the sums y of one channel in a row of period
L, the error's variance is about

    σ² = ρ² · level,    level = (Σ ‖w‖²·‖x‖² + ‖y‖²) / L,

where ρ follows the precision, and Σ runs over the input rows and channels that y sees. That term is
itself a convolution down the columns, so the products compute it, in one more plane that holds
energies. ‖y‖² covers parts that add up in phase. For a weights' gradient, y is the correlation
at every lag, the unused ones included, and on tensor cores it stands in for the first term too.

The rule: a pixel's noise, summed over its channels, must be within a tolerance of its signal. In a
weights' gradient, a pixel is one tap and input channel. A value that the definition makes zero has
no signal, but its pixel may. So a value within a few σ of zero fails too: any value in float32, and
on tensor cores, where up to one in thirty would, only those of `sparse_filters`.

A gate passes u's noise on by its slope, which is taken at its steepest within those few σ.

Each test is an excess of noise over what is allowed, and its sum must be finite and not positive.
So a NaN fails, and so does a square that overflows. One that underflows counts as too much noise.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import gate_and_gradient
from .entry import job
from .indexing import block_indices
from .launch import block_for, cdiv, launch


class Precision(NamedTuple):
    """A number format's largest rounding error, and the noise / signal that a pixel may have."""

    rounding: float
    output: float
    gradient: float


# The documented bounds are 2.4 to 4 times these, since σ is an estimate, of a whole row's mean.
FLOAT32 = Precision(2**-24, 2.5e-5, 2.5e-4)
TF32 = Precision(2**-11, 0.008, 0.02)
BFLOAT16 = Precision(2**-8, 0.04, 0.125)
# How many σ from zero a value must be.
SIGMAS = 8

# Weights' energies are stored larger, so that their product with another is zero only if one is.
WEIGHTS_GAIN = tl.constexpr(2.0**40)
MIN_WEIGHT_ENERGY = tl.constexpr(2.0**-48)
MIN_ENERGY = tl.constexpr(2.0**-110)
_FAILS = tl.constexpr(float("inf"))


class Limits(NamedTuple):
    """The thresholds of level / y²: for a pixel, for any one value, and for three in a row."""

    pixel: float
    value: float
    channel: float


def limits_for(dtype: torch.dtype, tf32: bool, terms: int, result: str) -> Limits:
    """For sums of `terms` products, as part of an "output", a "gradient" or "taps"."""
    precision = BFLOAT16 if dtype == torch.bfloat16 else TF32 if tf32 else FLOAT32
    # ρ²: six roundings to the coefficients' type, and float32's in the tables and the sums.
    variance = 0.75 * precision.rounding**2 + (terms + 512) / 24 * FLOAT32.rounding**2
    if result == "taps":
        variance *= 2  # its level may have one term of the two
    tolerance = precision.gradient if result == "gradient" else precision.output
    ratios = (tolerance, 1 / SIGMAS, 2 * precision.gradient)
    return Limits(*(ratio**2 / variance for ratio in ratios))


@triton.jit
def energy(value: tl.tensor, MINIMUM: tl.constexpr) -> tl.tensor:
    """At least the square, and zero only for zero."""
    return value * value + tl.where(value != 0, MINIMUM, 0.0)


@triton.jit
def row_level(energies: tl.tensor, squares: tl.tensor, period: int) -> tl.tensor:
    """From the plane of energies and ‖y‖²."""
    level = (energies * (1 / WEIGHTS_GAIN) + squares) * (1.0 / period)
    return level + tl.where(energies != 0, MIN_ENERGY, 0.0)


@triton.jit
def fails(excess: tl.tensor) -> tl.tensor:
    return tl.where((excess <= 0) & (excess > -_FAILS), 0, 1)


@triton.jit
def _near_zero(value: tl.tensor, level: tl.tensor, limit: float) -> tl.tensor:
    return value * value < level * (1 / limit)


@triton.jit
def _gated_excess(
    sums: tl.tuple, levels: tl.tuple, results: tl.tuple, limits: Limits, ACTIVATION: tl.constexpr
) -> tl.tensor:
    u, v, y = results
    # A gate that looks closed or saturated may not be: noise could have carried u there.
    reach = tl.sqrt(levels[0] * (1 / limits.value))
    ones = tl.full(u.shape, 1, tl.float32)
    gate, slope = gate_and_gradient(u, ones, ACTIVATION)
    inner = gate_and_gradient(u + tl.where(u < 0, reach, -reach), ones, ACTIVATION)[1]
    slope = tl.where(tl.abs(u) <= reach, 1.0, tl.maximum(tl.abs(slope), tl.abs(inner)))
    noisy = (levels[0] > 0) & (slope != 0)
    if ACTIVATION.branches == 2:
        noisy = (noisy & (v != 0)) | ((levels[1] > 0) & (noisy | (gate != 0)))
        slope *= v
        noise = levels[0] * (slope * slope) + levels[1] * (gate * gate)
        of_u, of_v = sums[0] * slope, sums[1] * gate
        signal = 0.5 * (of_u * of_u + of_v * of_v)
    else:
        of_u = sums[0] * slope
        noise, signal = levels[0] * (slope * slope), of_u * of_u
    return noise + tl.where(noisy, MIN_ENERGY, 0.0) - limits.pixel * tl.minimum(signal, y * y)


@triton.jit
def pixel_excess(
    sums: tl.tuple,
    levels: tl.tuple,
    results: tl.tuple,
    limits: Limits,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Each value's part in its pixel's excess. `results` are those of `gate.finish`.

    Both the sums and the output must stand out: a bias or a residual may hide either's noise.
    """
    u, v, y = results
    if ACTIVATION.is_curved or (ACTIVATION.gate == "relu" and ACTIVATION.branches == 2):
        excess = _gated_excess(sums, levels, results, limits, ACTIVATION)
    elif ACTIVATION.branches == 2:
        floor = tl.where(tl.minimum(levels[0], levels[1]) > 0, MIN_ENERGY, 0.0)
        noise = levels[0] * (v * v) + (levels[1] * (u * u) + floor)
        of_u, of_v = sums[0] * v, sums[1] * u
        signal = tl.minimum(0.5 * (of_u * of_u + of_v * of_v), y * y)
        excess = noise - limits.pixel * signal
    else:
        signal = tl.minimum(sums[0] * sums[0], y * y)
        if ACTIVATION.gate == "relu":
            # A ReLU that is surely closed passes no noise on.
            closed = (u < 0) & ~_near_zero(u, levels[0], limits.value)
            excess = tl.where(closed, 0.0, levels[0] - limits.pixel * signal)
        else:
            excess = levels[0] - limits.pixel * signal
    return excess


@triton.jit
def fail_near_zero(
    excess: tl.tensor, value: tl.tensor, level: tl.tensor, limits: Limits
) -> tl.tensor:
    return tl.where(_near_zero(value, level, limits.value), _FAILS, excess)


@triton.jit
def fail_for_gradient(
    excess: tl.tensor,
    branch: tl.tuple,
    exists: tl.tensor,
    limits: Limits,
    NUMBER: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """In float32, fail a branch whose noise the output hides but the backward pass would show."""
    sums, biased, level = branch
    if ACTIVATION.branches == 2:
        # A gradient may single out a channel that is too small to count in its pixel.
        dim = exists & _near_zero(sums, level, limits.channel)
        excess = tl.where(tl.sum(dim.to(tl.int32), 1)[:, None] >= 3, _FAILS, excess)
    if NUMBER == 0 and ACTIVATION.gate == "relu":
        excess = fail_near_zero(excess, biased, level, limits)
    if NUMBER == 0 and ACTIVATION.is_curved:
        # In a tail, the slope's relative error is u's absolute one.
        excess = tl.where(level > limits.channel, _FAILS, excess)
    return excess


@job("chunks")
def _flag_taps_kernel(
    program: tl.tensor,
    chunk_sums: tl.tensor,
    levels: tl.tensor,
    flags: tl.tensor,
    limits: Limits,
    chunks: int,
    groups: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRICT: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    k, group = block_indices(program.to(INDEX), DEPTH, BLOCK_K)
    found = tl.full((BLOCK_COLUMNS, BLOCK_K), 0, tl.float32)
    for start in range(0, COLUMNS, BLOCK_COLUMNS):
        column = start + tl.arange(0, BLOCK_COLUMNS)[:, None]
        mask = (column < COLUMNS) & (k < DEPTH)[None, :]
        value = tl.full((BLOCK_COLUMNS, BLOCK_K), 0, tl.float32)
        level = value
        for chunk in range(chunks):
            offset = ((chunk * groups + group) * COLUMNS + column) * DEPTH + k[None, :]
            value += tl.load(chunk_sums + offset, mask, other=0)
            level += tl.load(levels + offset, mask, other=0)
        found += level - limits.pixel * (value * value)
        if STRICT:
            found = fail_near_zero(found, value, level, limits)
    noisy = fails(tl.sum(found, 0))
    tl.store(flags + group * DEPTH + k, noisy.to(tl.uint8), k < DEPTH)


def flag_taps(chunk_sums: Tensor, levels: Tensor, limits: Limits, strict: bool) -> Tensor:
    """Judge a weights' gradient [chunks, groups, columns, depth]. Return uint8 [groups, depth]."""
    chunks, groups, columns, depth = chunk_sums.shape
    flags, block_k = chunk_sums.new_empty(groups, depth, dtype=torch.uint8), 32
    launch(
        _flag_taps_kernel,
        groups * cdiv(depth, block_k),
        chunk_sums=chunk_sums,
        levels=levels,
        flags=flags,
        limits=limits,
        chunks=chunks,
        groups=groups,
        COLUMNS=columns,
        DEPTH=depth,
        STRICT=strict,
        BLOCK_COLUMNS=block_for(columns, largest=32),
        BLOCK_K=block_k,
    )
    return flags


@job()
def _sparse_filters_kernel(
    program: tl.tensor,
    packed: tl.tensor,
    sparse: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BRANCHES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    own = program.to(INDEX)
    first = own - own % COLUMNS + own % BRANCHES
    found = tl.full((BLOCK_K,), 0, tl.int1)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        zero = tl.load(packed + own * DEPTH + k, k < DEPTH, other=1).to(tl.float32) == 0
        if tl.max(zero.to(tl.int32)) != 0:
            for other in range(0, COLUMNS, BRANCHES):
                weight = tl.load(packed + (first + other) * DEPTH + k, k < DEPTH, other=0)
                found |= zero & (weight.to(tl.float32) != 0)
    tl.store(sparse + own, tl.max(found.to(tl.int32)).to(tl.uint8))


def sparse_filters(packed: Tensor, branches: int) -> Tensor:
    """Mark the columns of packed weights that have a zero where another of their branch has none.

    Only these can give zero by the definition at a pixel whose other channels do not.
    """
    groups, columns, depth = packed.shape
    sparse = packed.new_empty(groups, columns, dtype=torch.uint8)
    launch(
        _sparse_filters_kernel,
        groups * columns,
        packed=packed,
        sparse=sparse,
        COLUMNS=columns,
        DEPTH=depth,
        BRANCHES=branches,
        BLOCK_K=block_for(depth, largest=1024),
    )
    return sparse
