"""Max-pooling's public function."""

from torch import Tensor, fx

from bconv.ops.operator import Operator, fx_call
from bconv.ops.reference.pool import PoolCall, Window

__all__ = ["Window", "max_pool2d"]

_OPERATOR = Operator("max_pool2d", PoolCall, "Tensor x", "int size, int stride, int padding")


def max_pool2d(x: Tensor, size: int, stride: int, padding: int = 0) -> Tensor:
    """Max-pooling on bconv's kernels: `torch.nn.functional.max_pool2d` for a square window.

    Args:
        x: [N, C, H, W] or [C, H, W].
        size: the window's side, at most 16.
        stride: the step between windows.
        padding: on each side, at most half the size.

    Returns:
        [N, C, H′, W′], with H′ = (H + 2·padding − size) // stride + 1.

    Example:
        >>> from bconv.ops import max_pool2d
        >>> max_pool2d(torch.randn(2, 32, 16, 16), 7, stride=2, padding=3).shape
        torch.Size([2, 32, 8, 8])
    """
    if isinstance(x, fx.Proxy):
        return fx_call(max_pool2d, x, size, stride, padding)
    if getattr(x, "ndim", 4) == 3:
        return _OPERATOR((x[None],), (size, stride, padding))[0].clone()
    return _OPERATOR((x,), (size, stride, padding))
