"""The bilinear dense layer's public functions."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from bconv.ops.checks import autocast, check_dimensions
from bconv.ops.operator import Operator, fx_call
from bconv.ops.reference.gate import NONE, gate_name, gated
from bconv.ops.reference.linear import LinearCall

_TENSORS = "Tensor x, Tensor weight_u, Tensor weight_v, Tensor? bias_u, Tensor? bias_v"
_OPERATOR = Operator("bilinear_linear", LinearCall, _TENSORS, "str gate", ".gate")
_OPERATOR.alias_old_schema(f"bilinear_linear({_TENSORS}, bool keep)", lambda *_: NONE)


def bilinear_linear(
    x: Tensor,
    weight_u: Tensor,
    weight_v: Tensor,
    bias_u: Tensor | None = None,
    bias_v: Tensor | None = None,
    gate: str | None = None,
) -> Tensor:
    """A bilinear or gated dense layer, as a function of its weights.

    It computes `gate(linear(x, weight_u, bias_u)) * linear(x, weight_v, bias_v)`.

    Args:
        x: [..., in].
        weight_u: the first branch's weights, [out, in].
        weight_v: the second branch's, [out, in].
        bias_u: [out].
        bias_v: [out].
        gate: None, "silu", "gelu", "sigmoid" or "relu".

    Returns:
        [..., out].

    Example:
        >>> from bconv.ops import bilinear_linear
        >>> bilinear_linear(torch.randn(2, 10, 16), *torch.randn(2, 64, 16), gate="silu").shape
        torch.Size([2, 10, 64])
    """
    if isinstance(x, fx.Proxy):
        return fx_call(bilinear_linear, x, weight_u, weight_v, bias_u, bias_v, gate)
    dimensions = getattr(x, "ndim", 2)
    if dimensions == 1:
        # Not a view, since changing one in place would drop the hooks that FSDP puts on it.
        return bilinear_linear(x[None], weight_u, weight_v, bias_u, bias_v, gate)[0].clone()
    rows = x.contiguous() if dimensions > 2 else x
    return _OPERATOR(autocast((rows, weight_u, weight_v, bias_u, bias_v)), (gate,))


def two_input_linear(x: Tensor, y: Tensor, *parameters: Any) -> Tensor:
    """`bilinear_linear`, with y as the second branch's input. The branches share no work."""
    if isinstance(x, fx.Proxy):
        return fx_call(two_input_linear, x, y, *parameters)
    weight_u, weight_v, bias_u, bias_v, gate = parameters
    for name, given in (("x", x), ("y", y)):
        check_dimensions(name, given, "")
        # A nested tensor may have no shape, and `linear` checks it.
        if not given.is_nested and given.shape[-1:] != weight_u.shape[1:]:
            raise ValueError(
                f"{name} must have shape [..., {weight_u.shape[1]}]; got {list(given.shape)}"
            )
    return gated(gate_name(gate), [F.linear(x, weight_u, bias_u), F.linear(y, weight_v, bias_v)])
