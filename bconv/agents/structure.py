"""Records and compares a module's layers and their settings, which its `state_dict` leaves out."""

import json
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from bconv.agents.settings import as_setting, is_setting
from bconv.internals import has_forward_hooks

# By the layer's name: its class under "class", and its settings. The root's name is "".
Structure = dict[str, dict[str, Any]]
# The settings of these packages' layers change only when someone changes them. A user's own
# attribute may be anything, such as a count of calls.
_LIBRARIES = ("torch.", "bconv.")
# Marks a layer with a hook, or with a `forward` that the user replaced. No attribute has this name.
_HOOKED = "is hooked"
# None of these attributes changes what a layer computes from its weights.
_BOOKKEEPING = {*vars(nn.Module()), "inplace"}
_LAZY, _LAZY_SIZES = "torch.Lazy", ("in_features", "in_channels", "num_features")


def structure_of(agent: nn.Module) -> Structure:
    """Each layer's class and settings, as JSON. Classes are named to be compared, not imported."""
    structure: Structure = {}
    for name, layer in agent.named_modules(remove_duplicate=False):
        kind = f"{type(layer).__module__.partition('.')[0]}.{type(layer).__name__}"
        attributes = dict(_attributes(layer, private=not kind.startswith(_LIBRARIES)))
        forward = attributes.pop("forward", None)
        settings = {key: as_setting(each) for key, each in attributes.items() if is_setting(each)}
        if has_forward_hooks(layer) or not (forward is None or _is_ours(forward)):
            settings[_HOOKED] = True
        structure[name] = settings | {"class": kind}
    return json.loads(json.dumps(structure))


def differences(saved: Structure, given: Structure, noun: str) -> Iterator[tuple[str, bool]]:
    """Yields each difference as a clause about `noun`, and whether it surely changes outputs."""
    for names, has in ((saved.keys() - given, "has no"), (given.keys() - saved, "has the extra")):
        for name in sorted(names):
            yield f"{noun} {has} layer {name}", True
    for name in (name for name in saved if name in given):
        old, new, where = saved[name], given[name], f"{name} of {noun}" if name else noun
        sure = old["class"].startswith(_LIBRARIES) or new["class"].startswith(_LIBRARIES)
        # A user's class may move, as from __main__ to a package.
        moved = not sure and old["class"].partition(".")[2] == new["class"].partition(".")[2]
        if old["class"] != new["class"] and not moved:
            yield f"{where} is a {new['class']}, not a {old['class']}", sure
        for key in (key for key in old if key != "class"):
            if key in new:
                if repr(old[key]) != repr(new[key]) and old[key] != new[key]:  # NaN equals NaN here
                    yield f"{where} has {key}={new[key]!r}, not {old[key]!r}", sure
            elif key == _HOOKED:
                yield f"{where} lacks a hook or a replaced forward", False
            elif not sure and not key.startswith("_"):  # torch's attributes vary between releases
                yield f"{where} lacks {key}={old[key]!r}", False
    if list(saved) != list(given) and saved.keys() == given.keys():
        for name in (name for name in saved if saved[name]["class"] == "torch.Sequential"):
            if _children(saved, name) != _children(given, name):
                yield f"{name or 'the root'} of {noun} has its layers in another order", True


def check_structure(saved: Structure, into: nn.Module) -> None:
    """Refuses a module that is another network, and warns if only a user's attribute differs."""
    given = structure_of(into)
    for name, layer in into.named_modules(remove_duplicate=False):
        is_lazy = isinstance(layer, LazyModuleMixin)
        if is_lazy and name in saved and not given[name]["class"].startswith(_LAZY):
            given[name] = saved[name]  # any setting of a user's class may await the first call
    found = list(differences(_as_called(saved), _as_called(given), "into"))
    if sure := next((text for text, is_sure in found if is_sure), None):
        raise ValueError(sure)
    if found:
        listed = "; ".join(text for text, _ in found)
        warnings.warn(f"into differs from the agent that was saved: {listed}", stacklevel=5)


def is_intercepted(agent: nn.Module) -> bool:
    """Whether a hook, or a method replaced on an instance, has a say in the outputs."""
    return any(
        has_forward_hooks(layer) or any(map(callable, dict(_attributes(layer)).values()))
        for layer in agent.modules()
    )


def loose_tensors(agent: nn.Module) -> dict[str, Tensor]:
    """The tensors that `state_dict` leaves out: plain attributes and non-persistent buffers."""
    found = dict(agent.named_buffers(remove_duplicate=False))
    for name, layer in agent.named_modules():
        for key, value in vars(layer).items():
            # One with a history is a result that was kept, and no state.
            if isinstance(value, Tensor) and value.grad_fn is None:
                found[f"{name}.{key}".lstrip(".")] = value
    listed = agent.state_dict()
    return {key: tensor for key, tensor in found.items() if key not in listed}


def check_registered(agent: nn.Module) -> None:
    """Refuses weights in a plain list, dict or the like, which no `state_dict` holds."""
    known = set(map(id, agent.parameters()))
    for name, layer in agent.named_modules():
        for key, value in vars(layer).items():
            for item in _contents(value, set()):
                weights = item.parameters() if isinstance(item, nn.Module) else [item]
                if any(isinstance(w, nn.Parameter) and id(w) not in known for w in weights):
                    raise ValueError(
                        f"{f'{name}.{key}'.lstrip('.')} keeps weights in a plain "
                        f"{type(value).__name__}; use nn.ModuleList, nn.ModuleDict or "
                        "nn.ParameterList"
                    )


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """All that a plain container holds, however deeply."""
    if isinstance(value, Mapping):
        items: Iterable[Any] = value.values()
    elif isinstance(value, list | tuple | set | deque):
        items = value
    elif isinstance(value, SimpleNamespace) or is_dataclass(value):
        items = getattr(value, "__dict__", {}).values()
    else:
        return
    seen.add(id(value))
    for item in items:
        yield item
        if not (isinstance(item, nn.Module) or id(item) in seen):
            yield from _contents(item, seen)


def _as_called(structure: Structure) -> Structure:
    """Describes torch's lazy layers as those that they become.

    Their input size stays 0 if they were loaded before their first call. The weights tell it.
    """
    result = {}
    for name, layer in structure.items():
        kind = layer["class"]
        unknown = _LAZY_SIZES if kind.startswith("torch.") else ()
        result[name] = {k: v for k, v in layer.items() if not (k in unknown and v == 0)}
        if kind.startswith(_LAZY):
            result[name]["class"] = kind.replace(_LAZY, "torch.")
            result[name].pop(_HOOKED, None)
    return result


def _attributes(layer: nn.Module, private: bool = False) -> Iterator[tuple[str, Any]]:
    for key, value in vars(layer).items():
        if key not in _BOOKKEEPING and (private or not key.startswith("_")):
            yield key, value


def _is_ours(forward: Any) -> bool:
    """Whether `fuse` put this method there, which changes only the speed."""
    return str(getattr(getattr(forward, "func", forward), "__module__", "")).startswith("bconv.")


def _children(structure: Structure, parent: str) -> list[str]:
    return [name for name in structure if name and name.rpartition(".")[0] == parent]
