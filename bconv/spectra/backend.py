"""Where the arithmetic of a decomposition runs, and in what precision."""

from typing import Any

import torch
from torch import Tensor

from bconv.ops.autograd import is_transformed
from bconv.ops.backends import forced_backend, has_cpu_kernels, uses_triton
from bconv.ops.buffers import recycled
from bconv.ops.linear import LinearCall


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer watches its operations, or it has no values at all."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return bool(torch._C._len_torch_dispatch_stack()) or tensor.is_meta


def triton_serves(tensor: Tensor) -> bool:
    """The kernels compute in float32, so float64 stays with torch. So does whatever is traced."""
    if is_traced(tensor):
        return False
    return tensor.dtype == torch.float32 and tensor.numel() > 0 and uses_triton(tensor.device)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """left · right, without a gradient, on the dense layer's CPU kernel where that is faster."""
    if is_transformed([left, right]):
        return full_matmul(left, right)
    out = recycled(left.new_empty(len(left), right.shape[1]))
    if left.is_cpu and forced_backend() in (None, "cpu") and has_cpu_kernels():
        from bconv import _cpu
        from bconv.ops.cpu import linear, native

        call = LinearCall(left, right.T, right.T, None, None)
        if linear.covers(call) and linear.pays_off(call, training=False):
            native.launch(_cpu.matmul, left, right, None, out)
            return out
    if _is_lowered(left):
        return out.copy_(full_matmul(left, right))
    return torch.mm(left, right, out=out)


def full_matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in full precision: a model may train in TF32, but that would blur its spectrum.

    It goes through float64 instead of setting torch's switch. That belongs to all threads, and
    reading it does not tell whether it was set or inherited, so it could not be put back.
    """
    if _is_lowered(left):
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right


def _is_lowered(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float32 or not (tensor.is_cpu or tensor.is_cuda):
        return False
    # The older switches set this one too, and reading them can raise once the two APIs mix.
    backend: Any = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)
