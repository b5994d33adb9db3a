"""Has a model compute something else in place of products that were found in it."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.reading.affine import Layout
from bconv.nn.reading.checkpoints import Checkpoints, split_product_error
from bconv.nn.reading.filters import NearMissError
from bconv.nn.reading.product import Product, Site
from bconv.nn.reading.values import Value
from bconv.nn.reading.watching import watching

Replacement = Callable[[Tensor], Tensor]

# A site moves by less than this when its model is cast to bfloat16.
SITE_TOLERANCE = 2e-2


@contextlib.contextmanager
def replacing(
    model: nn.Module,
    layers: Mapping[str, Replacement],
    sites: Mapping[str, Site],
    near_misses: Collection[str],
) -> Iterator[None]:
    """Implements `BilinearLayers.replace`.

    An edit that is passed over would look like one without an effect, so that is an error.
    """
    products = {sites[name].product for name in layers}
    modules = {path for name in layers for path in sites[name].modules}
    called: set[str] = set()
    replaced: set[str] = set()

    def on_product(product: Product) -> Tensor | None:
        if not products & {product.name, *([] if product.forms else product.layers)}:
            return None
        try:
            form, u, v, layout = product.read()
            name = Site.of(product.name, form, u, v).nearest_in(sites, SITE_TOLERANCE)
            if name is None:
                raise NearMissError("its weights have changed; call find_bilinear again")
        except NearMissError as why:
            if product.name in near_misses:
                return None
            raise RuntimeError(f"cannot replace {product.name!r}, since now {why}") from None
        if name not in layers:
            return None
        if product.result.requires_grad and not form.has_grad:
            raise split_product_error(name)
        replaced.add(name)
        checkpoints.note(name, product.scopes)
        with internals.TorchsOwnOperations.suspended():
            return _in_place_of(product.result, name, layers[name](form.x), layout, len(u.bias))

    def on_escape(values: list[Value]) -> None:
        makers = {path for value in values for f in value.forms.values() for path in f.modules}
        if cut := [name for name in layers if makers and makers <= sites[name].modules]:
            raise split_product_error(cut[0])

    watch = functools.partial(watching, model, on_product, modules, on_escape)
    checkpoints = Checkpoints(watch)
    with contextlib.ExitStack() as stack:
        for path in modules:
            note = functools.partial(lambda path, *_: called.add(path), path)
            stack.enter_context(model.get_submodule(path).register_forward_pre_hook(note))
        with watch():
            yield
    for name in layers:
        # The inputs may not have led to some, as with a mixture's experts.
        if name not in replaced and (not replaced or sites[name].modules <= called):
            raise RuntimeError(
                f"{name!r} was not replaced, since the model never computed it in this block. "
                "Call the very model that find_bilinear was given, or find its products again"
            )


def check_replacement(name: str, found: nn.Module, layer: Any) -> None:
    if not callable(layer):
        raise TypeError(
            f"layers[{name!r}] must be a module or a function, such as an edit of {found}; got "
            f"{type(layer).__name__}"
        )
    if getattr(layer, "residual", False):
        raise ValueError(
            f"layers[{name!r}] has residual=True, but it replaces the product alone, and the model "
            "adds its own residual. Edit the layer that find_bilinear returned"
        )


def _in_place_of(product: Tensor, name: str, output: Any, layout: Layout, channels: int) -> Tensor:
    shape = list(layout.grid)
    shape.insert(len(shape) + 1 + layout.axis, channels)
    if not isinstance(output, Tensor) or list(output.shape) != shape:
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"layers[{name!r}] must return a tensor of shape {shape}; got {got}")
    # A copy with the product's dtype and strides, since the model may view it or write to it.
    return torch.empty_like(product).copy_(layout.arrange(output))
