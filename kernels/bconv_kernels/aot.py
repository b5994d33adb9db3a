"""Compile a recorded launch for a GPU that need not be there, and read what it would use."""

import re
from dataclasses import dataclass

from .launch import Launch, cdiv
from .triton_internals import compile_for


@dataclass(frozen=True)
class Binary:
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ptx: str


def compile_launch(launch: Launch, capability: int) -> Binary:
    """Build what running `launch` would. Triton must not be in its interpreter mode."""
    built = compile_for(launch.kernel, launch.arguments | launch.options, capability)
    # A thread's stack holds its spills and the arrays that the source declares, as cos's does.
    declared = sum(int(size) for size in re.findall(r"__local_depot\d+\[(\d+)\]", built.ptx))
    spilled = max(0, built.stack_bytes - cdiv(declared, 8) * 8)
    return Binary(built.shared_bytes, built.registers, spilled, built.ptx)
