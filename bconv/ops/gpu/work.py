"""Describes a call's Triton candidates, so that the trials can run them."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Generator, Tensor

from bconv.ops.reference.call import Plan, rebuilder, split

# The candidate that uses no Triton.
PLAIN = "torch"
# The name of an operation's only Triton algorithm, and of the fused stem.
TRITON = "triton"


def random_like(tensor: Tensor, generator: Generator, scale: float = 1.0) -> Tensor:
    """Normal values or bytes, laid out as `tensor` is, gaps and repeats included."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    storage = tensor.new_empty(offset + 1 + sum((size - 1) * stride for size, stride in steps))
    if tensor.is_floating_point():
        storage.normal_(0, scale, generator=generator)
    else:
        storage.random_(256, generator=generator)
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def random_call(call: Any, generator: Generator) -> Any:
    """The call on random tensors, with parameters scaled so that sums stay near 1 in float16."""
    x, *others = split(call)[0]
    parameters = [
        t if t is None else random_like(t, generator, math.prod(t.shape[1:]) ** -0.5)
        for t in others
    ]
    return rebuilder(call)([random_like(x, generator), *parameters])


@dataclass(frozen=True)
class Work:
    """The Triton candidates for one call, and how to check them."""

    name: str
    # Each makes its plan on request. Best guess first. All save the same values, so their passes
    # can be mixed.
    candidates: Mapping[str, Callable[[], Plan]]
    tf32: bool = False
    # A call of the same signature. A user's own values could be all zeros, or NaN.
    sample: Callable[[Any, Generator], Any] = random_call
    # What two right answers to a call have in common, where that is not the results themselves.
    comparable: Callable[[Any, Sequence[Tensor]], Sequence[Tensor]] = lambda call, results: results
    # Compiles the named candidates at once, ahead of their trials.
    compile: Callable[[Iterable[str]], None] = lambda names: None


@functools.singledispatch
def work_of(call: Any, needs: Sequence[bool]) -> Work:
    """The call's candidates. Each kind of call that has Triton kernels registers its own."""
    return Work(type(call).__name__, {})
