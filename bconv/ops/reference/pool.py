"""Max-pooling that keeps one byte per output, where PyTorch keeps eight."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.ops.checks import check_alike, check_dimensions
from bconv.ops.reference.call import CPU_KERNEL_DTYPES, Tensors, empty_images, is_channels_last

# An argmax is the low four bits of the winner's row, then those of its column.
LARGEST_WINDOW = 16


class Window(NamedTuple):
    """A max-pool's square window."""

    size: int
    stride: int
    padding: int

    def check(self, height: int, width: int) -> None:
        if not 1 <= self.size <= LARGEST_WINDOW:
            raise ValueError(f"the pooling window must be 1 to {LARGEST_WINDOW}; got {self.size}")
        if self.stride < 1:
            raise ValueError(f"the pooling stride must be at least 1; got {self.stride}")
        if not 0 <= self.padding <= self.size // 2:
            raise ValueError(
                f"the pooling padding must be 0 to {self.size // 2}, half the window; "
                f"got {self.padding}"
            )
        if min(height, width) < max(1, self.size - 2 * self.padding):
            raise ValueError(f"a {height}×{width} map is too small for {self}")

    def outputs(self, inputs: int) -> int:
        return (inputs + 2 * self.padding - self.size) // self.stride + 1

    def pool(self, x: Tensor) -> Tensor:
        return torch.max_pool2d(x, self.size, self.stride, self.padding)

    def pool_with_argmax(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, pixels = F.max_pool2d(x, self.size, self.stride, self.padding, return_indices=True)
        rows, columns = pixels // x.shape[3], pixels % x.shape[3]
        return y, (rows % 16 * 16 + columns % 16).to(torch.uint8)

    def locate(self, argmax: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column of each maximum."""
        top, left = [
            torch.arange(outputs, device=argmax.device) * self.stride - self.padding
            for outputs in argmax.shape[2:]
        ]
        return top[:, None] + (argmax // 16 - top[:, None]) % 16, left + (argmax - left) % 16

    def unpool(self, grad: Tensor, argmax: Tensor, height: int, width: int) -> Tensor:
        row, column = self.locate(argmax)
        sums = grad.new_zeros(*grad.shape[:2], height * width)
        sums = sums.scatter_add(2, (row * width + column).flatten(2), grad.flatten(2))
        return sums.unflatten(2, (height, width))


class PoolCall(NamedTuple):
    """A max-pool's arguments. It saves the argmax."""

    x: Tensor
    size: int
    stride: int
    padding: int

    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding)

    def output_shape(self) -> tuple[int, int, int, int]:
        count, channels, height, width = self.x.shape
        return count, channels, self.window().outputs(height), self.window().outputs(width)

    def checked(self) -> "PoolCall":
        check_dimensions("x", self.x, "[N, C, H, W]", 4)
        check_alike("x", self.x)
        self.window().check(self.x.shape[2], self.x.shape[3])
        return self

    def suits_torch(self, training: bool) -> bool:
        """It takes all of a pixel's channels at once, which wins where windows hardly overlap."""
        overlap, channels = (2, 16) if training else (1, 64)
        small = self.size <= min(4, overlap * self.stride)
        return small and self.x.shape[1] >= channels and is_channels_last(self.x)

    def is_left_to_compiler(self) -> bool:
        unsuited = self.x.dtype not in CPU_KERNEL_DTYPES or self.suits_torch(self.x.requires_grad)
        return self.x.is_cpu and unsuited

    def reference(self) -> Tensor:
        return self.window().pool(self.x)

    def output_and_saved(self) -> tuple[Tensor, Tensor]:
        return self.window().pool_with_argmax(self.x)

    def gradients(self, grad: Tensor, saved: Tensor, needs: Sequence[bool]) -> Tensors:
        return [self.window().unpool(grad, saved, self.x.shape[2], self.x.shape[3])]

    def empty_output(self) -> Tensor:
        return empty_images(self.x, self.output_shape(), is_channels_last(self.x))

    def empty_saved(self) -> Tensor:
        return empty_images(self.x, self.output_shape(), True, torch.uint8)

    def saved_bytes(self) -> int:
        return math.prod(self.output_shape())
