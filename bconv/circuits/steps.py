"""Defines the records of a run: its operations, and its products."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from bconv.circuits.values import Buffer, Value
from bconv.internals import tree_unflatten

CONV, POOL = "bconv::gated_conv2d", "bconv::max_pool2d"


@dataclass(eq=False)
class Step:
    """One operation on something that varies with the input."""

    op: Any  # None computes nothing, and only passes on the multipliers of `inherited`
    module: str
    leaves: list[Any] = field(default_factory=list)  # the arguments, with Values for tensors
    structure: Any = None  # how they nest, as (args, kwargs)
    outputs: list[Value] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # the leaves that it writes to
    # Values whose buffers continue older ones: the rest of their memory is as it was.
    inherited: list[tuple[Value, Buffer]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "alias" if self.op is None else name_of(self.op)

    @property
    def inputs(self) -> dict[int, Value]:
        """The leaves that get multipliers."""
        leaves = enumerate(self.leaves)
        return {i: leaf for i, leaf in leaves if isinstance(leaf, Value) and leaf.is_followed}

    def arguments(self, changed: Mapping[int, Tensor] | None = None) -> tuple[Any, dict[str, Any]]:
        leaves = [leaf.tensor if isinstance(leaf, Value) else leaf for leaf in self.leaves]
        for i, tensor in (changed or {}).items():
            leaves[i] = tensor
        return tree_unflatten(leaves, self.structure)

    def run(self, changed: Mapping[int, Tensor]) -> list[Tensor]:
        """The outputs with some leaves changed. Nothing that was recorded is written to."""
        copies = {i: changed.get(i, self.leaves[i].tensor).clone() for i in self.written}
        args, kwargs = self.arguments({**changed, **copies})
        op = self.op
        if kwargs.pop("out", None) is not None:  # such a call has no derivative
            op = op.overloadpacket
        return tensors_in(op(*args, **kwargs))


@dataclass(frozen=True)
class Product:
    """A product of two things that vary. A fused layer leaves only its sum with a skip path."""

    total: Value
    skip: Value | None
    sources: tuple[tuple[Value, ...], ...]  # for each factor, its layers' inputs, the nearest first
    position: int  # how many steps had run once it was computed

    @property
    def tensor(self) -> Tensor:
        return self.total.tensor if self.skip is None else self.total.tensor - self.skip.tensor


def name_of(op: Any) -> str:
    """Without the overload, and the same for an operation and its in-place form."""
    name = op.name().removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def tensors_in(result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple | list) else [result]
    return [each for each in results if isinstance(each, Tensor)]
