"""Splits a product into its eigenfilters' terms, which can have a share or be patched.

Along directions D, the product q is D·q = Σ λ·a². A change of those sums moves q by D⁺ times it, as
in `remove_filters`. So the terms of direction j have the multipliers (D⁺)ᵀ·g, where q has g.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from bconv.circuits.steps import Product
from bconv.circuits.values import Value
from bconv.spectra import Spectrum
from bconv.spectra.editing import pseudoinverse

# Terms that are computed at a time.
CHUNK = 1 << 22
FEWER_FILTERS = "Pass fewer filters, as in spectrum.top(8), or fewer samples"


class ProductFilters:
    """A spectrum applied to one product of a run. Its terms are [N, m, r, P], for P places."""

    def __init__(self, name: str, product: Product, spectrum: Any) -> None:
        if not isinstance(spectrum, Spectrum):
            raise TypeError(
                f"the filters of {name!r} must be a Spectrum from decompose; "
                f"got {type(spectrum).__name__}"
            )
        if spectrum.constants is not None and spectrum.constants.any():
            raise ValueError(
                f"the spectrum must be that of the product {name!r} itself; got one with other "
                "layers folded in. Pass decompose(layer, directions), without before= or after="
            )
        self.spectrum, self.product = spectrum.detach(), product
        self.is_conv, self.shape = spectrum.patches.is_conv, product.total.shape
        self.places = self._checked_places(name)
        self._source = self._find_source(name)
        directions = self.spectrum.directions
        self.inverse = None if directions is None else pseudoinverse(directions.flatten(1))

    @property
    def channels(self) -> int:
        return self.shape[1 if self.is_conv else -1]

    @property
    def is_whole(self) -> bool:
        spectrum = self.spectrum
        spanned = 1 if spectrum.directions is None else spectrum.directions.shape[1:].numel()
        return spectrum.eigenvalues.shape[1] >= min(2 * spanned, spectrum.patches.size)

    @property
    def term_shape(self) -> tuple[int, ...]:
        return self.shape[0], *self.spectrum.eigenvalues.shape, math.prod(self.places)

    @property
    def source(self) -> Value:
        """What the filters read."""
        return self.product.sources[0][self._source]

    def input(self, product: Product) -> Tensor:
        """What they read at the same product of any run."""
        return self._arranged(product.sources[0][self._source])

    def inputs(self, width: int) -> list[Tensor]:
        """All that the first factor's layers read, with that many channels."""
        return [self._arranged(x) for x in self.product.sources[0] if self._fits(x, width)]

    def chunks(self, count: int) -> Iterator[slice]:
        step = max(1, CHUNK // max(1, math.prod(self.term_shape[1:])))
        return (slice(start, start + step) for start in range(0, count, step))

    def terms(self, x: Tensor, spectrum: Spectrum | None = None) -> Tensor:
        terms = (self.spectrum if spectrum is None else spectrum).contributions(x)
        if not self.is_conv:
            terms = terms.movedim((-2, -1), (1, 2))
        return terms.reshape(*terms.shape[:3], math.prod(self.places))

    def multipliers(self, multiplier: Tensor) -> Tensor:
        """[N, m, P], from the product's own."""
        rows = self.rows(multiplier)
        return rows if self.inverse is None else self.inverse.T.to(rows) @ rows

    def change(self, sums: Tensor) -> Tensor:
        """The change in the product that changes it by `sums` [N, m, P] along the directions."""
        rows = sums if self.inverse is None else self.inverse.to(sums) @ sums
        return (rows if self.is_conv else rows.mT).reshape(self.shape)

    def rows(self, values: Tensor) -> Tensor:
        """[N, what a direction spans, P], from the product's shape."""
        values = values if self.is_conv else values.movedim(-1, 1)
        return values.reshape(len(values), -1, math.prod(self.places))

    def _arranged(self, source: Value) -> Tensor:
        """The source in the product's leading shape. A linear layer saw its rows as one matrix."""
        return source.tensor if self.is_conv else source.tensor.reshape(*self.shape[:-1], -1)

    def _checked_places(self, name: str) -> tuple[int, ...]:
        spectrum, shape = self.spectrum, self.shape
        directions = spectrum.directions
        channels, *extent = (len(spectrum),) if directions is None else directions.shape[1:]
        if len(shape) < 2 or channels != self.channels:
            raise self._misfit(name)
        if tuple(extent) == shape[2:] != ():
            return 1, 1
        if math.prod(extent) > 1:
            raise ValueError(
                f"directions must have shape [m, {channels}], or cover the whole map, "
                f"{['m', *shape[1:]]}; got {[len(spectrum), channels, *extent]}. Windows that "
                f"overlap do not split the product {name!r}"
            )
        return shape[2:] if self.is_conv else shape[1:-1]

    def _find_source(self, name: str) -> int:
        """The nearest input of both factors that the filters map to the product's shape."""
        firsts, seconds = self.product.sources
        shared = [i for i, x in enumerate(firsts) if any(_is_same(x, other) for other in seconds)]
        if not shared:
            raise ValueError(
                f"the product {name!r} has no eigenfilters, since its factors are not layers on "
                "one input"
            )
        for i in shared:
            if self._fits(x := firsts[i], self.spectrum.patches.shape[0]) and (
                not self.is_conv or self.spectrum.patches.grid(x.shape[2:]) == self.places
            ):
                return i
        raise self._misfit(name)

    def _fits(self, x: Value, width: int) -> bool:
        if self.is_conv:
            return len(x.shape) == 4 and x.shape[1] == width
        return x.size == math.prod(self.shape[:-1]) * width

    def _misfit(self, name: str) -> ValueError:
        return ValueError(
            f"{self.spectrum!r}, with {len(self.spectrum)} directions, is not the spectrum of the "
            f"product {name!r}, which has shape {list(self.shape)}"
        )


def _is_same(a: Value, b: Value) -> bool:
    """Each branch may have computed, or padded, its own copy."""
    return a.is_view_of(b) or (a.dtype == b.dtype and a.tensor.equal(b.tensor))
