"""Holds an affine map's weights as a convolution's. A dense layer is a 1×1 convolution."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class NearMissError(Exception):
    """Says why no bilinear layer computes a product."""


class Axis(NamedTuple):
    """A convolution's geometry along the rows, or along the columns."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1)

    @property
    def is_same(self) -> bool:
        """Whether it is padded as by `padding="same"`."""
        half = self.span // 2
        return (self.stride, self.before, self.after) == (1, half, self.span - half)

    def covering(self, other: "Axis") -> "Axis":
        """The fewest evenly spaced taps that include those of both."""
        if self.stride != other.stride:
            raise NearMissError(f"the layers have strides {self.stride} and {other.stride}")
        gaps = [axis.dilation for axis in (self, other) if axis.size > 1]
        dilation = math.gcd(self.before - other.before, *gaps) or self.dilation
        before = max(self.before, other.before)
        last = max(axis.span - axis.before for axis in (self, other))
        after = self.after + last - (self.span - self.before)
        return Axis((before + last) // dilation + 1, self.stride, dilation, before, after)

    def taps_in(self, wider: "Axis") -> slice:
        start = (wider.before - self.before) // wider.dilation
        step = max(1, self.dilation // wider.dilation)
        return slice(start, start + step * (self.size - 1) + 1, step)


def padding_option(axes: tuple[Axis, ...]) -> tuple[int, ...] | str | None:
    """The `padding` argument that pads so, if there is one."""
    if all(axis.before == axis.after for axis in axes):
        return tuple(axis.before for axis in axes)
    return "same" if all(axis.is_same for axis in axes) else None


@dataclass(frozen=True)
class Filters:
    """A convolution's weights. Channel c applies `weight[c]` to the inputs from `first[c]` on."""

    weight: Tensor  # [C_out, width, K_h, K_w]
    bias: Tensor
    first: Tensor
    inputs: int
    axes: tuple[Axis, ...] = (Axis(), Axis())
    padding_mode: str = "zeros"

    @staticmethod
    def of(
        weight: Tensor,
        bias: Tensor | None = None,
        groups: int = 1,
        axes: tuple[Axis, ...] = (Axis(), Axis()),
        padding_mode: str = "zeros",
    ) -> "Filters":
        """From `conv2d`'s or `linear`'s arguments. Half precisions are widened."""
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        weight = weight[:, :, None, None] if weight.dim() == 2 else weight
        outputs, width = weight.shape[:2]
        bias = weight.new_zeros(outputs) if bias is None else bias.to(weight).expand(outputs)
        first = _first_inputs(weight, groups, width)
        return Filters(weight, bias, first, groups * width, axes, padding_mode)

    @property
    def groups(self) -> int:
        """The most groups that the channels fall into, in the order in which they stand."""
        outputs, width = self.weight.shape[:2]
        most = math.gcd(outputs, self.inputs)
        for groups in (n for n in range(min(most, self.inputs // width), 1, -1) if most % n == 0):
            size = self.inputs // groups
            offsets = self.first - _first_inputs(self.weight, groups, size)
            if bool(((offsets >= 0) & (offsets + width <= size)).all()):
                return groups
        return 1

    @property
    def is_pointwise(self) -> bool:
        return all(axis._replace(dilation=1) == Axis() for axis in self.axes)

    @property
    def is_padded(self) -> bool:
        return any(axis.before or axis.after for axis in self.axes)

    def take(self, channels: Tensor) -> "Filters":
        weight = self.weight.index_select(0, channels)
        return replace(self, weight=weight, bias=self.bias[channels], first=self.first[channels])

    def scaled(self, scale: Tensor, shift: Tensor) -> "Filters":
        unscaled = bool((scale == 1).all())
        weight = self.weight if unscaled else self.weight * scale[:, None, None, None]
        return replace(self, weight=weight, bias=self.bias * scale + shift)

    def widened(self, groups: int, axes: tuple[Axis, ...]) -> "Filters":
        """The same map with fewer groups or more taps, and zeros where it has no weights."""
        (outputs, width, *_), size = self.weight.shape, self.inputs // groups
        if (size, axes) == (width, self.axes):
            return self
        first, device = _first_inputs(self.weight, groups, size), self.weight.device
        weight = self.weight.new_zeros(outputs, size, *(axis.size for axis in axes))
        rows, columns = (own.taps_in(axis) for own, axis in zip(self.axes, axes, strict=True))
        channels = (self.first - first)[:, None] + torch.arange(width, device=device)
        taps = weight[:, :, rows, columns]
        taps[torch.arange(outputs, device=device)[:, None], channels] = self.weight
        return replace(self, weight=weight, first=first, axes=axes)

    def after(self, inner: "Filters") -> "Filters":
        """The map that applies `inner`, and then these filters."""
        if not (self.is_pointwise or inner.is_pointwise):
            raise NearMissError("a factor applies two convolutions in a row, and neither is 1×1")
        if self.is_padded and self.padding_mode == "zeros" and bool(inner.bias.any()):
            raise NearMissError(
                "a factor pads between two layers, so the first one's bias is missing at the border"
            )
        outer, first = (f.widened(1, f.axes).weight for f in (self, inner))
        weight = torch.einsum("omhw,mihw->oihw", outer, first)
        window = inner if self.is_pointwise else self
        bias = self.bias + outer.sum((2, 3)) @ inner.bias
        return Filters.of(weight, bias, 1, window.axes, window.padding_mode)


def alike(a: Filters, b: Filters) -> tuple[Filters, Filters]:
    """Two maps with as many outputs, brought to the same groups, taps and padding."""
    modes = {f.padding_mode for f in (a, b) if f.is_padded} or {"zeros"}
    if len(modes) > 1:
        raise NearMissError(f"the layers pad with {a.padding_mode} and {b.padding_mode}")
    (mode,), groups = modes, math.gcd(a.groups, b.groups)
    axes = tuple(map(Axis.covering, a.axes, b.axes))
    a, b = (replace(f.widened(groups, axes), padding_mode=mode) for f in (a, b))
    return a, b


def _first_inputs(weight: Tensor, groups: int, size: int) -> Tensor:
    return torch.arange(len(weight), device=weight.device) // (len(weight) // groups) * size
