"""The bilinear dense layer's public functions."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from bconv.ops.checks import autocast, check_dimensions
from bconv.ops.operator import Operator, recorded
from bconv.ops.reference.linear import LinearCall

_OPERATOR = Operator(
    "bilinear_linear",
    LinearCall,
    "Tensor x, Tensor weight_u, Tensor weight_v, Tensor? bias_u, Tensor? bias_v",
    "",
)


def bilinear_linear(
    x: Tensor,
    weight_u: Tensor,
    weight_v: Tensor,
    bias_u: Tensor | None = None,
    bias_v: Tensor | None = None,
) -> Tensor:
    """`linear(x, weight_u, bias_u) * linear(x, weight_v, bias_v)`, for x of shape [..., in]."""
    if isinstance(x, fx.Proxy):
        return recorded(bilinear_linear, x, weight_u, weight_v, bias_u, bias_v)
    dimensions = getattr(x, "ndim", 2)
    if dimensions == 1:
        return bilinear_linear(x[None], weight_u, weight_v, bias_u, bias_v)[0]
    rows = x.contiguous() if dimensions > 2 else x
    return _OPERATOR(autocast((rows, weight_u, weight_v, bias_u, bias_v)), ())


def two_input_linear(x: Tensor, y: Tensor, *parameters: Any) -> Tensor:
    """`linear(x, weight_u, bias_u) * linear(y, weight_v, bias_v)`. The branches share no work."""
    if isinstance(x, fx.Proxy):
        return recorded(two_input_linear, x, y, *parameters)
    weight_u, weight_v, bias_u, bias_v = parameters
    for name, given in (("x", x), ("y", y)):
        check_dimensions(name, given, "")
        if given.shape[-1:] != weight_u.shape[1:]:
            raise ValueError(
                f"{name} must have shape [..., {weight_u.shape[1]}]; got {list(given.shape)}"
            )
    return F.linear(x, weight_u, bias_u) * F.linear(y, weight_v, bias_v)
