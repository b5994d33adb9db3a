"""An agent's first layers in one step: uint8 frames / 255 → convolution → max-pool."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from bconv.ops.checks import check_alike, check_device, check_dimensions, check_shape
from bconv.ops.reference.call import CPU_KERNEL_DTYPES, Tensors, empty_images
from bconv.ops.reference.pool import Window


class StemCall(NamedTuple):
    """The stem's arguments, in which x holds the frames. It saves the argmax."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    pool_size: int
    pool_stride: int
    pool_padding: int

    def window(self) -> Window:
        return Window(self.pool_size, self.pool_stride, self.pool_padding)

    def padding(self) -> tuple[int, int]:
        return self.weight.shape[2] // 2, self.weight.shape[3] // 2

    def output_shape(self) -> tuple[int, int, int, int]:
        count, height, width, _ = self.x.shape
        window = self.window()
        return count, self.weight.shape[0], window.outputs(height), window.outputs(width)

    def checked(self) -> "StemCall":
        frames, weight = self.x, self.weight
        check_dimensions("frames", frames, "[N, H, W, C]", 4)
        check_dimensions("weight", weight, "[C_out, C, K_h, K_w]", 4)
        check_dimensions("bias", self.bias, "")
        if frames.dtype != torch.uint8:
            raise TypeError(f"frames must be torch.uint8, from 0 to 255; got {frames.dtype}")
        if frames.shape[3] != weight.shape[1]:
            raise ValueError(
                f"frames must have shape [N, H, W, {weight.shape[1]}], with the colours last; "
                f"got {list(frames.shape)}"
            )
        if not (weight.shape[2] % 2 and weight.shape[3] % 2):
            raise ValueError(f"the kernel's sides must be odd; got {list(weight.shape[2:])}")
        check_shape("bias", self.bias, weight.shape[:1])
        check_alike("weight", weight, bias=self.bias)
        check_device("frames", frames, "weight", weight)
        self.window().check(frames.shape[1], frames.shape[2])
        return self

    def is_left_to_compiler(self) -> bool:
        return self.x.is_cpu and self.weight.dtype not in CPU_KERNEL_DTYPES

    def _images(self) -> Tensor:
        return self.x.permute(0, 3, 1, 2).to(self.weight.dtype) / 255

    def convolved(self) -> Tensor:
        return F.conv2d(self._images(), self.weight, self.bias, padding=self.padding())

    def reference(self) -> Tensor:
        return self.window().pool(self.convolved())

    def output_and_saved(self) -> tuple[Tensor, Tensor]:
        return self.window().pool_with_argmax(self.convolved())

    def gradients(self, grad: Tensor, saved: Tensor, needs: Sequence[bool]) -> Tensors:
        unpooled = self.window().unpool(grad, saved, self.x.shape[1], self.x.shape[2])
        grad_weight = conv2d_weight(
            self._images(), self.weight.shape, unpooled, padding=self.padding()
        )
        return [None, grad_weight, grad.sum((0, 2, 3))]

    def empty_output(self) -> Tensor:
        return empty_images(self.weight, self.output_shape(), True)

    def empty_saved(self) -> Tensor:
        return empty_images(self.x, self.output_shape(), True)

    def saved_bytes(self) -> int:
        return math.prod(self.output_shape())
