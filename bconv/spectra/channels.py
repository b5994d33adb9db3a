"""Solves one channel in closed form: sym(u vᵀ) has eigenvalues (u·v ± |u||v|)/2 along û ± v̂."""

import torch
from torch import Tensor

# Float32 holds the squares of lengths from this to its inverse, with all their digits.
_SAFE = 1e-12


def channel_eigenpairs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiable values [C, 2] by falling magnitude, and orthonormal vectors [C, 2, D].

    `rows` is U and V, stacked: [2, C, D].
    """
    inner = torch.linalg.vecdot(*rows)
    # The sign of the larger eigenvalue.
    sign = torch.where(inner < 0, -1, 1)
    lengths, (u, v), (to_unit_u, to_unit_v) = _polar(rows)
    spread = sign * lengths[0] * lengths[1]
    larger, smaller = (inner + spread) / 2, (inner - spread) / 2
    if rows.shape[2] == 1:
        return larger[:, None], torch.ones_like(u)[:, None]

    # û ± v̂, both at once.
    signs = torch.stack([sign, -sign], 1)[:, :, None]
    vectors = torch.addcmul((u * to_unit_u)[:, None], v[:, None], signs * to_unit_v[:, None])
    (major, minor), is_zero = vectors.unbind(1), lengths == 0
    major[:, 0] += is_zero.all(0)
    major /= major.norm(dim=1, keepdim=True)

    gap = _project_out(major, minor).norm(dim=1)
    # For nearly parallel branches inner − spread cancels, and |û − v̂|² does not.
    value = torch.where(gap < 1, spread * gap * gap / -4, smaller).detach()
    smaller = smaller - smaller.detach() + value
    # Parallel branches leave no second vector. Any axis that is far from the first will do.
    is_noise = (gap < (10 * torch.finfo(rows.dtype).eps) ** 2) | is_zero.any(0)
    minor.scatter_add_(1, major[:, :2].abs().argmin(1, keepdim=True), is_noise[:, None].to(rows))
    # Again, since one projection can leave rounding that still points along the first vector.
    minor /= _project_out(major, minor).norm(dim=1, keepdim=True)
    return torch.stack([larger, smaller], 1), vectors


def _polar(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiable lengths; multiples of the rows; and the factors that make those unit rows."""
    lengths = own = rows.norm(dim=-1)
    if not ((own > _SAFE) & (own < 1 / _SAFE)).all():
        # The squares of a branch that has decayed would underflow.
        scale = rows.detach().abs().amax(-1).clamp_min(torch.finfo(rows.dtype).tiny)
        rows = rows / scale[..., None]
        own = rows.norm(dim=-1)
        lengths = scale * own
    return lengths, rows.detach(), 1 / own.detach().where(own > 0, 1)[..., None]


def _project_out(unit: Tensor, rows: Tensor) -> Tensor:
    return rows.addcmul_(torch.linalg.vecdot(rows, unit)[:, None], unit, value=-1)
