"""Describes a layer's attributes as JSON, so that a file can compare them with another module's."""

import inspect
import json
import zlib
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

_PLAIN = bool | int | float | str | None
_OTHERS = (list, tuple, Mapping, Namespace, SimpleNamespace, np.ndarray, np.generic, Enum, partial)
_ARRAYS = (np.ndarray, np.generic, Tensor)
# A longer text is replaced by its checksum, and a deeper value by its type.
_LONGEST, _DEEPEST = 200, 4


def is_setting(value: object) -> bool:
    """Whether it is a number, string, function or array, or an object that holds those."""
    if isinstance(value, (_PLAIN, *_OTHERS)) or is_dataclass(value) or inspect.isroutine(value):
        return True
    return bool(_arrays_in(value))


def as_setting(value: object) -> Any:
    """Describes a value as JSON. A function is only named; nothing is rebuilt from the result."""
    described = _described(value, _DEEPEST)
    text = json.dumps(described)
    return described if len(text) <= _LONGEST else _checksum(value, text.encode())


def _described(value: Any, depth: int) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return value
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, np.ndarray):
        return _checksum(value, value.tobytes())
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        return _checksum(value, value.detach().to("cpu", torch.complex128).numpy().tobytes())
    if not depth or isinstance(value, nn.Module) or not is_setting(value):
        return type(value).__name__
    if isinstance(value, partial):
        value = value.func, value.args, value.keywords
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif not isinstance(value, Mapping | list | tuple):
        value = _arrays_in(value)
    if isinstance(value, Mapping):
        return {str(_described(key, 0)): _described(value[key], depth - 1) for key in value}
    return [_described(each, depth - 1) for each in value]


def _arrays_in(value: object) -> dict[str, Any]:
    """Those of a plain object, such as running statistics. A kept distribution is a mere result."""
    if isinstance(value, Tensor | nn.Module | Distribution | ModuleType | type):
        return {}
    attributes = getattr(value, "__dict__", {}).items()
    return {key: each for key, each in attributes if isinstance(each, _ARRAYS)}


def _checksum(value: object, content: bytes) -> str:
    return f"<{type(value).__name__} with checksum {zlib.crc32(content):08x}>"
