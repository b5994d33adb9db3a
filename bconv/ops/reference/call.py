"""The two types between operations and backends: a `Call`, and the `Plan` that runs it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]

CPU_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class Call(Protocol):
    """A named tuple of one call's arguments: the batched input, other tensors, then options.

    Its methods are the operation in plain PyTorch. `saved` is what the forward pass leaves for the
    backward pass: the branches before their gate, or the positions of maxima. An operation without
    a gradient needs only `reference` and `empty_output`.
    """

    @property
    def x(self) -> Tensor: ...

    def checked(self) -> Any:
        """The call with its options in one spelling, or an error that names the bad argument."""

    def is_left_to_compiler(self) -> bool:
        """Whether torch.compile does as well without kernels, at any size."""

    def reference(self) -> Tensor: ...

    def output_and_saved(self) -> tuple[Tensor, Tensor]: ...

    def gradients(self, grad: Tensor, saved: Tensor, needs: Sequence[bool]) -> Tensors:
        """One for each tensor argument; those not needed may be None. Differentiable."""

    def empty_output(self) -> Tensor: ...

    def empty_saved(self) -> Tensor: ...

    def saved_bytes(self) -> int: ...


class Plan(NamedTuple):
    """Both passes for calls of one signature. They write into tensors that the caller made."""

    # Takes the call's tensors, the output, and `saved` or None.
    forward: Callable[[Any, Tensor, Any], None]
    # Takes the call's tensors, the output's gradient, `saved`, and each gradient or None.
    backward: Callable[[Any, Tensor, Any, Any], None] | None = None
    # If not, both passes get None for `saved`.
    saves: bool = True


def split(call: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Splits a call into its tensors and its options."""
    count = sum(value is None or isinstance(value, Tensor) for value in call)
    return call[:count], call[count:]


def rebuilder(call: Any) -> Callable[[Tensors], Any]:
    """A function that makes the same call on other tensors. It keeps none of this one's alive."""
    kind, options = type(call), split(call)[1]
    return lambda tensors: kind(*tensors, *options)


def is_channels_last(tensor: Tensor) -> bool:
    return 0 < tensor.stride(1) < tensor.stride(3)


def empty_images(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
