"""The spectral algorithm convolves in a Fourier basis along rows, and directly down columns.

In the basis of `fourier`, a Kh×Kw convolution is a Kh×1 convolution with one plane for each
point, which the direct kernels compute. Transforming the columns as well would save more
arithmetic, but the path is already bound by memory traffic, and one transform is a plain streaming
product where two need a transposition through shared memory between them.

What `noise` finds too inexact, `fallback` computes again. The small jobs share the large ones'
launches, so one chunk of samples takes 5 launches forward and 7 backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .activation import IDENTITY, Activation
from .fallback import recompute_rows, recompute_taps
from .fourier import RowPlan, Segments, Tables, fourier_tables, plan_rows
from .gate import Epilogue, gate_gradient
from .gemm import LARGE, MEDIUM, Tile, convolve, weight_gradient_partials
from .indexing import Window
from .launch import cdiv, together
from .noise import Limits, flag_taps, limits_for, sparse_filters
from .packing import INTERLEAVED, STACKED, TRANSPOSED, pack_weights
from .precision import on_tensor_cores
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_partials, sum_runs, sum_weight_partials
from .sliding import BLOCK_LINES, can_slide, slide, slide_gradient_partials
from .transforms import (
    empty_coefficients,
    forward_transform,
    inverse_transform,
    inverse_transform_taps,
)

MIN_TAPS = 5
# For the Fourier coefficients of one chunk of samples. Chunks that fit the L2 cache would take the
# GPU less time than their launches take Python.
WORKSPACE_BYTES = 3 * 2**29


class _Filters(NamedTuple):
    """The transformed weights for one direction, and which of their filters are sparse."""

    coefficients: Tensor
    sparse: Tensor | None


@dataclass(frozen=True)
class Spectral:
    """A `spectral-*` candidate."""

    problem: Problem
    plan: RowPlan
    tile: Tile
    # Whether the products are those of `sliding` rather than of `gemm`.
    sliding: bool = False

    @property
    def name(self) -> str:
        if self.plan.paired:
            return "spectral-paired"
        return "spectral-sliding" if self.sliding else f"spectral-{self.tile.rows}"

    def forward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: PerBranch,
        out: Tensor,
        branches: Tensor | None,
    ) -> None:
        p, plan = self.problem, self.plan
        with together():
            tables = fourier_tables(plan, x.device)
            packed = pack_weights(weights, INTERLEAVED, p.groups, p.dtype, p.tf32)
        for number, chunk in enumerate(self._chunks()):
            source = (x[chunk], None, IDENTITY)
            with together():
                if number == 0:
                    filters = self._filters(weights, STACKED, tables, packed)
                inputs = self._forward_transform(*source, tables.inputs, plan.inputs, energies=True)
            saved = None if branches is None else branches[chunk]
            addend = x[chunk] if p.residual else None
            epilogue = Epilogue(out[chunk], addend, biases, saved, p.activation.gate)
            product = self._multiply(inputs, filters, self._window, plan.outputs, epilogue.out)
            flags = self._inverse_transform(
                product, filters, tables.outputs, plan.outputs, epilogue
            )
            recompute_rows(*source, packed, p.window, epilogue, flags, plan.outputs, p.tf32)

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
        p, plan, chunks = self.problem, self.plan, self._chunks()
        has_x, has_weights = grad_x is not None, any_wanted(grad_weights)
        # Only the test of each single weight needs energies for the weights' gradient.
        strict = self._is_float32
        if not (has_x or has_weights):
            sum_partials(gate_gradient(p, grad, branches, biased=True)[1], grad_biases)
            return
        with together():
            tables = fourier_tables(plan, x.device)
            if has_x:
                packed = pack_weights(weights, TRANSPOSED, p.groups, p.dtype, p.tf32)
        # The biases' gradient for each line, and the weights' for each chunk, with its noise.
        columns, totals = p.branches * p.out_channels, None
        if any_wanted(grad_biases):
            lines = p.out_size[0] * plan.outputs.total
            totals = x.new_empty(p.batch, lines, columns, dtype=torch.float32)
        if has_weights:
            shape = (len(chunks), p.groups, columns // p.groups, p.patch)
            chunk_sums, levels = (x.new_empty(shape, dtype=torch.float32) for _ in range(2))

        for number, chunk in enumerate(chunks):
            last, source = number == len(chunks) - 1, (x[chunk], None, IDENTITY)
            gated = (grad[chunk], branches[chunk], p.activation)
            own_totals = None if totals is None else totals[chunk]
            with together():
                if number == 0 and has_x:
                    filters = self._filters(weights, TRANSPOSED, tables, packed)
                if has_weights:
                    inputs = self._forward_transform(*source, tables.inputs, plan.inputs, strict)
                gradients = self._forward_transform(
                    *gated, tables.outputs, plan.outputs, has_x or strict, own_totals
                )
            if has_weights:
                partials, limits = self._weight_partials(inputs, gradients)
            with together():
                if has_weights:
                    outs = (chunk_sums[number], levels[number])
                    inverse_transform_taps(partials, tables.taps, plan, p, *outs)
                if grad_x is not None:
                    epilogue = Epilogue(grad_x[chunk], grad[chunk] if p.residual else None)
                    window = self._window.transposed()
                    product = self._multiply(gradients, filters, window, plan.inputs, epilogue.out)
            with together():
                if last and has_weights:
                    noisy_taps = flag_taps(chunk_sums, levels, limits, strict)
                if last and totals is not None:
                    totals = sum_runs(totals.flatten(0, 1))
                if has_x:
                    flags = self._inverse_transform(
                        product, filters, tables.inputs, plan.inputs, epilogue
                    )
            with together():
                if last and has_weights:
                    corrections = recompute_taps(p, x, grad, branches, noisy_taps)
                if has_x:
                    window = p.window.transposed()
                    recompute_rows(*gated, packed, window, epilogue, flags, plan.inputs, p.tf32)
        with together():
            sum_partials(totals, grad_biases, p.groups)
            if has_weights:
                sum_weight_partials(chunk_sums, grad_weights, p.groups, corrections)

    @property
    def _dtype(self) -> torch.dtype:
        """The coefficients' type. float16 could overflow, so it gets TF32, which is as precise."""
        return torch.bfloat16 if self.problem.dtype == torch.bfloat16 else torch.float32

    @property
    def _tf32(self) -> bool:
        return self.problem.tf32 or self.problem.dtype == torch.float16

    @property
    def _window(self) -> Window:
        return replace(self.problem.window, width=1, padding_w=0)

    @property
    def _is_float32(self) -> bool:
        return not on_tensor_cores(self._dtype, self._tf32)

    def _chunks(self) -> list[slice]:
        p, plan = self.problem, self.plan
        column = p.size[0] * p.in_channels + p.out_size[0] * p.branches * p.out_channels
        sample_bytes = column * (plan.points + 1) * plan.inputs.total * self._dtype.itemsize
        most = max(1, WORKSPACE_BYTES // sample_bytes)
        # Equal chunks, of whole blocks where one fits.
        unit = BLOCK_LINES if most >= BLOCK_LINES else 1
        units = cdiv(p.batch, unit)
        samples = unit * cdiv(units, cdiv(units, most // unit))
        return [slice(start, start + samples) for start in range(0, p.batch, samples)]

    def _filters(
        self, weights: Sequence[Tensor], order: str, tables: Tables, packed: Tensor
    ) -> _Filters:
        groups, points, tf32 = self.problem.groups, self.plan.points, self._tf32
        coefficients = pack_weights(weights, order, groups, self._dtype, tf32, tables.taps, points)
        branches = len(weights) if order == STACKED else 1
        return _Filters(
            coefficients, None if self._is_float32 else sparse_filters(packed, branches)
        )

    def _forward_transform(
        self,
        source: Tensor,
        branches: Tensor | None,
        activation: Activation,
        table: Tensor,
        segments: Segments,
        energies: bool,
        totals: Tensor | None = None,
    ) -> Tensor:
        form = (self.plan.points, self.problem.groups, self._dtype, self._tf32)
        return forward_transform(
            source, branches, activation, table, segments, *form, energies, totals
        )

    def _multiply(
        self, source: Tensor, filters: _Filters, window: Window, segments: Segments, like: Tensor
    ) -> Tensor:
        """Convolve down the columns in every plane, for the rows of `like`."""
        packed, tf32 = filters.coefficients, self._tf32
        channels = self.problem.groups * packed.shape[1]
        product = empty_coefficients(like, len(source), channels, segments, self._dtype)
        if self.sliding:
            slide(source, packed, window, product, tf32, self.plan.paired)
        else:
            convolve(source, packed, window, Epilogue(product), self.tile, tf32, len(source))
        return product

    def _inverse_transform(
        self,
        product: Tensor,
        filters: _Filters,
        table: Tensor,
        segments: Segments,
        epilogue: Epilogue,
    ) -> Tensor:
        result = "output" if epilogue.biases else "gradient"
        limits = limits_for(self._dtype, self._tf32, filters.coefficients.shape[2], result)
        form = (self.problem.groups, self._tf32, self.plan.period)
        return inverse_transform(product, table, segments, epilogue, *form, limits, filters.sparse)

    def _weight_partials(self, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Limits]:
        operands = (inputs, gradients[: len(inputs)], self._window, self.problem.groups)
        if self.sliding:
            partials = slide_gradient_partials(*operands, self._tf32, self.plan.paired)
        else:
            partials = weight_gradient_partials(*operands, self.tile, self._tf32, len(inputs))
        terms = cdiv(gradients.shape[2] * gradients.shape[3], len(partials))
        return partials, limits_for(self._dtype, self._tf32, terms, "taps")


def spectral_candidates(problem: Problem) -> list[Spectral]:
    """None unless rows have at least five adjacent taps, at stride 1."""
    taps = problem.kernel[1]
    if taps < MIN_TAPS or problem.stride[1] != 1 or problem.dilation[1] != 1:
        return []
    plan = plan_rows(problem.size[1], taps, problem.padding[1])
    if plan is None:
        return []
    tiled = Spectral(problem, plan, MEDIUM)
    channels = max(problem.in_channels, problem.branches * problem.out_channels) // problem.groups
    window = replace(problem.window, width=1)
    # Without tensor cores, its wide product would not fit the registers.
    if not (on_tensor_cores(problem.dtype, problem.tf32) and can_slide(window, channels)):
        return [tiled, Spectral(problem, plan, LARGE)]
    sliding = Spectral(problem, plan, LARGE, sliding=True)
    if problem.batch * plan.inputs.total < BLOCK_LINES:
        return [tiled, sliding]
    # A pair of wider rows would leave a multiprocessor room for one program.
    if channels * sliding._dtype.itemsize > 128:
        return [sliding, tiled]
    return [sliding, replace(sliding, plan=plan.in_pairs()), tiled]
