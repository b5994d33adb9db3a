"""Finds the span that a whole spectrum's directions share, in which work is far cheaper."""

from typing import NamedTuple

import torch
from torch import Tensor

from bconv.ops.gpu.device import is_capturing
from bconv.spectra.backend import full_matmul, is_traced, no_autocast

# A vector lies in the span if no more than this many roundings of it stick out.
_ROUNDINGS = 32


class Span(NamedTuple):
    """A basis, and each direction's vectors in that basis."""

    basis: Tensor  # [r, D], orthonormal
    coordinates: Tensor  # [m, r, r]


def shared_span(vectors: Tensor) -> Span | None:
    """For vectors [m, r, D], if the first direction's span holds them all and is worth using."""
    count, rank, size = vectors.shape
    if count < 4 or not 0 < 2 * rank <= size:
        return None
    # Reading a value would stop a tracer or a CUDA graph's capture.
    if is_traced(vectors) or is_capturing(vectors.device):
        return None
    basis, parts = vectors[0], []
    limit = _ROUNDINGS * torch.finfo(torch.promote_types(basis.dtype, torch.float32)).eps
    with no_autocast(vectors.device):
        # The last few first, since a spectrum that was cut short fails at once.
        for part in reversed(vectors.split(max(1, count // 8))):
            parts.append(full_matmul(part, basis.T))
            outside = full_matmul(parts[-1], basis).sub_(part).norm(dim=2)
            if not (outside <= limit * part.norm(dim=2)).all():
                return None
    return Span(basis, torch.cat(parts[::-1]))
