"""Tells whether the Triton kernels can serve a device, and what else the backend asks of one."""

import functools
import hashlib
import re
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec

import torch

OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot serve tensors on this device, or None if they can."""
    if device.type not in ("cuda", "cpu"):
        return f"the Triton kernels do not run on {device.type} devices"
    if device.type == "cuda" and torch.version.hip:
        return "the Triton kernels are written for NVIDIA's GPUs, and this is ROCm"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        return f"the Triton kernels need compute capability 8.0 or later, which {name} lacks"
    if missing := _missing_triton():
        return missing
    if device.type == "cpu" and not is_interpreted():
        return "CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before Python starts"
    return None


def _missing_triton() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    try:
        version = import_module("triton").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
            return f"the kernels need Triton 3.6 or later; this is {version}"
        import_module("bconv_kernels")
    except Exception as error:  # a broken installation can raise anything
        return f"Triton or the kernels cannot be loaded: {error!r}"
    return None


def is_interpreted() -> bool:
    return bool(import_module("bconv_kernels.precision").INTERPRETED)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which rules out waiting for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    """Waits for the device's current stream only."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@functools.cache
def identity(device: torch.device) -> dict[str, str]:
    """The hardware and versions that may change which candidate is fastest."""
    # The kernels' own text, since a checkout changes without its version.
    sources = sorted(files("bconv_kernels").iterdir(), key=lambda source: source.name)
    text = b"".join(source.read_bytes() for source in sources if source.name.endswith(".py"))
    found = {
        "gpu": "Triton's interpreter",
        "torch": str(torch.__version__),
        "triton": import_module("triton").__version__,
        "kernels": hashlib.sha256(text).hexdigest()[:12],
    }
    if device.type == "cuda" and not is_interpreted():
        found["gpu"] = torch.cuda.get_device_name(device)
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found
