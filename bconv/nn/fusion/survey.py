"""Decides which replacement methods each module gets, and says why other layers get none."""

import collections
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from bconv.nn.fusion.layers import geometry_of, window_of
from bconv.nn.fusion.methods import REPLACED, is_replaced

_OTHER_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
# These compute otherwise when they are watched.
_UNWATCHABLE = (nn.MultiheadAttention, nn.TransformerEncoder, torch.jit.ScriptModule)


class Finding(NamedTuple):
    """A line of `fuse`'s listing, with the method that speeds the module up, or None."""

    method: str | None
    remark: str


def findings(module: nn.Module) -> Iterator[Finding]:
    if isinstance(module, torch.jit.ScriptModule):
        if not any(module.children()):
            yield Finding(None, "TorchScript runs no Python")
        return
    if isinstance(module, nn.Conv2d):
        yield _convolution(module)
    elif isinstance(module, nn.MaxPool2d):
        yield _pool(module)
    elif isinstance(module, nn.Linear):
        yield Finding(None, "dense layers are as fast there")
    elif isinstance(module, _OTHER_CONVOLUTIONS):
        yield Finding(None, "the kernels are for Conv2d only")
    yield from _products(module)


def may_have_old_keys(module: nn.Module) -> bool:
    layers = [m for m in _called_layers(module) if isinstance(m, (nn.Conv2d, nn.Linear))]
    return len(layers) > 1 and _has_own_code(module) and not is_replaced(module, "load")


def _convolution(conv: nn.Conv2d) -> Finding:
    name = REPLACED["convolve"]
    if is_replaced(conv, "convolve") or getattr(type(conv), name) is not getattr(nn.Conv2d, name):
        return Finding(None, f"{name} is their own")
    if "forward" in vars(conv) or type(conv).forward is not nn.Conv2d.forward:
        return Finding("convolve", "convolutions with their own forward, where it calls torch's")
    kind = (
        "" if conv.groups == 1 else " depthwise" if conv.groups == conv.in_channels else " grouped"
    )
    return Finding("convolve", "{}×{}{} convolutions".format(*conv.kernel_size, kind))


def _pool(pool: nn.MaxPool2d) -> Finding:
    if is_replaced(pool, "pool") or type(pool).forward is not nn.MaxPool2d.forward:
        return Finding(None, "forward is their own")
    window = window_of(pool)
    if isinstance(window, str):
        return Finding(None, window)
    return Finding("pool", f"{window[0]}×{window[0]} max-pools")


def _products(module: nn.Module) -> Iterator[Finding]:
    convs = [m for m in (module, *_called_layers(module)) if isinstance(m, nn.Conv2d)]
    if not convs or not _has_own_code(module) or is_replaced(module, "call"):
        return
    shapes = collections.Counter(map(_shape, convs))
    remarks = {
        "products of two equal convolutions, if any, in": max(shapes.values()) > 1,
        "products of two halves, if any, in": any(
            map(_may_split, (module, *_called_layers(module)))
        ),
    }
    for remark in filter(remarks.get, remarks):
        if any(isinstance(m, _UNWATCHABLE) for m in module.modules()):
            yield Finding(None, "products beside attention or TorchScript are not fused, in")
            return
        yield Finding("call", remark)


def _shape(conv: nn.Conv2d) -> str:
    """A key for equal convolutions. It avoids the weight, which could run a parametrisation."""
    return repr((conv.in_channels, conv.out_channels, conv.kernel_size, geometry_of(conv)))


def _may_split(module: nn.Module) -> bool:
    forward: Any = getattr(module, "forward", None)  # a scripted container has none
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and not {"chunk", "split"}.isdisjoint(code.co_names)


def _has_own_code(module: nn.Module) -> bool:
    """Whether its `forward` is the user's. A class with its own pickling, as fx's graphs have, does
    not count, since it would trip over a method on the instance."""
    kind = type(module)
    is_torchs = (getattr(kind.forward, "__module__", None) or "").startswith("torch.nn.")
    return ("forward" in vars(module) or not is_torchs) and kind.__reduce__ is object.__reduce__


def _called_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and those of the containers among them."""
    for child in module.children():
        yield child
        if isinstance(child, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            yield from _called_layers(child)
