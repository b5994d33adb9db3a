"""From a call's arguments to what runs it: prepared once for each signature, then looked up."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv.internals import is_watched, raw_variable
from bconv.ops.backends import forced_backend, prepare
from bconv.ops.cache import recall, remember, signature
from bconv.ops.gpu import selection
from bconv.ops.gpu.device import is_capturing
from bconv.ops.plain import copy_each, plain_function, plain_plan
from bconv.ops.prepared import Prepared
from bconv.ops.reference.call import Call, Plan, Tensors, rebuilder, split

# From this size on, a CPU layer recomputes its branches in the backward pass, a part at a time.
SAVE_LIMIT_BYTES = 128 << 20
RECOMPUTED_PART_BYTES = 32 << 20

_BACKEND, _ISA = map(os.environ.encodekey, ("BCONV_BACKEND", "BCONV_CPU_ISA"))


def find(kind: Any, tensors: Any, options: tuple[Any, ...], needs: Any = None) -> Any:
    """A function of these tensors, which nobody may be watching, that gives the call's output.

    The operator passes the gradients that it `needs`, and gets a `Prepared` even without kernels.
    """
    backend, grad = raw_variable(_BACKEND), torch.is_grad_enabled()
    try:
        settings: Any = (raw_variable(_ISA), torch.get_num_threads())
        if backend or not tensors[0].is_cpu:
            settings += selection.settings(tensors[0])
        key = (kind, options, needs, grad, backend, settings, signature(tensors))
        if found := recall(key):
            return found
    except (AttributeError, TypeError, RuntimeError):
        return _find_unusual(kind, tensors, options, needs)
    found = _prepare(_checked(kind, tensors, options), needs)
    # What is chosen during a capture may be a makeshift, and a tensor could change in the key.
    numbers = [n for option in options for n in (option if type(option) is tuple else [option])]
    if not is_capturing(tensors[0].device) and Tensor not in map(type, numbers):
        remember(key, found)
    return found


def kernels_for(call: Any) -> Prepared | None:
    """For an operation without a gradient, whose caller has its own way through plain PyTorch."""
    tensors, options = split(call)
    if is_watched(tensors):
        return None
    with torch.no_grad():
        found = find(type(call), tensors, options)
    return found if isinstance(found, Prepared) else None


def is_worth_saving(call: Call) -> bool:
    if not call.x.is_cpu or call.saved_bytes() < SAVE_LIMIT_BYTES:
        return True
    # A part is whole samples, so recomputing huge ones would save little.
    return call.saved_bytes() > 2 * RECOMPUTED_PART_BYTES * call.x.shape[0]


def recompute_and_backward(call: Any, grad: Tensor, outs: Tensors) -> None:
    grad_x, *wanted = outs
    needs, ((_, *parameters), options) = tuple(out is not None for out in outs), split(call)
    exact = torch.promote_types(grad.dtype, torch.float32)
    totals = [None if out is None else torch.zeros_like(out, dtype=exact) for out in wanted]
    samples = max(1, RECOMPUTED_PART_BYTES * len(grad) // max(1, call.saved_bytes()))
    for start in range(0, len(grad), samples):
        rows = slice(start, start + samples)
        tensors = (call.x[rows], *parameters)
        part = find(type(call), tensors, options, needs)
        share_x, *shares = part.backward(tensors, grad[rows], part.forward(tensors)[1])
        if grad_x is not None:
            grad_x[rows] = share_x
        for total, share in zip(totals, shares, strict=True):
            if total is not None:
                total.add_(share)
    copy_each(wanted, totals)


def _checked(kind: Any, tensors: Tensors, options: Sequence[Any]) -> Any:
    call = kind(*tensors, *options)
    return call.checked() if hasattr(call, "checked") else call


def _find_unusual(kind: Any, tensors: Any, options: tuple[Any, ...], needs: Any) -> Any:
    """Bad input, options in lists, or tensors without strides, such as sparse ones."""
    if needs is None and getattr(tensors[0], "is_nested", False):
        return plain_function(kind(*tensors, *options), tuned=False)
    call = _checked(kind, tensors, options)
    if any(type(a) is not type(b) for a, b in zip(options, split(call)[1], strict=True)):
        return find(kind, tensors, split(call)[1], needs)
    return plain_function(call, tuned=False)


def _prepare(call: Call, needs: Sequence[bool] | None) -> Callable[..., Tensor]:
    if needs is not None:
        with torch.no_grad():  # which tells the GPU's trials that autograd is not theirs to use
            return Prepared(call, prepare(call, needs) or plain_plan(call), needs)
    grad = torch.is_grad_enabled()
    needs = tuple(grad and t is not None and t.requires_grad for t in split(call)[0])
    plan = prepare(call, needs)
    if plan is None:
        return plain_function(call, not call.x.is_complex() and forced_backend() != "reference")
    if not any(needs) or is_worth_saving(call):
        return Prepared(call, plan, needs)
    rebuild = rebuilder(call)

    def backward(tensors: Tensors, grad: Tensor, _: Tensor, outs: Tensors) -> None:
        recompute_and_backward(rebuild(tensors), grad, outs)

    return Prepared(call, Plan(plan.forward, backward), needs, saves=False)
