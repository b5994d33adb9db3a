"""One function per operation. Importing this registers them under `torch.ops.bconv`."""

from bconv.ops.backends import release_memory
from bconv.ops.conv import bconv2d, conv2d, relu_conv2d
from bconv.ops.gpu.frozen import frozen_weights
from bconv.ops.linear import bilinear_linear
from bconv.ops.pool import max_pool2d
from bconv.ops.stem import conv_pool_stem

__all__ = [
    "bconv2d",
    "bilinear_linear",
    "conv2d",
    "conv_pool_stem",
    "frozen_weights",
    "max_pool2d",
    "release_memory",
    "relu_conv2d",
]
