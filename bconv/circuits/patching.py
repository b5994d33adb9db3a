"""Runs a model with some of its values taken from another run, or from a mean."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bconv.circuits.checks import check_batch, check_model, unknown_name
from bconv.circuits.filters import FEWER_FILTERS, ProductFilters
from bconv.circuits.ownership import Ownership
from bconv.circuits.steps import Product
from bconv.circuits.tape import Tape, check_memory
from bconv.internals import tree_flatten, tree_unflatten
from bconv.nn.reading.names import unnumbered
from bconv.spectra import Spectrum
from bconv.spectra.memory import check_fits

# Samples that a mean takes at a time.
MEAN_BATCH = 256


@dataclass(frozen=True, eq=False)
class Part:
    """Some values of a model, for `patch` to replace.

    Args:
        name: a key of `Attribution.layers`, for that module's output. With `product` or `filters`
            it is a key of `Attribution.products`.
        product: the product alone, which leaves a skip path as it is.
        filters: these eigenfilters of the product alone, as a part of its `Spectrum`.
        where: a mask that broadcasts to the values: [H, W] for a region, [C, 1, 1] for channels,
            [N, 1, H, W] for a region in each sample. For filters the values are [N, m, r, H, W], or
            [N, m, r] in a dense layer.

    Example:
        >>> model = nn.Sequential(bconv.BConv2D(3, 8, 3, padding=1)).eval()
        >>> source, x = torch.randn(2, 1, 3, 6, 6)
        >>> left = (torch.arange(6) < 3).expand(6, 6)
        >>> part = bconv.Part("0", filters=bconv.decompose(model[0]).top(1), where=left)
        >>> change = bconv.patch(model, source, part)(x) - model(x)
        >>> (change.abs().amax((0, 1, 2)) > 1e-4).tolist()
        [True, True, True, False, False, False]
    """

    name: str
    _: KW_ONLY
    product: bool = False
    filters: Spectrum | None = None
    where: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a module's name; got {type(self.name).__name__}")
        if self.where is not None and getattr(self.where, "dtype", None) != torch.bool:
            got = getattr(self.where, "dtype", type(self.where).__name__)
            raise TypeError(f"where must be a tensor of torch.bool; got {got}")

    @property
    def kind(self) -> str:
        """What `name` names: a "layer" or a "product"."""
        return "product" if self.product or self.filters is not None else "layer"


def patch(model: nn.Module, source: Tensor, *parts: Part | str, mean: bool = False) -> nn.Module:
    """A module that runs `model`, with the `parts` set to the values that they have on `source`.

    Args:
        model: a module in evaluation mode. It is shared, and computes as before when it is called
            itself.
        source: a batch [N, ...]. Sample n of the module's input gets the values of sample n; a
            single sample serves a batch of any size.
        parts: each is a :class:`~bconv.Part`, or a layer's name for its whole output.
        mean: give every sample the mean over `source`, place by place: mean ablation.

    Returns:
        A module with the model's input and outputs. It computes no gradients.

    Example:
        >>> model = nn.Sequential(bconv.FCBilinear(4, 8), nn.Linear(8, 2)).eval()
        >>> clean, corrupted = torch.randn(2, 5, 4)
        >>> restored = bconv.patch(model, clean, "0")
        >>> torch.allclose(restored(corrupted), model(clean), atol=1e-5)
        True
    """
    check_model(model)
    check_batch("source", source)
    for part in parts:
        if not isinstance(part, Part | str):
            raise TypeError(f"each part must be a Part or a name; got {type(part).__name__}")
    chosen = [Part(part) if isinstance(part, str) else part for part in parts]
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for part in chosen:
        if part.kind == "layer" and unnumbered(part.name) not in modules:
            raise KeyError(unknown_name("layer", part.name, modules[1:]))
    check_memory(model, source[:MEAN_BATCH] if mean else source, for_backward=False, copies=1)
    values = _means(model, source, chosen) if mean else _read(model, source, chosen)
    return _Patched(model, chosen, values, (1 if mean else len(source), *source.shape[1:]))


class _Patched(nn.Module):
    """The module that `patch` returns."""

    def __init__(
        self, model: nn.Module, parts: list[Part], values: list[Any], shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.model, self.parts, self.values, self.shape = model, parts, values, shape
        self.training = model.training

    def forward(self, x: Tensor) -> Any:
        check_model(self.model)
        check_batch("x", x)
        count, *sample = self.shape
        if list(x.shape[1:]) != sample or count not in (1, len(x)):
            shape = ", ".join(map(str, ["N" if count == 1 else count, *sample]))
            raise ValueError(f"x must have shape [{shape}], as source has; got {list(x.shape)}")

        def write(index: int, part: Part, site: Any) -> Any:
            return _write(part, site, self.values[index])

        return _PartVisitor(self.parts, write).visit(self.model, x)


class _PartVisitor(Tape):
    """Calls `action(index, part, site)` at each part. A site is an output or a `Product`."""

    def __init__(self, parts: Sequence[Part], action: Callable[[int, Part, Any], Any]) -> None:
        super().__init__(for_backward=False)
        self.parts, self.action = parts, action

    def visit(self, model: nn.Module, x: Tensor) -> Any:
        outputs = self.run(model, x)
        for part in self.parts:
            if part.name not in (names := self.layers if part.kind == "layer" else self.products):
                raise KeyError(unknown_name(part.kind, part.name, names))
        return outputs

    def on_output(self, name: str, output: Any) -> Any:
        for index, part in enumerate(self.parts):
            if (part.kind, part.name) == ("layer", name):
                output = self.action(index, part, output)
        return output

    def on_product(self, name: str, product: Product) -> None:
        for index, part in enumerate(self.parts):
            if (part.kind, part.name) == ("product", name):
                with self.unrecorded():
                    self.action(index, part, product)


def _read(model: nn.Module, source: Tensor, parts: list[Part]) -> list[list[Tensor]]:
    """Each part's tensors."""
    values: list[list[Tensor]] = [[] for _ in parts]

    def read(index: int, part: Part, site: Any) -> Any:
        values[index] = [tensor.clone() for tensor in _tensors(part, site)]
        if not values[index]:
            raise TypeError(
                f"{part.name!r} must return a tensor of floats, or a tuple, list or dict with one; "
                f"got {getattr(site, 'dtype', type(site).__name__)}. Patch a layer within it"
            )
        for tensor in values[index]:
            _mask(part, tensor, any_count=True)
        return site

    visit, ownership = _PartVisitor(parts, read), Ownership(model, source)
    visit.visit(model, source)
    for part in parts:
        if part.filters is not None:
            ownership.check(
                part.name, ProductFilters(part.name, visit.products[part.name], part.filters)
            )
    return values


def _means(model: nn.Module, source: Tensor, parts: list[Part]) -> list[list[Tensor]]:
    def share(part: Part, count: int, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (count,):
            raise ValueError(
                f"a mean needs the {count} samples on the first axis of {part.name!r}; "
                f"it has shape {list(tensor.shape)}"
            )
        return tensor.sum(0, keepdim=True, dtype=torch.float64) / len(source)

    def add(total: Any, more: Any) -> Any:
        return [
            [a + b for a, b in zip(*each, strict=True)] for each in zip(total, more, strict=True)
        ]

    def shares(batch: Tensor) -> list[list[Tensor]]:
        pairs = zip(parts, _read(model, batch, parts), strict=True)
        return [[share(part, len(batch), tensor) for tensor in each] for part, each in pairs]

    return functools.reduce(add, map(shares, source.split(MEAN_BATCH)))


def _tensors(part: Part, site: Any) -> list[Tensor]:
    if part.kind == "layer":
        return [leaf for leaf in tree_flatten(site)[0] if _is_patchable(leaf)]
    return [site.tensor if part.filters is None else _terms(part, site)[1]]


def _terms(part: Part, product: Product) -> tuple[ProductFilters, Tensor]:
    filters = ProductFilters(part.name, product, part.filters)
    shape, x = filters.term_shape[:3] + filters.places, filters.input(product)
    check_fits("the filters' terms", shape, x, FEWER_FILTERS)
    return filters, filters.terms(x).view(shape)


def _write(part: Part, site: Any, values: list[Tensor]) -> Any:
    if part.kind == "layer":
        (leaves, structure), news = tree_flatten(site), iter(values)
        leaves = [
            _mixed(part, leaf, next(news)) if _is_patchable(leaf) else leaf for leaf in leaves
        ]
        return tree_unflatten(leaves, structure)
    if part.filters is None:
        product = _mixed(part, site.tensor, values[0])
        site.total.tensor.copy_(product if site.skip is None else product + site.skip.tensor)
    else:
        filters, terms = _terms(part, site)
        sums = (_mixed(part, terms, values[0]) - terms).sum(2)
        site.total.tensor.add_(filters.change(sums.reshape(*sums.shape[:2], -1)))
    return site


def _mixed(part: Part, own: Tensor, new: Tensor) -> Tensor:
    if not _broadcasts(new.shape, own.shape):
        raise ValueError(
            f"{part.name!r} has shape {list(own.shape)} on x, and {list(new.shape)} on source; "
            "pass a source with as many samples as x"
        )
    # `where` keeps the result among what varies with the input, and the copy keeps its layout.
    return torch.empty_like(own).copy_(torch.where(_mask(part, own), new.to(own), own))


def _mask(part: Part, values: Tensor, any_count: bool = False) -> Tensor:
    """With `any_count`, the mask may be meant for another number of samples."""
    if part.where is None:
        return torch.ones((), dtype=torch.bool, device=values.device)
    shape = part.where.shape
    if not _broadcasts(
        shape[1:] if any_count and len(shape) == values.dim() else shape, values.shape
    ):
        raise ValueError(
            f"where must broadcast to the values of {part.name!r}, of shape {list(values.shape)}; "
            f"got {list(shape)}"
        )
    return part.where.to(values.device)


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    axes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in axes)


def _is_patchable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()
