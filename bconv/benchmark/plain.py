"""The ways to run a model: on bconv, or rewritten in plain PyTorch with the same weights."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.nn import BConv2D, FCBilinear, MaxPool, Stem


@dataclass(frozen=True)
class Implementation:
    """One form of a model: bconv's, or plain PyTorch's with these optimisations."""

    name: str
    plain: bool = True
    channels_last: bool = False
    stacked: bool = False
    compiled: bool = False
    # One of the Triton backend's candidates, in place of the fastest.
    candidate: str = ""

    def model(self, original: nn.Module) -> nn.Module:
        """A copy with the same weights."""
        model = copy.deepcopy(original)
        if not self.plain:
            return model
        model = _rewritten(model, self.stacked)
        if self.channels_last:
            model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cast(nn.Module, torch.compile(model, dynamic=False)) if self.compiled else model

    def original_order(self, original: nn.Module) -> Tensor:
        """The indices that put `model`'s flattened parameters in the original's order."""
        numbered = copy.deepcopy(original).to("cpu", torch.float64)
        count = sum(parameter.numel() for parameter in numbered.parameters())
        numbers = torch.arange(count, dtype=torch.float64, device="cpu")
        nn.utils.vector_to_parameters(numbers, numbered.parameters())
        model = _rewritten(numbered, self.stacked) if self.plain else numbered
        return torch.cat([numbers[:0], *(p.flatten() for p in model.parameters())]).argsort()

    def input(self, x: Tensor) -> Tensor:
        is_map = x.dim() == 4 and x.is_floating_point()
        layout = torch.channels_last if self.channels_last and is_map else torch.contiguous_format
        return x.clone(memory_format=layout)


BCONV = Implementation("bconv", plain=False, channels_last=True)
BCONV_NCHW = Implementation("bconv NCHW", plain=False)
NAIVE = Implementation("naive")
PLAIN = (
    NAIVE,
    Implementation("channels-last", channels_last=True),
    Implementation("stacked", stacked=True),
    Implementation("stacked channels-last", channels_last=True, stacked=True),
    Implementation("compiled", channels_last=True, compiled=True),
    Implementation("compiled stacked", channels_last=True, stacked=True, compiled=True),
)


def candidate(name: str) -> Implementation:
    return Implementation(f"bconv {name}", plain=False, channels_last=True, candidate=name)


class PlainBilinear(nn.Module):
    """A bilinear layer made of torch's own, whose weights a rollout casts once, as bconv's."""

    def __init__(self, layer: BConv2D | FCBilinear, stacked: bool) -> None:
        super().__init__()
        conv = layer if isinstance(layer, BConv2D) else None
        self.residual, self.groups = (conv.residual, conv.groups) if conv else (False, 1)
        self.channel_axis = 1 if conv else -1
        self.gate: Callable[[Tensor], Tensor] | None = (
            getattr(F, layer.gate) if layer.gate else None
        )
        weights: list[Any] = [layer.weight_u, layer.weight_v]
        biases: list[Any] = [layer.bias_u, layer.bias_v]
        if stacked:
            weights = [self._stacked(weights)]
            biases = [None if layer.bias_u is layer.bias_v is None else self._stacked(biases)]
        self.branches = nn.ModuleList(map(functools.partial(_affine, conv), weights, biases))

    def forward(self, x: Tensor) -> Tensor:
        outputs = [branch(x) for branch in self.branches]
        if len(outputs) == 2:
            y = self._product(*outputs)
        elif self.groups == 1:
            y = self._product(*outputs[0].chunk(2, self.channel_axis))
        else:
            y = self._product(*outputs[0].unflatten(1, (self.groups, 2, -1)).unbind(2)).flatten(
                1, 2
            )
        return x + y if self.residual else y

    def _product(self, u: Tensor, v: Tensor) -> Tensor:
        return (self.gate(u) if self.gate else u) * v

    def _stacked(self, pair: list[Tensor]) -> nn.Parameter:
        """Group by group, so that both branches read their own group's inputs."""
        by_group = [each.detach().unflatten(0, (self.groups, -1)) for each in pair]
        return nn.Parameter(torch.cat(by_group, 1).flatten(0, 1))


class PlainStem(nn.Module):
    def __init__(self, stem: Stem) -> None:
        super().__init__()
        channels, inputs, side, _ = stem.weight.shape
        self.conv = nn.Conv2d(inputs, channels, side, padding=side // 2, device="meta")
        self.conv.weight, self.conv.bias = stem.weight, stem.bias
        self.pool = nn.MaxPool2d(*stem.pool)

    def forward(self, frames: Tensor) -> Tensor:
        return self.pool(self.conv(frames.permute(0, 3, 1, 2).to(self.conv.weight.dtype) / 255))


def _affine(conv: BConv2D | None, weight: nn.Parameter, bias: Any) -> nn.Module:
    """A convolution with `conv`'s geometry, or a linear layer."""
    layer: nn.Conv2d | nn.Linear
    if conv:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        geometry = {name: getattr(conv, name) for name in names}
        layer = nn.Conv2d(conv.in_channels, len(weight), **geometry, device="meta")
    else:
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = weight, bias
    return layer


def _rewritten(module: nn.Module, stacked: bool) -> nn.Module:
    if isinstance(module, (BConv2D, FCBilinear)):
        return PlainBilinear(module, stacked)
    if isinstance(module, Stem):
        return PlainStem(module)
    if isinstance(module, MaxPool):
        return nn.MaxPool2d(*module.window)
    for name, child in module.named_children():
        setattr(module, name, _rewritten(child, stacked))
    return module
