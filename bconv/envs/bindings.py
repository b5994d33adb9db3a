"""Calls ProcGen's C library through either Python package that ships it, with one interface.

They play the same games and write the same states, so a run moves between them. Their versions of
Qt draw a few pixels differently in six games, of which Maze is none.
"""

import contextlib
import ctypes
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bconv.envs.games import has_package

_STATE_BUFFER_BYTES = 1 << 20
Frames = NDArray[np.uint8]
# The frames, the rewards, and which episodes have ended.
Outcome = tuple[Frames, NDArray[np.float32], NDArray[np.bool_]]


class ProcgenBinding:
    """Drives a batch of games through the package `procgen`, or its rebuild `procgen-mirror`."""

    def __init__(self, count: int, frames: Frames | None, **options: Any) -> None:
        # Gym prints a notice about its own future when ProcGen imports it.
        with contextlib.redirect_stderr(io.StringIO()):
            from procgen import ProcgenGym3Env

        # ProcGen allocates its buffers in `__init__`, so its allocator is replaced before that.
        self._games = ProcgenGym3Env.__new__(ProcgenGym3Env)
        if frames is not None:
            self._games._numpy_aligned = lambda shape, dtype: (
                frames if shape == frames.shape else np.zeros(shape, dtype)
            )
        self._games.__init__(count, **options)
        self._games._reuse_arrays = frames is not None
        # cffi's first look-up takes a lock, which may be held when the collector closes the games.
        _ = self._games._c_lib.libenv_close
        self._buffer = bytearray(_STATE_BUFFER_BYTES)

    def frames(self) -> Frames:
        return self._games.observe()[1]["rgb"]

    def step(self, actions: NDArray[np.int64]) -> Outcome:
        self._games.act(actions)
        rewards, observations, first = self._games.observe()
        return observations["rgb"], rewards, first

    def state(self, index: int) -> bytes:
        view = memoryview(self._buffer)
        pointer = self._games._ffi.from_buffer(view)
        return bytes(view[: self._games.call_c_func("get_state", index, pointer, len(view))])

    def restore(self, states: Sequence[bytes]) -> None:
        self._games.set_state(states)


class ProcgenGymBinding:
    """Drives a batch of games through the package `procgen-gym`."""

    def __init__(self, count: int, frames: Frames | None, **options: Any) -> None:
        from procgen_gym import ProcgenVecEnv

        self._games, self._frames = ProcgenVecEnv(count, **options), frames
        self._buffer = ctypes.create_string_buffer(_STATE_BUFFER_BYTES)

    def frames(self) -> Frames:
        # Its `reset` only observes.
        return copied_into(self._frames, self._games.reset()[0])

    def step(self, actions: NDArray[np.int64]) -> Outcome:
        # It claims to reset in the next step, but resets in this one, as the original does.
        frames, rewards, ended, _, _ = self._games.step(actions)
        return copied_into(self._frames, frames), rewards, ended

    def state(self, index: int) -> bytes:
        size = self._games._clib.call_c_func("get_state", index, self._buffer, len(self._buffer))
        return ctypes.string_at(self._buffer, size)

    def restore(self, states: Sequence[bytes]) -> None:
        self._games.set_state(states)


def installed_binding() -> type[ProcgenBinding | ProcgenGymBinding]:
    return ProcgenBinding if has_package("procgen") else ProcgenGymBinding


def copied_into(out: Frames | None, frames: Frames) -> Frames:
    """Copies an engine's own array into the caller's `out`, if there is one, and returns that."""
    if out is None:
        return frames
    np.copyto(out, frames)
    return out
