"""An operation's Triton algorithms as `Kernels`. Each of the two passes is chosen by itself."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import torch
from bconv_kernels import DTYPES
from bconv_kernels.precision import uses_tf32
from torch import Generator, Tensor

from bconv.ops.autograd import is_transformed
from bconv.ops.call import Call, Gradients
from bconv.ops.gpu.replayed import Replayed, compile_runs
from bconv.ops.gpu.selection import Decision, choose, earlier_decision, lasting_run, perform
from bconv.ops.gpu.work import (
    PLAIN,
    Inputs,
    Outs,
    Run,
    Work,
    random_arguments,
    random_like,
    signature,
)
from bconv.ops.operator import PlainKernels

# Keeps a float16 gradient of the weights finite, summed over a billion pixels.
_GRADIENT_SCALE = 1 / 16


class Algorithm(Protocol):
    """All of an operation's algorithms keep the same values, so their passes can be mixed."""

    def forward(self, call: Any, out: Tensor, kept: Tensor | None) -> None: ...

    def backward(self, call: Any, grad: Tensor, kept: Tensor, outs: Gradients) -> None: ...


class TritonKernels:
    """The forward pass's inputs are a call's arguments; the backward's end in grad and kept."""

    def __init__(
        self,
        name: str,
        make_call: Callable[..., Call],
        algorithms: Callable[[Any], Mapping[str, Algorithm]],
        *,
        tf32_switch: str | None,
        moved_share: float = 0.0,
    ) -> None:
        """`tf32_switch` is the one that the operation follows: "conv", "matmul" or None."""
        self.make_call, self.algorithms, self.tf32_switch = make_call, algorithms, tf32_switch
        self.forward_work = Work(
            f"{name} forward",
            lambda inputs: self._runs(self._forward, inputs),
            functools.partial(self._forward, PlainKernels()),
            random_arguments,
            self._uses_tf32,
            moved_share=moved_share,
            compile=compile_runs,
        )
        self.backward_work = Work(
            f"{name} backward",
            lambda inputs: self._runs(self._backward, inputs[:-2]),
            functools.partial(self._backward, PlainKernels()),
            self._backward_sample,
            self._uses_tf32,
            compile=compile_runs,
        )

    def covers(self, call: Any) -> bool:
        return _first_float(call).dtype in DTYPES

    def pays_off(self, call: Any, training: bool) -> bool:
        """Decided in the first call, since a checkpoint's rerun must take that call's path."""
        # Here a trial would be transformed or traced. It runs inside the operator instead.
        if is_transformed([call.x]) or torch._C._len_torch_dispatch_stack():
            return True
        return self._forward_decision(call, training).candidate != PLAIN

    def forward(self, call: Any, out: Tensor, kept: Tensor | None) -> None:
        perform(self.forward_work, _resolved(call), (out, kept))

    def backward(self, call: Any, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        perform(self.backward_work, _resolved((*call, grad, kept)), outs)

    def specialised(self) -> "Specialised":
        return Specialised(self)

    def decisions(self, call: Call, training: bool) -> list[Decision]:
        """What serves each pass of such a call, with every gradient wanted."""
        forward = self._forward_decision(call, training)
        if not training:
            return [forward]
        if forward.candidate == PLAIN:
            return [forward, Decision(self.backward_work.name, PLAIN, "it has the forward pass")]
        outs = [
            torch.empty_like(t) if t is not None and t.is_floating_point() else None
            for t in call
            if t is None or isinstance(t, Tensor)
        ]
        inputs = (*call, call.empty_output(), call.empty_kept())
        return [forward, choose(self.backward_work, inputs, outs)[0]]

    def _forward_decision(self, call: Any, training: bool) -> Decision:
        if earlier := earlier_decision(self.forward_work, call, (True, training)):
            return earlier
        outs = (call.empty_output(), call.empty_kept() if training else None)
        return choose(self.forward_work, call, outs)[0]

    def _runs(self, method: Callable[..., None], arguments: Inputs) -> dict[str, Run]:
        algorithms = self.algorithms(self.make_call(*arguments))
        return {
            name: Replayed(functools.partial(method, each)) for name, each in algorithms.items()
        }

    def _forward(self, algorithm: Algorithm, inputs: Inputs, outs: Any) -> None:
        algorithm.forward(self.make_call(*inputs), *outs)

    def _backward(self, algorithm: Algorithm, inputs: Inputs, outs: Outs) -> None:
        *arguments, grad, kept = inputs
        algorithm.backward(self.make_call(*arguments), grad, kept, outs)

    def _backward_sample(self, inputs: Inputs, generator: Generator) -> Inputs:
        arguments, (grad, kept) = random_arguments(inputs[:-2], generator), inputs[-2:]
        if kept.is_floating_point():
            kept = random_like(kept, generator)
        else:  # positions must lie in their windows
            kept = torch.empty_like(kept).copy_(self.make_call(*arguments).output_and_kept()[1])
        return [*arguments, random_like(grad, generator, _GRADIENT_SCALE), kept]

    def _uses_tf32(self, inputs: Inputs) -> bool:
        if self.tf32_switch is None:
            return False
        return uses_tf32(_first_float(inputs), matmul=self.tf32_switch == "matmul")


class Specialised:
    """The kernels for calls of one signature under one set of settings, with no search left."""

    def __init__(self, kernels: TritonKernels) -> None:
        self.kernels, self.covers, self.pays_off = kernels, kernels.covers, kernels.pays_off
        self._runs: dict[Hashable, Run] = {}

    def forward(self, call: Any, out: Tensor, kept: Tensor | None) -> None:
        """`out` and `kept` are the call's own empty ones."""
        self._perform(self.kernels.forward_work, kept is None, call, (out, kept))

    def backward(self, call: Any, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        grad = grad.resolve_neg()
        key = tuple(map(signature, (grad, kept, *outs)))
        self._perform(self.kernels.backward_work, key, (*call, grad, kept), outs)

    def _perform(self, work: Work, key: Hashable, inputs: Inputs, outs: Outs) -> None:
        if known := self._runs.get(key):
            return known(inputs, outs)
        perform(work, inputs, outs)
        if run := lasting_run(work, inputs, outs):
            self._runs[key] = run.for_outs(inputs, outs) if isinstance(run, Replayed) else run
        return None


def _first_float(inputs: Inputs) -> Tensor:
    """The input, or the weight that follows frames."""
    return inputs[1] if inputs[0].dtype == torch.uint8 else inputs[0]


def _resolved(inputs: Inputs) -> Inputs:
    """Triton knows nothing of the lazy negation in views such as `z.conj().imag`."""
    return [t.resolve_neg() if isinstance(t, Tensor) and t.is_neg() else t for t in inputs]
