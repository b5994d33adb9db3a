"""The direct algorithm computes the output and each gradient as one implicit matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .gate import Epilogue, gate_gradient
from .gemm import LARGE, MEDIUM, SMALL, Tile, convolve, weight_gradient_partials
from .launch import PROGRAMS_TO_FILL_GPU, cdiv, together
from .packing import INTERLEAVED, TRANSPOSED, pack_input, pack_weights
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_partials, sum_weight_partials


@dataclass(frozen=True)
class Direct:
    """A `direct-*` candidate, named after the pixels in its tile."""

    problem: Problem
    tile: Tile

    @property
    def name(self) -> str:
        return f"direct-{self.tile.rows}"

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
            packed = pack_weights(weights, INTERLEAVED, p.groups, p.dtype, p.tf32)
            source = pack_input(x, p.tf32)
        epilogue = Epilogue(out, x if p.residual else None, biases, branches, p.activation.gate)
        convolve(source, packed, p.window, epilogue, self.tile, p.tf32)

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
        p = self.problem
        with together():
            if grad_x is not None:
                packed = pack_weights(weights, TRANSPOSED, p.groups, p.dtype, p.tf32)
            if any_wanted(grad_weights):
                source = pack_input(x, p.tf32)
            gated, bias_partials = gate_gradient(p, grad, branches, any_wanted(grad_biases))
        partials = None
        if any_wanted(grad_weights):
            operands = (source, gated, p.window, p.groups)
            partials = weight_gradient_partials(*operands, self.tile, p.tf32)
        with together():
            sum_partials(bias_partials, grad_biases)
            sum_weight_partials(partials, grad_weights, p.groups)
            if grad_x is not None:
                epilogue = Epilogue(grad_x, grad if p.residual else None)
                # An infinite weight times a tap that finds no output gives a false NaN. Plain u·v
                # needs no cure, since that weight makes every output's gradient non-finite anyway.
                bilinear = p.branches == 2 and p.activation.gate == "none"
                recompute_nans = not bilinear or p.stride != (1, 1) or p.dilation != (1, 1)
                window = p.window.transposed()
                convolve(
                    gated,
                    packed,
                    window,
                    epilogue,
                    self.tile,
                    p.tf32,
                    recompute_nans=recompute_nans,
                )


def direct_candidates(problem: Problem) -> list[Direct]:
    """Larger tiles reload the weights less often, but only a large problem has enough of them."""
    height, width = problem.out_size
    pixels = problem.batch * height * width
    columns = problem.branches * problem.out_channels
    programs = cdiv(pixels, MEDIUM.rows) * cdiv(columns, MEDIUM.columns)
    if pixels <= SMALL.rows:
        tiles = [SMALL]
    elif programs >= PROGRAMS_TO_FILL_GPU:
        tiles = [MEDIUM, LARGE, SMALL]
    elif programs >= PROGRAMS_TO_FILL_GPU // 4:
        tiles = [MEDIUM, SMALL]
    else:
        tiles = [SMALL, MEDIUM]
    return [Direct(problem, tile) for tile in tiles]
