"""An agent's first layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.nn.initialisation import InitialisedWhenMissing, initialise
from bconv.ops import conv_pool_stem
from bconv.ops.pool import Window, max_pool2d


class Stem(InitialisedWhenMissing):
    """An agent's first layers: frames [N, H, W, C] / 255 → "same" convolution → max-pool.

    Frames hold 0 to 255. As uint8 they take one kernel. As floats they can have gradients.
    The result is [N, C_out, H′, W′], at the pooled size.

    Args:
        in_channels: the frames' C.
        out_channels: C_out.
        kernel_size: the side of the square filters, an odd number.
        pool: the pooling window's (size, stride, padding).

    Example:
        >>> from bconv.nn import Stem
        >>> frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
        >>> Stem(3, 16, 7, (7, 2, 3))(frames).shape
        torch.Size([2, 16, 32, 32])
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, pool: Window) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, kernel_size, kernel_size))
        self.bias, self.pool = nn.Parameter(torch.empty(out_channels)), pool
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws what `nn.Conv2d` would."""
        initialise(self.weight, self.bias)

    def forward(self, frames: Tensor) -> Tensor:
        if isinstance(frames, Tensor) and frames.is_floating_point():
            images = frames.movedim(-1, -3).to(self.weight.dtype) / 255
            convolved = F.conv2d(images, self.weight, self.bias, padding=self.weight.shape[2] // 2)
            return max_pool2d(convolved, *self.pool)
        return conv_pool_stem(frames, self.weight, self.bias, *self.pool)

    def extra_repr(self) -> str:
        out_channels, in_channels, kernel_size, _ = self.weight.shape
        return f"{in_channels}, {out_channels}, kernel_size={kernel_size}, pool={self.pool}"
