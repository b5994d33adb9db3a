"""The fused stem."""

from dataclasses import dataclass

import torch
from bconv_kernels import stem_backward, stem_forward
from bconv_kernels.precision import uses_tf32
from torch import Tensor

from bconv.ops.call import Gradients
from bconv.ops.gpu.passes import TritonKernels
from bconv.ops.gpu.work import TRITON
from bconv.ops.stem import StemCall


@dataclass(frozen=True)
class Fused:
    tf32: bool

    def forward(self, call: StemCall, out: Tensor, kept: Tensor | None) -> None:
        stem_forward(call.x, call.weight, call.bias, *call.window(), out, kept, self.tf32)

    def backward(self, call: StemCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        _, grad_weight, grad_bias = outs
        if grad_weight is None:
            grad_weight = torch.empty_like(call.weight)
        stem_backward(grad, call.x, kept, *call.window(), grad_weight, grad_bias, self.tf32)


# Two convolutions that round differently settle near ties differently.
KERNELS = TritonKernels(
    "stem",
    StemCall,
    lambda call: {TRITON: Fused(uses_tf32(call.weight))},
    tf32_switch="conv",
    moved_share=0.02,
)
