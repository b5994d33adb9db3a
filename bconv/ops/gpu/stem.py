"""The stem: one fused kernel for each pass, or a sliding product and a max-pool."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from bconv_kernels import (
    can_unfuse,
    stem_backward,
    stem_forward,
    unfused_stem_backward,
    unfused_stem_forward,
)
from bconv_kernels.precision import uses_tf32
from torch import Tensor

from bconv.ops.call import Gradients
from bconv.ops.gpu.passes import TritonKernels
from bconv.ops.gpu.work import TRITON, UNFUSED
from bconv.ops.stem import StemCall


@dataclass(frozen=True)
class Launchers:
    run_forward: Callable[..., None]
    run_backward: Callable[..., None]
    tf32: bool

    def forward(self, call: StemCall, out: Tensor, kept: Tensor | None) -> None:
        self.run_forward(call.x, call.weight, call.bias, *call.window(), out, kept, self.tf32)

    def backward(self, call: StemCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        _, grad_weight, grad_bias = outs
        if grad_weight is None:
            grad_weight = torch.empty_like(call.weight)
        self.run_backward(grad, call.x, kept, *call.window(), grad_weight, grad_bias, self.tf32)


def algorithms(call: StemCall) -> dict[str, Launchers]:
    tf32 = uses_tf32(call.weight)
    fused = {TRITON: Launchers(stem_forward, stem_backward, tf32)}
    if not can_unfuse(call.x, call.weight, tf32):
        return fused
    return {UNFUSED: Launchers(unfused_stem_forward, unfused_stem_backward, tf32), **fused}


# Two convolutions that round differently settle near ties differently. A map in bfloat16, as torch
# and the unfused stem pool it, has ties in a few windows of a hundred.
KERNELS = TritonKernels("stem", StemCall, algorithms, tf32_switch="conv", moved_share=0.1)
