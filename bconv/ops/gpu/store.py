"""The candidates' times, kept between runs in the user's cache: one file for each `identity`.

The file is a hint. Whatever it names is checked again before use, and one that cannot be read or
written only costs the time to measure anew.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from bconv.ops.gpu.device import identity
from bconv.storage import cache_folder, write_atomically

VERSION = 2
# RuntimeError: there is no home folder, or JSON is nested too deeply.
_HARMLESS = (OSError, ValueError, RuntimeError)
_LOCK_SECONDS = 2

# For each size of a piece of work, each candidate's times.
Entry = dict[str, dict[str, list[float]]]


def path_for(device: torch.device) -> Path:
    digest = hashlib.sha256(json.dumps(identity(device)).encode()).hexdigest()[:16]
    return cache_folder() / f"gpu-{digest}.json"


def load(device: torch.device, key: str) -> Entry:
    entry: Any = _entries(device).get(key, {})
    with contextlib.suppress(AttributeError, TypeError):
        rows = [row for times in entry.values() for row in times.values()]
        if all([*map(type, row)] == [float] * 3 for row in rows):
            return entry
    return {}


def save(device: torch.device, key: str, entry: Entry) -> None:
    """Adds to what the key has."""
    with contextlib.suppress(*_HARMLESS):
        path = path_for(device)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a distributed run all measure at once.
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            entries = _entries(device) | {key: load(device, key) | entry}
            content = {"version": VERSION, **identity(device), "seconds": entries}
            write_atomically(path, json.dumps(content).encode())


def _entries(device: torch.device) -> dict[str, Any]:
    with contextlib.suppress(*_HARMLESS):
        match json.loads(path_for(device).read_bytes()):
            case {"version": version, "seconds": dict(entries)} if version == VERSION:
                return entries
    return {}
