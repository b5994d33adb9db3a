"""Holds what is known of each tensor in a watched run, for as long as the tensor lives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv.nn.reading.affine import Affine
from bconv.nn.reading.calls import Call

# These bound the memory and the time, however deep a network without activations is.
MOST_SOURCES, MOST_STEPS = 3, 64


class Source(NamedTuple):
    """A layer's input, as its `Value.number` and its channel axis."""

    number: int
    axis: int


@dataclass(frozen=True)
class AffineForm:
    """A tensor as an affine map of x. Few enter a product, so the weights are worked out late."""

    x: Tensor
    affine: Callable[[], Affine]
    dtypes: tuple[torch.dtype, ...] = ()  # of the weights first, then of each step's result
    modules: frozenset[str] = frozenset()  # those that called its layers, or padded for them
    has_grad: bool = True  # whether its layers all ran with gradients on

    def then(self, step: Callable[[Affine], Affine], dtype: torch.dtype) -> "AffineForm":
        affine = self.affine
        return replace(self, affine=lambda: step(affine()), dtypes=(*self.dtypes, dtype))

    def joined(self, other: "AffineForm", join: Callable[[Affine, Affine], Affine]) -> "AffineForm":
        """Combines two forms. The result reads what `other` reads."""
        a, b = self.affine, other.affine
        dtypes, modules = self.dtypes + other.dtypes, self.modules | other.modules
        has_grad = self.has_grad and other.has_grad
        return AffineForm(other.x, lambda: join(a(), b()), dtypes, modules, has_grad)


AffineForms = dict[Source, AffineForm]  # the nearest source first


class Origin(NamedTuple):
    """The last layer on a tensor's way, for the names and the messages."""

    layer: str
    # Which part of the layer's output. It is equal for u and sigmoid(u), whose product is only an
    # activation.
    piece: int
    obstacles: tuple[str, ...] = ()  # what was not affine since

    def through(self, obstacle: str) -> "Origin":
        is_known = obstacle in self.obstacles or self.is_far
        return self if is_known else self._replace(obstacles=(*self.obstacles, obstacle))

    @property
    def is_far(self) -> bool:
        """Too far from the layer for a product to be a near miss."""
        return len(self.obstacles) > 3


@dataclass
class Value:
    """What is known of one tensor: the affine maps that give it, and its last layer."""

    number: int  # equal for the results of equal calls, such as norm(x) and norm(x)
    is_constant: bool = False  # it depends neither on the model's inputs nor on chance
    forms: AffineForms = field(default_factory=dict)
    origin: Origin | None = None
    padded: "Padded | None" = None
    version: int = 0

    def __post_init__(self) -> None:
        short = [item for item in self.forms.items() if len(item[1].dtypes) <= MOST_STEPS]
        self.forms = dict(short[:MOST_SOURCES])

    def is_source_of(self, other: "Value") -> bool:
        return any(source.number == self.number for source in other.forms)


class Padded(NamedTuple):
    """The arguments of the `pad` that made a tensor, for a convolution to take over."""

    x: Tensor
    value: Value
    amounts: tuple[tuple[int, int], ...]  # before and after the rows, then the columns
    mode: str
    module: str


@dataclass(frozen=True)
class Step:
    """A call, what was known of its arguments before it ran, and one of its results."""

    call: Call
    values: dict[int, Value]  # by the tensor's id
    result: Tensor
    index: int | None  # of the result, where the call returns several

    def value(self, argument: Any) -> Value:
        return self.values.get(id(argument)) or Value(0, is_constant=True)

    def are_constant(self, *arguments: Any) -> bool:
        return all(self.value(argument).is_constant for argument in arguments)

    def apply(self, x: Any, change: Callable[[Affine], Affine]) -> AffineForms:
        return {s: form.then(change, self.result.dtype) for s, form in self.value(x).forms.items()}

    def scale(self, x: Any, scale: Any, shift: Any = 0) -> AffineForms:
        return self.apply(x, lambda affine: affine.scaled(scale, shift))


def shared_forms(a: Value, b: Value) -> dict[Source, tuple[AffineForm, AffineForm]]:
    """For each source of both, the nearest first. One may itself be the other's source."""
    first, second = a.forms | _identities(a, b), b.forms | _identities(b, a)
    order = [*_identities(a, b), *_identities(b, a), *a.forms]
    return {source: (first[source], second[source]) for source in order if source in second}


def _identities(value: Value, other: Value) -> AffineForms:
    def identity(x: Tensor, axis: int) -> AffineForm:
        return AffineForm(x, lambda: Affine.identity(x, axis))

    return {s: identity(f.x, s.axis) for s, f in other.forms.items() if s.number == value.number}
