"""Builds copies of a layer with some of its eigenfilters taken out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bconv.nn.edited import EditedLayer
from bconv.spectra.arguments import (
    Directions,
    Indices,
    as_count,
    as_filter_indices,
    as_indices,
    as_tensor,
)
from bconv.spectra.data import Data, moments
from bconv.spectra.decomposition import decompose
from bconv.spectra.forms import Forms
from bconv.spectra.patches import Layer, Patches, branch_rows, groups_of, has_residual
from bconv.spectra.scales import coordinate_sizes, is_graded
from bconv.spectra.spectrum import Spectrum
from bconv.spectra.units import product_units, units_needed

# Of the relative mismatch between a layer and its spectrum; rounding stays far below it.
STALE_TOLERANCE = 1e-4
# Weights smaller than this, relative to the largest, count for less in that mismatch.
SMALLEST_CHECKED = 1e-8
# Unit directions with a combination shorter than this are dependent. It holds in every dtype,
# since a float64 layer's directions are often computed in float32.
RANK_TOLERANCE = 1e-4


class ShiftedLayer(nn.Module):
    """A layer plus a constant `shift` for each channel. An edit with `mean_on` builds it."""

    shift: Tensor

    def __init__(self, layer: nn.Module, shift: Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("shift", shift)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        return y + self.shift.to(y.dtype)


def keep_filters(
    layer: Layer,
    filters: int | Indices,
    directions: Directions | Spectrum | None = None,
    *,
    mean_on: Data | None = None,
) -> nn.Module:
    """A new module that computes the layer with only the given eigenfilters.

    Args:
        layer: a `BConv2D` or an `FCBilinear`, without a gate. It is left as it is.
        filters: a count k, for the top k by `|λ|`; indices, for all directions alike or as one list
            per direction; or a mask, [r] or [m, r].
        directions: [m, C_out], along which alone the output changes; or None, to edit each channel.
            Dependent directions get the least-squares fit to their edited values: for a head's
            centred rows, that is those values less their mean, which gives the same softmax.
            To try several edits without decomposing each time, pass `decompose(layer, directions)`;
            a count then follows its order, and filters that it lacks, as after `top=k`, are not
            kept.
        mean_on: the layer's inputs, as a tensor or in batches. The dropped filters are then
            replaced by their mean over those samples and places, so each channel's mean stays.

    Returns:
        A module with the layer's input and output shapes. A residual always stays. Without
        `directions` and `mean_on`, it is again a `BConv2D` or an `FCBilinear`.

    Example:
        >>> layer, head, x = bconv.FCBilinear(8, 16), torch.randn(3, 16), torch.randn(5, 8)
        >>> simpler = bconv.keep_filters(layer, 2, head)
        >>> top = bconv.decompose(layer, head).top(2)
        >>> torch.allclose(simpler(x) @ head.T, top.reconstruct(x), atol=1e-4)
        True
    """
    return _edit(layer, filters, directions, mean_on, keep=True)


def remove_filters(
    layer: Layer,
    filters: int | Indices,
    directions: Directions | Spectrum | None = None,
    *,
    mean_on: Data | None = None,
) -> nn.Module:
    """A new module that computes the layer without the given eigenfilters.

    Args:
        layer: a `BConv2D` or an `FCBilinear`, without a gate. It is left as it is.
        filters: those to remove: a count, indices or a mask, as for :func:`~bconv.keep_filters`.
        directions: [m, C_out], the layer's `Spectrum` along them, or None to edit each channel.
        mean_on: the layer's inputs, to replace the removed filters by their mean on those.

    Returns:
        A module with the layer's input and output shapes. A residual always stays.

    Example:
        >>> layer, x = bconv.BConv2D(4, 8, 3), torch.randn(2, 4, 6, 6)
        >>> kept, rest = bconv.keep_filters(layer, 1), bconv.remove_filters(layer, 1)
        >>> torch.allclose(kept(x) + rest(x), layer(x), atol=1e-4)
        True
    """
    return _edit(layer, filters, directions, mean_on, keep=False)


@torch.no_grad()
def _edit(
    layer: Layer,
    filters: int | Indices,
    directions: Directions | Spectrum | None,
    mean_on: Data | None,
    keep: bool,
) -> nn.Module:
    _check_flat(directions.directions if isinstance(directions, Spectrum) else directions)
    if isinstance(directions, Spectrum):
        spectrum, is_whole = _checked_spectrum(directions, layer)
    else:
        spectrum, is_whole = decompose(layer, directions), True
    kept = _mask(filters, spectrum, is_whole) == keep
    edited: nn.Module
    if spectrum.directions is None:
        values, vectors = spectrum.unrounded()
        u, v = (units[:, 0] for units in product_units(values * kept, vectors, 1))
        if (whole := kept.all(1, keepdim=True)).any():
            own_u, own_v = branch_rows(layer)
            u, v = own_u.where(whole, u), own_v.where(whole, v)
        edited = spectrum.patches.layer(u, v, groups_of(layer), has_residual(layer))
    else:
        edited = _edit_along(layer, spectrum, spectrum.directions, kept, keep)
    edited.to(layer.weight_u.dtype)
    if mean_on is not None:
        edited = _with_mean(layer, edited, mean_on)
    edited.requires_grad_(any(parameter.requires_grad for parameter in layer.parameters()))
    return edited.train(layer.training)


def _check_flat(directions: Directions | None) -> None:
    if directions is not None and as_tensor("directions", directions, "a tensor").dim() == 4:
        raise ValueError(
            "an edit takes directions [m, C_out]; got directions with spatial extent, whose "
            "windows overlap. For the output of some filters, use spectrum.top(k).reconstruct(x)"
        )


def _with_mean(layer: Layer, edited: nn.Module, data: Data) -> ShiftedLayer:
    patches, channels = Patches.of(layer), len(layer.weight_u)
    # `forward`, since these runs are no business of the layer's hooks.
    shift, _ = moments(lambda x: layer.forward(x) - edited(x), "mean_on", data, patches, channels)
    shift = shift[:, None, None] if patches.is_conv else shift
    return ShiftedLayer(edited, shift.to(layer.weight_u.dtype))


def _edit_along(
    layer: Layer, spectrum: Spectrum, directions: Tensor, kept: Tensor, keep: bool
) -> EditedLayer:
    """y + A⁺(q_kept − A·q), for directions A and the product q.

    The filters that a partial spectrum lacks are neither kept, if `keep`, nor else removed.
    """
    inverse = pseudoinverse(directions)
    values, vectors = spectrum.unrounded()
    stays, goes = values * kept, values * ~kept
    # Each direction takes the cheaper way: clear it and add what stays, or subtract what goes.
    cleared = units_needed(stays) < units_needed(goes)
    if values.shape[1] < min(2 * directions.shape[1], vectors.shape[2]):
        cleared.fill_(keep)
    added = torch.where(cleared[:, None], stays, -goes)
    counts = units_needed(added)

    units = None
    if counts.any():
        u, v = product_units(added, vectors, int(counts.max()))
        used = torch.arange(u.shape[1], device=u.device) < counts[:, None]
        units = spectrum.patches.layer(u[used], v[used])
    # Built anew, since a copy would bring along the hooks of the original.
    product = spectrum.patches.layer(*branch_rows(layer), groups_of(layer))
    write = torch.cat([-inverse[:, cleared], inverse.repeat_interleave(counts, 1)], 1)
    return EditedLayer(product, units, directions[cleared], write, has_residual(layer))


def pseudoinverse(directions: Tensor) -> Tensor:
    """A⁺ in float64. The rank is that of the unit rows, so that a short direction still counts."""
    lengths = directions.double().norm(dim=1)
    scales = lengths.where(lengths > 0, 1)
    left, singular, right = torch.linalg.svd(directions / scales[:, None], full_matrices=False)
    rank = int((singular > RANK_TOLERANCE).sum())
    left, singular, right = left[:, :rank], singular[:rank], right[:rank]
    # A row outside every relation is met exactly. At full weight, rounding cannot trade it away.
    is_free = left.square().sum(1) > 1 - RANK_TOLERANCE**2
    weights = torch.where(is_free, lengths.norm(), lengths)
    fit = torch.linalg.pinv(weights[:, None] * left, rtol=0) * (weights / scales)
    return (right.T / singular) @ fit


def _mask(filters: int | Indices, spectrum: Spectrum, is_whole: bool) -> Tensor:
    chosen = torch.zeros_like(spectrum.eigenvalues, dtype=torch.bool)
    if _is_ragged(filters):
        rows: Any = filters
        if len(rows) != len(chosen):
            raise ValueError(f"filters must hold {len(chosen)} lists of indices; got {len(rows)}")
        for row, indices in zip(chosen, rows, strict=True):
            row[as_indices("filters", indices, len(row), row.device)] = True
        return chosen
    given = as_tensor("filters", filters, "a count, indices or a mask")
    if given.dim() == 0:
        count = as_count("filters", given.item())
        if count > chosen.shape[1] and not is_whole:
            raise ValueError(
                f"filters must be at most {chosen.shape[1]}, since the Spectrum holds only that "
                f"many of this layer's; got {count}"
            )
        chosen[:, :count] = True
        return chosen
    if given.dtype != torch.bool:
        return chosen.scatter_(1, as_filter_indices("filters", given, chosen), True)
    if given.shape not in (chosen.shape, chosen.shape[1:]):
        raise ValueError(
            f"filters, as a mask, must have shape {list(chosen.shape[1:])} or "
            f"{list(chosen.shape)}; got {list(given.shape)}"
        )
    return chosen.copy_(given)


def _is_ragged(filters: object) -> bool:
    return isinstance(filters, Sequence) and len({np.shape(row) for row in filters}) > 1


def _checked_spectrum(spectrum: Spectrum, layer: Layer) -> tuple[Spectrum, bool]:
    """The spectrum, if it is this layer's, and whether it is whole."""
    rows = torch.stack(branch_rows(layer))
    spectrum = spectrum.to(rows.device)
    mix = spectrum.directions
    channels = len(spectrum) if mix is None else mix.shape[1]
    fits = spectrum.patches == Patches.of(layer) and channels == rows.shape[1]
    is_whole = fits and _gives_product(spectrum, rows.double())
    if not (is_whole or (fits and _is_part(spectrum, rows))):
        raise ValueError(
            "the Spectrum is not the whole spectrum of this layer's present weights, or a part of "
            "it along directions; pass decompose(layer, directions), without before=, or the "
            "directions themselves"
        )
    # Release 0.2.0 saved the spectra of graded layers without their small eigenvalues.
    is_rough = not spectrum.precise and is_graded(rows, mix, spectrum.patches)
    return (decompose(layer, mix), True) if is_rough and is_whole else (spectrum, is_whole)


def _is_part(spectrum: Spectrum, rows: Tensor) -> bool:
    """Whether it holds fewer pairs than the rank, and they are distinct eigenpairs of the forms."""
    if spectrum.directions is None:
        return False
    values, vectors = (each.double() for each in spectrum.unrounded())
    forms = Forms(rows.double(), spectrum.directions.double(), spectrum.patches, spectrum.patches)
    residuals = (forms.times(vectors) - values[:, :, None] * vectors).norm(dim=2)
    rounding = 1e-12 if spectrum.precise else 1e-5
    scale = forms.mix.abs() @ forms.rows.norm(dim=2).prod(0)
    angles = vectors @ vectors.mT - torch.eye(values.shape[1]).to(values)
    fits = (residuals <= STALE_TOLERANCE * values.abs() + rounding * scale[:, None]).all()
    return values.shape[1] < forms.rank and bool(fits & (angles.abs() <= STALE_TOLERANCE).all())


def _gives_product(spectrum: Spectrum, rows: Tensor) -> bool:
    """Whether its terms add up to the product on a random patch, for U and V as [2, C, D]."""
    generator = torch.Generator(rows.device).manual_seed(0)
    patch = rows.new_empty(rows.shape[2]).normal_(generator=generator)
    scaled = rows
    if spectrum.precise:
        # On an even patch, a change in the small weights would hide behind the large ones.
        sizes = coordinate_sizes(rows)
        sizes = (sizes / sizes.max()).nan_to_num(1).clamp_min(SMALLEST_CHECKED)
        patch, scaled = patch / sizes, rows / sizes
    product, scale = (rows @ patch).prod(0), scaled.norm(dim=2).prod(0)
    if spectrum.directions is not None:
        mix = spectrum.directions.double()
        product, scale = mix @ product, (mix * scale).norm(dim=1)
    values, vectors = spectrum.unrounded()
    responses = torch.linalg.vecdot(vectors, patch.to(vectors))
    mismatch = (values * responses.square()).sum(1) - product
    return bool((mismatch.abs() <= STALE_TOLERANCE * scale).all())
