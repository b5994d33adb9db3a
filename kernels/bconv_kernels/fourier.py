"""Builds the real Fourier basis in which a correlation along a row is one product at each point.

With θ = 2π/L, a circular correlation is y_j = Σ_f Re(X_f · W_f · e^{iθfj}) · (2/L), and for
ω = e^{2πi/3} any three complex numbers have Re(abc) = 4/3 · Σ_r Re(aω^r)·Re(bω^r)·Re(cω^r).
So a frequency costs three real products, not four, and none mixes one channel with another:

    y_j = Σ_p outputs[j, p] · (Σ_m inputs[m, p]·x_m) · (Σ_k taps[k, p]·w_k),   p = (f, r).

Each table is cos(θf·position + 2πr/3). Frequencies 0 and L/2 are real and take one point each. The
form is symmetric, so the same tables, transposed, give both gradients. A table is float32
[positions, points], padded with zeros to powers of two.

A `paired` plan keeps a frequency as a complex number instead: a cosine's point and a sine's, with
frequency 0 last. That is a third less memory for a third more products, which mix the two points:

    Re(abc) = (a₀b₀ − a₁b₁)·c₀ − (a₀b₁ + a₁b₀)·c₁.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .entry import job
from .launch import block_for, cdiv, launch

# The longest period whose points fit one block of 64.
LONGEST_PERIOD = 43
# Outputs in a segment of a long row: a whole block.
SEGMENT = 32
# Rows in a table; at least the longest span.
POSITIONS = 64


class Segments(NamedTuple):
    """The pieces into which a row is cut. Segment t covers `span` columns from t·step − shift."""

    total: int
    step: int
    shift: int
    span: int


class Tables(NamedTuple):
    """The basis for the inputs, the outputs and the taps, each as [positions, points]."""

    inputs: Tensor
    outputs: Tensor
    taps: Tensor


@dataclass(frozen=True)
class RowPlan:
    """How a row is cut and transformed. Output j reads the circle from position j − `lag`."""

    period: int
    lag: int
    inputs: Segments
    outputs: Segments
    paired: bool = False

    @property
    def points(self) -> int:
        if self.paired:
            return self.period
        return 3 * ((self.period - 1) // 2) + 2 - self.period % 2

    @property
    def block_points(self) -> int:
        return block_for(self.points, smallest=16)

    def in_pairs(self) -> "RowPlan":
        """An odd period has one real frequency, whose point pairs with the plane of energies."""
        return replace(self, period=self.period | 1, paired=True)


def plan_rows(width: int, taps: int, padding: int) -> RowPlan | None:
    """Plan a correlation of stride 1, or return None if it has too many taps."""
    out_width = width + 2 * padding - taps + 1
    if width + padding <= LONGEST_PERIOD and max(out_width, taps) <= POSITIONS:
        # On a circle, one run of zeros pads both ends.
        inputs, outputs = Segments(1, width, 0, width), Segments(1, out_width, 0, out_width)
        return RowPlan(width + padding, padding, inputs, outputs)
    longest = min(SEGMENT, LONGEST_PERIOD - taps + 1)
    # The input's gradient adds up overlapping segments, at most two.
    if longest < taps - 1:
        return None
    step = max(cdiv(out_width, cdiv(out_width, longest)), taps - 1)
    total, span = cdiv(out_width, step), step + taps - 1
    return RowPlan(span, 0, Segments(total, step, padding, span), Segments(total, step, 0, step))


@job("period", "points", "lag", "input_span", "output_span")
def _fourier_tables_kernel(
    program: tl.tensor,
    tables: tl.tensor,
    period: int,
    points: int,
    lag: int,
    input_span: int,
    output_span: int,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index = program.to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    point = index % BLOCK_POINTS
    row = index // BLOCK_POINTS % ROWS
    table = index // (BLOCK_POINTS * ROWS)
    # A point's phase is a number of thirds of a turn, or of quarters.
    if PAIRED:
        frequency = (point // 2 + 1) % ((period + 1) // 2)
        phase = point % 2 * 3
    else:
        frequency = (point + 2) // 3
        phase = (point + 2) % 3
    PARTS: tl.constexpr = 4 if PAIRED else 3
    real = 2 * frequency % period == 0
    position = tl.where(table == 0, -row, tl.where(table == 1, row - lag, row))
    # Whole turns go while the angle is still an integer, so that it is rounded only once.
    turn = PARTS * period
    angle = tl.abs(PARTS * frequency * position + tl.where(real, 0, phase) * period) % turn
    value = tl.cos(tl.minimum(angle, turn - angle) * (6.283185307179586 / turn))
    # The weights carry the normalisation, which keeps the two large transforms near unit size.
    value *= tl.where(table == 2, tl.where(real, 1.0, 8.0 / PARTS) / period, 1.0)
    span = tl.where(table == 0, input_span, tl.where(table == 1, output_span, ROWS))
    tl.store(tables + index, tl.where((row < span) & (point < points), value, 0.0))


def fourier_tables(plan: RowPlan, device: torch.device) -> Tables:
    """Compute the tables anew: a cached tensor could belong to another stream or CUDA graph."""
    tables = torch.empty(3, POSITIONS, plan.block_points, dtype=torch.float32, device=device)
    block = 512
    launch(
        _fourier_tables_kernel,
        tables.numel() // block,
        tables=tables,
        period=plan.period,
        points=plan.points,
        lag=plan.lag,
        input_span=plan.inputs.span,
        output_span=plan.outputs.span,
        PAIRED=plan.paired,
        ROWS=POSITIONS,
        BLOCK_POINTS=plan.block_points,
        BLOCK=block,
    )
    return Tables(*tables)
