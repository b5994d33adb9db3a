"""Chooses the backend that serves a call, and imports it on first use."""

import functools
import os
import warnings
from collections.abc import Sequence
from importlib import import_module

import torch

from bconv.ops.buffers import release_idle
from bconv.ops.gpu.device import is_interpreted, obstacle
from bconv.ops.reference.call import Call, Plan, split

BACKENDS = ("reference", "cpu", "triton")

_NOT_BUILT = (
    "bconv was installed without its CPU kernels. To build them, get a C++20 compiler and Python's "
    "headers (sudo apt-get install g++ python3-dev; on macOS, xcode-select --install), then "
    "reinstall bconv with pip's --force-reinstall --no-deps --no-cache-dir, and without "
    "BCONV_SKIP_CPU_KERNELS"
)


def forced_backend() -> str | None:
    name = os.environ.get("BCONV_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ValueError(f"BCONV_BACKEND must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name


def prepare(call: Call, needs: Sequence[bool], must_save: bool = False) -> Plan | None:
    """The call's plan. None stands for plain PyTorch, which serves what no backend covers.

    `needs` says which tensors get a gradient. With `must_save`, the caller has already promised
    the branches to a compiled graph, so a plan that saves them is preferred.
    """
    forced, x = forced_backend(), call.x
    dense = all(t is None or (t.layout == torch.strided and t.numel()) for t in split(call)[0])
    if forced == "reference" or x.is_meta or not dense:
        return None
    if not x.is_cpu and forced == "cpu":
        raise ValueError(f"BCONV_BACKEND=cpu needs CPU tensors; got one on {x.device}")
    if uses_triton(x.device):
        import_module("bconv.ops.gpu.algorithms")  # which loads Triton
        return import_module("bconv.ops.gpu.selection").prepare(call, needs)
    if forced == "cpu" and not has_cpu_kernels():
        raise RuntimeError(f"BCONV_BACKEND=cpu, but {cpu_obstacle()}")
    if x.is_cpu and _is_cpu_ready():
        return import_module("bconv.ops.cpu").prepare(call, needs, forced == "cpu", must_save)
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
    """Frees what the CPU kernels keep between calls: idle buffers and this thread's workspace.

    Results stay valid, and later calls allocate what they need again.

    Example:
        >>> y = bconv.BConv2D(16, 16, 7)(torch.randn(8, 16, 32, 32))
        >>> bconv.release_memory()
    """
    release_idle()
    if has_cpu_kernels():
        import_module("bconv._cpu").release_memory()


def has_cpu_kernels() -> bool:
    return cpu_obstacle() is None


@functools.cache
def cpu_obstacle() -> str | None:
    """Why the CPU kernels cannot run, if they cannot."""
    try:
        import_module("bconv._cpu")
    except ModuleNotFoundError:
        return _NOT_BUILT
    except ImportError as error:
        return f"bconv cannot load its CPU kernels: {error}"
    return None


@functools.cache
def _is_cpu_ready() -> bool:
    if not has_cpu_kernels():
        slower = "Layers, training and decompositions on the CPU run at plain PyTorch's speed"
        warnings.warn(f"{slower}, since {cpu_obstacle()}.", stacklevel=1)
    return has_cpu_kernels()


@functools.cache
def _is_ready(gpu: torch.device) -> bool:
    reason = obstacle(gpu)
    if reason is None and is_interpreted():
        reason = "TRITON_INTERPRET is set, and the interpreter is far too slow"
    if reason is not None:
        warnings.warn(f"bconv runs plain PyTorch on {gpu}: {reason}", stacklevel=1)
    return reason is None
