"""The stem's public function."""

from torch import Tensor, fx

from bconv.ops.checks import autocast
from bconv.ops.operator import Operator, fx_call
from bconv.ops.reference.stem import StemCall

_OPERATOR = Operator(
    "conv_pool_stem",
    StemCall,
    "Tensor frames, Tensor weight, Tensor bias",
    "int pool_size, int pool_stride, int pool_padding",
)


def conv_pool_stem(
    frames: Tensor,
    weight: Tensor,
    bias: Tensor,
    pool_size: int,
    pool_stride: int,
    pool_padding: int = 0,
) -> Tensor:
    """Max-pools the "same" convolution of `frames / 255`, as one operation.

    Args:
        frames: uint8 [N, H, W, C].
        weight: [C_out, C, K, K], with K odd.
        bias: [C_out].
        pool_size: the pooling window's side, at most 16.
        pool_stride: the step between windows.
        pool_padding: on each side, at most half the window.

    Returns:
        [N, C_out, H′, W′], at the pooled size and in the weight's dtype.

    Example:
        >>> from bconv.ops import conv_pool_stem
        >>> frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
        >>> conv_pool_stem(frames, torch.randn(16, 3, 7, 7), torch.zeros(16), 7, 2, 3).shape
        torch.Size([2, 16, 32, 32])
    """
    if isinstance(frames, fx.Proxy):
        return fx_call(conv_pool_stem, frames, weight, bias, pool_size, pool_stride, pool_padding)
    return _OPERATOR(autocast((frames, weight, bias)), (pool_size, pool_stride, pool_padding))
