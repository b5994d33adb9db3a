"""The stem's public function."""

from torch import Tensor, fx

from bconv.ops.checks import autocast
from bconv.ops.operator import Operator, recorded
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
    """Max-pools the "same" convolution of `frames / 255`. Frames are uint8, [N, H, W, C]."""
    if isinstance(frames, fx.Proxy):
        return recorded(conv_pool_stem, frames, weight, bias, pool_size, pool_stride, pool_padding)
    return _OPERATOR(autocast((frames, weight, bias)), (pool_size, pool_stride, pool_padding))
