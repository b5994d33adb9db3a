"""The one cache of plans and decisions, and the signature of tensors that its keys hold."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from bconv.ops.reference.call import Tensors

MOST_ENTRIES = 4096

_entries: OrderedDict[Hashable, Any] = OrderedDict()
lookup, clear = _entries.get, _entries.clear


def insert(key: Hashable, value: Any) -> None:
    """Adds an entry, and evicts the oldest if the cache is full."""
    _entries[key] = value
    if len(_entries) > MOST_ENTRIES:
        _entries.popitem(last=False)


def signature(tensors: Tensors) -> tuple[Any, ...]:
    """All that a plan may assume of tensors. Triton compiles anew for an address off 16 bytes."""
    found: list[Any] = []
    for t in tensors:
        if t is None:
            found.append(None)
        else:
            found += t.shape, t.stride(), t.dtype, t.device, t.requires_grad
            found += t.data_ptr() % 16, t.is_neg()
    return tuple(found)
