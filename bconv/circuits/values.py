"""Identifies a recorded run's tensors, and stores their multipliers, by the memory they occupy.

A multiplier is to a difference what a gradient is to an infinitesimal. A buffer's multipliers are
laid out as its values are, so a view needs no rule: it is the same view of both.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bconv.ops.buffers import recycled


@dataclass(eq=False)
class Buffer:
    """A storage's contents between two writes."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    varies: bool  # with the model's input


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor as it was at one moment of the run."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor, buffer: Buffer) -> "Value":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Value(buffer, tensor.dtype, *layout)

    @property
    def tensor(self) -> Tensor:
        storage = self.buffer.storage
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    @property
    def is_followed(self) -> bool:
        """Whether it has multipliers. Complex numbers and reinterpreted bits have none."""
        return self.buffer.varies and self.dtype == self.buffer.dtype and not self.dtype.is_complex

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def capacity(self) -> int:
        return self.buffer.storage.nbytes() // self.dtype.itemsize

    @property
    def overlaps(self) -> bool:
        """Whether two entries may share an address, as after `expand` or `unfold`."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def is_view_of(self, other: "Value") -> bool:
        """Whether both hold the same entries, in whatever shape."""
        return (self.buffer, self.offset, self.size) == (other.buffer, other.offset, other.size)

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def within(self, buffer: Buffer) -> "Value":
        return replace(self, buffer=buffer)


class Multipliers:
    """The multipliers of a run, as one flat tensor for each buffer.

    They are never written to, so they can be shared.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` serves the buffers that hold integers or booleans."""
        self.dtype = dtype
        self.flat: dict[Buffer, Tensor] = {}

    def get(self, value: Value) -> Tensor | None:
        flat = self.flat.get(value.buffer) if value.is_followed else None
        return None if flat is None else value.view(flat)

    def add(self, value: Value, multiplier: Tensor) -> None:
        dtype = value.dtype if value.dtype.is_floating_point else self.dtype
        if is_index(value.dtype):  # half precision cannot tell neighbouring tokens apart
            dtype = torch.promote_types(dtype, torch.float32)
        self.add_flat(value.buffer, _laid_out(value, multiplier.to(dtype)))

    def add_flat(self, buffer: Buffer, flat: Tensor) -> None:
        self.flat[buffer] = self.flat[buffer] + flat if buffer in self.flat else flat


def is_index(dtype: torch.dtype) -> bool:
    return dtype in (torch.int32, torch.int64)


def difference(now: Tensor, before: Tensor, dtype: torch.dtype) -> Tensor:
    """now − before. Integers and booleans are taken in `dtype`."""
    if not now.is_floating_point():
        now, before = now.to(dtype), before.to(dtype)
    return torch.sub(now, before, out=recycled(torch.empty_like(now)))


def _laid_out(value: Value, multiplier: Tensor) -> Tensor:
    layout = list(zip(value.shape, value.strides, strict=True))
    if expanded := [axis for axis, (size, stride) in enumerate(layout) if size > 1 and not stride]:
        multiplier = multiplier.sum(expanded, keepdim=True)
        value = replace(value, shape=tuple(multiplier.shape))
    if value.overlaps:
        addresses = value.view(torch.arange(value.capacity, device=multiplier.device))
        flat = multiplier.new_zeros(value.capacity)
        return flat.index_add_(0, addresses.flatten(), multiplier.flatten())
    fills = multiplier.numel() == value.capacity
    axes = zip(value.shape, value.strides, multiplier.stride(), strict=True)
    if fills and all(size == 1 or ours == theirs for size, ours, theirs in axes):
        return multiplier.as_strided([value.capacity], [1])
    flat = multiplier.new_empty(value.capacity) if fills else multiplier.new_zeros(value.capacity)
    value.view(flat).copy_(multiplier)
    return flat
