"""The bilinear convolution."""

import torch
from torch import Tensor, nn

from bconv.nn.bilinear import BilinearLayer, Device, check_pair
from bconv.ops.checks import pair
from bconv.ops.conv import gated_conv2d
from bconv.ops.reference.conv import IntPair, padding_amounts

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class BConv2D(BilinearLayer):
    """A bilinear or gated convolution: `gate(conv_u(x)) * conv_v(x)`, plus x if `residual`.

    It takes `nn.Conv2d`'s arguments in their order, but has no biases by default, and maps
    [N, C_in, H, W] or [C_in, H, W] to that layer's output shape.

    Args:
        in_channels: C_in.
        out_channels: C_out, of each branch and of their product.
        kernel_size: K, or (K_h, K_w).
        stride: one number, or a pair.
        padding: one number, a pair, "same" or "valid".
        dilation: one number, or a pair.
        groups: it must divide both numbers of channels.
        bias: whether each branch has one.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: of the parameters.
        dtype: of the parameters.
        residual: add the input, whose shape the output must then have.
        gate: None, "silu" (SwiGLU), "gelu" (GEGLU), "sigmoid" (GLU) or "relu" (ReGLU). Only a
            layer without one can be decomposed.

    Attributes:
        weight_u: the first branch's weights, [C_out, C_in / groups, K_h, K_w].
        weight_v: the second branch's, of the same shape.
        bias_u: [C_out], or None.
        bias_v: [C_out], or None.

    Example:
        >>> layer = bconv.BConv2D(8, 16, 7, padding=3)
        >>> layer(torch.randn(2, 8, 12, 12)).shape
        torch.Size([2, 16, 12, 12])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair | str = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        residual: bool = False,
        gate: str | None = None,
    ) -> None:
        kernel_size = pair("kernel_size", kernel_size, 1)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels ({in_channels}) and out_channels "
                f"({out_channels}); got {groups}"
            )
        if padding_mode not in PADDING_MODES:
            raise ValueError(
                f"padding_mode must be one of {', '.join(PADDING_MODES)}; got {padding_mode!r}"
            )
        if residual and in_channels != out_channels:
            raise ValueError(
                f"residual=True needs in_channels == out_channels; got {in_channels} "
                f"and {out_channels}"
            )
        super().__init__(
            (out_channels, in_channels // groups, *kernel_size), bias, device, dtype, gate
        )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = kernel_size
        self.stride, self.dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
        amounts, _ = padding_amounts(padding, kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else amounts
        self.groups, self.padding_mode, self.residual = groups, padding_mode, residual

    @classmethod
    def from_convs(
        cls, a: nn.Conv2d, b: nn.Conv2d, *, residual: bool = False, gate: str | None = None
    ) -> "BConv2D":
        """The layer that computes `gate(a(x)) * b(x)`, with copies of their parameters.

        A layer whose call does more than its weights say, through a hook or a `forward` of its own,
        is refused; `find_bilinear` reads those.

        Args:
            a: the first branch.
            b: the second. It must match a in all but its bias.
            residual: add the input, whose shape the output must then have.
            gate: the activation on a's output, as for the class.

        Example:
            >>> bconv.BConv2D.from_convs(nn.Conv2d(3, 8, 5), nn.Conv2d(3, 8, 5))
            BConv2D(3, 8, kernel_size=(5, 5), bias=True)
        """
        check_pair(nn.Conv2d, a, b)
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        settings = {name: getattr(a, name) for name in names}
        layer = cls(
            a.in_channels, a.out_channels, **settings, device="meta", residual=residual, gate=gate
        )
        layer._copy_parameters(a, b)
        return layer

    def keeps_shape(self) -> bool:
        """Whether the output has the input's shape, whatever that is."""
        if self.in_channels != self.out_channels or self.stride != (1, 1):
            return False
        geometry = (self.kernel_size, self.stride, self.dilation)
        return padding_amounts(self.padding, *geometry) == padding_amounts("same", *geometry)

    def forward(self, x: Tensor) -> Tensor:
        parameters = (self.weight_u, self.weight_v, self.bias_u, self.bias_v)
        options = (self.stride, self.padding, self.dilation, self.groups, self.residual, self.gate)
        return gated_conv2d(x, parameters, options, self.padding_mode)

    def extra_repr(self) -> str:
        settings = [
            ("stride", self.stride, (1, 1)),
            ("padding", self.padding, (0, 0)),
            ("dilation", self.dilation, (1, 1)),
            ("groups", self.groups, 1),
            ("bias", self.bias_u is not None, False),
            ("padding_mode", self.padding_mode, "zeros"),
            ("residual", self.residual, False),
            ("gate", self.gate, None),
        ]
        changed = [f"{name}={value!r}" for name, value, default in settings if value != default]
        shape = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        return ", ".join([shape, *changed])
