"""Stores the candidates' times between runs in the user's cache, one file for each `identity`.

The file is a hint. Whatever it names is checked again before use, and one that cannot be read or
written only costs the time to measure anew.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from bconv.ops.gpu.device import identity
from bconv.storage import cache_folder

if TYPE_CHECKING:
    from bconv.json_format import JsonFormat

VERSION = 2
# RuntimeError: there is no home folder.
_HARMLESS = (OSError, ValueError, RuntimeError)
_LOCK_SECONDS = 2

# For each size of a piece of work, each candidate's times.
Entry = dict[str, dict[str, list[float]]]


def path_for(device: torch.device) -> Path:
    digest = hashlib.sha256(json.dumps(identity(device)).encode()).hexdigest()[:16]
    return cache_folder() / f"gpu-{digest}.json"


def load(device: torch.device, key: str) -> Entry:
    """The times stored under this key, or none if they are damaged."""
    entry: Any = _entries(device).get(key, {})
    with contextlib.suppress(AttributeError, TypeError):
        rows = [row for times in entry.values() for row in times.values()]
        if all([*map(type, row)] == [float] * 3 for row in rows):
            return entry
    return {}


def save(device: torch.device, key: str, entry: Entry) -> None:
    """Adds these sizes' times to those stored under the key."""
    from filelock import FileLock  # slow to import, and calls on the CPU never get here

    with contextlib.suppress(*_HARMLESS):
        path = path_for(device)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a distributed run all measure at once.
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            entries = _entries(device) | {key: load(device, key) | entry}
            _format().save(path, {**identity(device), "seconds": entries})


def _entries(device: torch.device) -> dict[str, Any]:
    with contextlib.suppress(*_HARMLESS):
        return _format().load(path_for(device), lambda stored: {**stored["seconds"]})
    return {}


def _format() -> "JsonFormat":
    from bconv.json_format import JsonFormat  # calls on the CPU never need it

    return JsonFormat("bconv-gpu-times", VERSION, "GPU kernels' times", oldest_version=VERSION)
