"""Where the arithmetic of a decomposition runs, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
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
        return left @ right
    out = recycled(left.new_empty(len(left), right.shape[1]))
    if left.is_cpu and forced_backend() in (None, "cpu") and has_cpu_kernels():
        from bconv import _cpu
        from bconv.ops.cpu import linear, native

        call = LinearCall(left, right.T, right.T, None, None)
        if linear.covers(call) and linear.pays_off(call, training=False):
            native.launch(_cpu.matmul, left, right, None, out)
            return out
    return torch.mm(left, right, out=out)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspends autocast and TF32: a model may train with them, but they would blur its spectrum."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    before = backend.matmul.fp32_precision
    lowered = before not in ("none", "ieee")
    try:
        if lowered:
            backend.matmul.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if lowered:
            backend.matmul.fp32_precision = before
