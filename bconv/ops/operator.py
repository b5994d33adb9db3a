"""Registers an operation with torch.library, for compilers, tracers and transforms.

`bconv::NAME(*arguments, keep)` returns the output and what the backward pass needs, which is
empty unless `keep`. `bconv::NAME_backward(grad, kept, *arguments, needs)` returns a gradient for
each tensor argument, empty where none is needed. Exported programs store these names.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv.internals import (
    ORDINARY_TYPES,
    is_intercepted,
    is_transformed,
    is_wrapper,
    needs_torchs_own_operations,
    no_autocast,
)
from bconv.ops.autograd import Derivatives
from bconv.ops.backends import uses_triton
from bconv.ops.checks import autocast
from bconv.ops.dispatch import find, has_plan
from bconv.ops.recompute import is_worth_saving
from bconv.ops.reference.conv import ConvCall

_LIBRARY = torch.library.Library("bconv", "DEF")


class Operator:
    """One operation: its registered forward and backward operators, and the way into them."""

    def __init__(
        self, name: str, kind: Any, tensors: str, options: str, overload: str = ""
    ) -> None:
        """`kind` is the operation's `Call`; `tensors` and `options` are the schema."""
        self.kind, self.tensor_count = kind, tensors.count("Tensor")
        arguments = ", ".join(filter(None, [tensors, options]))
        results = ", ".join(["Tensor"] * self.tensor_count)
        self.op = _define(
            f"{name}{overload}({arguments}, bool keep) -> (Tensor, Tensor)",
            self._forward,
            self._outputs,
        )
        backward_op = _define(
            f"{name}_backward(Tensor grad, Tensor kept, {arguments}, bool[] needs) -> ({results})",
            self._backward,
            self._gradient_outputs,
        )
        self.derivatives = Derivatives(self.op, backward_op, kind, self.tensor_count, _LIBRARY)
        if self.tensor_count > 1:  # autocast leaves a pool alone
            for device in ("CPU", "CUDA", "MPS", "XPU"):
                _LIBRARY.impl(self.op, self._under_autocast, f"Autocast{device}")

    def __call__(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
        """Checks the call, and returns its output."""
        if not is_intercepted(tensors):
            return find(self.kind, tensors, options)(*tensors)
        call = self.kind(*tensors, *options).checked()
        if call.x.is_complex() or call.x.is_nested or any(is_wrapper(t) for t in tensors):
            return call.reference()
        needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
        if torch.compiler.is_compiling():
            for_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
            if for_onnx or is_transformed(tensors) or call.is_left_to_compiler():
                return call.reference()
            # A limit on the size would bound an exported program's dynamic dimensions.
            keep = any(needs) and not torch.compiler.is_exporting() and _saves(call)
            return self.op(*call, keep)[0]
        if not ORDINARY_TYPES.issuperset(map(type, tensors)) or needs_torchs_own_operations():
            return call.reference()
        keep = any(needs) and _saves(call)
        # Here a GPU's trials would be transformed too. They run inside the operator instead.
        if not (uses_triton(call.x.device) or has_plan(call, needs, keep)):
            return call.reference()
        return self.derivatives.function.apply(*call, keep)[0]

    def alias_old_schema(self, schema: str, added: Callable[..., Any]) -> None:
        """Registers a schema that lacks the last option, so that older exported programs still run.

        `added` infers that option from the other arguments.
        """

        def run(*old: Any) -> Any:
            return self.derivatives.guarded(self.op, *old[:-1], added(*old), old[-1])

        name = _LIBRARY.define(f"{schema} -> (Tensor, Tensor)")
        _LIBRARY.impl(name, run, "CompositeImplicitAutograd")

    def _under_autocast(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """For exported programs, which call the operator without the function that would cast."""
        count, keep = self.tensor_count, arguments[-1]
        x, call = arguments[0], self.kind(*autocast(arguments[:count]), *arguments[count:-1])
        with no_autocast():
            if call.x is x or not getattr(call, "residual", False):
                return self.op(*call, keep)
            # The residual keeps x's own precision, as it does after two convolutions.
            out, saved = self.op(*call._replace(residual=False), keep)
            return out + x, saved

    def _split(self, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        """From an operator's arguments, in which the dispatcher makes lists of tuples."""
        options = [tuple(a) if type(a) is list else a for a in arguments[self.tensor_count : -1]]
        return arguments[: self.tensor_count], tuple(options)

    def _outputs(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        call = self.kind(*arguments[:-1]).checked()
        out = call.empty_output()
        return out, call.empty_saved() if arguments[-1] else out.new_empty(0)

    def _forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, options = self._split(arguments)
        needs = tuple(arguments[-1] and t is not None and t.dtype != torch.uint8 for t in tensors)
        out, saved = find(self.kind, tensors, options, needs).forward(tensors)
        if arguments[-1] and saved is None:  # the caller wants what this plan does without
            call = self.kind(*tensors, *options)
            saved = call.empty_saved().copy_(call.output_and_saved()[1])
        return out, out.new_empty(0) if saved is None else saved

    def _gradient_outputs(self, grad: Tensor, saved: Tensor, *arguments: Any) -> Any:
        pairs = zip(arguments, arguments[-1], strict=False)
        return _as_results(grad, [torch.empty_like(t) if needed else None for t, needed in pairs])

    def _backward(self, grad: Tensor, saved: Tensor, *arguments: Any) -> Any:
        (tensors, options), needs = self._split(arguments), tuple(arguments[-1])
        prepared = find(self.kind, tensors, options, needs, saves=saved.shape != (0,))
        return _as_results(grad, prepared.backward(tensors, grad, saved))


def fx_call(function: Callable[..., Tensor], x: Any, *arguments: Any) -> Tensor:
    """Keeps a call whole under `torch.fx.symbolic_trace`, whose proxies have no shapes to check."""
    return x.tracer.create_proxy("call_function", function, (x, *arguments), {})


def _saves(call: Any) -> bool:
    """A graph's shapes are fixed before there is a plan, so this predicts whether it will save."""
    recomputes = isinstance(call, ConvCall) and call.x.is_cpu and call.is_cheap_to_recompute()
    return not recomputes and is_worth_saving(call)


def _as_results(grad: Tensor, outs: Sequence[Tensor | None]) -> Any:
    results = tuple(grad.new_empty(0) if out is None else out for out in outs)
    return results if len(results) > 1 else results[0]


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bconv::{name}", fake, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.bconv, packet), overload or "default")
