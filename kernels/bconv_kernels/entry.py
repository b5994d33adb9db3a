"""Generates the kernel that a launch starts, which hands each program to one of several jobs.

Triton compiles a kernel from its text, and specialises only plain arguments as it is told to. So
the text is written here, with each job's arguments side by side:

    def stage_and_pack_weights(end_0, source_0, ..., weights_1, ...):
        program = tl.program_id(0)
        if program < end_0:
            job_0(program, source_0, ...)
        else:
            job_1(program - end_0, weights_1, ...)
"""

import functools
import inspect
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from .triton_internals import function_of

_unspecialised: dict[Any, Sequence[str]] = {}


def job(*do_not_specialize: str) -> Callable[[Callable[..., None]], Any]:
    """As `triton.jit`, for a kernel that can share a launch. Its first argument is its program."""

    def decorate(function: Callable[..., None]) -> Any:
        kernel = triton.jit(function)
        _unspecialised[kernel] = do_not_specialize
        return kernel

    return decorate


def is_job(kernel: Any) -> bool:
    return kernel in _unspecialised


def name_of(kernel: Any) -> str:
    return function_of(kernel).__name__.strip("_").removesuffix("_kernel")


@functools.cache
def entry_kernel(*jobs: Any) -> Any:
    """It takes `NAME_i` for job i's arguments, and `end_i`, the next job's first program."""
    ends = [f"end_{i}" for i in range(len(jobs) - 1)]
    parameters, unspecialised, body = [f"{end}: int" for end in ends], [*ends], []
    annotations = {tl.constexpr: ": tl.constexpr", int: ": int"}
    for i, kernel in enumerate(jobs):
        _, *own = inspect.signature(function_of(kernel)).parameters.values()
        parameters += [f"{p.name}_{i}{annotations.get(p.annotation, '')}" for p in own]
        unspecialised += [f"{name}_{i}" for name in _unspecialised[kernel]]
        program = f"program - {ends[i - 1]}" if i else "program"
        call = f"job_{i}({', '.join([program, *(f'{p.name}_{i}' for p in own)])})"
        if i < len(ends):
            body += [f"{'elif' if i else 'if'} program < {ends[i]}:", f"    {call}"]
        else:
            body += ["else:", f"    {call}"] if ends else [call]

    name = "_and_".join(map(name_of, jobs))
    lines = [f"def {name}({', '.join(parameters)}):\n"]
    lines += [f"    {line}\n" for line in ["program = tl.program_id(0)", *body]]
    text, file = "".join(lines), f"<{name}>"
    linecache.cache[file] = (len(text), None, lines, file)
    scope = {"__name__": __name__, "tl": tl} | {f"job_{i}": kernel for i, kernel in enumerate(jobs)}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=unspecialised)
