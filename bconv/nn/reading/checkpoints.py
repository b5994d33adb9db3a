"""Keeps a replaced product replaced when activation checkpointing computes it again."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from bconv import internals
from bconv.nn.reading.calls import leaves

_APPLY = vars(Function)["apply"].__func__.__code__


class Checkpoints:
    """Wraps the code that recomputes a product, so that it is watched, even after the block.

    That is the function of torch's non-reentrant checkpoint, or the whole backward pass of an
    `autograd.Function`, which serves the reentrant checkpoints of any library. One that then does
    not compute the product would give the unedited gradient, so it raises an error.
    """

    def __init__(self, watch: Callable[..., Any]) -> None:
        self._watch = watch
        # How often each product was replaced: in each checkpoint, and in each running rerun.
        self._expected: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()
        self._reruns: list[Counter[str]] = []

    def note(self, name: str, scopes: Sequence[tuple[int, str]]) -> None:
        """Records that the product is being replaced, in whatever checkpoints are running."""
        for seen in self._reruns:
            seen[name] += 1
        hooked = [c for c in internals.running_checkpoints() if not isinstance(c[0], FunctionCtx)]
        is_hooked = torch.is_grad_enabled() and internals.has_saved_tensor_hooks()
        if is_hooked and not (hooked or self._reruns):
            raise RuntimeError(
                f"cannot replace {name!r} with right gradients under saved-tensor hooks, which may "
                "compute it again unedited. Use torch.utils.checkpoint.checkpoint, or no_grad"
            )
        for holder, attribute, depth in (*hooked, *_running_functions(name)):
            if holder not in self._expected:
                expected = self._expected[holder] = Counter()
                within = [path for level, path in scopes if level <= depth]
                function = getattr(holder, attribute)
                if isinstance(holder, FunctionCtx):  # a cycle would keep its graph alive
                    function = functools.partial(_call_weakly, weakref.WeakMethod(function))
                rerun = functools.partial(self._rerun, function, expected, within)
                setattr(holder, attribute, rerun)
            self._expected[holder][name] += 1

    def _rerun(
        self, function: Any, expected: Counter[str], within: list[str], /, *args: Any
    ) -> Any:
        self._reruns.append(seen := Counter[str]())
        try:
            with self._watch(within=within):
                result = function(*args)
        finally:
            self._reruns = [each for each in self._reruns if each is not seen]
        if missed := expected - seen:
            raise split_product_error(next(iter(missed)))
        return result


def split_product_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"cannot replace {name!r} with right gradients, since a checkpoint, an autograd.Function, "
        "a thread or no_grad holds only a part of it, or does not compute it again. Checkpoint the "
        "product with its layers, and do not pass their weights as arguments"
    )


def _running_functions(name: str) -> Iterator[tuple[Any, str, int]]:
    """For each `autograd.Function` in its forward pass: its ctx, the method of that which autograd
    calls for the backward pass, and its depth in the stack."""
    stack = internals.call_stack()
    starts = [depth for depth, frame in enumerate(stack) if frame.f_code is _APPLY]
    for start, end in zip(starts, [*starts[1:], len(stack)], strict=False):
        values = (value for frame in stack[start + 1 : end] for value in _locals(frame))
        ctx = next((value for value in values if isinstance(value, FunctionCtx)), None)
        if ctx is not None:
            is_boxed = getattr(stack[start].f_locals["cls"], "boxed_grads_call", False)
            yield ctx, "apply_boxed" if is_boxed else "apply", start
        elif not torch.is_inference_mode_enabled() and any(
            isinstance(value, Tensor) and value.requires_grad for value in _locals(stack[start])
        ):
            raise RuntimeError(
                f"cannot replace {name!r} with right gradients within an autograd.Function that "
                "has a setup_context. Use torch.utils.checkpoint.checkpoint, or inference_mode"
            )


def _call_weakly(method: Any, *args: Any) -> Any:
    return method()(*args)


def _locals(frame: FrameType) -> Iterator[Any]:
    return leaves(list(frame.f_locals.values()))
