"""Writes operations out in smaller ones, each of which has an exact rule.

Each function takes an operator's arguments and returns its results, or None to leave it whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv.ops import conv2d, max_pool2d
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.gate import NONE, gated
from bconv.ops.reference.linear import LinearCall
from bconv.ops.reference.stem import StemCall


def _gated_conv2d(*arguments: Any) -> Any:
    call = ConvCall(*arguments[:-1])
    if call.gate == NONE:
        return None
    pairs = zip(call.weights(), call.biases(), strict=True)
    y = gated(call.gate, [conv2d(call.x, weight, bias, *call[5:9]) for weight, bias in pairs])
    return _with_nothing_saved(y + call.x if call.residual else y)


def _bilinear_linear(*arguments: Any) -> Any:
    return _with_nothing_saved(LinearCall(*arguments[:-1]).reference())


def _stem(*arguments: Any) -> Any:
    call = StemCall(*arguments[:-1])
    images = call.x.permute(0, 3, 1, 2).to(call.weight.dtype) / 255
    convolved = conv2d(images, call.weight, call.bias, padding=call.padding())
    return _with_nothing_saved(max_pool2d(convolved, *call.window()))


def _with_nothing_saved(y: Tensor) -> tuple[Tensor, Tensor]:
    return y, torch.empty(0, dtype=y.dtype, device=y.device)


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


def _addcmul(x: Tensor, u: Tensor, v: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(x, u * v, alpha=value)


def _prod(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    is_plain = dim is not None and x.dim() and x.is_floating_point() and not options.get("dtype")
    if not is_plain or x.size(dim) != 2:
        return None
    return torch.mul(*(x.split(1, dim) if keepdim else x.unbind(dim)))


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean(tuple(axes), keepdim=True)
    centred = x - mean
    scale = (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()
    return centred * scale, mean, scale


def _affine(y: Tensor, weight: Any, bias: Any, shape: Sequence[int], like: Tensor) -> Tensor:
    y = y if weight is None else y * weight.view(shape)
    return (y if bias is None else y + bias.view(shape)).to(like.dtype)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale = _standardised(x, range(-len(shape), 0), eps)
    return _affine(y, weight, bias, shape, x).contiguous(), mean, scale


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    count, channels, places, groups, eps = sizes_and_eps
    y, mean, scale = _standardised(x.reshape(count, groups, -1), [2], eps)
    y = _affine(y.view(count, channels, places), weight, bias, (-1, 1), x)
    return y.view(x.shape), mean[..., 0], scale[..., 0]


def _batch_norm(x: Tensor, weight: Any, bias: Any, *statistics_and_options: Any) -> Any:
    """Instance norms arrive as this, with the samples among the channels."""
    _, _, training, _, eps = statistics_and_options
    if not training:
        return None
    y, mean, scale = _standardised(x, [0, *range(2, x.dim())], eps)
    return _affine(y, weight, bias, mean.shape, x), mean.flatten(), scale.flatten()


def _var(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    mean = x.mean(dim, keepdim=True)
    count = math.prod(x.shape) // max(1, mean.numel()) - (1 if correction is None else correction)
    return (x - mean).square().sum(dim, keepdim=keepdim) / count


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
    return x.square().sum(dim, keepdim, **rest).sqrt() if order == 2 else None


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    top = x.amax(tuple(dim), keepdim=True)
    y = (x - top).exp().sum(tuple(dim), keepdim=True).log() + top
    return y if keepdim else y.squeeze(tuple(dim))


def _log_softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide - _logsumexp(wide, [dim], True)).to(wide.dtype if widen else x.dtype).contiguous()


# Operations in which each multiplication is one of the model's own products.
LAYERS: dict[str, Callable[..., Any]] = {
    "bconv::gated_conv2d": _gated_conv2d,
    "bconv::bilinear_linear": _bilinear_linear,
    "glu": _glu,
    "addcmul": _addcmul,
    "prod": _prod,
}
# Operations that only a backward pass needs to look into.
OTHERS: dict[str, Callable[..., Any]] = {
    "bconv::conv_pool_stem": _stem,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "logsumexp": _logsumexp,
    "_log_softmax": _log_softmax,
    "var": _var,
    "std": lambda *args, **kwargs: _var(*args, **kwargs).sqrt(),
    "linalg_vector_norm": _norm,
}
