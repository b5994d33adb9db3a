"""Starts every kernel of this package, and can record the launches for a replay."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .entry import entry_kernel, is_job, name_of
from .triton_internals import parameters_of

# Four for each multiprocessor of an H100. It is not read from the device, since it sets the
# order of split sums.
PROGRAMS_TO_FILL_GPU = 528
# As `maxnreg`. Left to choose, ptxas may spill a few registers to fit one more program.
MAX_REGISTERS = 255
# Leaves room for the masked lanes of a last block, and for the end of a last split.
INT32_ELEMENTS = 2**31 - 2**24


@dataclass(frozen=True)
class Job:
    """One kernel's work. `kernel` is None for a call to one of torch's own operations."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    # For Triton's compiler.
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return "torch" if self.kernel is None else name_of(self.kernel)

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(self.arguments.values())


class Launch:
    """A group of jobs that start as one kernel. The main job comes last, and gives its name."""

    def __init__(self, *jobs: Job) -> None:
        self.jobs, self.name = jobs, jobs[-1].name
        *ends, self.programs = itertools.accumulate(job.programs for job in jobs)
        self.kernel, self.arguments = jobs[0].kernel, jobs[0].arguments
        if is_job(self.kernel):
            self.kernel = entry_kernel(*(job.kernel for job in jobs))
            self.arguments = {f"end_{i}": end for i, end in enumerate(ends)}
            for i, job in enumerate(jobs):
                self.arguments |= {f"{name}_{i}": value for name, value in job.arguments.items()}
        self.options = {name: value for job in jobs for name, value in job.options.items()}

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(self.arguments.values())


recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)
_pending: ContextVar[list[Job] | None] = ContextVar("pending", default=None)


@contextmanager
def record() -> Iterator[list[Launch]]:
    """List the launches made inside the block. Those on meta tensors are not run."""
    launches: list[Launch] = []
    token = recording.set(launches)
    try:
        yield launches
    finally:
        recording.reset(token)


@contextmanager
def together() -> Iterator[None]:
    """Start the block's jobs in one launch at its end. None may read what another writes.

    Their programs start in the jobs' order, and all take the registers and shared memory of the
    most demanding. An inner block joins the outer one. Calls to torch do not wait.
    """
    if _pending.get() is not None:
        yield
        return
    jobs: list[Job] = []
    token = _pending.set(jobs)
    try:
        yield
    finally:
        _pending.reset(token)
    if jobs:
        _start(Launch(*jobs))


def launch(kernel: Any, programs: int, **arguments: Any) -> None:
    """Run `kernel` on a one-dimensional grid: only that axis may exceed 65,535.

    Every kernel takes INDEX, the integer type of its offsets. Keywords that the kernel does not
    take, such as `num_warps`, go to Triton's compiler.

    Triton cuts an argument annotated `int` to 32 bits, silently. Counts that grow with a tensor are
    annotated `tl.tensor`, which takes the width of their value.
    """
    tensors = _tensors(arguments.values())
    arguments["INDEX"] = tl.int64 if any(map(_needs_int64, tensors)) else tl.int32
    own = parameters_of(kernel)
    options = {name: arguments.pop(name) for name in [*arguments] if name not in own}
    # Triton is changing its default.
    options.setdefault("enable_fp_fusion", True)
    job = Job(kernel, programs, arguments, options)
    if is_job(kernel) and (pending := _pending.get()) is not None:
        pending.append(job)
    else:
        _start(Launch(job))


def _start(launch: Launch) -> None:
    _add_to_recording(launch)
    tensor = launch.tensors[0]
    if not tensor.is_meta:
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(tensor.get_device()):
            launch.kernel[(launch.programs,)](**launch.arguments, **launch.options)


def call_torch(function: Callable[..., Tensor], *inputs: Tensor, out: Tensor) -> None:
    """Put `function(*inputs)` in `out`, on record as one launch. A replay avoids the copy."""
    arguments = {"function": function, "inputs": inputs, "out": out}
    _add_to_recording(Launch(Job(None, 0, arguments, {})))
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
    """As `Tensor.contiguous`, but a replay repeats the copy."""
    if tensor.is_contiguous():
        return tensor
    call_torch(Tensor.contiguous, tensor, out=(out := tensor.new_empty(tensor.shape)))
    return out


def _add_to_recording(launch: Launch) -> None:
    if (launches := recording.get()) is not None:
        launches.append(launch)


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def block_for(size: int, smallest: int = 1, largest: int = 2**30) -> int:
    """The least power of two that covers `size`, kept within the given range."""
    return max(smallest, min(largest, 1 << (size - 1).bit_length()))


def split_run(total: int, step: int, programs_per_run: int, min_steps: int) -> int:
    """How many of `total` items one program takes, in whole steps, so that the GPU is full."""
    runs = max(1, PROGRAMS_TO_FILL_GPU // programs_per_run)
    return step * max(min_steps, cdiv(total, step * runs))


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
