"""The bilinear dense layer, on the extension's matrix product or as a 1×1 convolution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import conv, native
from bconv.ops.reference.call import Plan
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.gate import GATES, gate_gradients
from bconv.ops.reference.linear import LinearCall, MatmulCall, as_rows

# The convolution's fused gate repays its staging only where the sums are this short, and the
# branches too large for the caches.
_MOST_FUSED_INPUTS, _LEAST_FUSED_BYTES = 384, 8 << 20
# The convolution sees runs of up to 32 rows as images, and short ones are slow.
_RUN, _SHORTEST_RUN = 32, 8


def prepare(call: LinearCall, needs: Sequence[bool], forced: bool) -> Plan | None:
    if not (call.is_matrix() and _serves(call.x, len(call.weight_u), forced)):
        return None
    run = math.gcd(math.prod(call.x.shape[:-1]), _RUN)
    shallow = call.x.shape[-1] <= _MOST_FUSED_INPUTS and run >= _SHORTEST_RUN
    if shallow and (forced or call.saved_bytes() >= _LEAST_FUSED_BYTES):
        return _as_convolution(call, needs, run)
    matmul, gate = native.bind(_cpu.matmul), call.gate

    def forward(tensors: Any, out: Tensor, saved: Tensor | None) -> None:
        x, out = as_rows(tensors[0]), as_rows(out)
        both = out.new_empty(len(out), 2 * out.shape[1]) if saved is None else as_rows(saved)
        branches = both.chunk(2, 1)
        for branch, weight, bias in zip(branches, tensors[1:3], tensors[3:], strict=True):
            matmul(x, weight.T, None if bias is None else bias.expand_as(branch), branch)
        torch.mul(GATES[gate][0](branches[0]), branches[1], out=out)

    def backward(tensors: Any, grad: Tensor, saved: Tensor, outs: Any) -> None:
        x, grad_x = as_rows(tensors[0]), None if outs[0] is None else as_rows(outs[0])
        branch_grads = gate_gradients(gate, as_rows(grad), as_rows(saved).chunk(2, 1))
        for i, branch_grad in enumerate(branch_grads):
            if grad_x is not None:
                matmul(branch_grad, tensors[1 + i], grad_x if i else None, grad_x)
            if outs[1 + i] is not None:
                matmul(branch_grad.T, x, None, outs[1 + i])
            if outs[3 + i] is not None:
                torch.sum(branch_grad, 0, out=outs[3 + i])

    return Plan(forward, backward)


def _as_convolution(call: LinearCall, needs: Sequence[bool], width: int) -> Plan | None:
    def images(rows: Any) -> Any:
        return rows if rows is None else as_rows(rows).unflatten(0, (-1, 1, width)).movedim(3, 1)

    def arguments(each: Any) -> list[Any]:
        weights = (weight if weight is None else weight[..., None, None] for weight in each[1:3])
        return [images(each[0]), *weights, *each[3:]]

    pointwise = ConvCall._make([*arguments(call[:5]), (1, 1), (0, 0), (1, 1), 1, False, call.gate])
    plan: Any = conv.prepare(pointwise, needs, forced=True)

    def forward(tensors: Any, out: Tensor, saved: Tensor | None) -> None:
        plan.forward(arguments(tensors), images(out), images(saved))

    def backward(tensors: Any, grad: Tensor, saved: Tensor, outs: Any) -> None:
        plan.backward(arguments(tensors), images(grad), images(saved), arguments(outs))

    return plan and Plan(forward, backward)


def prepare_matmul(call: MatmulCall, needs: Sequence[bool], forced: bool) -> Plan | None:
    if not _serves(call.x, call.other.shape[1], forced):
        return None
    matmul = native.bind(_cpu.matmul)
    return Plan(lambda tensors, out, _: matmul(*tensors, None, out))


def _serves(x: Tensor, outputs: int, forced: bool) -> bool:
    inputs = x.shape[-1]
    large = min(x.numel() // inputs, outputs, inputs) >= 32 and x.numel() * outputs >= 1 << 24
    return x.dtype == torch.float32 and (forced or (large and native.outruns_blas()))
