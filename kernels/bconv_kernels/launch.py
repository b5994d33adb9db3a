"""The one way in which kernels are started, and a recorder that lists them instead."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

# Four for each multiprocessor of an H100. It is not read from the device, since it sets the
# order of split sums.
PROGRAMS_TO_FILL_GPU = 528
# Leaves room for the masked lanes of a last block, and for the end of a last split.
INT32_ELEMENTS = 2**31 - 2**24


class Dots(NamedTuple):
    """A launch's matrix products: `number` of [rows, depth]·[depth, columns], padding included."""

    number: int
    rows: int
    depth: int
    columns: int
    dtype: torch.dtype
    tf32: bool

    @property
    def multiply_adds(self) -> int:
        return self.number * self.rows * self.depth * self.columns


@dataclass(frozen=True)
class Launch:
    """A recorded launch. `kernel` is None for a call to one of torch's own operations."""

    name: str
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    dots: Dots | None
    # Serves flagged samples only, so that on ordinary data its programs exit at once.
    standby: bool
    # What it reads or writes on ordinary data.
    tensors: list[Tensor]

    @property
    def named_tensors(self) -> list[Tensor]:
        return _tensors(self.arguments.values())


_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


@contextmanager
def record() -> Iterator[list[Launch]]:
    """List the launches made inside the block. Those on meta tensors are not run."""
    launches: list[Launch] = []
    token = _recording.set(launches)
    try:
        yield launches
    finally:
        _recording.reset(token)


def launch(
    kernel: Any,
    programs: int,
    *,
    dots: Dots | None = None,
    idle_tensors: list[Tensor] | None = None,
    **arguments: Any,
) -> None:
    """Run `kernel` on a one-dimensional grid: only that axis may exceed 65,535.

    Every kernel takes INDEX, the integer type of its offsets. A standby launch names in
    `idle_tensors` what it touches when no sample is flagged.

    Triton cuts an argument annotated `int` to 32 bits, silently. Counts that grow with a tensor are
    annotated `tl.tensor`, which takes the width of their value.
    """
    tensors = _tensors(arguments.values())
    arguments["INDEX"] = tl.int64 if any(map(_needs_int64, tensors)) else tl.int32
    # Triton is changing its default.
    arguments.setdefault("enable_fp_fusion", True)
    name = kernel.fn.__name__.strip("_").removesuffix("_kernel")
    standby, touched = idle_tensors is not None, idle_tensors or tensors
    note_launches([Launch(name, kernel, programs, arguments, dots, standby, touched)])
    if not tensors[0].is_meta:
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(tensors[0].get_device()):
            kernel[(programs,)](**arguments)


def call_torch(
    function: Callable[..., Tensor], *inputs: Tensor, out: Tensor, dots: Dots | None = None
) -> None:
    """Put `function(*inputs)` in `out`, on record as one launch. A replay avoids the copy."""
    arguments = {"function": function, "inputs": inputs, "out": out}
    note_launches([Launch("torch", None, 0, arguments, dots, False, [*inputs, out])])
    if not out.is_meta:
        with torch.no_grad():
            out.copy_(without_autocast(function, inputs))


def without_autocast(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """The kernel that reads the result was compiled for the inputs' type."""
    device = inputs[0].device.type
    if not torch.is_autocast_enabled(device):
        return function(*inputs)
    with torch.autocast(device, enabled=False):
        return function(*inputs)


def contiguous(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    call_torch(Tensor.contiguous, tensor, out=(out := tensor.new_empty(tensor.shape)))
    return out


def note_launches(launches: Iterable[Launch]) -> None:
    if (recording := _recording.get()) is not None:
        recording += launches


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def block_for(size: int, smallest: int = 1, largest: int = 2**30) -> int:
    """The least power of two that covers `size`, kept within the given range."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


def split_run(total: int, step: int, programs_per_run: int, least_steps: int) -> int:
    """How many of `total` items one program takes, in whole steps, so that the GPU is full."""
    runs = max(1, PROGRAMS_TO_FILL_GPU // programs_per_run)
    return step * max(least_steps, cdiv(total, step * runs))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _tensors(value)
        elif type(value) is not int and isinstance(value, Tensor):
            found.append(value)
    return found


def _needs_int64(tensor: Tensor) -> bool:
    stored = tensor.untyped_storage().nbytes() // tensor.element_size()
    return max(stored, tensor.numel()) > INT32_ELEMENTS
