"""Tracks which layer each value last came from.

That names a product as `find_bilinear` does, and finds the input that its eigenfilters read.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from bconv.circuits.steps import CONV, Product, Step
from bconv.circuits.values import Buffer, Value
from bconv.nn.reading.names import SUMS, layer_name, product_name

LAYERS = frozenset([CONV, "bconv::conv_pool_stem", "convolution", "mm", "addmm", "bmm"])
# With one argument that varies, these keep a factor linear in its layer's input.
AFFINE = frozenset(["add", "sub", "rsub", "mul", "div", "neg", "clone", "_to_copy"])
MOST_SOURCES = 4


@dataclass(frozen=True)
class Origin:
    """The last layer on a value's way, and what that layer read."""

    layer: str
    sources: tuple[Value, ...]  # the layer's input, then what that was computed from
    piece: Any  # equal for u and sigmoid(u), whose product is only an activation
    is_affine: bool = True


class Origins:
    """The origins of all values of one run, from which it recognises and names products."""

    def __init__(self, model: nn.Module) -> None:
        self._origins: dict[Buffer, Origin] = {}
        self._squares: set[Buffer] = set()
        self._summed: dict[Buffer, Buffer] = {}  # for a function of a square's sum, that square
        self._unpadded: dict[Buffer, Value] = {}
        self._owners: dict[Any, list[str]] = {}
        for name, module in model.named_modules():
            for parameter in module.parameters(recurse=False):
                self._owners.setdefault(parameter.untyped_storage(), []).append(name)

    def follow(self, step: Step, varying: list[Value]) -> None:
        """Notes where the step's outputs come from."""
        origins = [origin for value in varying if (origin := self._of(value))]
        if step.name in LAYERS and len(varying) == 1:
            x = varying[0]
            unpadded = [self._unpadded[x.buffer]] if x.buffer in self._unpadded else []
            sources = (x, *unpadded, *(origins[0].sources if origins else ()))
            origin = Origin(self._layer(step), sources[:MOST_SOURCES], step)
        elif origins:
            is_affine = step.name in AFFINE or "batch_norm" in step.name
            is_affine &= origins[0].is_affine and len(varying) == 1
            piece = origins[0].piece if len({each.piece for each in origins}) == 1 else step
            origin = replace(origins[0], piece=piece, is_affine=is_affine)
        else:
            origin = None
        square = None
        if len(varying) == 1 and step.name not in LAYERS:
            is_sum = step.name in SUMS and varying[0].buffer in self._squares
            square = varying[0].buffer if is_sum else self._summed.get(varying[0].buffer)
        for output in step.outputs:
            if square:
                self._summed[output.buffer] = square
            if origin:
                self._origins[output.buffer] = origin
            if "_pad" in step.name or step.name == "copy":  # circular padding is a few copies
                self._unpadded[output.buffer] = self._unpadded.get(varying[0].buffer, varying[0])

    def product(
        self, step: Step, varying: list[Value], position: int
    ) -> tuple[str, Product] | None:
        """The name and the record of the product that this step computes, if it is one."""
        if step.name == CONV and step.leaves[2] is not None:
            origin, residual = self._origins[step.outputs[0].buffer], step.arguments()[0][9]
            sources = (origin.sources, origin.sources)
            skip = varying[0] if residual else None
            return origin.layer, Product(step.outputs[0], skip, sources, position)
        is_power = step.name == "pow" and len(varying) == 1 and step.leaves[1] == 2
        factors = varying * 2 if is_power else varying if step.name == "mul" else []
        if len(factors) != 2 or not all(each.dtype.is_floating_point for each in factors):
            return None
        u, v = origins = [self._of(factor) for factor in factors]
        if u and v and u.piece == v.piece and not (u.is_affine and v.is_affine):
            return None
        is_square = factors[0].is_view_of(factors[1]) and factors[0].strides == factors[1].strides
        if is_square:
            self._squares.add(step.outputs[0].buffer)
        if not (u or v) and (is_square or any(each.buffer in self._summed for each in factors)):
            return None
        layers = [origin.layer for origin in origins if origin]
        name = product_name(layers or [step.module], is_square)
        sources = (u.sources, v.sources) if u and v else ((), ())
        for factor, other in zip(factors, origins[::-1], strict=True):
            if other and other.sources[0].is_view_of(factor):  # x·layer(x)
                name, sources = other.layer, (other.sources, other.sources)
        return name, Product(step.outputs[0], None, sources, position)

    def square_within_norm(self, step: Step, varying: list[Value]) -> Buffer | None:
        """The square of u, if the step scales u by a function of its sum, as RMSNorm does."""
        if step.name not in ("mul", "div") or len(varying) != 2:
            return None
        for value, other in (varying, varying[::-1]):
            u, scale = self._of(value), self._of(other)
            if u and scale and u.is_affine and u.piece == scale.piece:
                return self._summed.get(other.buffer)
        return None

    def share(self, buffer: Buffer, like: Buffer) -> None:
        if like in self._origins:
            self._origins[buffer] = self._origins[like]

    def _of(self, value: Value) -> Origin | None:
        origin = self._origins.get(value.buffer)
        if origin is None or value.size >= value.capacity:
            return origin
        return replace(origin, piece=(origin.piece, value.offset, value.size))

    def _layer(self, step: Step) -> str:
        held = [leaf.buffer.storage for leaf in step.leaves if isinstance(leaf, Value)]
        owners = [name for storage in held for name in self._owners.get(storage, [])]
        return layer_name(step.module, owners)
