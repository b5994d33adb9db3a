"""Derivatives of an operator, in every mode.

`register_autograd` serves compilation and export, but not `torch.func`; an `autograd.Function`
serves `torch.func`, but not export. Both get the same backward. The kernels compute first
derivatives; whatever must be differentiated again is computed in plain PyTorch.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bconv.internals import (
    forward_mode,
    is_intercepted,
    is_transformed,
    is_wrapper,
    needs_torchs_own_operations,
)
from bconv.ops.reference.call import Tensors, split

_backward_ops: dict[Any, Any] = {}


def gradients(call: Any, grad: Tensor, saved: Tensor, needs: Sequence[bool]) -> Tensors:
    """A call's gradients, in any mode of autograd's and for any layouts."""
    with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
        if torch.is_grad_enabled() or is_transformed([grad, *split(call)[0]]):
            results = call.gradients(grad, call.output_and_saved()[1], needs)
        else:
            results = _backward_ops[type(call)](grad, saved, *call, list(needs))
    results = [results] if isinstance(results, Tensor) else results
    return [result if needed else None for result, needed in zip(results, needs, strict=True)]


class Derivatives:
    """Registers an operator's backward, jvp and vmap rules, and holds its `autograd.Function`."""

    def __init__(
        self, op: Any, backward_op: Any, kind: Any, tensor_count: int, library: Any
    ) -> None:
        _backward_ops[kind] = backward_op
        self.op, self.make_call, self.tensor_count = op, kind, tensor_count
        torch.library.register_autograd(op, self.backward, setup_context=self.save, lib=library)
        self._guard_raw_calls(library)
        torch.library.register_vmap(op, functools.partial(self.vmap, op), lib=library)
        name = op.name().removeprefix("bconv::").title().replace("_", "")
        methods: dict[str, Any] = {
            "forward": lambda *arguments: op(*arguments),
            "setup_context": self.save,
            "backward": self.backward,
            "jvp": self.jvp,
            "vmap": lambda *arguments: self.vmap(self.function.apply, *arguments),
        }
        statics = {method: staticmethod(function) for method, function in methods.items()}
        self.function: Any = type(name, (torch.autograd.Function,), statics)

    def guarded(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """An exported program calls the bare operator, under any transform, tracer or exporter."""
        tensors = arguments[: self.tensor_count]
        plain = is_intercepted(tensors) and (
            is_transformed(tensors)
            or needs_torchs_own_operations()
            or any(map(is_wrapper, tensors))
        )
        if arguments[-1] or not plain:
            return run(*arguments)
        out = self.make_call(*arguments[:-1]).reference()
        return out, out.new_empty(0)

    def _guard_raw_calls(self, library: torch.library.Library) -> None:
        def kernel(registered: Any, keys: Any, *arguments: Any) -> Any:
            return self.guarded(functools.partial(registered.call_boxed, keys), *arguments)

        # Inference mode skips autograd's keys, but dispatch modes and subclasses pass the last.
        for key in ("AutogradCPU", "AutogradCUDA", "PythonTLSSnapshot"):
            registered = torch.library.get_kernel(self.op, key)
            library.impl(self.op, functools.partial(kernel, registered), key, with_keyset=True)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, saved = inputs[: self.tensor_count], output[1]
        ctx.options = inputs[self.tensor_count : -1]
        ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, saved)
        ctx.save_for_forward(*tensors, saved)

    def backward(self, ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (self.tensor_count + len(ctx.options) + 1)
        *tensors, saved = ctx.saved_tensors
        call, needs = self.make_call(*tensors, *ctx.options), ctx.needs_input_grad[: len(tensors)]
        return *gradients(call, grad, saved, needs), *[None] * (len(ctx.options) + 1)

    def jvp(self, ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, None]:
        """The gradients are linear in `grad`, and the transpose of that map is the jvp."""
        needs = [tangent is not None for tangent in tangents[: self.tensor_count]]
        # torch turns forward mode off in here, which would zero the derivative of an outer jvp.
        with forward_mode(True):
            primals = [
                None if tensor is None else forward_ad.unpack_dual(tensor).primal
                for tensor in ctx.saved_tensors[:-1]
            ]
            call = self.make_call(*primals, *ctx.options)
            out, saved = call.output_and_saved()

            def wanted(grad: Tensor) -> list[Tensor | None]:
                results = call.gradients(grad, saved, needs)
                return [result for result, needed in zip(results, needs, strict=True) if needed]

            transposed = torch.func.vjp(wanted, torch.zeros_like(out))[1]
            return transposed([tangent for tangent in tangents if tangent is not None])[0], None

    def vmap(
        self, apply: Callable[..., Any], info: Any, in_dims: Sequence[Any], *arguments: Any
    ) -> tuple[Any, Any]:
        # Options that are lists arrive with a list of Nones.
        dims = tuple(dim if isinstance(dim, int) else None for dim in in_dims)
        if all(dim is None for dim in dims[1:]):
            x = arguments[0].movedim(dims[0], 0)
            out, saved = apply(x.flatten(0, 1), *arguments[1:])
            if arguments[-1]:
                return (out.unflatten(0, x.shape[:2]), saved.unflatten(0, x.shape[:2])), (0, 0)
            return (out.unflatten(0, x.shape[:2]), saved), (0, None)
        out = torch.vmap(lambda *each: self.make_call(*each).reference(), dims[:-1])(
            *arguments[:-1]
        )
        return (out, out.new_empty(0)), (0, None)
