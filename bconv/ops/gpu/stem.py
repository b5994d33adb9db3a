"""The stem: one fused kernel for each pass, or a sliding product and a max-pool."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from bconv_kernels import (
    can_unfuse,
    stem_backward,
    stem_forward,
    unfused_stem_backward,
    unfused_stem_forward,
)
from bconv_kernels.precision import uses_tf32
from torch import Tensor

from bconv.ops.call import Gradients
from bconv.ops.gpu.passes import TritonKernels
from bconv.ops.gpu.trials import MaximaWork
from bconv.ops.gpu.work import TRITON, UNFUSED, Inputs
from bconv.ops.stem import StemCall


@dataclass(frozen=True)
class Launchers:
    run_forward: Callable[..., None]
    run_backward: Callable[..., None]
    tf32: bool

    def forward(self, call: StemCall, out: Tensor, kept: Tensor | None) -> None:
        self.run_forward(call.x, call.weight, call.bias, *call.window(), out, kept, self.tf32)

    def backward(self, call: StemCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        _, grad_weight, grad_bias = outs
        if grad_weight is None:
            grad_weight = torch.empty_like(call.weight)
        self.run_backward(grad, call.x, kept, *call.window(), grad_weight, grad_bias, self.tf32)


def algorithms(call: StemCall) -> dict[str, Launchers]:
    tf32 = uses_tf32(call.weight)
    fused = {TRITON: Launchers(stem_forward, stem_backward, tf32)}
    if not can_unfuse(call.x, call.weight, tf32):
        return fused
    return {UNFUSED: Launchers(unfused_stem_forward, unfused_stem_backward, tf32), **fused}


def values_at(inputs: Inputs, argmax: Tensor) -> Tensor:
    """The convolution at each window's chosen pixel, or NaN if the window has no such pixel."""
    call = StemCall(*inputs)
    maps, (size, stride, padding) = call._convolved(), call.window()
    rows, columns = argmax.shape[2:]
    padded = F.pad(maps, [padding] * 4, value=torch.nan)
    windows = padded.unfold(2, size, stride).unfold(3, size, stride)
    top, left = (torch.arange(n, device=maps.device) * stride - padding for n in (rows, columns))
    # Bytes, since a large batch has 10⁸ windows. An argmax holds four bits of each coordinate.
    down, across = (argmax // 16 - top[:, None].byte()) % 16, (argmax - left.byte()) % 16
    found = torch.full_like(argmax, torch.nan, dtype=maps.dtype)
    for i, j in itertools.product(range(size), repeat=2):
        torch.where((down == i) & (across == j), windows[..., i, j], found, out=found)
    return found


KERNELS = TritonKernels("stem", StemCall, algorithms, tf32_switch="conv")
KERNELS.forward_work = MaximaWork(**vars(KERNELS.forward_work), values_at=values_at)
