"""Computes fused products, whose gradient takes a shortcut past their factors.

Every tensor that the user's code gets holds its values, and has the place in autograd's graph that
it would have had. A product has further edges, straight to what its factors were made of, and its
gradient goes along those unless the code has touched or kept a factor.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import internals
from bconv.nn.fusion import layers
from bconv.nn.fusion.layers import Convolution, layout_of
from bconv.ops.autograd import gradients
from bconv.ops.buffers import recycled
from bconv.ops.checks import autocast
from bconv.ops.conv import conv2d
from bconv.ops.prepared import Prepared
from bconv.ops.reference.call import Tensors
from bconv.ops.reference.conv import ConvCall


class Temporary:
    """A tensor that the user's code has only passed on to the next step of a product.

    It escapes when the code does anything else with it. With a `layout`, it is a part of the
    kernel's buffer until then.
    """

    def __init__(self, tensor: Tensor, layout: torch.memory_format | None = None) -> None:
        self.tensor, self.layout, self.has_escaped = weakref.ref(tensor), layout, False

    def escape(self) -> None:
        tensor = self.tensor()
        if tensor is None or self.has_escaped:
            return
        self.has_escaped = True
        if self.layout is not None:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone(memory_format=self.layout)


class Pair:
    """Two convolutions of one input, as one call of the kernels."""

    def __init__(self, first: Convolution, tensors: tuple[Any, ...], prepared: Prepared) -> None:
        self.first, self.tensors, self.prepared = first, tensors, prepared
        self.layout = layout_of(first.x, first.weight)
        self.out: Tensor | None = None
        self.saved: Tensor | None = None

    @classmethod
    def of(cls, first: Convolution, weight: Tensor, bias: Tensor | None) -> "Pair | None":
        """None unless the kernels serve the pair, and lay it out as torch would."""
        x, padding = first.x, first.geometry[1]
        tensors = (x, first.weight, weight, first.bias, bias)
        is_lopsided = padding == "same" and first.weight.shape[2:].numel() % 2 == 0
        if is_lopsided or internals.is_intercepted(tensors):
            return None
        tensors = autocast(tensors)
        prepared = layers.prepared(ConvCall, tensors, (*first.geometry, False, None))
        if prepared is None or layout_of(x, weight) != layout_of(x, first.weight):
            return None
        return cls(first, tensors, prepared)

    def writes_branches(self) -> bool:
        """Whether the kernel also writes the two branches. A GPU's plan for inference does not."""
        return self.prepared.plan.saves and (self.prepared.training or self.first.x.is_cpu)

    def compute(self) -> None:
        prepared = self.prepared
        self.out = prepared.new_output()
        self.saved = recycled(prepared.rebuild(self.tensors).empty_saved())
        with torch.no_grad():
            prepared.plan.forward(self.tensors, self.out, self.saved)

    def branch(self, number: int) -> Tensor:
        """Branch 0 or 1 of the computed pair, with a version counter of its own."""
        assert self.saved is not None
        tensors = (self.tensors[0], self.tensors[1 + number], self.tensors[3 + number])
        needs = [t is not None and t.requires_grad for t in tensors]
        derivative = functools.partial(_branch_gradients, self.prepared.rebuild, needs)
        return _with_backward(self.saved.chunk(2, 1)[number].data, tensors, derivative, tensors)

    def product(self, u: Tensor, v: Tensor, temporaries: Sequence[Temporary]) -> Tensor:
        if self.out is None and self.writes_branches():
            self.compute()  # as later calls will, so that they all round alike
        out = _into_recycled(torch.mul, u, v) if self.out is None else self.out
        out, self.out = out.contiguous(memory_format=self.layout), None
        derivative = functools.partial(_product_gradients, self.prepared, temporaries)
        return _with_backward(out, (u, v, *self.tensors), derivative, (self.saved, *self.tensors))

    def plus_input(self, product: Tensor, temporaries: Sequence[Temporary]) -> Tensor | None:
        x = self.first.x
        if x is not self.tensors[0] or (x.shape, x.stride()) != (product.shape, product.stride()):
            return None
        prepared = layers.prepared(ConvCall, self.tensors, (*self.first.geometry, True, None))
        if prepared is None or prepared.plan.saves != self.prepared.plan.saves:
            return None
        out = _into_recycled(torch.add, product, x)
        derivative = functools.partial(_sum_gradients, prepared, temporaries)
        return _with_backward(
            out, (product, *self.tensors), derivative, (self.saved, *self.tensors)
        )


def product_of_halves(
    whole: Tensor, axis: int, halves: Sequence[Tensor], temporaries: Sequence[Temporary]
) -> Tensor:
    """Multiplies two halves. The backward pass writes one gradient, where torch would join two."""
    derivative = functools.partial(_halves_gradients, axis, temporaries)
    return _with_backward(_into_recycled(torch.mul, *halves), (*halves, whole), derivative, [whole])


def _into_recycled(operation: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    with torch.no_grad():
        return operation(a, b, out=recycled(torch.empty_like(a)))


def _with_backward(
    out: Tensor, inputs: Tensors, derivative: Callable[..., Tensors], saved: Tensors
) -> Tensor:
    """`out`, as a function of `inputs`. `derivative` takes its gradient, then the `saved`."""
    return _Fused.apply([out, *saved], derivative, *inputs) if torch.is_grad_enabled() else out


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], derivative: Any, *inputs: Tensor | None) -> Tensor:
        ctx.derivative = derivative
        ctx.save_for_backward(*results[1:])
        ctx.set_materialize_grads(False)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # it took the shortcut
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.derivative(grad, *ctx.saved_tensors)


def _any_escaped(temporaries: Sequence[Temporary]) -> bool:
    """Whether any has escaped or is still alive, so that the user's code may differentiate it."""
    return any(each.has_escaped or each.tensor() is not None for each in temporaries)


def _factor_gradients(
    grad: Tensor, temporaries: Sequence[Temporary], values: Sequence[Tensor]
) -> Tensors:
    if torch.is_grad_enabled():  # a second derivative may be asked of the user's own factors
        kept = [each.tensor() for each in temporaries]
        values = [
            v if t is None or internals.version(t) else t for t, v in zip(kept, values, strict=True)
        ]
    return grad * values[1], grad * values[0]


def _branch_gradients(rebuild: Any, needs: Sequence[bool], grad: Tensor, *tensors: Any) -> Tensors:
    x, weight, bias = tensors
    call = rebuild((x, weight, None, bias, None))
    found = gradients(call, grad, grad.new_empty(0), (*needs[:2], False, needs[2], False))
    return found[0], found[1], found[3]


def _product_gradients(
    prepared: Prepared,
    temporaries: Sequence[Temporary],
    grad: Tensor,
    saved: Tensor | None,
    *tensors: Any,
) -> Tensors:
    if not _any_escaped(temporaries):
        return None, None, *prepared.gradients(tensors, grad, saved)
    if saved is None or torch.is_grad_enabled():
        call = prepared.rebuild(tensors)
        with internals.no_autocast():
            pairs = zip(call.weights(), call.biases(), strict=True)
            values: Sequence[Tensor] = [conv2d(call.x, *pair, *call[5:9]) for pair in pairs]
    else:
        values = saved.chunk(2, 1)
    return *_factor_gradients(grad, temporaries, values), *[None] * len(tensors)


def _sum_gradients(
    prepared: Prepared,
    temporaries: Sequence[Temporary],
    grad: Tensor,
    saved: Tensor | None,
    *tensors: Any,
) -> Tensors:
    if _any_escaped(temporaries):
        return grad, grad, *[None] * (len(tensors) - 1)
    return None, *prepared.gradients(tensors, grad, saved)


def _halves_gradients(
    axis: int, temporaries: Sequence[Temporary], grad: Tensor, whole: Tensor
) -> Tensors:
    values = whole.chunk(2, axis)
    is_usual = not (torch.is_grad_enabled() or internals.is_intercepted([grad]))
    if _any_escaped(temporaries) or not (is_usual and internals.has_memory(grad)):
        return *_factor_gradients(grad, temporaries, values), None
    joined = recycled(torch.empty_like(whole))
    for out, other in zip(joined.chunk(2, axis), reversed(values), strict=True):
        torch.mul(grad, other, out=out)
    return None, None, joined
