"""The spectral algorithm: Fourier along the rows, direct down the columns.

In the basis of `fourier`, a Kh×Kw convolution is a Kh×1 convolution with one plane for each
point, which the direct kernels compute. Transforming the columns as well would save more
arithmetic, but the path is already bound by memory traffic, and one transform is a plain streaming
product where two need a transposition through shared memory between them.

Samples that `outliers` flags are served afterwards by the direct algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .direct import Direct
from .fourier import RowPlan, Segments, Tables, fourier_tables, plan_rows
from .gate import Epilogue, gate_gradient
from .gemm import LARGE, MEDIUM, Tile, convolve, weight_gradient_partials
from .indexing import Window
from .launch import cdiv
from .outliers import Analysis, flag_outliers
from .packing import STACKED, TRANSPOSED, pack_weights
from .precision import on_tensor_cores
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_weight_partials
from .sliding import BLOCK_LINES, can_slide, slide, slide_gradient_partials
from .transforms import analyse, new_spectrum, synthesise, synthesise_taps

FEWEST_TAPS = 5
# The spectra of one chunk of samples. Chunks that fit the L2 cache would take the GPU less time
# than their launches take Python.
WORKSPACE_BYTES = 3 * 2**29


@dataclass(frozen=True)
class Spectral:
    problem: Problem
    plan: RowPlan
    tile: Tile
    # Whether the products are those of `sliding` rather than of `gemm`.
    sliding: bool = False

    @property
    def name(self) -> str:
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
        tables = fourier_tables(plan, x.device)
        packed = self._pack(weights, STACKED, tables)
        flags = x.new_empty(len(x), dtype=torch.uint8)
        for chunk in self._chunks():
            saved = None if branches is None else branches[chunk]
            epilogue = Epilogue(out[chunk], x[chunk] if p.residual else None, biases, saved)
            inputs = self._analyse(x[chunk], None, tables.inputs, plan.inputs)
            flag_outliers(flags[chunk], inputs, None, blanks=p.branches == 1)
            self._finish(inputs, packed, self._window, tables.outputs, plan.outputs, epilogue)
        self._standby.forward(x, weights, biases, out, branches, flags)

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
        if grad_x is None and not any_wanted(grad_weights):
            gate_gradient(p, grad, branches, grad_biases)
            return
        tables = fourier_tables(plan, x.device)
        flags, shares = x.new_empty(len(x), dtype=torch.uint8), None
        if grad_x is not None:
            packed = self._pack(weights, TRANSPOSED, tables)
        if any_wanted(grad_weights):
            shape = (len(chunks), p.branches * p.out_channels * p.patch)
            shares = x.new_empty(shape, dtype=torch.float32)

        for number, chunk in enumerate(chunks):
            gradients = self._analyse(grad[chunk], branches[chunk], tables.outputs, plan.outputs)
            if grad_x is not None:
                epilogue = Epilogue(grad_x[chunk], grad[chunk] if p.residual else None)
                window = self._window.transposed()
                self._finish(gradients, packed, window, tables.inputs, plan.inputs, epilogue)
            if shares is None:
                flag_outliers(flags[chunk], None, gradients)
            else:
                self._weight_gradient(gradients, x[chunk], flags[chunk], tables, shares[number])

        gated = gate_gradient(p, grad, branches, grad_biases, flags)
        if grad_x is not None:
            self._standby.input_gradient(grad, gated, weights, grad_x, flags)
        if shares is not None:
            of_flagged = self._standby.weight_partials(gated, x, flags)
            sum_weight_partials([shares, of_flagged], grad_weights, p.groups)

    @property
    def _dtype(self) -> torch.dtype:
        """Spectra of float16 could overflow it. TF32 has its precision and float32's range."""
        return torch.bfloat16 if self.problem.dtype == torch.bfloat16 else torch.float32

    @property
    def _tf32(self) -> bool:
        return self.problem.tf32 or self.problem.dtype == torch.float16

    @property
    def _window(self) -> Window:
        return replace(self.problem.window, width=1, padding_w=0)

    @property
    def _standby(self) -> Direct:
        return Direct(self.problem, MEDIUM)

    def _chunks(self) -> list[slice]:
        p, plan = self.problem, self.plan
        column = p.size[0] * p.in_channels + p.out_size[0] * p.branches * p.out_channels
        sample_bytes = column * plan.points * plan.inputs.total * self._dtype.itemsize
        most = max(1, WORKSPACE_BYTES // sample_bytes)
        # Equal chunks, of whole blocks where one fits.
        unit = BLOCK_LINES if most >= BLOCK_LINES else 1
        units = cdiv(p.batch, unit)
        samples = unit * cdiv(units, cdiv(units, most // unit))
        return [slice(start, start + samples) for start in range(0, p.batch, samples)]

    def _pack(self, weights: Sequence[Tensor], order: str, tables: Tables) -> Tensor:
        groups, points = self.problem.groups, self.plan.points
        return pack_weights(weights, order, groups, self._dtype, self._tf32, tables.taps, points)

    def _analyse(
        self, source: Tensor, branches: Tensor | None, table: Tensor, segments: Segments
    ) -> Analysis:
        sizes = (self.plan.points, self.problem.groups)
        return analyse(source, branches, table, segments, *sizes, self._dtype, self._tf32)

    def _finish(
        self,
        source: Analysis,
        packed: Tensor,
        window: Window,
        table: Tensor,
        segments: Segments,
        epilogue: Epilogue,
    ) -> None:
        """Convolve down the columns at every point, and transform back."""
        points, groups, tf32 = self.plan.points, self.problem.groups, self._tf32
        channels = groups * packed.shape[1]
        product = new_spectrum(epilogue.out, points, channels, segments, self._dtype)
        if self.sliding:
            slide(source.spectrum, packed, window, product, tf32)
        else:
            convolve(
                source.spectrum, packed, window, Epilogue(product), self.tile, tf32, planes=points
            )
        synthesise(product, table, segments, epilogue, groups, tf32)

    def _weight_gradient(
        self, gradients: Analysis, x: Tensor, flags: Tensor, tables: Tables, out: Tensor
    ) -> None:
        p, points = self.problem, self.plan.points
        inputs = self._analyse(x, None, tables.inputs, self.plan.inputs)
        flag_outliers(flags, inputs, gradients)
        operands = (inputs.spectrum, gradients.spectrum, self._window, p.groups)
        if self.sliding:
            partials = slide_gradient_partials(*operands, self._tf32)
        else:
            partials = weight_gradient_partials(*operands, self.tile, self._tf32, planes=points)
        synthesise_taps(partials, tables.taps, points, p.kernel[1], p.in_channels // p.groups, out)


def spectral_candidates(problem: Problem) -> list[Spectral]:
    """None unless rows have at least five adjacent taps, at stride 1."""
    taps = problem.kernel[1]
    if taps < FEWEST_TAPS or problem.stride[1] != 1 or problem.dilation[1] != 1:
        return []
    # A window of padding alone must give zero. The transform's noise there would open a ReLU.
    if problem.branches == 1 and problem.padding[1] >= taps:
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
    fills_a_block = problem.batch * plan.inputs.total >= BLOCK_LINES
    return [sliding, tiled] if fills_a_block else [tiled, sliding]
