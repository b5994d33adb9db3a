"""Which kernels serve a call."""

import functools
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from bconv.ops.buffers import release_idle
from bconv.ops.call import Call, Gradients
from bconv.ops.gpu.device import is_interpreted, obstacle

BACKENDS = ("reference", "cpu", "triton")

NOT_BUILT = (
    "bconv was installed without its CPU kernels. To build them, install g++ and Python's headers "
    "(sudo apt-get install g++ python3-dev), then reinstall without BCONV_SKIP_CPU_KERNELS"
)


class Kernels(Protocol):
    """One operation on one backend. Both passes write into tensors that the caller made.

    Two more methods are optional. `loses_to_eager_torch(call, training)` declines a call outside
    compiled graphs. `specialised()` gives kernels that will only ever see one signature.
    """

    def covers(self, call: Any) -> bool: ...

    def pays_off(self, call: Any, training: bool) -> bool:
        """Whether the kernels should beat the reference on this call, which they cover."""

    def forward(self, call: Any, out: Tensor, kept: Tensor | None) -> None: ...

    def backward(self, call: Any, grad: Tensor, kept: Tensor, outs: Gradients) -> None: ...


def forced_backend() -> str | None:
    name = os.environ.get("BCONV_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"BCONV_BACKEND must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


def cpu_settings() -> tuple[object, ...]:
    """All that choose_kernels depends on for CPU tensors, beside their layouts and dtypes."""
    environment = os.environ
    return (
        environment.get("BCONV_BACKEND"),
        environment.get("BCONV_CPU_ISA"),
        torch.get_num_threads(),
    )


def choose_kernels(operation: str, call: Call, training: bool) -> Kernels | None:
    """None stands for the reference, which also serves what a forced backend does not cover."""
    forced = forced_backend()
    if forced == "reference" or call.x.is_meta or not (call.x.numel() and call.kept_bytes()):
        return None
    if call.x.is_cpu and forced != "triton":
        if forced == "cpu" and not has_cpu_kernels():
            raise RuntimeError(f"BCONV_BACKEND=cpu, but {NOT_BUILT}")
        kernels = _cpu_kernels(operation)
    elif forced == "cpu":
        raise ValueError(f"BCONV_BACKEND=cpu needs CPU tensors; got one on {call.x.device}")
    else:
        kernels = _triton_kernels(operation) if uses_triton(call.x.device) else None
    if kernels and kernels.covers(call) and (forced == "cpu" or kernels.pays_off(call, training)):
        return kernels
    return None


def uses_triton(device: torch.device) -> bool:
    """Whether tensors on this device go to the Triton backend. Loads Triton only if they might."""
    forced = forced_backend()
    if forced == "triton":
        if reason := obstacle(device):
            raise RuntimeError(f"BCONV_BACKEND=triton, but {reason}")
        return True
    return forced is None and device.type == "cuda" and _is_ready(device)


def release_memory() -> None:
    """Frees what the CPU kernels keep between calls: idle buffers and this thread's workspace."""
    release_idle()
    if has_cpu_kernels():
        import_module("bconv._cpu").release_memory()


@functools.cache
def has_cpu_kernels() -> bool:
    return find_spec("bconv._cpu") is not None


@functools.cache
def _cpu_kernels(operation: str) -> Kernels | None:
    if not has_cpu_kernels():
        warnings.warn(f"{NOT_BUILT}. Until then it runs at plain PyTorch's speed.", stacklevel=1)
        return None
    return cast(Kernels, import_module(f"bconv.ops.cpu.{operation}"))


@functools.cache
def _is_ready(gpu: torch.device) -> bool:
    reason = obstacle(gpu)
    if reason is None and is_interpreted():
        reason = "TRITON_INTERPRET is set, and the interpreter is far too slow"
    if reason is not None:
        warnings.warn(f"bconv runs plain PyTorch on {gpu}: {reason}", stacklevel=1)
    return reason is None


@functools.cache
def _triton_kernels(operation: str) -> Kernels:
    return cast(Kernels, import_module(f"bconv.ops.gpu.{operation}").KERNELS)
