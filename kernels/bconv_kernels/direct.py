"""The direct algorithm: one implicit matrix product for each of the three passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .gate import Epilogue, gate_gradient
from .gemm import LARGE, MEDIUM, SMALL, Tile, convolve, weight_gradient_partials
from .launch import PROGRAMS_TO_FILL_GPU, cdiv
from .packing import INTERLEAVED, TRANSPOSED, pack_weights, stage
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_weight_partials


@dataclass(frozen=True)
class Direct:
    """Given `flags`, its passes serve only the flagged samples and leave the others alone."""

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
        flags: Tensor | None = None,
    ) -> None:
        p = self.problem
        packed = pack_weights(weights, INTERLEAVED, p.groups, p.dtype, p.tf32)
        epilogue = Epilogue(out, x if p.residual else None, biases, branches)
        convolve(stage(x, p.tf32, flags), packed, p.window, epilogue, self.tile, p.tf32, flags)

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
        gated = gate_gradient(p, grad, branches, grad_biases)
        if grad_x is not None:
            self.input_gradient(grad, gated, weights, grad_x)
        if any_wanted(grad_weights):
            sum_weight_partials([self.weight_partials(gated, x)], grad_weights, p.groups)

    def input_gradient(
        self,
        grad: Tensor,
        gated: Tensor,
        weights: Sequence[Tensor],
        grad_x: Tensor,
        flags: Tensor | None = None,
    ) -> None:
        p = self.problem
        packed = pack_weights(weights, TRANSPOSED, p.groups, p.dtype, p.tf32)
        epilogue = Epilogue(grad_x, grad if p.residual else None)
        convolve(gated, packed, p.window.transposed(), epilogue, self.tile, p.tf32, flags)

    def weight_partials(self, gated: Tensor, x: Tensor, flags: Tensor | None = None) -> Tensor:
        p = self.problem
        return weight_gradient_partials(
            stage(x, p.tf32, flags), gated, p.window, p.groups, self.tile, p.tf32, flags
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
