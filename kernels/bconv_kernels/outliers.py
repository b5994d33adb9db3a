"""Flag the samples that a transform would spoil.

A transform mixes a whole row, so a NaN, an infinity or the rounding error of a huge value would
reach outputs that do not see it. With e the largest binary exponent among a pixel's channels,

    flag = max e > LARGEST_EXPONENT  or  max e − mean e > lead.

The mean is of exponents so that the outliers cannot drag it up, and it skips pixels that are all
zero, of which a max-pool's gradient has many. The transform itself sums up each of its segments in
one word, so no map is read for this. One program then judges one sample from those words.

On request, a sample with such a blank pixel is flagged too: a ReLU that should see exactly zero
would open to the rounding error, and let a whole gradient through.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import launch

# Biased, as stored: 2¹⁰⁰. Infinities and NaNs have 255.
LARGEST_EXPONENT = tl.constexpr(127 + 100)
# A lone input 2⁶ times its neighbours raises their error about fourfold, at 7×7.
INPUT_LEAD = tl.constexpr(6)
# Gradients behind a max-pool are uneven: an untrained Bimpala's lead by up to 2⁷ or 2⁸.
GRADIENT_LEAD = tl.constexpr(12)
# A word holds, from its lowest bit: Σe, the pixels that are not blank, max e, and "any is blank".
_COUNT = tl.constexpr(14)
_PEAK = tl.constexpr(21)
_BLANK = tl.constexpr(29)


class Analysis(NamedTuple):
    """A spectrum [points, channels, height, samples·segments], and a word for each segment."""

    spectrum: Tensor
    summaries: Tensor


class _Side(NamedTuple):
    spectrum: Any
    summaries: Any
    channels: int
    height: int
    segments: int


@triton.jit
def magnitude(value: tl.tensor) -> tl.tensor:
    """Of float32, as an integer, so that a NaN is the largest."""
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def summarise(magnitudes: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """One word for each row of at most 64 pixels' largest magnitudes, which are 0 outside it."""
    exponent = magnitudes >> 23
    sums = tl.sum(exponent | (exponent > 0).to(tl.int32) << _COUNT, 1)
    blank = tl.max((exists & (exponent == 0)).to(tl.int32), 1)
    return sums | tl.max(exponent, 1) << _PEAK | blank << _BLANK


@triton.jit
def _is_spoilt(
    side: _Side,
    n: tl.tensor,
    samples: tl.tensor,
    LEAD: tl.constexpr,
    BLANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    peak = tl.full((BLOCK,), 0, tl.int32)
    total = peak.to(tl.int64)
    count = total
    for start in range(0, side.height * side.segments, BLOCK):
        index = start + tl.arange(0, BLOCK).to(n.dtype)
        h, segment = index // side.segments, index % side.segments
        offset = (h * samples + n) * side.segments + segment
        word = tl.load(side.summaries + offset, h < side.height, other=0)
        # A blank stands above every exponent.
        peak = tl.maximum(peak, word >> _PEAK if BLANKS else word >> _PEAK & 255)
        total += word ^ word >> _COUNT << _COUNT
        count += word >> _COUNT & 127
    highest = tl.max(peak).to(tl.int64)
    return (highest > LARGEST_EXPONENT) | ((highest - LEAD) * tl.sum(count) > tl.sum(total))


@triton.jit
def _erase(side: _Side, n: tl.tensor, samples: tl.tensor, points: int) -> None:
    run = side.segments * side.channels
    for start in range(0, tl.cast(points, n.dtype) * side.height * run, 1024):
        index = start + tl.arange(0, 1024).to(n.dtype)
        offset = (index // run * samples + n) * run + index % run
        tl.store(side.spectrum + offset, 0.0, index // run < points * side.height)


@triton.jit(do_not_specialize=["samples", "points"])
def _flag_outliers_kernel(
    inputs: _Side | None,
    gradients: _Side | None,
    flags: tl.tensor,
    samples: tl.tensor,
    points: int,
    BLANKS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(INDEX)
    flag = tl.full((), 0, tl.int1)
    if inputs is not None:
        flag |= _is_spoilt(inputs, n, samples, INPUT_LEAD, BLANKS, 64)
    if gradients is not None:
        flag |= _is_spoilt(gradients, n, samples, GRADIENT_LEAD, False, 64)
    tl.store(flags + n, flag.to(tl.uint8))
    if inputs is not None and gradients is not None:  # noqa: SIM102 (this one is decided in compiling)
        if flag:
            _erase(inputs, n, samples, points)
            _erase(gradients, n, samples, points)


def flag_outliers(
    flags: Tensor, inputs: Analysis | None, gradients: Analysis | None, *, blanks: bool = False
) -> None:
    """Write uint8 [N]: 1 for a sample that needs the direct kernels.

    Given both, it erases those samples from the spectra, whose product is summed over the batch.
    """

    def side(analysis: Analysis | None) -> _Side | None:
        if analysis is None:
            return None
        _, channels, height, lines = analysis.spectrum.shape
        return _Side(*analysis, channels, height, lines // len(flags))

    launch(
        _flag_outliers_kernel,
        len(flags),
        idle_tensors=[flags, *(each.summaries for each in (inputs, gradients) if each)],
        inputs=side(inputs),
        gradients=side(gradients),
        flags=flags,
        samples=len(flags),
        points=next(len(each.spectrum) for each in (inputs, gradients) if each),
        BLANKS=blanks,
        num_warps=2,
    )
