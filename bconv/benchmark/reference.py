"""A model's outputs and gradients in float64, and the check of an implementation against them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bconv.benchmark.accuracy import checked_errors, fill_with_nan, relative_rms_error
from bconv.benchmark.plain import NAIVE, Implementation
from bconv.benchmark.ties import masked, watch_pools

OUTPUT, WEIGHT_GRADIENT, INPUT_GRADIENT = "output", "weight gradient", "input gradient"
LOGITS = f"{OUTPUT}'s logits"
# Float64 convolutions unfold their whole input.
SAMPLES_PER_PART = 8

# The outputs, and the gradients of the parameters and then of a floating-point input.
Values = tuple[Sequence[Tensor], Sequence[Tensor]]
# Of the outputs for some of the batch's rows.
Loss = Callable[[Sequence[Tensor], slice], Tensor]


class Reference:
    """A model's values in float64, against which its implementations are checked.

    `evaluate` runs a model in an implementation. Without a `loss` there are no gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        loss: Loss | None,
        evaluate: Callable[[Implementation, nn.Module], Values],
        epsilon: float,
    ) -> None:
        self.evaluate, self.epsilon = evaluate, epsilon
        self.sizes = {name: p.numel() for name, p in model.named_parameters()}
        self.order = functools.cache(lambda form: form.original_order(model))
        plain = NAIVE.model(model).double()
        pools = watch_pools(plain, epsilon) if loss else []
        expected = self._named(NAIVE, *_in_parts(plain, x, loss))
        self.is_masked = bool(pools)
        self.model = masked(model, [torch.cat(pool.clear) for pool in pools]) if pools else model
        with self._naming(NAIVE, evaluate(NAIVE, self.model)) as actual:
            # A learner shows its gradients only.
            self.expected = {name: expected[name] for name in actual}
            self.plain_errors = {n: relative_rms_error(actual[n], expected[n]) for n in actual}
        if LOGITS in actual:
            # Values are in effect one number, and two such errors can have any ratio.
            del self.plain_errors[OUTPUT]

    def check(
        self, implementation: Implementation, timed: Callable[[], Values] | None = None
    ) -> dict[str, float]:
        """The largest error of each kind of tensor. Wrong values raise ArithmeticError.

        The very function that is `timed` gives the values, unless pools have to be masked.
        """
        run = functools.partial(self.evaluate, implementation, self.model)
        plain_errors = {} if implementation.plain else self.plain_errors
        values = timed() if timed and not self.is_masked else run()
        with self._naming(implementation, values) as actual:
            errors = checked_errors(
                implementation.name, actual, self.expected, self.epsilon, plain_errors
            )
        return {
            kind: max(found)
            for kind in (OUTPUT, WEIGHT_GRADIENT, INPUT_GRADIENT)
            if (found := [error for name, error in errors.items() if name.startswith(kind)])
        }

    @contextmanager
    def _naming(self, form: Implementation, values: Values) -> Iterator[dict[str, Tensor]]:
        outputs, gradients = values
        try:
            yield self._named(form, outputs, gradients)
        finally:
            fill_with_nan([*outputs, *gradients])

    def _named(
        self, form: Implementation, outputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Each parameter by itself, since one layer's gradient may be a sliver of the whole."""
        named = {}
        if outputs:
            named[OUTPUT] = torch.cat([out.detach().reshape(len(out), -1) for out in outputs], 1)
        if len(outputs) > 1:  # an agent's first logits are a hundredth of its values
            named[LOGITS] = outputs[0].detach()
        if gradients:
            # Plain forms hold the same elements in other parameters.
            order = self.order(form)
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            parts, rest = flat[order].split([*self.sizes.values()]), flat[len(order) :]
            for name, part in zip(self.sizes, parts, strict=True):
                named[f"{WEIGHT_GRADIENT} of {name}"] = part
            if len(rest):
                named[INPUT_GRADIENT] = rest
        return named


def as_outputs(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _in_parts(model: nn.Module, x: Tensor, loss: Loss | None) -> Values:
    parts, input_gradients = [], []
    for first in range(0, len(x), SAMPLES_PER_PART):
        rows = slice(first, first + SAMPLES_PER_PART)
        part = x[rows].detach().double().requires_grad_() if x.is_floating_point() else x[rows]
        with torch.set_grad_enabled(loss is not None):
            outputs = as_outputs(model(part))
            if loss:
                loss(outputs, rows).backward()
        parts.append([out.detach() for out in outputs])
        input_gradients += [] if part.grad is None else [part.grad]
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [*map(torch.cat, zip(*parts, strict=True))], [*gradients, *input_gradients]
