"""Defines the gates and their derivatives, once for all kernels.

To add one, name it in GATES and give it a case in `gate_and_gradient`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

GATES = ("none", "relu", "sigmoid", "silu", "gelu")


@dataclass(frozen=True)
class Activation:
    """A layer's nonlinearity: gate(u)·v or gate(u). Kernels take it as a constant."""

    gate: str = "none"
    branches: int = 1

    @property
    def is_identity(self) -> bool:
        """Whether this is a plain convolution, whose gradient needs no saved branches."""
        return self.gate == "none" and self.branches == 1

    @property
    def is_curved(self) -> bool:
        """Whether the gate's slope varies smoothly: a sigmoid, SiLU or GELU."""
        return self.gate not in ("none", "relu")


IDENTITY = Activation()


@triton.jit
def _sigmoid(u: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """σ(u) and 1 − σ(u), both accurate in either tail."""
    ratio = tl.exp(-tl.abs(u))
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    return tl.where(u < 0, smaller, larger), tl.where(u < 0, larger, smaller)


@triton.jit
def gate_and_gradient(
    u: tl.tensor, grad: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """gate(u) and grad·gate′(u). The compiler drops whichever is not used."""
    if ACTIVATION.gate == "relu":
        value, gradient = tl.where(u < 0, 0.0, u), tl.where(u <= 0, 0.0, grad)
    elif ACTIVATION.gate == "sigmoid":
        value, complement = _sigmoid(u)
        gradient = grad * (value * complement)
    elif ACTIVATION.gate == "silu":
        factor, complement = _sigmoid(u)
        value = u * factor
        gradient = grad * (factor + value * complement)
    elif ACTIVATION.gate == "gelu":
        factor = 0.5 + 0.5 * tl.erf(u * 0.7071067811865476)
        value = u * factor
        gradient = grad * (factor + 0.3989422804014327 * u * tl.exp(-0.5 * u * u))
    else:
        value, gradient = u, grad
    return value, gradient
