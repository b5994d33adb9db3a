"""Reads modules as affine maps, and composes them. A dense map is a 1×1 convolution."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv import internals
from bconv.nn.reading.plain import is_plain
from bconv.nn.reading.state import left_as_found
from bconv.ops.checks import pair
from bconv.spectra.patches import Patches, check_finite

Maps = nn.Module | Tensor | Sequence[nn.Module | Tensor]

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# These take any number of channels, so no run can confirm what they do to the model's.
_ANY_WIDTH = (nn.Sequential, nn.Identity, nn.Flatten, nn.AvgPool2d, *_DROPOUTS)
_KINDS = "Conv2d, Linear, BatchNorm and AvgPool2d modules, and matrices [out, in]"


class Affine(NamedTuple):
    """An affine map, as a convolution's weights and geometry."""

    weight: Tensor  # [C_out, C_in / groups, K_h, K_w], in float64
    bias: Tensor | None
    patches: Patches
    groups: int = 1

    @staticmethod
    def of(weight: Tensor, bias: Tensor | None, groups: int = 1, **geometry: Any) -> "Affine":
        weight = (weight[:, :, None, None] if weight.dim() == 2 else weight).double()
        shape = (weight.shape[1] * groups, *weight.shape[2:])
        patches = Patches(shape, bias is not None, **geometry)
        return Affine(weight, None if bias is None else bias.double(), patches, groups)

    def undilated(self) -> "Affine":
        """The same map, with zeros between its taps."""
        down, across = self.patches.dilation
        weight = self.weight.new_zeros(*self.weight.shape[:2], *self.patches.extent)
        weight[:, :, ::down, ::across] = self.weight
        return self._replace(weight=weight, patches=self.patches.undilated())

    def then(self, second: "Affine") -> "Affine":
        """Both as one map, at the places that `Patches.then` keeps. `second` has one group."""
        first, second = self.undilated(), second.undilated()
        weight = F.conv_transpose2d(
            second.weight, first.weight, stride=first.patches.stride, groups=first.groups
        )
        bias = second.bias
        if first.bias is not None:
            bias = second.weight.sum((2, 3)) @ first.bias + (0 if bias is None else bias)
        patches = first.patches.then(second.patches)
        return Affine(weight, bias, replace(patches, biased=bias is not None))


def as_affine_maps(name: str, maps: Maps | None, is_conv: bool) -> list[Affine]:
    """The maps, in the order in which they run, beside a convolution or a dense layer."""
    found = []
    for each in _flattened(name, maps):
        if isinstance(each, Tensor) and each.dim() == 2 and not each.is_complex():
            found.append(Affine.of(each, None))
        elif isinstance(each, _NORMS + _DROPOUTS) and each.training:
            raise ValueError(
                f"{name} holds a {type(each).__name__} in training mode, which is no fixed map; "
                "call eval() on the model"
            )
        elif isinstance(each, (nn.Identity, *_DROPOUTS)) or (
            isinstance(each, nn.Flatten) and not (is_conv or found) and name == "before"
        ):
            continue
        elif isinstance(each, nn.Module):
            with left_as_found(each):
                found.append(_checked(name, each, is_conv))
        else:
            raise _not_affine(name, each)
        for tensor in (found[-1].weight, found[-1].bias):
            if tensor is not None:
                check_finite(name, tensor)
    return found


def _flattened(name: str, maps: object) -> Iterator[object]:
    if isinstance(maps, _ANY_WIDTH):
        forward = getattr(maps.forward, "__func__", None)
        is_torchs = any(forward is kind.forward for kind in _ANY_WIDTH)
        if not is_torchs or internals.has_forward_hooks(maps):
            raise ValueError(
                f"{name} holds a module ({type(maps).__name__}) with a hook or a forward of its "
                "own, which could compute anything; pass a plain one, or a Sequential as a list"
            )
    if isinstance(maps, list | tuple | nn.ModuleList | nn.Sequential):
        for each in maps:
            yield from _flattened(name, each)
    elif maps is not None:
        yield maps


def _not_affine(name: str, value: object) -> TypeError:
    got = type(value).__name__
    if isinstance(value, Tensor):
        got = f"a tensor of shape {list(value.shape)}"
    elif isinstance(value, nn.AvgPool2d):
        got += " with ceil_mode or count_include_pad=False, whose windows differ at the edges"
    elif isinstance(value, _NORMS):
        got += " without running statistics"
    return TypeError(
        f"{name} must hold affine maps: {_KINDS}; got {got}. An activation or a max-pool, as in "
        "an agent's Stem, cannot be folded in: for pictures, decompose without it and pass the "
        "spectrum to bconv.visualise_filters. Leave out a mean over all places, and pass a head "
        "that reads a flattened map as directions [m, C_out, H, W]"
    )


def _checked(name: str, module: Any, is_conv: bool) -> Affine:
    """The module's map, if one run confirms it. A subclass or a hook may compute another."""
    kind = type(module).__name__
    is_spatial = isinstance(module, nn.Conv2d | nn.AvgPool2d | nn.BatchNorm2d)
    if (affine := _read(module)) is None:
        raise _not_affine(name, module)
    if is_spatial and not is_conv:
        raise TypeError(f"beside a dense layer, {name} must hold dense maps; got {kind}")
    sides = [2 * side + 3 for side in affine.patches.extent] if is_spatial else [1, 1]
    like = next((t for t in module.state_dict().values() if t.is_floating_point()), torch.ones(()))
    x = like.new_empty(2, affine.patches.shape[0], *sides)
    x.normal_(generator=torch.Generator(x.device).manual_seed(0))
    actual = module(x.clone() if is_spatial else x.flatten(1).clone()).detach().double().flatten()
    # Read again, since pruning and the older weight norm set their weights when they run.
    affine = _read(module) or affine
    if not torch.allclose(affine.weight, (_read(module) or affine).weight, 0, 0, equal_nan=True):
        raise ValueError(
            f"{name} holds a {kind} whose weights change at each call, as a spectral norm's do in "
            "training mode; call eval() on the model"
        )
    with torch.no_grad():
        padded = affine.patches.padded(x.double())
        geometry = (affine.patches.stride, 0, affine.patches.dilation, affine.groups)
        expected = F.conv2d(padded, affine.weight, affine.bias, *geometry).flatten()
    # Loose, since the module may run in TF32 or in half precision.
    limit = max(3e-3, 4 * torch.finfo(x.dtype).eps) * expected.norm()
    differs = actual.shape != expected.shape or (actual - expected).norm() > limit
    # One input can miss a clamp, say.
    if differs or (isinstance(module, nn.Conv2d | nn.Linear) and not is_plain(module)):
        raise ValueError(
            f"{name} holds a {kind} whose output is not the affine map of its weights and "
            "settings, so it cannot be folded in; pass a plain module with the weights that it uses"
        )
    return affine


def _read(module: object) -> Affine | None:
    """The module's map, or None. An average pool is read for one channel; `chained` widens it."""
    if isinstance(module, nn.Linear):
        return Affine.of(module.weight, module.bias)
    if isinstance(module, nn.Conv2d):
        names = ("stride", "padding", "dilation", "padding_mode")
        geometry = {name: getattr(module, name) for name in names}
        return Affine.of(module.weight, module.bias, module.groups, **geometry)
    if isinstance(module, nn.AvgPool2d):
        kernel = pair("kernel_size", module.kernel_size, 1)
        weight = torch.ones(1, 1, *kernel, dtype=torch.float64)
        stride, padding = pair("stride", module.stride, 1), pair("padding", module.padding, 0)
        if module.ceil_mode or (any(padding) and not module.count_include_pad):
            return None
        divisor = module.divisor_override or weight.numel()
        return _Pool(*Affine.of(weight / divisor, None, stride=stride, padding=padding))
    if isinstance(module, _NORMS) and module.running_var is not None:
        assert module.running_mean is not None
        scale = (module.running_var.double() + module.eps).rsqrt()
        scale = scale if module.weight is None else scale * module.weight
        shift = (0 if module.bias is None else module.bias) - scale * module.running_mean
        return Affine.of(scale[:, None], shift, len(scale))
    return None


class _Pool(Affine):
    """An average pool, which takes any number of channels."""


def chained(name: str, maps: Sequence[Affine], channels: int, backwards: bool) -> list[Affine]:
    """The maps, checked to follow on `channels`, or if `backwards` to end in as many."""
    result = []
    for each in reversed(maps) if backwards else maps:
        if isinstance(each, _Pool):
            patches = replace(each.patches, shape=(channels, *each.patches.shape[1:]))
            each = Affine(each.weight.expand(channels, -1, -1, -1), None, patches, channels)
        near, far = (each.patches.shape[0], len(each.weight))[:: -1 if backwards else 1]
        if near != channels:
            verb = "gives" if backwards else "takes"
            raise ValueError(f"{name} holds a map that {verb} {near} channels, not {channels}")
        result.append(each)
        channels = far
    return result[::-1] if backwards else result
