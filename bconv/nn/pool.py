"""Max-pooling."""

from torch import Tensor, nn

from bconv.ops.pool import Window, max_pool2d


class MaxPool(nn.Module):
    """A max-pooling layer on bconv's kernels.

    It maps [N, C, H, W] or [C, H, W] to the output of `nn.MaxPool2d(*window)`.

    Args:
        window: the square window's (size, stride, padding). The size is at most 16.

    Example:
        >>> from bconv.nn import MaxPool
        >>> MaxPool((3, 2, 1))(torch.randn(2, 8, 16, 16)).shape
        torch.Size([2, 8, 8, 8])
    """

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, *self.window)

    def extra_repr(self) -> str:
        return str(self.window)
