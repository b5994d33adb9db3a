"""Holds `decompose`, which chooses a solver for a layer and builds its `Spectrum`."""

import torch
from torch import Tensor

from bconv.spectra.affine import Maps
from bconv.spectra.arguments import Directions, as_count
from bconv.spectra.backend import no_autocast
from bconv.spectra.channels import channel_eigenpairs
from bconv.spectra.exact import all_pairs, check_all_fit
from bconv.spectra.folding import fold
from bconv.spectra.forms import Forms
from bconv.spectra.largest import check_top_fit, top_pairs
from bconv.spectra.patches import Layer, Patches, check_range, has_residual
from bconv.spectra.scales import is_graded
from bconv.spectra.spectrum import Spectrum, marked

# Entries this close to a filter's largest count as tied, so that rounding does not pick the sign.
TIE = 1e-3


def decompose(
    layer: Layer,
    directions: Directions | None = None,
    *,
    top: int | None = None,
    before: Maps | None = None,
    after: Maps | None = None,
) -> Spectrum:
    """The exact eigenvalues and eigenfilters of a layer's product along each of the `directions`.

    Eigenvalues fall in magnitude, the positive one first on a tie. A filter's largest entry is
    positive; on a tie, the first of them. The eigenvalues are differentiable in the weights and
    the directions; the filters are not. A layer whose biases, or whose weights on some inputs,
    are far larger or smaller than the rest is decomposed in float64, and the result is rounded.

    Args:
        layer: a `BConv2D` or an `FCBilinear`, without a gate.
        directions: [m, C_out], which may be linearly dependent, or None for the output channels
            themselves. A convolution also takes [m, C_out, h, w], such as the next layer's
            eigenfilters; `reconstruct(x)` is then `conv2d(layer(x), directions)`.
        top: find only this many eigenvalues, those of largest magnitude. Far quicker at a high
            rank.
        before: affine maps before the layer, to fold in, in the order in which they run: `Conv2d`,
            `Linear`, `BatchNorm` or `AvgPool2d` modules, or matrices [out, in]. The filters then
            read the first map's input.
        after: such maps after the layer. The directions then weigh the last map's output.

    Returns:
        A :class:`~bconv.Spectrum` with r filters for each direction. Along [m, C_out], r is the
        smaller of 2·C_out and a patch's size; for the channels themselves it is 2.

    Example:
        >>> s = bconv.decompose(bconv.BConv2D(8, 16, 3), torch.randn(4, 16))
        >>> s.eigenvalues.shape, s.filters.shape
        (torch.Size([4, 32]), torch.Size([4, 32, 8, 3, 3]))
        >>> earlier = bconv.BConv2D(3, 8, 3)
        >>> bconv.decompose(earlier, s.filters[0, :2], top=6).filters.shape
        torch.Size([2, 6, 3, 5, 5])
    """
    Patches.of(layer)  # refuses any other module
    top = None if top is None else as_count("top", top)
    with no_autocast(layer.weight_u.device):
        rows, mix, patches, window, dtype, *extras = fold(layer, directions, before, after)
        if mix is None:
            graded = is_graded(rows, None, patches)
            pairs = channel_eigenpairs(rows.to(torch.float64 if graded else dtype))
            values, vectors = (part[:, :top] for part in pairs)
        else:
            values, vectors, graded = _along(Forms(rows, mix, patches, window), top, dtype)
    check_range(rounded := values.to(dtype))
    vectors = vectors.contiguous()
    _fix_signs(vectors.flatten(0, 1))
    mix, linear, constants = (
        None if each is None else each.detach().to(dtype, copy=True) for each in (mix, *extras)
    )
    precise = (values.detach(), vectors) if graded else None
    spectrum = Spectrum(
        rounded, vectors.to(dtype), mix, window, has_residual(layer), precise, linear, constants
    )
    return marked(spectrum, is_hand_made=False)


def _along(given: Forms, top: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool]:
    k = top if top is not None and top < given.rank else None

    def checked(dtype: torch.dtype) -> Forms:
        forms = given._replace(rows=given.rows.to(dtype), mix=given.mix.to(dtype))
        check_all_fit(forms) if k is None else check_top_fit(forms, k)
        return forms

    forms = checked(dtype)
    if graded := is_graded(given.rows, given.mix, given.patches):
        forms = checked(torch.float64)
    return *(all_pairs(forms, graded) if k is None else top_pairs(forms, k, graded)), graded


def _fix_signs(vectors: Tensor) -> None:
    highest, lowest = vectors.amax(1), vectors.amin(1)
    leading, largest = highest + lowest, torch.maximum(highest, -lowest)
    # Searching is slow, so only rows whose extremes tie are searched.
    (tied,) = (leading.abs() <= TIE * largest).nonzero(as_tuple=True)
    if len(tied):
        rows = vectors.index_select(0, tied)
        first = (rows.abs() >= (1 - TIE) * largest[tied, None]).max(1, keepdim=True).indices
        leading[tied] = rows.gather(1, first)[:, 0]
    vectors *= leading.sign()[:, None]
