"""Records a launcher's work once, and repeats it without the launcher's Python.

A launcher and Triton spend tens of microseconds on each launch, which is longer than many kernels
run. Their decisions depend on layouts alone, so they are recorded once, on meta tensors. A replay
only allocates one workspace and hands addresses to the compiled kernels.

During a replay, all memory lies in a list of slots: the arguments, the workspace, and the results
of calls to torch. Each recorded storage has a slot and an offset in it.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .generation import assuming, generation_of
from .launch import Job, Launch, record, recording, without_autocast
from .triton_internals import INTERPRETED, bind, compiling_on_threads, parameters_of, stream_reader
from .workspace import plan_workspace, storages_of

# Triton compiles another kernel for a pointer that is not a multiple of it.
ALIGNMENT = 16

Places = dict[UntypedStorage, tuple[int, int]]


@dataclass(frozen=True)
class _Pointer:
    """The place of a recorded tensor: `offset` bytes after the first element in its slot."""

    recorded: Tensor
    slot: int
    offset: int

    def view(self, slots: Sequence[Tensor]) -> Tensor:
        base, like = slots[self.slot], self.recorded
        if base.dtype != like.dtype:
            base = base.view(like.dtype)
        start = base.storage_offset() + self.offset // like.itemsize
        return base.as_strided(like.shape, like.stride(), start)


class _Step(NamedTuple):
    """One launch, ready to run.

    It is `run(*values)`, once each of `pointers` is set: (list, index, slot, offset).
    Without pointers, it is `run(slots, addresses)`.
    """

    run: Callable[..., None]
    values: list[Any]
    pointers: list[tuple[list[Any], int, int, int]] | None


class _Launches:
    """A callable that runs recorded launches on `count` arguments, whose storages are `places`."""

    def __init__(
        self, launches: list[Launch], places: Places, count: int, device: torch.device
    ) -> None:
        self.launches, self._count, self._device = launches, count, device
        self._gpu = device.index if device.type == "cuda" else -1
        self._given = places
        named = {storage for launch in launches for storage in storages_of(launch)}
        self._positions = sorted({places[storage][0] for storage in named & places.keys()})

        # torch allocates its own results.
        outs = (launch.arguments["out"] for launch in launches if launch.kernel is None)
        results = dict.fromkeys(s for out in outs if (s := out.untyped_storage()) not in places)
        offsets, self.workspace_bytes = plan_workspace(launches, places.keys() | results.keys())
        self._places = places | {storage: (count, offset) for storage, offset in offsets.items()}
        self._places |= {storage: (count + 1 + i, 0) for i, storage in enumerate(results)}
        self._empty_slots = [None] * (1 + len(results))
        if offsets:
            self._positions.append(count)
        self._steps: list[_Step] | None = None
        self._replaying = threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> None:
        # The host's hot path: whatever the launches, it makes one call to a Python function.
        gpu = self._gpu
        if gpu >= 0 and torch.accelerator.current_device_index() != gpu:
            with torch.cuda.device(gpu):
                return _Launches.__call__(self, arguments)
        if (listed := recording.get()) is not None:
            listed += self.launches
        slots: list[Any] = [*arguments, *self._empty_slots]
        if size := self.workspace_bytes:
            slots[self._count] = torch.empty(size, dtype=torch.uint8, device=self._device)
        # The last address is the stream's.
        addresses = [0] * (len(slots) + 1)
        for position in self._positions:
            addresses[position] = slots[position].data_ptr()
        with self._replaying:
            if self._steps is None:
                self._steps = self._plan()
            if self._stream is not None:
                addresses[-1] = self._stream(gpu)
            for run, values, pointers in self._steps:
                if pointers is None:
                    run(slots, addresses)
                    continue
                for holder, index, slot, offset in pointers:
                    holder[index] = addresses[slot] + offset
                run(*values)
        return None

    def _plan(self) -> list[_Step]:
        compile_together([self])
        self._stream = None if INTERPRETED or self._gpu < 0 else stream_reader()
        return [self._step(launch) for launch in self.launches]

    def _step(self, launch: Launch) -> _Step:
        arguments = _mapped(launch.arguments, Tensor, self._pointer)
        if launch.kernel is None:
            return _Step(functools.partial(_call_torch, **arguments), [], None)
        if (bound := bind(launch.kernel, launch.arguments | launch.options)) is None:
            return _Step(functools.partial(_interpret, launch, arguments), [], None)
        run, handles = bound
        pointers: list[tuple[list[Any], int, int, int]] = []

        def as_lists(values: Iterable[Any]) -> list[Any]:
            listed = [as_lists(value) if isinstance(value, tuple) else value for value in values]
            found = ((i, each) for i, each in enumerate(listed) if isinstance(each, _Pointer))
            pointers.extend((listed, i, each.slot, each.offset) for i, each in found)
            return listed

        own = (arguments[name] for name in parameters_of(launch.kernel))
        values = as_lists([launch.programs, 1, 1, None, *[None] * len(handles), *own])
        values[4 : 4 + len(handles)] = handles
        pointers.append((values, 3, -1, 0))
        return _Step(run, values, pointers)

    def _pointer(self, recorded: Tensor) -> _Pointer:
        slot, offset = self._places[recorded.untyped_storage()]
        return _Pointer(recorded, slot, offset + recorded.data_ptr())


class Replay(_Launches):
    """A recording of `function(*arguments)`, to repeat on tensors of the same layouts.

    Their alignments to 16 bytes must be the same too, and so must the other arguments.
    The function may make tensors and views, and do its work through `launch` and `call_torch`.

        replay = Replay(lambda x, out: max_pool_forward(x, 3, 2, 1, out, None), (x, out))
        replay((other_x, other_out))
    """

    def __init__(self, function: Callable[..., None], arguments: Sequence[Any]) -> None:
        device = next(a.device for a in arguments if isinstance(a, Tensor))
        on_meta = [_on_meta(a) if isinstance(a, Tensor) else a for a in arguments]
        with assuming(generation_of(device)), record() as launches:
            function(*on_meta)
        places = {
            a.untyped_storage(): (position, -a.data_ptr())
            for position, a in enumerate(on_meta)
            if isinstance(a, Tensor)
        }
        super().__init__(launches, places, len(arguments), device)

    def frozen(self, constant: Collection[int]) -> "Frozen":
        """A replay that prepares the arguments at the positions `constant` once, not in each call.

        step = replay.frozen([1, 2])  # the weights' positions
        step((x, u, v, out))          # packs them, and convolves
        step((y, u, v, out))          # only convolves
        step.refresh()                # packs them again, after they have changed in place
        """
        varying = {s for s, (position, _) in self._given.items() if position not in constant}
        once: list[Launch] = []
        always: list[Launch] = []
        for launch in self.launches:
            fixed: list[Job] = []
            others: list[Job] = []
            for job in launch.jobs:
                storages = {tensor.untyped_storage() for tensor in job.tensors}
                if varying.isdisjoint(storages):
                    fixed.append(job)
                else:
                    others.append(job)
                    varying |= storages - self._given.keys()
            once += [Launch(*fixed)] if fixed else []
            always += [Launch(*others)] if others else []

        offsets, size = plan_workspace(once, self._given, persistent=True)
        places = self._given | {storage: (self._count, at) for storage, at in offsets.items()}
        form = (places, self._count + 1, self._device)
        prepared = torch.empty(size, dtype=torch.uint8, device=self._device)
        return Frozen(_Launches(once, *form), _Launches(always, *form), constant, prepared)


class Frozen:
    """A replay whose launches on constant arguments run in its first call and in `refresh` alone.

    Their results keep their addresses for as long as this lives, so a CUDA graph may read them.
    The first call must come before the capture, in which nothing would run.
    """

    def __init__(
        self, prepare: _Launches, run: _Launches, constant: Collection[int], prepared: Tensor
    ) -> None:
        self._prepare, self._run, self._prepared = prepare, run, prepared
        self._constant = constant
        self._sources: list[Any] | None = None

    def __call__(self, arguments: Sequence[Any]) -> None:
        if self._sources is None:
            self.refresh(arguments)
        self._run((*arguments, self._prepared))

    def refresh(self, arguments: Sequence[Any] | None = None) -> None:
        """Prepare again from the same tensors, or from now on from those among `arguments`."""
        sources = self._sources
        if arguments is not None:
            sources = [a if i in self._constant else None for i, a in enumerate(arguments)]
        if sources is not None:
            self._prepare((*sources, self._prepared))
            self._sources = sources


def compile_together(replays: Iterable[_Launches]) -> None:
    """Compile their kernels on all cores. One that fails does so again when it is replayed."""
    if not INTERPRETED:
        # After Ctrl-C, Triton 3.6 leaves its mode set in the context, and refuses another.
        contextvars.copy_context().run(_compile_on_threads, replays)


def _compile_on_threads(replays: Iterable[_Launches]) -> None:
    with compiling_on_threads() as start:
        for replay in replays:
            with torch.cuda.device(replay._gpu):
                for launch in filter(lambda launch: launch.kernel, replay.launches):
                    start(launch.kernel, launch.arguments | launch.options)


def _mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to each `kind` in its dictionaries and tuples."""
    if isinstance(value, dict):
        return {key: _mapped(each, kind, function) for key, each in value.items()}
    if isinstance(value, tuple):
        items = [_mapped(each, kind, function) for each in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return function(value) if isinstance(value, kind) else value


@torch.no_grad()
def _interpret(launch: Launch, arguments: dict[str, Any], slots: list[Any], _: list[int]) -> None:
    tensors = _mapped(arguments, _Pointer, lambda pointer: pointer.view(slots))
    launch.kernel[(launch.programs,)](**tensors, **launch.options)


@torch.no_grad()
def _call_torch(
    slots: list[Any],
    addresses: list[int],
    function: Callable[..., Tensor],
    inputs: Sequence[_Pointer],
    out: _Pointer,
) -> None:
    """The result's memory takes the place of a temporary, or of a given tensor that has its own."""
    result = without_autocast(function, [pointer.view(slots) for pointer in inputs])
    given, shape, strides = slots[out.slot], out.recorded.shape, out.recorded.stride()
    axes = zip(shape, strides, result.stride(), strict=True)
    if any(size > 1 and wanted != stride for size, wanted, stride in axes):
        result = result.new_empty_strided(shape, strides).copy_(result)
    if given is None:
        slots[out.slot] = result
    elif _has_own_memory(given, result):
        given.set_(result.untyped_storage(), result.storage_offset(), given.shape, given.stride())
    else:
        out.view(slots).copy_(result)
    addresses[out.slot] = slots[out.slot].data_ptr()


def _has_own_memory(given: Tensor, like: Tensor) -> bool:
    """Whether `given` is all of its storage, and no other tensor shares that.

    `_base` cannot tell: views have none in inference mode or inside a dispatch mode.
    """
    storage = given.untyped_storage()
    # The two users are `given` and `storage` itself.
    alone = torch._C._storage_Use_Count(storage._cdata) == 2
    return alone and storage.nbytes() == like.nbytes and given.dtype == like.dtype


def _on_meta(tensor: Tensor) -> Tensor:
    start = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = start + 1 + sum((size - 1) * stride for size, stride in steps)
    storage = torch.empty(elements, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), start)
