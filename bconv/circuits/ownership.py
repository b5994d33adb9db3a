"""Checks that a spectrum is a product's own, and not another layer's or another checkpoint's."""

import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.circuits.checks import WHOLE_BATCH_ERRORS
from bconv.circuits.filters import ProductFilters
from bconv.nn.find import find_bilinear
from bconv.nn.reading.names import unnumbered
from bconv.spectra import Spectrum
from bconv.spectra.folding import fold
from bconv.spectra.forms import Forms
from bconv.spectra.patches import Layer, Patches, branch_rows

# Far more than a cast to bfloat16 changes, and far less than another layer differs by.
MISMATCH = 0.1
# The relative residual that an eigenpair from `decompose` may have, in float32 or better.
RESIDUAL = 3e-4
# Of a part of a spectrum, these many directions and filters are checked.
CHECKED = 8


class Ownership:
    """Checks that spectra belong to a model's products.

    A whole spectrum must add up to the product. A part, or a whole that does so only roughly, must
    hold eigenpairs of the present weights, up to rounding. A hand-made spectrum need not hold
    eigenpairs at all, so it is refused only if it is plainly another layer's.
    """

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.model, self.x = model, x

    @torch.no_grad()
    def check(self, name: str, filters: ProductFilters) -> None:
        is_hand_made = filters.spectrum.is_hand_made
        if filters.is_whole:
            excess, size = _error_beyond_rounding(filters)
            if not excess <= MISMATCH * size:
                raise _refusal(f"the spectrum's terms do not add up to the product {name!r}")
            if is_hand_made or excess <= 0:
                return
        sizes = filters.spectrum.eigenvalues.abs().sum(1)
        part = filters.spectrum[sizes.argsort(descending=True)[:CHECKED]].top(CHECKED)
        part = part.to(torch.float64)
        # Filters that were rescaled by hand are eigenvectors in units that we do not know.
        if not part.eigenvalues.any() or (part.vectors.norm(dim=2) - 1).abs().max() > 1e-3:
            return
        own = next((each for each in self._layers(name, filters) if _gives(each, filters)), None)
        if own is None:
            raise ValueError(
                f"the product {name!r} has no eigenfilters, since no bilinear layer with the "
                "model's present weights and the spectrum's shape gives it, in torch's layout. "
                "print(find_bilinear(model, x)) shows what is bilinear"
            )
        coarsest = max(torch.finfo(t.dtype).eps for t in (own.weight_u, filters.spectrum.vectors))
        if _has_eigenpairs(own, part, MISMATCH if is_hand_made else max(RESIDUAL, 4 * coarsest)):
            return
        # The layer's own filters may have been given other directions, as a control.
        if is_hand_made and filters.spectrum.directions is not None and _spans(own, part):
            spans_all = 2 * filters.channels >= part.patches.size
            others = self._layers(name, filters) if spans_all else ()
            if not any(_has_eigenpairs(layer, part, MISMATCH) for layer in others):
                return
        raise _refusal(f"the spectrum's filters are not those of the product {name!r}")

    def _layers(self, name: str, filters: ProductFilters) -> Iterator[Layer]:
        """The bilinear layers of the spectrum's shape, the likeliest first.

        The model's own modules come before those of `find_bilinear`, which runs the model.
        """
        shape = (filters.channels, filters.spectrum.patches.shape[0], filters.is_conv)

        def fitting(layers: dict[str, nn.Module]) -> Iterator[Layer]:
            for key in sorted(layers, key=lambda key: unnumbered(key) != unnumbered(name)):
                if isinstance(layer := layers[key], Layer) and layer.gate is None:
                    patches = Patches.of(layer)
                    if (len(layer.weight_u), patches.shape[0], patches.is_conv) == shape:
                        yield layer

        sources = (lambda: dict(self.model.named_modules()), lambda: self._found)
        return itertools.chain.from_iterable(fitting(source()) for source in sources)

    @functools.cached_property
    def _found(self) -> dict[str, nn.Module]:
        try:
            return dict(find_bilinear(self.model, self.x[:1]))
        except WHOLE_BATCH_ERRORS:
            return dict(find_bilinear(self.model, self.x))


def _refusal(fault: str) -> ValueError:
    return ValueError(
        f"{fault}; pass decompose of that layer, with its present weights. The product must have "
        "the layer's own layout, neither permuted nor cropped"
    )


def _error_beyond_rounding(filters: ProductFilters) -> tuple[float, float]:
    """How far the terms' sum is from the product on the first sample, and the product's norm."""
    x, directions = filters.input(filters.product)[:1], filters.spectrum.directions
    terms = filters.terms(x)
    product = filters.rows(filters.product.tensor[:1]).to(terms)
    if directions is not None:
        product = directions.flatten(1) @ product
    rounding = torch.finfo(x.dtype).eps ** 0.5 * terms.abs().sum(2).norm()
    return float((terms.sum(2) - product).norm() - rounding), float(product.norm())


def _gives(layer: Layer, filters: ProductFilters) -> bool:
    """Whether it computes the product from one of its factors' inputs, on the first sample."""
    patches, (u, v), product = Patches.of(layer), branch_rows(layer), filters.product.tensor[:1]
    for x in filters.inputs(patches.shape[0]):
        try:
            output = patches.multiply(x[:1].to(u), u, v)
        except (ValueError, RuntimeError):  # too small for this layer
            continue
        if output.shape == product.shape:
            # A small product is lost in the rounding of its sum with a skip path.
            rounding = torch.finfo(product.dtype).eps * filters.product.total.tensor[:1].norm()
            if not (output - product).norm() > MISMATCH * product.norm() + rounding:
                return True
    return False


def _forms(layer: Layer, part: Spectrum) -> tuple[Forms, Tensor] | None:
    """The layer's forms along the part's directions, and its filters as vectors of those."""
    rows, _, patches, window, *_ = fold(layer, part.directions, None, None)
    if window.shape != part.patches.shape or part.directions is None:
        return None
    vectors = F.pad(part.vectors, (0, window.size - part.patches.size))  # biases may be all zero
    mix = part.directions.flatten(1) if window is patches else part.directions
    return Forms(rows.double(), mix, patches, window), vectors


def _has_eigenpairs(layer: Layer, part: Spectrum, tolerance: float) -> bool:
    if (both := _forms(layer, part)) is None:
        return False
    (forms, vectors), values = both, part.eigenvalues
    residuals = (forms.times(vectors) - values[..., None] * vectors)[values != 0]
    rounding = 1e-5 * forms.mix.norm() * forms.rows.norm(dim=2).prod(0).max()
    return bool(residuals.norm() <= tolerance * values.norm() + rounding)


def _spans(layer: Layer, part: Spectrum) -> bool:
    """Whether the filters are combinations of the layer's rows, as they are along any direction."""
    if (both := _forms(layer, part)) is None or both[0].is_spatial:
        return False
    basis, vectors = torch.linalg.qr(both[0].rows.flatten(0, 1).T).Q, both[1]
    return bool(((vectors @ basis).norm(dim=2)[part.eigenvalues != 0] > 1 - MISMATCH**2).all())
