"""Holds every use of a name that Triton does not document. A test checks each of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def function_of(kernel: Any) -> Callable[..., None]:
    return kernel.fn


def parameters_of(kernel: Any) -> Sequence[str]:
    return kernel.arg_names


def stream_reader() -> Callable[[int], int]:
    """A function of C's, from a GPU's index to the address of its current stream."""
    return triton.runtime.driver.active.get_current_stream


def bind(kernel: Any, arguments: dict[str, Any]) -> tuple[Callable[..., None], list[Any]] | None:
    """Compile for the current GPU, and return (run, handles); in the interpreter, None.

    `run(x, y, z, stream, *handles, *values)` starts it, with integers for pointers and any
    sequences for tuples. As in torch.compile, Triton's hooks are left out.
    """
    if INTERPRETED:
        return None
    compiled = kernel.warmup(**arguments, grid=(1,))
    # Reading `run` loads the kernel, which sets `function`.
    return compiled.run, [compiled.function, compiled.packed_metadata, None, None, None]


@contextlib.contextmanager
def compiling_on_threads() -> Iterator[Callable[[Any, dict[str, Any]], None]]:
    """Give a function that starts to compile for the current GPU. Errors are dropped."""
    pending = []

    def start(kernel: Any, arguments: dict[str, Any]) -> None:
        pending.append(kernel.warmup(**arguments, grid=(1,)))

    with ThreadPoolExecutor() as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield start
        # Triton 3.6 also builds a launcher for each in C, which it keeps on disk.
        for kernel in {each.kernel for each in pending if isinstance(each, triton.FutureKernel)}:
            if kernel is not None:
                pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)
