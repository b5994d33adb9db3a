"""The stacked algorithm calls cuDNN or cuBLAS once for both branches, and then a fused gate."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .gate import Epilogue, apply_epilogue, gate_gradient
from .indexing import empty_channels_last
from .launch import call_torch, together
from .packing import STACKED, pack_input, pack_weights
from .problem import PerBranch, Problem, any_wanted
from .reduction import sum_partials, sum_weight_partials


@dataclass(frozen=True)
class Stacked:
    """The `stacked` candidate for a convolution, which cuDNN computes channels last."""

    problem: Problem
    name = "stacked"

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
            stacked, source = self._stack(weights), pack_input(x, tf32=False)
        # With one group the sums are the saved branches, rewritten only to add the biases.
        if branches is not None and p.groups == 1 and not p.activation.is_identity:
            sums, branches = branches, branches if any_wanted(biases) else None
        else:
            sums = empty_channels_last(x, (p.batch, len(stacked), *p.out_size))
        call_torch(self._product, source, stacked, out=sums)
        epilogue = Epilogue(out, x if p.residual else None, biases, branches, p.activation.gate)
        apply_epilogue(sums, epilogue, p.groups)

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
            if grad_x is not None or any_wanted(grad_weights):
                stacked, source = self._stack(weights), pack_input(x, tf32=False)
            gated, bias_partials = gate_gradient(p, grad, branches, any_wanted(grad_biases))
        # Calls to torch run at once, and the kernels that finish their results afterwards.
        with together():
            sum_partials(bias_partials, grad_biases)
            if any_wanted(grad_weights):
                sums = empty_channels_last(stacked, stacked.shape)
                call_torch(self._weight_gradient, gated, source, stacked, out=sums)
                sum_weight_partials(sums.permute(0, 2, 3, 1)[None], grad_weights, p.groups)
            if grad_x is not None:
                ready = not p.residual and grad_x.is_contiguous(memory_format=torch.channels_last)
                sums = grad_x if ready else empty_channels_last(x, x.shape)
                call_torch(self._input_gradient, gated, source, stacked, out=sums)
                if not ready:
                    apply_epilogue(sums, Epilogue(grad_x, grad if p.residual else None))

    def _stack(self, weights: Sequence[Tensor]) -> Tensor:
        p = self.problem
        packed = pack_weights(weights, STACKED, p.groups, p.dtype, tf32=False)
        return packed.view(p.branches * p.out_channels, *p.kernel, -1).permute(0, 3, 1, 2)

    def _product(self, x: Tensor, stacked: Tensor) -> Tensor:
        p = self.problem
        return torch.conv2d(x, stacked, None, p.stride, p.padding, p.dilation, p.groups)

    def _input_gradient(self, gated: Tensor, x: Tensor, stacked: Tensor) -> Tensor:
        return self._convolution_backward(gated, x, stacked, (True, False, False))[0]

    def _weight_gradient(self, gated: Tensor, x: Tensor, stacked: Tensor) -> Tensor:
        return self._convolution_backward(gated, x, stacked, (False, True, False))[1]

    def _convolution_backward(
        self, gated: Tensor, x: Tensor, stacked: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        p = self.problem
        geometry = (p.stride, p.padding, p.dilation, False, (0, 0), p.groups)
        return torch.ops.aten.convolution_backward(gated, x, stacked, None, *geometry, wanted)


class StackedMatmul(Stacked):
    """The `stacked` candidate for a linear layer. It follows the matmul TF32 flag, not cuDNN's."""

    def _product(self, x: Tensor, stacked: Tensor) -> Tensor:
        return (x.flatten(1) @ stacked.flatten(1).T)[..., None, None]

    def _input_gradient(self, gated: Tensor, x: Tensor, stacked: Tensor) -> Tensor:
        return (gated.flatten(1) @ stacked.flatten(1))[..., None, None]

    def _weight_gradient(self, gated: Tensor, x: Tensor, stacked: Tensor) -> Tensor:
        return (gated.flatten(1).T @ x.flatten(1))[..., None, None]
