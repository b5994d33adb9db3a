"""Describes a tensor as an affine map of an earlier one, however it was sliced or permuted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bconv.nn.reading.filters import Filters, NearMissError, alike

CONV_AXIS, DENSE_AXIS = -3, -1


@dataclass(frozen=True)
class Layout:
    """A layout gives each element of a tensor its channel and its position in a layer's output.

    Both tensors have stride 0 along the axes that they do not vary on, so they are mostly tiny.
    """

    channel: Tensor
    position: Tensor
    grid: tuple[int, ...]  # the output's shape without the channels
    axis: int  # of the output's channels

    @staticmethod
    def of(shape: Sequence[int], axis: int, device: torch.device) -> "Layout":
        """The layout of the output itself."""
        grid = list(shape)
        channel = torch.arange(grid.pop(axis), device=device).view(-1, *[1] * (-axis - 1))
        position = torch.arange(math.prod(grid), device=device).view(grid).unsqueeze(axis)
        return Layout(channel.expand(shape), position.expand(shape), tuple(grid), axis)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Layout":
        return replace(self, channel=move(self.channel), position=move(self.position))

    def channels(self) -> Tensor | None:
        """The channels that it holds, if it is laid out as a layer's output with just those."""
        shape = self.channel.shape
        if len(shape) != len(self.grid) + 1:
            return None
        plain = Layout.of(shape, self.axis, self.channel.device)
        if plain.grid != self.grid or not _equal(plain.position, self.position):
            return None
        channels = self.channel.movedim(self.axis, -1)[(0,) * len(self.grid)]
        return channels if _equal(self.channel.movedim(self.axis, -1), channels) else None

    def arrange(self, output: Tensor) -> Tensor:
        """The tensor, from the layer's output."""
        channels = self.channels()
        if channels is not None and channels.tolist() == list(range(output.shape[self.axis])):
            return output
        rows = output.movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
        return rows[_compact(self.position), _compact(self.channel)].expand(self.channel.shape)


@dataclass(frozen=True)
class Affine:
    """An affine map: a layer's filters, and where a tensor holds each value of their output."""

    filters: Filters
    layout: Layout

    @staticmethod
    def identity(x: Tensor, axis: int) -> "Affine":
        filters = Filters.of(x.new_ones(x.shape[axis], 1), groups=x.shape[axis])
        return Affine(filters, Layout.of(x.shape, axis, x.device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Affine":
        return Affine(self.filters, self.layout.moved(move))

    def scaled(self, scale: Tensor | float, shift: Tensor | float) -> "Affine":
        """`scale * self + shift`."""
        bias, layout = self.filters.bias, self.layout
        terms = [torch.as_tensor(t, dtype=bias.dtype, device=bias.device) for t in (scale, shift)]
        shape = torch.broadcast_tensors(layout.channel, *terms)[0].shape
        tables = []
        for term in terms:
            channel, values = torch.broadcast_tensors(_compact(layout.channel), _compact(term))
            table = torch.ones_like(bias).index_put_((channel,), values)
            if not torch.equal(table[channel], values):
                raise NearMissError("a factor is scaled or shifted differently at each position")
            tables.append(table)
        return Affine(self.filters.scaled(*tables), layout.moved(lambda t: t.expand(shape)))

    def plus(self, other: "Affine") -> "Affine":
        a, b, layout = paired(self, other)
        return Affine(replace(a, weight=a.weight + b.weight, bias=a.bias + b.bias), layout)

    def after(self, inner: "Affine") -> "Affine":
        """This layer's output, as a map of what `inner` reads."""
        channels = inner.layout.channels()
        if channels is None or inner.layout.axis != self.layout.axis:
            raise NearMissError("a factor applies two layers in a row, and reshapes between them")
        return Affine(self.filters.after(inner.filters.take(channels)), self.layout)


def paired(a: Affine, b: Affine) -> tuple[Filters, Filters, Layout]:
    """New filters, with a channel for each pair of channels that an elementwise operation joins."""
    if a.layout.grid != b.layout.grid or not _equal(a.layout.position, b.layout.position):
        raise NearMissError("it joins values from different positions")
    counts = len(a.filters.bias), len(b.filters.bias)
    pairs = _compact(a.layout.channel) * counts[1] + _compact(b.layout.channel)
    distinct, channel = pairs.unique(return_inverse=True)
    if len(distinct) > max(counts):
        raise NearMissError("it is an outer product, which joins each channel with several others")
    # The channels stand in the order in which the model's tensor first holds them.
    places = torch.arange(channel.numel(), device=channel.device)
    firsts = distinct.scatter_reduce(0, channel.flatten(), places, "amin", include_self=False)
    order = firsts.argsort()
    whole, position, _ = torch.broadcast_tensors(
        order.argsort()[channel], a.layout.position, b.layout.position
    )
    u, v = a.filters.take(distinct[order] // counts[1]), b.filters.take(distinct[order] % counts[1])
    return *alike(u, v), replace(a.layout, channel=whole, position=position)


def _compact(tensor: Tensor) -> Tensor:
    """Undoes `expand`."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _equal(a: Tensor, b: Tensor) -> bool:
    return bool((_compact(a) == _compact(b)).all())
