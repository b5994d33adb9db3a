"""Describes a multiplication in a watched run: its name, and its factors' filters if any."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bconv import internals
from bconv.nn.reading.affine import Layout, paired
from bconv.nn.reading.filters import Filters, NearMissError
from bconv.nn.reading.names import product_name
from bconv.nn.reading.values import AffineForm, Value, shared_forms


@dataclass(frozen=True)
class Product:
    """One multiplication, of which a factor comes from a layer."""

    factors: tuple[Value, Value]
    result: Tensor
    scopes: list[tuple[int, str]]  # the modules that are running, with their depths in the stack

    @property
    def forms(self) -> tuple[AffineForm, AffineForm] | None:
        return next(iter(shared_forms(*self.factors).values()), None)

    @property
    def layers(self) -> list[str]:
        """The names of the factors' last layers. A factor that is the other's input has none."""
        a, b = self.factors
        origins = [
            value.origin for value, other in ((a, b), (b, a)) if not value.is_source_of(other)
        ]
        return list(dict.fromkeys(origin.layer for origin in origins if origin))

    @property
    def name(self) -> str:
        return product_name(self.layers, self.squared is not None)

    @property
    def squared(self) -> Value | None:
        a, b = self.factors
        return a if a.number == b.number else None

    def read(self) -> tuple[AffineForm, Filters, Filters, Layout]:
        """What the factors read, their filters, and where the result holds the layer's output."""
        if self.forms is None:
            raise NearMissError(self._obstacles())
        u, v = self.forms
        with torch.no_grad(), internals.no_autocast():
            return u.joined(v, lambda a, _: a), *paired(u.affine(), v.affine())

    def _obstacles(self) -> str:
        reasons = [
            f"the {which} factor passes through {', then '.join(value.origin.obstacles)}"
            for which, value in zip(("first", "second"), self.factors, strict=True)
            if value.origin and value.origin.obstacles
        ]
        return "; ".join(reasons) or "the factors read different inputs"


@dataclass(frozen=True)
class Site:
    """A site identifies a bilinear product by its name and weights, also in a later run."""

    product: str
    geometry: tuple[object, ...]
    fingerprint: Tensor  # each channel's response to one fixed patch, and its bias
    modules: frozenset[str]

    @staticmethod
    def of(product: str, form: AffineForm, u: Filters, v: Filters) -> "Site":
        patch = torch.arange(u.weight[0].numel(), device=u.weight.device).cos()
        with torch.no_grad(), internals.no_autocast():
            parts = [t for f in (u, v) for t in (f.weight.flatten(1) @ patch.to(f.weight), f.bias)]
        geometry = (u.weight.shape, u.inputs, u.axes, u.padding_mode)
        return Site(product, geometry, torch.cat(parts).to("cpu", torch.complex128), form.modules)

    def nearest_in(self, sites: Mapping[str, "Site"], tolerance: float) -> str | None:
        """The name of the nearest, if it is within this relative distance."""
        distances = {
            name: float((site.fingerprint - self.fingerprint).norm())
            for name, site in sites.items()
            if (site.product, site.geometry) == (self.product, self.geometry)
        }
        least = min(distances.values(), default=math.inf)
        is_near = least <= tolerance * float(self.fingerprint.norm()) < math.inf
        return min(distances, key=distances.__getitem__) if is_near else None
