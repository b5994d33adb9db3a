"""Decides which arithmetic a kernel uses, and rounds to match. Sums are always float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .triton_internals import INTERPRETED


def uses_tf32(like: Tensor, *, matmul: bool = False) -> bool:
    """Whether torch would use TF32 for a convolution, or a matrix product, on such a tensor."""
    if like.dtype != torch.float32 or like.is_cpu:
        return False
    # The older allow_tf32 flags set these too, but reading them can raise once the two mix.
    backends: Any = torch.backends
    return bool((backends.cuda.matmul if matmul else backends.cudnn.conv).fp32_precision == "tf32")


def on_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    """Otherwise tl.dot is plain multiply-adds, whose operands take many more registers."""
    return tf32 or dtype != torch.float32


@triton.jit
def round_to(value: tl.tensor, DTYPE: tl.constexpr, TF32: tl.constexpr) -> tl.tensor:
    """Round to the nearest DTYPE, or to the nearest TF32, which tl.dot would truncate to."""
    # Triton's interpreter truncates to bfloat16.
    if TF32 or (INTERPRETED and DTYPE.is_bf16()):
        DROPPED: tl.constexpr = 13 if TF32 else 16
        value = value.to(tl.float32)
        bits = value.to(tl.int32, bitcast=True) + (1 << (DROPPED - 1))
        rounded = (bits & -(1 << DROPPED)).to(tl.float32, bitcast=True)
        # The carry would turn a GPU's NaN, whose mantissa is all ones, into -0.
        value = tl.where(value == value, rounded, value)
    return value.to(DTYPE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """total + a·b."""
    if INTERPRETED:  # it multiplies bfloat16 matrices as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def via_registers(value: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """The same TF32 values, for an operand of wgmma whose summed axis is not its innermost.

    wgmma needs those transposed. Left alone, Triton copies them to shared memory one by one.
    """
    if WANTED:
        value = (value.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return value
