"""The ReLU baseline's convolution, on the bilinear one's kernels."""

from torch import Tensor, nn

from bconv.nn.initialisation import InitialisedWhenMissing, initialise
from bconv.ops import relu_conv2d


class ReluConv2D(InitialisedWhenMissing):
    """A convolution and a ReLU as one layer: `relu(conv(x))`, plus x if `residual`.

    It has "same" padding and a bias, and maps [N, C_in, H, W] to [N, C_out, H, W].

    Args:
        in_channels: C_in.
        out_channels: C_out.
        kernel_size: the side of the square filters.
        residual: add the input, which needs C_in = C_out.

    Example:
        >>> from bconv.nn import ReluConv2D
        >>> ReluConv2D(8, 16, 3)(torch.randn(2, 8, 12, 12)).shape
        torch.Size([2, 16, 12, 12])
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, *, residual: bool = False
    ) -> None:
        super().__init__()
        self.weight, self.bias = nn.Conv2d(in_channels, out_channels, kernel_size).parameters()
        self.residual = residual

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return relu_conv2d(x, self.weight, self.bias, padding="same", residual=self.residual)

    def extra_repr(self) -> str:
        out_channels, in_channels, kernel_size, _ = self.weight.shape
        return f"{in_channels}, {out_channels}, kernel_size={kernel_size}, residual={self.residual}"
