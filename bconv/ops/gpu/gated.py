"""The kernels' candidates for a convolution or a linear layer, taking this package's calls."""

from collections.abc import Iterable
from dataclasses import dataclass

from bconv_kernels import Candidate
from torch import Tensor

from bconv.ops.call import Gradients
from bconv.ops.conv import ConvCall
from bconv.ops.linear import LinearCall


@dataclass(frozen=True)
class Gated:
    candidate: Candidate

    def forward(self, call: ConvCall | LinearCall, out: Tensor, kept: Tensor | None) -> None:
        self.candidate.forward(call.x, call.weights(), call.biases(), out, kept)

    def backward(
        self, call: ConvCall | LinearCall, grad: Tensor, kept: Tensor, outs: Gradients
    ) -> None:
        weights = call.weights()
        grad_weights, grad_biases = (outs[first : first + len(weights)] for first in (1, 3))
        self.candidate.backward(grad, call.x, weights, kept, outs[0], grad_weights, grad_biases)


def by_name(candidates: Iterable[Candidate]) -> dict[str, Gated]:
    return {candidate.name: Gated(candidate) for candidate in candidates}
