"""Compile a recorded launch for a GPU that need not be there, and read what it would use."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import create_function_from_signature

from .launch import Launch, cdiv

# The most that one block may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}


@dataclass(frozen=True)
class Binary:
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ptx: str


_binaries: dict[tuple[str, int], Binary] = {}


def compile_launch(launch: Launch, capability: int) -> Binary:
    """Build what running `launch` would. Triton must not be in its interpreter mode."""
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    # The steps of JITFunction.run, which would ask a driver for the target.
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    arguments = launch.arguments | launch.options
    bound, specialisation, options = bind(**arguments)
    key = (f"{launch.name} {specialisation} {options}", capability)
    if key not in _binaries:
        options, *source = kernel._pack_args(backend, arguments, bound, specialisation, options)
        built = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
        _binaries[key] = _describe(built)
    return _binaries[key]


def _describe(built: CompiledKernel) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}
    # A thread's stack holds its spills and the arrays that the source declares, as cos's does.
    ptx = built.asm["ptx"]
    declared = sum(int(size) for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    spilled = max(0, usage["STACK"] - cdiv(declared, 8) * 8)
    return Binary(built.metadata.shared, usage["REG"], spilled, ptx)
