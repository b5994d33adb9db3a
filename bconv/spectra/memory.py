"""Refuses a result that memory cannot hold, before any work is done."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

# Smaller results are not worth the time that asking the system takes.
LARGE_BYTES = 32 << 20
# The limit, the use and the statistics of a container's memory, under cgroup v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def check_fits(what: str, shape: Sequence[int], like: Tensor, remedy: str) -> None:
    needed = math.prod(shape) * like.element_size()
    check_bytes(f"{what} of shape {list(shape)}", needed, like.device, remedy)


def check_bytes(what: str, needed: int, device: torch.device, remedy: str) -> None:
    if needed >= LARGE_BYTES and needed > (free := free_bytes(device)):
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and "
            f"{device} has {free / 2**30:,.1f} GiB free. {remedy}"
        )


def free_bytes(device: torch.device, system: Path = Path("/")) -> float:
    """The memory that is still free, or infinity where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return math.inf
    limits = [1024 * _number(system / "proc/meminfo", r"MemAvailable:\s+", math.inf)]
    for names in _CGROUP_FILES:
        limit, used, statistics = (system / "sys/fs/cgroup" / name for name in names)
        reclaimable = _number(statistics, "inactive_file ", 0)
        limits.append(_number(limit, "", math.inf) - _number(used, "", 0) + reclaimable)
    return min(limits)


def _number(file: Path, label: str, default: float) -> float:
    try:
        found = re.search(rf"^{label}(\d+)", file.read_text(), re.MULTILINE)
    except OSError:
        return default
    return int(found[1]) if found else default
