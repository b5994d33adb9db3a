"""Keeps a replaced product replaced when activation checkpointing computes it again."""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from bconv import internals
from bconv.nn.reading.calls import leaves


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
        hooked = list(internals.running_checkpoints())
        is_hooked = torch.is_grad_enabled() and internals.has_saved_tensor_hooks()
        if is_hooked and not (hooked or self._reruns or internals.is_saving_on_cpu()):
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
    # `Function.apply` itself has no Python frame from torch 2.14 on.
    forwards = set(_forward_codes(Function))
    for depth, frame in enumerate(internals.call_stack()):
        if frame.f_code not in forwards:
            continue
        values = list(leaves(list(frame.f_locals.values())))
        ctx = next((value for value in values if isinstance(value, FunctionCtx)), None)
        if ctx is not None:
            yield ctx, internals.backward_method(ctx), depth
        elif not torch.is_inference_mode_enabled() and any(
            isinstance(value, Tensor) and value.requires_grad for value in values
        ):
            raise RuntimeError(
                f"cannot replace {name!r} with right gradients within an autograd.Function that "
                "has a setup_context. Use torch.utils.checkpoint.checkpoint, or inference_mode"
            )


def _forward_codes(base: Any) -> Iterator[CodeType]:
    """The code of every subclass's `forward`, within any decorators, which others may share."""
    for subclass in base.__subclasses__():
        if code := getattr(inspect.unwrap(subclass.forward), "__code__", None):
            yield code
        yield from _forward_codes(subclass)


def _call_weakly(method: Any, *args: Any) -> Any:
    return method()(*args)
