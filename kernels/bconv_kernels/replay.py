"""Repeat a launcher's work without its Python.

A launcher and Triton spend tens of microseconds on each launch, which is longer than many kernels
run. Their decisions depend on layouts alone, so they are recorded once, on meta tensors. A replay
only allocates the temporaries and hands addresses to the compiled kernels.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .launch import Launch, record, recording, without_autocast
from .precision import INTERPRETED

# Triton compiles another kernel for a pointer that is not a multiple of it.
ALIGNMENT = 16


class _Block:
    """Stands for a recorded storage. During a replay, `tensor` starts `origin` bytes into it."""

    tensor: Any = None

    def __init__(self, recorded: Tensor, origin: int = 0) -> None:
        self.origin, self.dtype = origin, recorded.dtype
        self.elements = recorded.untyped_storage().nbytes() // recorded.itemsize


class _Part:
    """A recorded tensor's place in its block."""

    def __init__(self, block: _Block, recorded: Tensor) -> None:
        self.block, self.shape, self.strides = block, recorded.shape, recorded.stride()
        self.offset = recorded.data_ptr() - block.origin

    def view(self) -> Tensor:
        base = self.block.tensor
        start = base.storage_offset() + self.offset // base.itemsize
        return base.as_strided(self.shape, self.strides, start)


class Replay:
    """`function(*arguments)`, for any arguments with the same layouts, alignments and options.

    The function may make tensors and views, and do its work through `launch` and `call_torch`.
    """

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        self._device = next(a.device for a in arguments if isinstance(a, Tensor))
        self._gpu = self._device.index if self._device.type == "cuda" else -1
        stand_ins = [_on_meta(a) if isinstance(a, Tensor) else a for a in arguments]
        with record() as self.launches:
            function(*stand_ins)
        self._blocks: dict[Any, _Block] = {}
        self._given = [
            (position, self._blocks.setdefault(a.untyped_storage(), _Block(a, a.data_ptr())))
            for position, a in enumerate(stand_ins)
            if isinstance(a, Tensor)
        ]
        self._steps: list[Callable[[], None]] = []
        self._replaying = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> None:
        if (listed := recording.get()) is not None:
            listed += self.launches
        with self._replaying, torch.cuda.device(self._gpu):
            self._steps = self._steps or self._plan()
            try:
                for position, block in self._given:
                    block.tensor = arguments[position]
                for step in self._steps:
                    step()
            finally:
                for block in self._blocks.values():
                    block.tensor = None

    def _plan(self) -> list[Callable[[], None]]:
        """A temporary lives from the first launch that names it to the last."""
        compile_together([self])
        alive = {block for _, block in self._given}
        last_use = {
            self._part(tensor).block: launch
            for launch in self.launches
            for tensor in launch.tensors
        }
        last_use = {block: launch for block, launch in last_use.items() if block not in alive}
        steps: list[Callable[[], None]] = []
        for launch in self.launches:
            blocks = dict.fromkeys(self._part(tensor).block for tensor in launch.tensors)
            arguments = tree_map_only(Tensor, self._part, launch.arguments)
            if launch.kernel is None:
                steps.append(functools.partial(_call_torch, **arguments))
            else:
                steps += [functools.partial(self._allocate, b) for b in blocks if b not in alive]
                steps.append(_kernel_step(launch, arguments, self._gpu))
            alive.update(blocks)
            spent = [block for block in blocks if last_use.get(block) is launch]
            steps += [functools.partial(setattr, block, "tensor", None) for block in spent]
        return steps

    def _part(self, recorded: Tensor) -> _Part:
        block = self._blocks.setdefault(recorded.untyped_storage(), _Block(recorded))
        return _Part(block, recorded)

    def _allocate(self, block: _Block) -> None:
        block.tensor = torch.empty(block.elements, dtype=block.dtype, device=self._device)


def compile_together(replays: Iterable[Replay]) -> None:
    """Compile their kernels on all cores. One that fails does so again when it is replayed."""
    if not INTERPRETED:
        # After Ctrl-C, Triton 3.6 leaves its mode set in the context, and refuses another.
        contextvars.copy_context().run(_compile_on_threads, replays)


def _compile_on_threads(replays: Iterable[Replay]) -> None:
    with ThreadPoolExecutor() as pool:
        pending = []
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            for replay in replays:
                with torch.cuda.device(replay._gpu):
                    pending += [_compile(launch) for launch in replay.launches if launch.kernel]
        # Triton 3.6 also builds a launcher for each in C, which it keeps on disk.
        for kernel in {each.kernel for each in pending if isinstance(each, triton.FutureKernel)}:
            if kernel is not None:
                pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)


def _compile(launch: Launch) -> Any:
    return launch.kernel.warmup(**launch.arguments, **launch.options, grid=(launch.programs,))


def _kernel_step(launch: Launch, arguments: dict[str, Any], gpu: int) -> Callable[[], None]:
    if INTERPRETED:
        interpret = torch.no_grad()(launch.kernel[(launch.programs,)])
        return lambda: interpret(**tree_map_only(_Part, _Part.view, arguments))
    kernel, current_stream = _compile(launch), triton.runtime.driver.active.get_current_stream
    run, grid = kernel.run, (launch.programs, 1, 1)
    # As torch.compile starts a kernel: without a description for Triton's hooks, or those hooks.
    handles = (kernel.function, kernel.packed_metadata, None, None, None)
    places: list[tuple[list[Any], int, _Block, int]] = []

    def as_lists(values: Iterable[Any]) -> list[Any]:
        listed = [as_lists(value) if isinstance(value, tuple) else value for value in values]
        parts = ((i, part) for i, part in enumerate(listed) if isinstance(part, _Part))
        places.extend((listed, i, part.block, part.offset) for i, part in parts)
        return listed

    values = as_lists(arguments[name] for name in launch.kernel.arg_names)

    def step() -> None:
        # Triton asks the driver about any pointer that is not a plain integer.
        for listed, i, block, offset in places:
            listed[i] = block.tensor.data_ptr() + offset
        run(*grid, current_stream(gpu), *handles, *values)

    return step


@torch.no_grad()
def _call_torch(function: Callable[..., Tensor], inputs: Sequence[_Part], out: _Part) -> None:
    """The result's memory takes the place of a temporary, or of a given tensor that has its own."""
    tensors, given = [part.view() for part in inputs], out.block.tensor
    result = without_autocast(function, tensors)
    axes = zip(out.shape, out.strides, result.stride(), strict=True)
    if any(size > 1 and wanted != stride for size, wanted, stride in axes):
        result = result.new_empty_strided(out.shape, out.strides).copy_(result)
    if given is None:
        out.block.tensor = result
    elif given._base is None and given.untyped_storage().nbytes() == result.nbytes:
        given.set_(result.untyped_storage(), result.storage_offset(), given.shape, given.stride())
    else:
        out.view().copy_(result)


def _on_meta(tensor: Tensor) -> Tensor:
    start = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = start + 1 + sum((size - 1) * stride for size, stride in steps)
    storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), start)
