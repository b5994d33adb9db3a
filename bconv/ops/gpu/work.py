"""A computation that several candidates can do, described so that they can be tried."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Generator, Tensor

# Tensors, Nones and options. The first is a tensor.
Inputs = Sequence[Any]
# What to overwrite. None stands for a result that is not wanted.
Outs = Sequence[Tensor | None]
Run = Callable[[Inputs, Outs], None]

# The candidate that uses no Triton.
PLAIN = "torch"
# The name of an operation's only Triton algorithm, and of the fused stem.
TRITON = "triton"
UNFUSED = "unfused"


@dataclass(frozen=True, eq=False)
class Work:
    name: str
    # The Triton candidates for such inputs, best guess first.
    candidates: Callable[[Inputs], Mapping[str, Run]]
    # Plain PyTorch: the judge of the others' values, and the last candidate.
    plain: Run
    # Random inputs of the same shapes and strides. A user's own could be all zeros, or NaN.
    sample: Callable[[Inputs, Generator], Inputs]
    uses_tf32: Callable[[Inputs], bool] = lambda inputs: False
    # What two right answers have in common, where that is not the results themselves.
    comparable: Callable[[Outs], Outs] = lambda outs: outs
    # The share of integer results, the positions of maxima, that rounding may move.
    moved_share: float = 0.0
    # Compiles several candidates at once, ahead of their trials.
    compile: Callable[[Iterable[Run], Inputs, Outs], None] = lambda runs, inputs, outs: None


def signature(value: Any) -> Any:
    """All that a launcher may ask of an argument."""
    if isinstance(value, Tensor):
        return *value.shape, value.stride(), value.dtype, is_aligned(value)
    return tuple(value) if isinstance(value, list) else value


def is_aligned(tensor: Tensor) -> bool:
    """Triton compiles another kernel for a pointer that is not."""
    return tensor.data_ptr() % 16 == 0


def random_like(tensor: Tensor, generator: Generator, scale: float = 1.0) -> Tensor:
    """Normal values or bytes, laid out as `tensor` is, gaps and repeats included."""
    offset = 0 if is_aligned(tensor) else 1
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    storage = tensor.new_empty(offset + 1 + sum((size - 1) * stride for size, stride in steps))
    if tensor.is_floating_point():
        storage.normal_(0, scale, generator=generator)
    else:
        storage.random_(256, generator=generator)
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def random_arguments(arguments: Inputs, generator: Generator) -> list[Any]:
    """An input and its parameters, scaled so that their sums stay near 1 and fit float16."""
    first, *others = arguments
    return [
        random_like(first, generator),
        *(
            random_like(other, generator, math.prod(other.shape[1:]) ** -0.5)
            if isinstance(other, Tensor)
            else other
            for other in others
        ),
    ]
