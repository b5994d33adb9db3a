"""A plan made ready to run: it gets its outputs, and in training a node in autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bconv.internals import has_memory, is_intercepted, no_autocast
from bconv.ops.autograd import gradients
from bconv.ops.buffers import allocator
from bconv.ops.cache import signature
from bconv.ops.reference.call import Call, Plan, Tensors, rebuilder, split


class Prepared:
    """A plan with allocators for its results. Calling it runs the forward pass."""

    def __init__(self, call: Call, plan: Plan, needs: Sequence[bool]) -> None:
        """`needs` says which tensors get a gradient."""
        tensors, _ = split(call)
        self.plan, self.needs, self.training = plan, needs, any(needs)
        self.rebuild, self.signature = rebuilder(call), signature(tensors)
        self.new_output = allocator(call.empty_output())
        self.new_saved = allocator(call.empty_saved()) if self.training and plan.saves else None
        self.new_gradients = [
            allocator(torch.empty_like(tensor)) if needed else None
            for tensor, needed in zip(tensors, needs, strict=True)
        ]

    def __call__(self, *tensors: Tensor | None) -> Tensor:
        return BConv.apply(self, *tensors) if self.training else self.forward(tensors)[0]

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None]:
        out, saved = self.new_output(), self.new_saved and self.new_saved()
        self.plan.forward(tensors, out, saved)
        return out, saved

    def backward(self, tensors: Tensors, grad: Tensor, saved: Any, grad_x: Any = None) -> Any:
        """Returns the gradients. x's goes into `grad_x`, if given, laid out as `empty_like(x)`."""
        assert self.plan.backward is not None, "a plan made for training has both passes"
        given = () if grad_x is None else (grad_x,)
        outs = [*given, *[new and new() for new in self.new_gradients[len(given) :]]]
        # A backward pass inside an autocast region must keep the forward pass's precision.
        with no_autocast():
            self.plan.backward(tensors, grad, saved, outs)
        return outs

    def gradients(self, tensors: Tensors, grad: Tensor, saved: Tensor | None) -> Tensors:
        """`backward`, in any mode of autograd's."""
        usual = not (torch.is_grad_enabled() or is_intercepted((grad, *tensors))) and has_memory(
            grad
        )
        # Hooks on saved tensors may hand them back in another layout.
        if usual and signature(tensors) == self.signature:
            return self.backward(tensors, grad, saved)
        saved = grad.new_empty(0) if saved is None else saved
        return gradients(self.rebuild(tensors), grad, saved, self.needs)


class BConv(torch.autograd.Function):
    """The autograd node of an eager call. It bypasses the dispatcher, which would only add time."""

    @staticmethod
    def forward(ctx: Any, prepared: Prepared, *tensors: Tensor | None) -> Tensor:
        out, saved = prepared.forward(tensors)
        ctx.prepared = prepared
        ctx.save_for_backward(*tensors, saved)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        *tensors, saved = ctx.saved_tensors
        return None, *ctx.prepared.gradients(tensors, grad, saved)
