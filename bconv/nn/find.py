"""Finds the bilinear products that a model computes, and puts edited layers in their place."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.conv import BConv2D
from bconv.nn.linear import FCBilinear
from bconv.nn.reading.affine import CONV_AXIS, Layout
from bconv.nn.reading.filters import Filters, NearMissError, padding_option
from bconv.nn.reading.names import numbered
from bconv.nn.reading.product import Product, Site
from bconv.nn.reading.replacing import Replacement, check_replacement, replacing
from bconv.nn.reading.state import copied_inputs, left_as_found
from bconv.nn.reading.values import AffineForm
from bconv.nn.reading.watching import watching

Layer = BConv2D | FCBilinear

# Two sites within this relative distance are one product, met twice.
REPEAT_TOLERANCE = 1e-6


def find_bilinear(model: Callable[..., Any], /, *inputs: Any, **options: Any) -> "BilinearLayers":
    """Finds each bilinear product that a model computes, and gives a layer for it.

    The model runs once, in the mode that it is in, and is left as it was found, as are the inputs
    and the random states. A product counts if both factors are affine maps of one tensor, by
    `conv2d` or `linear`. Biases, scales and evaluation-mode BatchNorm are folded in, and each layer
    is checked against the product that the model computed.

    Args:
        model: a module, or a method of one.
        inputs: the model's positional arguments. A small batch is enough.
        options: its keyword arguments.

    Returns:
        :class:`~bconv.nn.find.BilinearLayers`, which maps names to new `BConv2D` and `FCBilinear`
        layers, without residuals. It also has the `near_misses`, and can `replace` a product in the
        model. Print it for a summary.

    Example:
        >>> class Block(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.a, self.b = nn.Conv2d(3, 8, 3), nn.Conv2d(3, 8, 3)
        ...
        ...     def forward(self, x):
        ...         return self.a(x) * self.b(x)
        >>> found = bconv.find_bilinear(Block(), torch.randn(2, 3, 8, 8))
        >>> found
        'a*b': BConv2D(3, 8, kernel_size=(3, 3), bias=True)
        >>> bconv.decompose(found["a*b"]).eigenvalues.shape
        torch.Size([8, 2])
    """
    module = getattr(model, "__self__", model)
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "model must be a torch.nn.Module that runs in Python, or a method of one; got "
            f"{type(model).__name__}"
        )
    if not (inputs or options):
        raise TypeError("find_bilinear runs the model, so pass its inputs: find_bilinear(model, x)")
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("model has parameters on the meta device; load its weights first")
    found = BilinearLayers(module)
    with torch.inference_mode(False), torch.no_grad(), left_as_found(module):
        inputs, options = copied_inputs(module, (inputs, options))
        with watching(module, found._add) as watcher:
            # Known as inputs, they stay so if the model stores them.
            internals.tree_map_only(Tensor, watcher.value, (inputs, options))
            model(*inputs, **options)
    found._drop_norms(watcher.normalised)
    return found


class BilinearLayers(Mapping[str, Layer]):
    """A model's bilinear layers by name, in the order in which it ran them, from `find_bilinear`.

    A name is the path of the layers that make the factors, as in `"blocks.0.a*b"`, or of the one
    module that makes both. A second product of that name ends in "#2".

    Attributes:
        near_misses: maps the names of other products of layers' outputs to why they do not count.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), bconv.FCBilinear(8, 3))
        >>> found = bconv.find_bilinear(model, torch.randn(2, 4))
        >>> list(found), found.near_misses
        (['1'], {})
    """

    def __init__(self, model: nn.Module) -> None:
        self.near_misses = {
            path: "it is TorchScript, whose operations cannot be watched"
            for path, module in model.named_modules()
            if isinstance(module, torch.jit.ScriptModule)
            and not isinstance(model.get_submodule(path.rpartition(".")[0]), torch.jit.ScriptModule)
        }
        self._model = model
        self._layers: dict[str, Layer] = {}
        self._sites: dict[str, Site] = {}
        self._counts: Counter[str] = Counter()
        self._squares: dict[str, Counter[int]] = {}  # the pieces that each one squared

    def __getitem__(self, name: str) -> Layer:
        if name not in self._layers:
            why = f", since {self.near_misses[name]}" if name in self.near_misses else ""
            raise KeyError(f"{name!r} is no bilinear product{why}. Those found: {list(self)}")
        return self._layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        lines = [f"{name!r}: {layer}" for name, layer in self.items()] or ["no bilinear products"]
        misses = [f"{name!r} does not count: {why}" for name, why in self.near_misses.items()]
        return "\n".join(lines + misses)

    def replace(self, layers: Mapping[str, Replacement]) -> AbstractContextManager[None]:
        """A context in which the model computes `layers[name](x)` in place of each named product.

        The model may get any inputs, and gradients flow through the replacements.

        Args:
            layers: maps products' names to modules or functions. Each gets what the found layer
                reads, and must return a tensor with the shape of that layer's output.

        Raises:
            RuntimeError: within the block, if a product has changed since it was found or its
                gradients would be wrong; at its end, if nothing was replaced.

        Example:
            >>> model, x = nn.Sequential(bconv.FCBilinear(8, 3)), torch.randn(2, 8)
            >>> found = bconv.find_bilinear(model, x)
            >>> with found.replace({"0": bconv.keep_filters(found["0"], 0)}):
            ...     print(model(x).count_nonzero())
            tensor(0)
        """
        if not isinstance(layers, Mapping):
            raise TypeError(f"layers must be a dict from names to layers; got {layers!r}")
        for name, layer in layers.items():
            check_replacement(name, self[name], layer)
        return replacing(self._model, dict(layers), self._sites, self.near_misses)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _add(self, product: Product) -> None:
        name = product.name
        try:
            form, u, v, layout = product.read()
            site = Site.of(name, form, u, v)
            if (key := site.nearest_in(self._sites, REPEAT_TOLERANCE)) is None:
                layer = _layer(u, v, layout, form.dtypes[0])
                _check(layer, form, layout, product.result)
                key = numbered(name, self._counts)
                self._layers[key], self._sites[key] = layer, site
        except NearMissError as why:
            self.near_misses.setdefault(name, str(why))
            return
        if (squared := product.squared) and squared.origin:
            self._squares.setdefault(key, Counter())[squared.origin.piece] += 1

    def _drop_norms(self, normalised: Counter[int]) -> None:
        """Drops the squares within norms that are written out, which are no bilinear layers."""
        for key, pieces in self._squares.items():
            if pieces <= normalised:
                self._layers.pop(key, None)


def _layer(u: Filters, v: Filters, layout: Layout, dtype: torch.dtype) -> Layer:
    layer: Layer
    if layout.axis == CONV_AXIS:
        kernel_size, stride, dilation, before, after = zip(*u.axes, strict=True)
        if (padding := padding_option(u.axes)) is None:
            raise NearMissError(f"no BConv2D pads by {before} before and {after} after")
        groups = u.inputs // u.weight.shape[1]
        geometry = (kernel_size, stride, padding, dilation, groups)
        layer = BConv2D(u.inputs, len(u.bias), *geometry, False, u.padding_mode, "meta")
        weights = [u.weight, v.weight]
    else:
        layer = FCBilinear(u.inputs, len(u.bias), device="meta")
        weights = [f.widened(1, f.axes).weight.flatten(1) for f in (u, v)]
    biases = [u.bias, v.bias] if u.bias.any() or v.bias.any() else [None, None]
    layer.take_parameters(
        *(t if t is None else nn.Parameter(t.to(dtype).contiguous()) for t in weights + biases)
    )
    return layer


def _check(layer: Layer, form: AffineForm, layout: Layout, product: Tensor) -> None:
    if not product.isfinite().all():
        raise NearMissError("it is not finite on these inputs, so nothing can be checked")
    with torch.no_grad(), internals.no_autocast():
        output = layout.arrange(layer(form.x.to(layer.weight_u.dtype)))
    # Half the digits of the coarsest type on the way. A GPU may round float32 to TF32's ten bits.
    dtypes = {*form.dtypes, product.dtype}
    if not product.is_cpu and torch.float32 in dtypes:
        dtypes.add(torch.float16)
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
    unit = product.abs().max().clamp_min(torch.finfo(product.dtype).tiny)  # squares may overflow
    exact = torch.promote_types(product.dtype, torch.float32)
    error, size = (float((t.to(exact) / unit).norm()) for t in (output - product, product))
    if not error <= tolerance * size:
        raise NearMissError(
            f"it differs from what its layers' weights give, by {error / (size or 1):.2g} of its "
            "size. The model may change a factor unseen, as through .data or NumPy"
        )
