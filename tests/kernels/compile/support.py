"""Compiles a recorded launch for a GPU that need not be here, and reads what it would use.

This uses undocumented names of Triton's, which tests/kernels/test_triton_internals.py checks.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton
from bconv_kernels.launch import Launch, cdiv
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature


@dataclass(frozen=True)
class Binary:
    ptx: str
    shared_bytes: int
    spilled_bytes: int


_binaries: dict[tuple, Binary] = {}


def compile_launch(launch: Launch, capability: int) -> Binary:
    """Takes the steps of JITFunction.run, which would ask a driver for the target."""
    kernel, arguments = launch.kernel, launch.arguments | launch.options
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, options = binder(**arguments)
    key = (kernel, f"{specialisation} {options}", capability)
    if key not in _binaries:
        options, *source = kernel._pack_args(backend, arguments, bound, specialisation, options)
        built = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
        _binaries[key] = Binary(built.asm["ptx"], built.metadata.shared, _spilled_bytes(built.asm))
    return _binaries[key]


def _spilled_bytes(asm: dict) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    stack = int(re.findall(r"\bSTACK:(\d+)", report)[-1])
    # A thread's stack holds its spills and the arrays that the source declares, as cos's does.
    declared = sum(int(size) for size in re.findall(r"__local_depot\d+\[(\d+)\]", asm["ptx"]))
    return max(0, stack - cdiv(declared, 8) * 8)
