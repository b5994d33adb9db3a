"""Runs a model and leaves no trace of the run."""

import collections
import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.fusion.copying import Detaching

_CONTAINERS = (list, collections.deque, set, dict, collections.OrderedDict, collections.defaultdict)


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Restores the parameters, buffers and attributes of every module, and the random states."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("the model has lazy layers without weights yet; call it once first")
    device = next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), None)
    with contextlib.ExitStack() as stack:
        accelerators = {"device_type": device.type} if device else {}
        indices = {t.device.index for t in tensors if device and t.device.type == device.type}
        stack.enter_context(torch.random.fork_rng(indices, **accelerators))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        copies: dict[int, Tensor] = {}
        contents: list[tuple[Any, Any]] = []
        stack.callback(_refill, contents)
        for module in model.modules():
            attributes = {**vars(module), **dict(module.named_buffers("", False, False))}
            for value in (vars(module), *attributes.values()):
                if type(value) in _CONTAINERS:
                    contents.append((value, copy.copy(value) if value else ()))
                elif isinstance(value, torch.Generator):
                    stack.callback(value.set_state, value.get_state())
            for name, value in attributes.items():
                if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                    stack.callback(setattr, module, name, value)
                    setattr(module, name, copies.setdefault(id(value), value.detach().clone()))
        stack.enter_context(_CopyOnWrite(model, stack))
        yield


def copied_inputs(model: nn.Module, inputs: Any) -> Any:
    """Copies of the tensors, and of objects that the model may change, such as a key-value cache.

    Modules and functions are shared, as is what has no attributes or cannot be copied.
    """
    memo = {id(part): part for part in (*model.modules(), *model.parameters())}

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        if callable(value) or not getattr(value, "__dict__", None):
            return value
        try:
            with Detaching():
                return copy.deepcopy(value, dict(memo))
        except (TypeError, RuntimeError):  # it holds a lock or an open file, say
            return value

    return internals.tree_map_only(object, copied, inputs)


def _refill(contents: list[tuple[Any, Any]]) -> None:
    for container, items in contents:
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(items)


class _CopyOnWrite(internals.EagerDispatchMode):
    """Saves a parameter just before it is written to, as by a masked layer, and restores it later.

    Copying them all could take too much memory, and few models write to any.
    """

    def __init__(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self.undo = undo
        self.unsaved: dict[int, list[Tensor]] = {}
        for parameter in model.parameters():
            if address := _address(parameter):
                self.unsaved.setdefault(address, []).append(data := parameter.data)
                undo.callback(_restore_data, parameter, data)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in internals.written_arguments(func, args, kwargs):
            for data in self.unsaved.pop(_address(tensor), []):
                self.undo.callback(data.copy_, data.clone())
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    has_one = type(tensor) in internals.ORDINARY_TYPES and internals.has_memory(tensor)
    return tensor.untyped_storage().data_ptr() if has_one else 0


def _restore_data(parameter: nn.Parameter, data: Tensor) -> None:
    if not parameter.is_set_to(data):
        parameter.data = data
