"""The gated convolutions' public functions."""

import functools
import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from bconv.ops.checks import autocast, check_dimensions, pair
from bconv.ops.operator import Operator, fx_call
from bconv.ops.reference.conv import (
    ConvCall,
    IntPair,
    check_filters,
    check_residual,
    padding_amounts,
)
from bconv.ops.reference.gate import NONE

_TENSORS = "Tensor x, Tensor weight_u, Tensor? weight_v, Tensor? bias_u, Tensor? bias_v"
_OPTIONS = "int[2] stride, int[2] padding, int[2] dilation, int groups, bool residual"
_OPERATOR = Operator("gated_conv2d", ConvCall, _TENSORS, f"{_OPTIONS}, str gate", ".gate")
_OPERATOR.alias_old_schema(
    f"gated_conv2d({_TENSORS}, {_OPTIONS}, bool keep)",
    lambda x, u, v, *_: "relu" if v is None else NONE,
)


def bconv2d(
    x: Tensor,
    weight_u: Tensor,
    weight_v: Tensor,
    bias_u: Tensor | None = None,
    bias_v: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair | str = 0,
    dilation: IntPair = 1,
    groups: int = 1,
    *,
    residual: bool = False,
    gate: str | None = None,
) -> Tensor:
    """A bilinear or gated convolution, as a function of its weights.

    It computes `gate(conv2d(x, weight_u, bias_u)) * conv2d(x, weight_v, bias_v)`.

    Args:
        x: [N, C_in, H, W] or [C_in, H, W].
        weight_u: the first branch's filters, [C_out, C_in / groups, K_h, K_w].
        weight_v: the second branch's, of the same shape.
        bias_u: [C_out].
        bias_v: [C_out].
        stride: one number, or a pair.
        padding: the zeros on each side: one number, a pair, "same" or "valid".
        dilation: one number, or a pair.
        groups: it must divide C_in and C_out.
        residual: add x, whose shape the output must then have.
        gate: None, "silu", "gelu", "sigmoid" or "relu".

    Returns:
        [N, C_out, H′, W′], shaped as by `torch.nn.functional.conv2d`.

    Example:
        >>> u, v = torch.randn(2, 16, 3, 7, 7)
        >>> bconv.bconv2d(torch.randn(2, 3, 32, 32), u, v, padding=3).shape
        torch.Size([2, 16, 32, 32])
    """
    if weight_v is None:
        raise TypeError("weight_v must be a tensor; got None")
    options = (stride, padding, dilation, groups, residual, gate)
    return gated_conv2d(x, (weight_u, weight_v, bias_u, bias_v), options)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair | str = 0,
    dilation: IntPair = 1,
    groups: int = 1,
    *,
    residual: bool = False,
    gate: str | None = None,
) -> Tensor:
    """A convolution on bconv's kernels: `bconv2d` with one branch.

    Without a gate or a residual, it computes `torch.nn.functional.conv2d`.

    Args:
        x: [N, C_in, H, W] or [C_in, H, W].
        weight: [C_out, C_in / groups, K_h, K_w].
        bias: [C_out].
        stride: one number, or a pair.
        padding: the zeros on each side: one number, a pair, "same" or "valid".
        dilation: one number, or a pair.
        groups: it must divide C_in and C_out.
        residual: add x after the gate. The output must then have x's shape.
        gate: an activation on the result: None, "silu", "gelu", "sigmoid" or "relu".

    Returns:
        [N, C_out, H′, W′].

    Example:
        >>> from bconv.ops import conv2d
        >>> x, weight = torch.randn(2, 3, 16, 16), torch.randn(8, 3, 7, 7)
        >>> torch.allclose(conv2d(x, weight), torch.conv2d(x, weight), atol=1e-3)
        True
    """
    options = (stride, padding, dilation, groups, residual, gate)
    return gated_conv2d(x, (weight, None, bias, None), options)


relu_conv2d = functools.partial(conv2d, gate="relu")
relu_conv2d.__doc__ = """A convolution and a ReLU: `conv2d` with `gate="relu"`.

It has that function's arguments and shapes.

Example:
    >>> from bconv.ops import relu_conv2d
    >>> relu_conv2d(torch.ones(1, 1, 3, 3), -torch.ones(1, 1, 3, 3)).item() == 0
    True
"""


def gated_conv2d(
    x: Tensor, parameters: tuple[Any, ...], options: tuple[Any, ...], padding_mode: str = "zeros"
) -> Tensor:
    """Takes both weights and both biases, then `bconv2d`'s other arguments in their order."""
    weight_u, (stride, padding, dilation, groups, residual, gate) = parameters[0], options
    if isinstance(x, fx.Proxy):
        return fx_call(gated_conv2d, x, parameters, options, padding_mode)
    tensors = autocast((x, *parameters))
    # The operator takes a batch, and pads it with zeros, equally on both sides.
    ready = padding_mode == "zeros" and getattr(x, "ndim", 0) == 4
    if ready and type(padding) is str and padding == "same":
        ready = math.prod(getattr(weight_u, "shape", ())[2:]) % 2 == 1
    # Under autocast the residual keeps x's own precision, as it does after two convolutions.
    if ready and (tensors[0] is x or not residual):
        return _OPERATOR(tensors, options)

    check_dimensions("x", x, "[N, C, H, W] or [C, H, W]", 3, 4)
    check_filters(weight_u)
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    before, after = padding_amounts(padding, weight_u.shape[2:], stride, dilation)
    images = tensors[0] if x.dim() == 4 else tensors[0].unsqueeze(0)
    if before != after or (padding_mode != "zeros" and before != (0, 0)):
        mode = "constant" if padding_mode == "zeros" else padding_mode
        images, before = F.pad(images, (before[1], after[1], before[0], after[0]), mode), (0, 0)
    y = _OPERATOR((images, *tensors[1:]), (stride, before, dilation, groups, False, gate))
    # Not a view, since changing one in place would drop the hooks that FSDP puts on it.
    y = y if x.dim() == 4 else y.squeeze(0).clone()
    if residual:
        check_residual(x, y.shape)
    return y + x if residual else y
