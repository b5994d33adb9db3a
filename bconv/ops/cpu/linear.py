"""The bilinear dense layer, on the extension's matrix product."""

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.call import Gradients
from bconv.ops.cpu import native
from bconv.ops.gate import gate_gradients
from bconv.ops.linear import LinearCall


def covers(call: LinearCall) -> bool:
    return call.may_use_kernels()


def pays_off(call: LinearCall, training: bool) -> bool:
    rows, (outputs, inputs) = call.x.shape[0], call.weight_u.shape
    large = min(rows, outputs, inputs) >= 32 and rows * outputs * inputs >= 1 << 24
    return large and native.outruns_blas()


def forward(call: LinearCall, out: Tensor, kept: Tensor | None) -> None:
    branches = (call.empty_kept() if kept is None else kept).chunk(2, 1)
    for branch, weight, bias in zip(branches, call.weights(), call.biases(), strict=True):
        addend = None if bias is None else bias.expand_as(branch)
        native.launch(_cpu.matmul, call.x, weight.T, addend, branch)
    torch.mul(*branches, out=out)


def backward(call: LinearCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
    grad_x = outs[0]
    for i, branch_grad in enumerate(gate_gradients(grad, kept.chunk(2, 1))):
        grad_weight, grad_bias = outs[1 + i], outs[3 + i]
        if grad_x is not None:
            addend = grad_x if i else None
            native.launch(_cpu.matmul, branch_grad, call.weights()[i], addend, grad_x)
        if grad_weight is not None:
            native.launch(_cpu.matmul, branch_grad.T, call.x, None, grad_weight)
        if grad_bias is not None:
            torch.sum(branch_grad, 0, out=grad_bias)
