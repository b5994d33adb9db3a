"""The bilinear dense layer."""

import torch
from torch import Tensor, nn

from bconv.nn.bilinear import BilinearLayer, Device, check_pair
from bconv.ops.linear import bilinear_linear, two_input_linear


class FCBilinear(BilinearLayer):
    """A bilinear or gated dense layer: `gate(linear_u(x)) * linear_v(x)`.

    It takes `nn.Linear`'s arguments, but has no biases by default, and maps [..., in_features] to
    [..., out_features].

    Args:
        in_features: the input's width.
        out_features: the width of each branch, and of their product.
        bias: whether each branch has one.
        device: of the parameters.
        dtype: of the parameters.
        gate: None, "silu", "gelu", "sigmoid" or "relu". Only a layer without one can be decomposed.

    Attributes:
        weight_u: the first branch's weights, [out_features, in_features].
        weight_v: the second branch's, of the same shape.
        bias_u: [out_features], or None.
        bias_v: [out_features], or None.

    Example:
        >>> bconv.FCBilinear(64, 256, gate="silu")(torch.randn(8, 10, 64)).shape
        torch.Size([8, 10, 256])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | None = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype, gate)
        self.in_features, self.out_features = in_features, out_features

    @classmethod
    def from_linears(cls, a: nn.Linear, b: nn.Linear, *, gate: str | None = None) -> "FCBilinear":
        """The layer that computes `gate(a(x)) * b(x)`, with copies of their parameters.

        A layer whose call does more than its weights say, through a hook or a `forward` of its own,
        is refused; `find_bilinear` reads those.

        Args:
            a: the first branch.
            b: the second. It must match a in all but its bias.
            gate: the activation on a's output, as for the class.

        Example:
            >>> bconv.FCBilinear.from_linears(nn.Linear(16, 64), nn.Linear(16, 64))
            FCBilinear(16, 64, bias=True)
        """
        check_pair(nn.Linear, a, b)
        layer = cls(a.in_features, a.out_features, device="meta", gate=gate)
        layer._copy_parameters(a, b)
        return layer

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Maps x, [..., in_features], to [..., out_features].

        Given a second input y, it computes `gate(linear_u(x)) * linear_v(y)`, and their leading
        dimensions broadcast.
        """
        parameters = (self.weight_u, self.weight_v, self.bias_u, self.bias_v, self.gate)
        if y is None:
            return bilinear_linear(x, *parameters)
        return two_input_linear(x, y, *parameters)

    def extra_repr(self) -> str:
        gate = f", gate={self.gate!r}" if self.gate else ""
        return f"{self.in_features}, {self.out_features}, bias={self.bias_u is not None}{gate}"
