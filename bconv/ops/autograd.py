"""Derivatives of an operator, in every mode.

`register_autograd` serves compilation and export, but not `torch.func`; an `autograd.Function`
serves `torch.func`, but not export. Both get the same backward. The kernels compute first
derivatives; whatever must be differentiated again is computed in plain PyTorch.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bconv.ops.call import Call, Gradients


class Derivatives:
    def __init__(
        self,
        op: Any,
        backward_op: Any,
        run_backward: Callable[..., Any],
        make_call: Callable[..., Call],
        tensor_count: int,
        library: torch.library.Library,
    ) -> None:
        """`run_backward` is what `backward_op` dispatches to."""
        self.op, self.backward_op, self.run_backward = op, backward_op, run_backward
        self.make_call, self.tensor_count = make_call, tensor_count
        torch.library.register_autograd(op, self.backward, setup_context=self.save, lib=library)
        self._guard_raw_calls(library)
        torch.library.register_vmap(op, functools.partial(self.vmap, op), lib=library)
        name = op.name().removeprefix("bconv::").title().replace("_", "")
        self.function = _function(
            name,
            forward=lambda *arguments: op(*arguments),
            setup_context=self.save,
            backward=self.backward,
            jvp=self.jvp,
            vmap=lambda *arguments: self.vmap(self.function.apply, *arguments),
        )
        # For plain eager calls: the last argument is a function that computes the outputs.
        self.direct_function = _function(
            name, forward=self.run_and_save, backward=functools.partial(self.backward, eager=True)
        )

    def _guard_raw_calls(self, library: torch.library.Library) -> None:
        """An exported program calls the bare operator, under whatever transform its user likes."""

        def guarded(registered: Any, keys: Any, *arguments: Any) -> Any:
            if arguments[-1] or not is_transformed(arguments[: self.tensor_count]):
                return registered.call_boxed(keys, *arguments)
            out = self.make_call(*arguments[:-1]).reference()
            return out, out.new_empty(0)

        for key in ("AutogradCPU", "AutogradCUDA"):
            registered = torch.library.get_kernel(self.op, key)
            library.impl(self.op, functools.partial(guarded, registered), key, with_keyset=True)

    def run_and_save(self, ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        outputs = inputs[-1]()
        self.save(ctx, inputs, outputs)
        return outputs

    def save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        tensors, kept = inputs[: self.tensor_count], output[1]
        ctx.options = inputs[self.tensor_count : -1]
        ctx.mark_non_differentiable(kept)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, kept)
        ctx.save_for_forward(*tensors, kept)

    def backward(
        self, ctx: Any, grad: Tensor | None, _: None, eager: bool = False
    ) -> tuple[Tensor | None, ...]:
        for_options = (None,) * (len(ctx.options) + 1)
        if grad is None:
            return (None,) * self.tensor_count + for_options
        *tensors, kept = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[: self.tensor_count])
        # A backward pass inside an autocast region must keep the forward pass's precision.
        device = "cuda" if grad.is_cuda else "cpu"
        autocasting = torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if autocasting else nullcontext():
            if torch.is_grad_enabled() or is_transformed([grad, *tensors]):
                call = self.make_call(*tensors, *ctx.options)
                results = call.gradients(grad, call.output_and_kept()[1], needs)
            else:
                run = self.run_backward if eager and needs_no_dispatch(grad) else self.backward_op
                results = _as_tuple(run(grad, kept, *tensors, *ctx.options, needs))
        chosen = (result if needed else None for result, needed in zip(results, needs, strict=True))
        return (*chosen, *for_options)

    def jvp(self, ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, None]:
        """The gradients are linear in `grad`, and the transpose of that map is the jvp."""
        needs = [tangent is not None for tangent in tangents[: self.tensor_count]]
        # torch turns forward mode off in here, which would zero the derivative of an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [
                None if tensor is None else forward_ad.unpack_dual(tensor).primal
                for tensor in ctx.saved_tensors[:-1]
            ]
            call = self.make_call(*primals, *ctx.options)
            out, kept = call.output_and_kept()

            def gradients(grad: Tensor) -> list[Tensor | None]:
                results = call.gradients(grad, kept, needs)
                return [result for result, needed in zip(results, needs, strict=True) if needed]

            transposed = torch.func.vjp(gradients, torch.zeros_like(out))[1]
            return transposed([tangent for tangent in tangents if tangent is not None])[0], None

    def vmap(
        self, apply: Callable[..., Any], info: Any, in_dims: Sequence[Any], *arguments: Any
    ) -> tuple[Any, Any]:
        # Options that are lists arrive with a list of Nones.
        dims = tuple(dim if isinstance(dim, int) else None for dim in in_dims)
        if all(dim is None for dim in dims[1:]):
            x = arguments[0].movedim(dims[0], 0)
            out, kept = apply(x.flatten(0, 1), *arguments[1:])
            if arguments[-1]:
                return (out.unflatten(0, x.shape[:2]), kept.unflatten(0, x.shape[:2])), (0, 0)
            return (out.unflatten(0, x.shape[:2]), kept), (0, None)
        out = torch.vmap(lambda *each: self.make_call(*each).reference(), dims[:-1])(
            *arguments[:-1]
        )
        return (out, out.new_empty(0)), (0, None)


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    statics = {method: staticmethod(function) for method, function in methods.items()}
    return type(name, (torch.autograd.Function,), statics)


def is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Under `torch.func` or in forward mode, where the bare operator would give zeros."""
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    )


def needs_no_dispatch(grad: Tensor) -> bool:
    """A real tensor, with no tracer or mode watching. A batch of gradients has no storage."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    ordinary = type(grad) is Tensor and not grad.is_meta and torch._C._has_storage(grad)
    return ordinary and not grad._is_zerotensor()


def _as_tuple(results: Any) -> Gradients:
    return (results,) if isinstance(results, Tensor) else results
