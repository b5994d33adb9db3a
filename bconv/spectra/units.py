"""Turns pairs of eigenfilters into the units of a bilinear layer.

λ₊f₊² − |λ₋|f₋² = (p + n)(p − n), with p = √λ₊ f₊ and n = √|λ₋| f₋.
"""

import torch
from torch import Tensor


def units_needed(eigenvalues: Tensor) -> Tensor:
    """[m]: for each direction, the number of eigenvalues of the commoner sign."""
    return torch.maximum((eigenvalues > 0).sum(1), (eigenvalues < 0).sum(1))


def product_units(eigenvalues: Tensor, vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows U and V [m, count, D] of the units made from the largest eigenvalues of each sign."""

    def roots(signed: Tensor) -> Tensor:
        largest, places = signed.clamp_min(0).topk(count, 1)
        direction = torch.arange(len(vectors), device=vectors.device)[:, None]
        return largest.sqrt()[:, :, None] * vectors[direction, places]

    positive, negative = roots(eigenvalues.detach()), roots(-eigenvalues.detach())
    return positive + negative, positive - negative
