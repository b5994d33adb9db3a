"""Multiplies matrices and convolves in full precision, whatever TF32 and autocast are set to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bconv.internals import is_intercepted, is_transformed
from bconv.ops.buffers import recycled
from bconv.ops.dispatch import kernels_for
from bconv.ops.reference.linear import MatmulCall


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer watches its operations, or it has no values at all."""
    return is_intercepted([tensor]) or tensor.is_meta


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left · right, without a gradient, on the dense layer's CPU kernel where that is faster."""
    if is_transformed([left, right]):
        return full_matmul(left, right)
    if kernels := kernels_for(MatmulCall(left, right)):
        return kernels(left, right)
    out = recycled(left.new_empty(len(left), right.shape[1]))
    if _has_reduced_precision(left):
        return out.copy_(full_matmul(left, right))
    return torch.mm(left, right, out=out)


def full_matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in full precision: a model may train in TF32, but that would blur its spectrum.

    It goes through float64 instead of setting torch's flag. That belongs to all threads, and
    reading it does not tell whether it was set or inherited, so it could not be put back.
    """
    if _has_reduced_precision(left):
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right


def full_conv(
    conv: Callable[..., Tensor], x: Tensor, weight: Tensor, stride: tuple[int, int]
) -> Tensor:
    """`conv2d` or its transpose, in full precision like `full_matmul`."""
    if _has_reduced_precision(x, is_conv=True):
        return conv(x.double(), weight.double(), stride=stride).to(x.dtype)
    return conv(x, weight, stride=stride)


def _has_reduced_precision(tensor: Tensor, is_conv: bool = False) -> bool:
    if tensor.dtype != torch.float32 or not (tensor.is_cpu or tensor.is_cuda):
        return False
    # The older flags set this one too, and reading them can raise once the two APIs mix.
    on_gpu = torch.backends.cudnn if is_conv else torch.backends.cuda
    backend: Any = on_gpu if tensor.is_cuda else torch.backends.mkldnn
    return (backend.conv if is_conv else backend.matmul).fp32_precision not in ("none", "ieee")


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
