"""Implements Muon: momentum, with each weight matrix's step made nearly orthogonal.

The method and the iteration's coefficients are Keller Jordan's. `torch.optim.Muon` takes no
filters, and iterates in bfloat16, which on most CPUs costs as much as the backward pass.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.1
# The RMS of Adam's steps is about this share of the learning rate, so one rate serves both.
_STEP_RMS = 0.2
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the tiniest singular values moved to about 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    # Newton–Schulz's X ← (a + bG + cG²)X, on the small Gram matrix G alone.
    gram = matrix @ matrix.T
    total = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(_ITERATIONS):
        factor = a * identity + torch.addmm(gram, gram, gram, beta=b, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor
    return total @ matrix


class Muon(torch.optim.Optimizer):
    """The Muon optimiser. A filter bank counts as a matrix with one row per output channel."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            average = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            ahead = weight.grad.lerp(average.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).flatten(1)
            size = group["lr"] * _STEP_RMS * max(ahead.shape) ** 0.5
            # A layer that the agent does not use, such as a decoder, must not fade.
            weight.mul_(torch.where(weight.grad.any(), 1 - group["lr"] * WEIGHT_DECAY, 1.0))
            weight.sub_(orthogonalised(ahead).reshape_as(weight), alpha=size)
