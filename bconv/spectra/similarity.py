"""Measures how alike two spectra are, whatever their filters' signs and order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.spectra.backend import full_matmul, no_autocast
from bconv.spectra.span import shared_span
from bconv.spectra.spectrum import Spectrum


def form_similarity(a: Spectrum, b: Spectrum, *, pairwise: bool = False) -> Tensor:
    """The cosine between two spectra's quadratic forms, `⟨Q_a, Q_b⟩ / (|Q_a| |Q_b|)`.

    It means something only if both layers read the same features, as checkpoints of one run do.

    Args:
        a: a `Spectrum`.
        b: another, with filters of the same shape.
        pairwise: compare every direction of a with every one of b, not just the matching ones.

    Returns:
        [m], or [m_a, m_b] if `pairwise`, without a gradient. It is 0 where a form is zero.

    Example:
        >>> layer, directions = bconv.BConv2D(4, 8, 3), torch.randn(2, 8)
        >>> a, b = bconv.decompose(layer, directions), bconv.decompose(layer, -directions)
        >>> bconv.form_similarity(a, b).round(decimals=3)
        tensor([-1., -1.])
    """
    _check_pair(a, b, pairwise)
    if (a.patches.shape, a.patches.biased) != (b.patches.shape, b.patches.biased):
        shapes = [f"{list(s.patches.shape)} with bias={s.patches.biased}" for s in (a, b)]
        raise ValueError(
            f"a and b must have filters of one shape; got {shapes[0]} and {shapes[1]}. "
            "eigenvalue_similarity compares any two spectra"
        )
    b = b.to(a.vectors.device).to(a.vectors.dtype)
    weights_a, weights_b = _unit(a.eigenvalues.detach()), _unit(b.eigenvalues.detach())

    def cosines(rows: int | slice) -> Tensor:
        overlaps = full_matmul(b.vectors, a.vectors[rows].mT).square()
        return (weights_b[:, :, None] * overlaps * weights_a[rows, None, :]).sum((1, 2))

    with no_autocast(a.vectors.device):
        if not pairwise:
            return cosines(slice(None))
        # The span costs two of b's directions, and gives each of them a matrix of a's rank.
        worthwhile = len(b) > 2 and b.vectors.shape[1] >= a.vectors.shape[1]
        if worthwhile and (span := shared_span(a.vectors)):
            first = _flat_forms(weights_a, span.coordinates)
            second = _flat_forms(weights_b, full_matmul(b.vectors, span.basis.T))
            return full_matmul(first, second.T)
        # A row at a time, since all the overlaps together are m²r² numbers.
        table = weights_a.new_empty(len(a), len(b))
        for row in range(len(a)):
            table[row] = cosines(row)
        return table


def eigenvalue_similarity(a: Spectrum, b: Spectrum, *, pairwise: bool = False) -> Tensor:
    """The cosine between two spectra's eigenvalues, each sign's matched by size.

    It bounds `form_similarity` under any rotation of the input, so it also compares layers trained
    from different seeds.

    Args:
        a: a `Spectrum`.
        b: another, of any layer.
        pairwise: compare every direction of a with every one of b, not just the matching ones.

    Returns:
        [m], or [m_a, m_b] if `pairwise`. It is 0 where one set of eigenvalues is zero.

    Example:
        >>> a, b = bconv.decompose(bconv.BConv2D(4, 8, 3)), bconv.decompose(bconv.FCBilinear(9, 5))
        >>> bconv.eigenvalue_similarity(a, b, pairwise=True).shape
        torch.Size([8, 5])
    """
    _check_pair(a, b, pairwise)
    width = a.eigenvalues.shape[1] + b.eigenvalues.shape[1]
    first, second = (
        _unit(F.pad(values, (0, width - values.shape[1])).sort().values)
        for values in (a.eigenvalues, b.eigenvalues.to(a.eigenvalues))
    )
    with no_autocast(first.device):
        return full_matmul(first, second.T) if pairwise else torch.linalg.vecdot(first, second)


def _flat_forms(values: Tensor, vectors: Tensor) -> Tensor:
    return full_matmul(vectors.mT, values[:, :, None] * vectors).flatten(1)


def _unit(values: Tensor) -> Tensor:
    # Through the sum first, so that the squares neither underflow nor overflow.
    return F.normalize(F.normalize(values, p=1, eps=torch.finfo(values.dtype).tiny))


def _check_pair(a: Spectrum, b: Spectrum, pairwise: bool) -> None:
    for name, value in (("a", a), ("b", b)):
        if not isinstance(value, Spectrum):
            raise TypeError(f"{name} must be a Spectrum from decompose; got {type(value).__name__}")
    if not pairwise and len(a) != len(b):
        raise ValueError(
            f"a has {len(a)} directions and b has {len(b)}; give them equally many, "
            "or pass pairwise=True"
        )
