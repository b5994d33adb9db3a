"""Checks that a call of an `nn.Conv2d` or `nn.Linear` does what its weights say, and no more."""

from typing import Any

import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.reading.affine import CONV_AXIS, DENSE_AXIS, Affine, paired
from bconv.nn.reading.filters import NearMissError
from bconv.nn.reading.state import left_as_found
from bconv.nn.reading.values import Source
from bconv.nn.reading.watching import watching


def is_plain(layer: nn.Conv2d | nn.Linear) -> bool:
    """Subclasses, hooks and replaced methods are often harmless, so one call is watched."""
    kind: Any = nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Linear
    replaced = any(callable(value) for value in vars(layer).values())
    if type(layer) is kind and not (replaced or internals.has_forward_hooks(layer)):
        return True
    with torch.inference_mode(False), torch.no_grad(), internals.no_autocast():
        with left_as_found(layer):
            twin = _twin(layer)
        if twin.weight.is_meta:
            return True
        x = _sample_input(twin)
        try:
            said = _read(twin, x)
            with left_as_found(layer):
                a, b, layout = paired(said, _read(layer, x))
        except NearMissError:
            return False
    same_shape = layout.channel.shape == said.layout.channel.shape
    return same_shape and torch.equal(a.weight, b.weight) and torch.equal(a.bias, b.bias)


def _twin(layer: nn.Conv2d | nn.Linear) -> nn.Conv2d | nn.Linear:
    """torch's own layer, with the weights that this one shows."""
    twin: nn.Conv2d | nn.Linear
    if isinstance(layer, nn.Conv2d):
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        settings = {name: getattr(layer, name) for name in names}
        twin = nn.Conv2d(layer.in_channels, layer.out_channels, **settings, device="meta")
    else:
        twin = nn.Linear(layer.in_features, layer.out_features, device="meta")
    for name in ("weight", "bias"):
        tensor = getattr(layer, name)
        setattr(twin, name, None if tensor is None else nn.Parameter(tensor.clone()))
    return twin


def _sample_input(layer: nn.Conv2d | nn.Linear) -> Tensor:
    shape = [2, layer.weight.shape[1] * getattr(layer, "groups", 1)]
    if isinstance(layer, nn.Conv2d):
        padding = (0, 0) if isinstance(layer.padding, str) else layer.padding
        geometry = zip(layer.kernel_size, layer.dilation, layer.stride, padding, strict=True)
        shape += [size * dilation + stride + pad for size, dilation, stride, pad in geometry]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(layer.weight)


def _read(layer: nn.Conv2d | nn.Linear, x: Tensor) -> Affine:
    x, axis = x.clone(), CONV_AXIS if isinstance(layer, nn.Conv2d) else DENSE_AXIS
    with watching(layer, lambda product: None) as watcher:
        source = Source(watcher.value(x).number, axis)
        output = layer(x)
        forms = watcher.value(output).forms if isinstance(output, Tensor) else {}
    if source not in forms:
        raise NearMissError("its output is not an affine map of its input")
    return forms[source].affine()
