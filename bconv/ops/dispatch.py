"""From a call's arguments to what runs it: prepared once for each signature, then looked up."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv.internals import is_intercepted, raw_variable
from bconv.ops.backends import forced_backend, prepare
from bconv.ops.cache import insert, lookup, signature
from bconv.ops.gpu.device import is_capturing
from bconv.ops.gpu.settings import settings as gpu_settings
from bconv.ops.plain import plain_function, plain_plan
from bconv.ops.prepared import Prepared
from bconv.ops.recompute import is_worth_saving, recomputing
from bconv.ops.reference.call import Call, Tensors, split

_BACKEND, _ISA = map(os.environ.encodekey, ("BCONV_BACKEND", "BCONV_CPU_ISA"))


def find(
    kind: Any, tensors: Any, options: tuple[Any, ...], needs: Any = None, saves: bool = True
) -> Any:
    """Returns the function of these tensors that computes the call. Nothing may intercept them.

    The operator passes the gradients that it `needs`, and whether its forward pass `saves`. It
    gets a `Prepared` even without kernels.
    """
    backend, grad = raw_variable(_BACKEND), torch.is_grad_enabled()
    try:
        settings: Any = (raw_variable(_ISA), torch.get_num_threads())
        if backend or not tensors[0].is_cpu:
            settings += gpu_settings(tensors[0])
        key = (kind, options, needs, saves, grad, backend, settings, signature(tensors))
        if found := lookup(key):
            return found
    except (AttributeError, TypeError, RuntimeError):
        return _find_unusual(kind, tensors, options, needs, saves)
    found = _prepare(_checked(kind, tensors, options), needs, saves)
    # What is chosen during a capture may be a makeshift, and a tensor could change in the key.
    numbers = [n for option in options for n in (option if type(option) is tuple else [option])]
    if not is_capturing(tensors[0].device) and Tensor not in map(type, numbers):
        insert(key, found)
    return found


def kernels_for(call: Any) -> Prepared | None:
    """For an operation without a gradient, whose caller has its own way through plain PyTorch."""
    tensors, options = split(call)
    if is_intercepted(tensors):
        return None
    with torch.no_grad():
        found = find(type(call), tensors, options)
    return found if isinstance(found, Prepared) else None


def has_plan(call: Any, needs: Sequence[bool], must_save: bool) -> bool:
    """Whether the operator would run kernels. It asks no tensor for its memory, so it is safe
    under any transform."""
    tensors, options = split(call)
    if not all(t is None or t.layout == torch.strided for t in tensors):
        return False
    layouts = tuple(t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors)
    settings = raw_variable(_BACKEND), raw_variable(_ISA), torch.get_num_threads()
    key: Any = (has_plan, type(call), options, tuple(needs), must_save, settings, layouts)
    if (found := lookup(key)) is None:
        insert(key, found := prepare(call, needs, must_save) is not None)
    return found


def _checked(kind: Any, tensors: Tensors, options: Sequence[Any]) -> Any:
    call = kind(*tensors, *options)
    return call.checked() if hasattr(call, "checked") else call


def _find_unusual(kind: Any, tensors: Any, options: Any, needs: Any, saves: bool) -> Any:
    """Bad input, options in lists, or tensors without strides, such as sparse ones."""
    if needs is None and getattr(tensors[0], "is_nested", False):
        return plain_function(kind(*tensors, *options), tuned=False)
    call = _checked(kind, tensors, options)
    if any(type(a) is not type(b) for a, b in zip(options, split(call)[1], strict=True)):
        return find(kind, tensors, split(call)[1], needs, saves)
    return plain_function(call, tuned=False)


def _prepare(call: Call, needs: Sequence[bool] | None, saves: bool) -> Callable[..., Tensor]:
    kind, (tensors, options) = type(call), split(call)
    if needs is None:
        needs = tuple(
            torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors
        )
        if (plan := prepare(call, needs)) is None:
            return plain_function(call, not call.x.is_complex() and forced_backend() != "reference")
        saves = not any(needs) or is_worth_saving(call)
    else:
        with torch.no_grad():  # which tells the GPU's trials that autograd is not theirs to use
            plan = prepare(call, needs, must_save=saves and any(needs)) or plain_plan(call)
    if not saves:
        plan = recomputing(call, plan, lambda part: find(kind, part, options, needs))
    return Prepared(call, plan, needs)
