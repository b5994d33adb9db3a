"""Splits the difference that an input makes to a metric over every layer's values."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bconv.circuits.backward import describe, paired, walk_back
from bconv.circuits.checks import check_batch, check_model, unknown_name
from bconv.circuits.filters import FEWER_FILTERS, ProductFilters
from bconv.circuits.ownership import Ownership
from bconv.circuits.tape import Tape, check_memory
from bconv.circuits.values import Buffer, Multipliers, Value, difference
from bconv.display import Displayed
from bconv.internals import tree_flatten, tree_unflatten
from bconv.spectra import Spectrum
from bconv.spectra.memory import check_fits

# An operation counts as inexact if it loses this many roundings of the shares that cross it.
ROUNDINGS = 100


def attribute(
    model: nn.Module, x: Tensor, baseline: Tensor | float, metric: Callable[[Any], Tensor]
) -> "Attribution":
    """Splits `metric(model(x)) - metric(model(baseline))` over the values of every layer.

    The split is exact for bilinear and gated layers, products, linear layers, pools, norms,
    attention and pointwise activations; `unexplained` is what other operations lose. It costs two
    forward passes and one backward pass.

    Args:
        model: a module in evaluation mode.
        x: a batch [N, ...] of floats, of uint8 frames or of token ids.
        baseline: a batch of the same shape, or one sample or one number for all.
        metric: maps the model's outputs to [N], such as the difference of two logits.

    Returns:
        An :class:`~bconv.circuits.Attribution`, with the shares of the input and of each layer.

    Example:
        >>> model = nn.Sequential(bconv.FCBilinear(4, 8), nn.Linear(8, 2)).eval()
        >>> found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 1] - y[:, 0])
        >>> found.layers["0"].shape
        torch.Size([5, 8])
        >>> torch.allclose(found.layers["0"].sum(1), found.total, atol=1e-5)
        True
    """
    check_model(model)
    check_batch("x", x)
    baseline = _like(x, baseline)
    if not callable(metric):
        raise TypeError(f"metric must be a function of the outputs; got {type(metric).__name__}")
    # Two runs, the multipliers, and the shares.
    check_memory(model, x, for_backward=True, copies=3)

    def run(tape: Tape, inputs: Tensor) -> Value:
        return tape.value(tape.run(model, inputs, lambda y: _checked(metric(y), len(x))))

    now = Tape(for_backward=True)
    end = run(now, x)
    before = Tape(for_backward=True, earlier=now)
    start = run(before, baseline)
    with torch.inference_mode(False), torch.no_grad():
        return Attribution(model, now, before, end, start)


class Attribution(Displayed):
    """Each value's share of a difference in a model's output, as `attribute` found it.

    A share is a value's difference times its multiplier. Shares are computed when they are read,
    from the two runs that this object holds. A module's second call is named "name#2". Products are
    named as by `find_bilinear`: "block" for a `BConv2D`, and `"block.a*b"` for the product of two
    layers' outputs.

    Attributes:
        x: the input.
        baseline: the other input, in x's shape.
        total: [N], the metric on x less that on the baseline.
        input: shaped as x, each entry's share.
        layers: by module name, shaped as that module's output. Where every path from x to the
            metric crosses a layer, its shares add up to `total`.
        products: by name, the shares of each product apart from any skip path around it.
        multipliers: by the same names, the metric's change for each unit of the product's change.
        unexplained: [N], the part of `total` that `input` lacks. It is rounding, unless
            `unexplained_by` names an operation.

    Example:
        >>> model = nn.Sequential(bconv.FCBilinear(4, 8), bconv.FCBilinear(8, 3)).eval()
        >>> found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 0])
        >>> list(found.products), found.products["0"].shape
        (['0', '1'], torch.Size([5, 8]))
    """

    def __init__(self, model: nn.Module, now: Tape, before: Tape, end: Value, start: Value) -> None:
        self._ownership = Ownership(model, now.input.tensor)
        self._now, self._before, self._pairs, self._end = now, before, paired(now, before), end
        self.total = end.tensor - start.tensor
        named = [now.input, *(product.total for product in now.products.values())]
        named += [leaf for leaf in tree_flatten(now.layers)[0] if isinstance(leaf, Value)]
        self._multipliers = self._seeded(end, torch.ones_like(self.total))
        self._propagate(self._pairs, self._multipliers, {value.buffer for value in named})
        self.input = self._share(now.input, before.input)
        self.unexplained = self.total - self.input.reshape(len(self.total), -1).sum(1)

    @property
    def x(self) -> Tensor:
        return self._now.input.tensor.clone()

    @property
    def baseline(self) -> Tensor:
        return self._before.input.tensor.clone()

    @property
    def layers(self) -> Mapping[str, Any]:
        return _LazyMapping("layer", self._now.layers, self._layer_shares)

    @property
    def products(self) -> Mapping[str, Tensor]:
        return _LazyMapping("product", self._now.products, self._product_shares)

    @property
    def multipliers(self) -> Mapping[str, Tensor]:
        products = self._now.products
        return _LazyMapping(
            "product", products, lambda n: self._multiplier(products[n].total).clone()
        )

    @torch.no_grad()
    def filters(self, name: str, spectrum: Spectrum, by_place: bool = False) -> Tensor:
        """Each eigenfilter's share: λ·(a² − a′²) times its direction's multiplier.

        A whole spectrum's shares add up to the product's, if its directions span the multipliers,
        as the channels always do.

        Args:
            name: a key of `products`.
            spectrum: `decompose` of that product's layer, or a part of that.
            by_place: give each place's share, not their sum.

        Returns:
            [N, m, r], or with `by_place` a convolution's [N, m, r, H, W].

        Example:
            >>> model = nn.Sequential(bconv.FCBilinear(4, 8), bconv.FCBilinear(8, 3)).eval()
            >>> found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 0])
            >>> shares = found.filters("0", bconv.decompose(model[0]))
            >>> torch.allclose(shares.sum(2), found.products["0"], atol=1e-5)
            True
        """
        filters = self._filters(name, spectrum)
        shape = filters.term_shape[:3] + (filters.places if by_place else ())
        check_fits("the shares", shape, self.total, FEWER_FILTERS)
        multipliers = filters.multipliers(self._multiplier(filters.product.total))
        shares = multipliers.new_empty(shape)
        for rows in filters.chunks(shape[0]):
            terms = self._terms(name, filters, rows) * multipliers[rows, :, None]
            shares[rows] = terms.view(shares[rows].shape) if by_place else terms.sum(3)
        return shares

    @torch.no_grad()
    def edges(self, name: str, spectrum: Spectrum, later: str, later_spectrum: Spectrum) -> Tensor:
        """The share that goes through one filter of a product, and then one of a later product.

        It counts every path between the two.

        Args:
            name: a key of `products`.
            spectrum: that product's filters, [m, r].
            later: the key of a product that is computed after it.
            later_spectrum: its filters, [m′, r′]. Each costs a backward pass over the layers in
                between, so choose a few.

        Returns:
            [N, m, r, m′, r′].

        Example:
            >>> model = nn.Sequential(bconv.FCBilinear(4, 8), bconv.FCBilinear(8, 3)).eval()
            >>> found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 0])
            >>> first, second = bconv.decompose(model[0]), bconv.decompose(model[1])
            >>> found.edges("0", first, "1", second[0].top(1)).shape
            torch.Size([5, 8, 2, 1, 1])
        """
        first, second = self._filters(name, spectrum), self._filters(later, later_spectrum)
        if second.product.position <= first.product.position:
            raise ValueError(f"later must name a product computed after {name!r}; got {later!r}")
        shape = first.term_shape[:3] + second.term_shape[1:3]
        for what, size in (("the edges", shape), ("the filters' terms", first.term_shape)):
            check_fits(what, size, self.total, FEWER_FILTERS)
        terms = torch.cat([self._terms(name, first, rows) for rows in first.chunks(shape[0])])
        edges, target = terms.new_zeros(shape), first.product.total
        weights = second.multipliers(self._multiplier(second.product.total))
        for j, i in itertools.product(*map(range, shape[3:])):
            alone, own = second.spectrum[j].take([i]), weights[:, j, None, None]
            arrived = self._through(later, second, alone, own, target, first.product.position)
            edges[..., j, i] = torch.einsum("nmrp,nmp->nmr", terms, first.multipliers(arrived))
        return edges

    @torch.no_grad()
    def input_through(self, name: str, spectrum: Spectrum, where: Tensor | None = None) -> Tensor:
        """The part of `input` that goes through some eigenfilters. It takes one backward pass.

        Args:
            name: a key of `products`.
            spectrum: that product's filters, [m, r].
            where: a mask [m, r] that chooses among them. None is all.

        Returns:
            A tensor of x's shape.

        Example:
            >>> model = nn.Sequential(bconv.FCBilinear(4, 8), bconv.FCBilinear(8, 3)).eval()
            >>> found = bconv.attribute(model, torch.randn(5, 4), 0.0, lambda y: y[:, 0])
            >>> found.input_through("1", bconv.decompose(model[1]).top(1)).shape
            torch.Size([5, 4])
        """
        filters, x = self._filters(name, spectrum), self._now.input
        check_fits("the filters' terms", filters.term_shape, self.total, FEWER_FILTERS)
        weights = filters.multipliers(self._multiplier(filters.product.total))[:, :, None]
        if where is not None:
            shape = filters.term_shape[1:3]
            if getattr(where, "dtype", None) != torch.bool or where.shape != shape:
                raise ValueError(f"where must be a tensor of torch.bool, of shape {list(shape)}")
            weights = weights * where.to(weights.device)[..., None]
        arrived = self._through(name, filters, filters.spectrum, weights, x, 0)
        return difference(x.tensor, self._before.input.tensor, arrived.dtype).mul_(arrived)

    @functools.cached_property
    @torch.no_grad()
    def unexplained_by(self) -> dict[str, float]:
        """Maps each operation that loses shares, such as "sort in head", to the batch's total loss.

        It takes another backward pass.
        """
        lost: dict[str, float] = defaultdict(float)
        seeds = self._seeded(self._end, torch.ones_like(self.total))
        for (now, before), given, found in walk_back(self._pairs, seeds, ()):
            sides = [(1, *side) for side in zip(given, now.outputs, before.outputs, strict=True)]
            sides += [(-1, found[i], now.leaves[i], before.leaves[i]) for i in found]
            loss = rounding = 0.0
            for sign, multiplier, value, other in (side for side in sides if side[1] is not None):
                ends = value.tensor.double(), other.tensor.double()
                loss += sign * float((multiplier * (ends[0] - ends[1])).nansum())
                sizes = (multiplier * (ends[0].abs() + ends[1].abs())).nan_to_num(0, 0, 0)
                rounding += torch.finfo(multiplier.dtype).eps * float(sizes.norm())
            if abs(loss) > ROUNDINGS * rounding:
                lost[describe(now)] += loss
        return dict(lost)

    def __repr__(self) -> str:
        return (
            f"Attribution(samples={len(self.total)}, layers={len(self.layers)}, "
            f"products={len(self.products)}, mean |total|={self.total.abs().mean():.3g}, "
            f"mean |unexplained|={self.unexplained.abs().mean():.3g})"
        )

    def _seeded(self, value: Value, multiplier: Tensor) -> Multipliers:
        multipliers = Multipliers(self.total.dtype)
        multipliers.add(value, multiplier.reshape(value.shape))
        return multipliers

    @staticmethod
    def _propagate(pairs: Any, multipliers: Multipliers, wanted: set[Buffer]) -> None:
        for _ in walk_back(pairs, multipliers, wanted):
            pass

    def _multiplier(self, value: Value, multipliers: Multipliers | None = None) -> Tensor:
        found = (multipliers or self._multipliers).get(value)
        return self.total.new_zeros(()).expand(value.shape) if found is None else found

    def _share(self, value: Value, other: Value) -> Tensor:
        if (multiplier := self._multipliers.get(value)) is None:
            return self.total.new_zeros(value.shape)
        return difference(value.tensor, other.tensor, multiplier.dtype).mul_(multiplier)

    def _layer_shares(self, name: str) -> Any:
        leaves, structure = tree_flatten(self._now.layers[name])
        pairs = zip(leaves, tree_flatten(self._before.layers[name])[0], strict=True)
        shares = [self._share(*pair) if isinstance(pair[0], Value) else None for pair in pairs]
        return tree_unflatten(shares, structure)

    def _filters(self, name: str, spectrum: Spectrum) -> ProductFilters:
        if name not in self._now.products:
            raise KeyError(unknown_name("product", name, self._now.products))
        filters = ProductFilters(name, self._now.products[name], spectrum)
        self._ownership.check(name, filters)
        return filters

    def _product_shares(self, name: str) -> Tensor:
        now, before = self._now.products[name], self._before.products[name]
        return (now.tensor - before.tensor).mul_(self._multiplier(now.total))

    def _inputs(self, name: str, filters: ProductFilters) -> tuple[Tensor, Tensor]:
        return filters.input(filters.product), filters.input(self._before.products[name])

    def _terms(self, name: str, filters: ProductFilters, rows: slice) -> Tensor:
        x, baseline = self._inputs(name, filters)
        return filters.terms(x[rows]) - filters.terms(baseline[rows])

    def _through(
        self,
        name: str,
        filters: ProductFilters,
        part: Spectrum,
        weights: Tensor,
        target: Value,
        stop: int,
    ) -> Tensor:
        """The multipliers that a part of the filters, with `weights` as theirs, gives `target`."""
        with torch.inference_mode(False), torch.enable_grad():
            # A term is quadratic, so its gradient at the midpoint is exact.
            middle = torch.lerp(*self._inputs(name, filters), 0.5).requires_grad_()
            terms = filters.terms(middle, part)
            (seed,) = torch.autograd.grad(terms, middle, weights.expand_as(terms))
        multipliers = self._seeded(filters.source, seed)
        self._propagate(self._pairs[stop : filters.product.position], multipliers, {target.buffer})
        return self._multiplier(target, multipliers)


class _LazyMapping(Mapping[str, Any]):
    """A mapping that computes a value each time that it is read."""

    def __init__(self, kind: str, names: Mapping[str, Any], compute: Callable[[str], Any]) -> None:
        self.kind, self.names, self.compute = kind, names, compute

    def __getitem__(self, name: str) -> Any:
        if name not in self.names:
            raise KeyError(unknown_name(self.kind, name, self.names))
        return self.compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<shares by {self.kind}: {', '.join(map(repr, self.names))}>"


def _like(x: Tensor, baseline: Any) -> Tensor:
    if isinstance(baseline, int | float):
        if not (x.is_floating_point() or _holds(x.dtype, baseline)):
            raise ValueError(
                f"baseline must be a number that {x.dtype} holds, as x is of that type; got "
                f"{baseline}. Pass x.float() for any other"
            )
        baseline = torch.full((), baseline, dtype=x.dtype, device=x.device)
    if not isinstance(baseline, Tensor):
        raise TypeError(f"baseline must be a tensor or a number; got {type(baseline).__name__}")
    if baseline.shape not in (x.shape, x.shape[1:], (1, *x.shape[1:]), ()):
        raise ValueError(
            f"baseline must have x's shape, {list(x.shape)}, or that of one sample, "
            f"{list(x.shape[1:])}; got {list(baseline.shape)}"
        )
    if (baseline.dtype, baseline.device) != (x.dtype, x.device):
        raise TypeError(
            f"baseline must be {x.dtype} on {x.device}, as x is; "
            f"got {baseline.dtype} on {baseline.device}"
        )
    return baseline.expand_as(x)


def _holds(dtype: torch.dtype, number: float) -> bool:
    return torch.tensor(number, dtype=torch.float64).to(dtype).item() == number


def _checked(result: Any, count: int) -> Tensor:
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        got = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"metric must return a tensor of floats, of shape [{count}]; got {got}")
    if result.shape != (count,):
        raise ValueError(
            f"metric must return one number for each sample, of shape [{count}]; "
            f"got {list(result.shape)}"
        )
    return result
