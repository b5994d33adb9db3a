"""Gated convolutions: gate(x∗U + a)⊙(x∗V + b) or gate(x∗U + a), with an optional residual."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from bconv.internals import is_transformed
from bconv.ops.checks import check_branches, check_dimensions, pair
from bconv.ops.reference.call import (
    CPU_KERNEL_DTYPES,
    Tensors,
    empty_images,
    is_channels_last,
    rebuilder,
)
from bconv.ops.reference.gate import NONE, gate_gradients, gate_name, gated

IntPair = int | Sequence[int]


class ConvCall(NamedTuple):
    """A gated convolution's arguments. It saves the branches, stacked along the channels."""

    x: Tensor
    weight_u: Tensor
    weight_v: Tensor | None
    bias_u: Tensor | None
    bias_v: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    residual: bool
    gate: str = NONE

    def weights(self) -> list[Tensor]:
        return [self.weight_u] if self.weight_v is None else [self.weight_u, self.weight_v]

    def biases(self) -> list[Tensor | None]:
        return [self.bias_u] if self.weight_v is None else [self.bias_u, self.bias_v]

    def extent(self, axis: int) -> int:
        return self.dilation[axis] * (self.weight_u.shape[2 + axis] - 1) + 1

    def output_shape(self) -> tuple[int, int, int, int]:
        (count, _, height, width), (channels, _, rows, columns) = self.x.shape, self.weight_u.shape
        stride, padding, dilation = self.stride, self.padding, self.dilation
        height = (height + 2 * padding[0] - dilation[0] * (rows - 1) - 1) // stride[0] + 1
        width = (width + 2 * padding[1] - dilation[1] * (columns - 1) - 1) // stride[1] + 1
        return count, channels, height, width

    def checked(self) -> "ConvCall":
        x, weight = self.x, self.weight_u
        check_dimensions("x", x, "[N, C, H, W]", 4)
        check_filters(weight)
        stride, dilation = pair("stride", self.stride, 1), pair("dilation", self.dilation, 1)
        padding, _ = padding_amounts(self.padding, weight.shape[2:], stride, dilation)
        options = (self.groups, bool(self.residual), gate_name(self.gate))
        call = ConvCall(*self[:5], stride, padding, dilation, *options)
        if not isinstance(self.groups, (int, Integral)):
            raise TypeError(f"groups must be an int; got {self.groups!r}")
        check_branches(*self[:5])
        if self.groups < 1 or weight.shape[0] % self.groups:
            raise ValueError(
                f"groups must divide the {weight.shape[0]} output channels; got {self.groups}"
            )
        if x.shape[1] != weight.shape[1] * self.groups:
            raise ValueError(
                f"x has {x.shape[1]} channels (shape {list(x.shape)}), but weights of shape "
                f"{list(weight.shape)} with groups={self.groups} take "
                f"{weight.shape[1] * self.groups}"
            )
        shape = call.output_shape()
        if shape[2] < 1 or shape[3] < 1:
            raise ValueError(
                f"x is {x.shape[2]}×{x.shape[3]} with padding {padding}, smaller than "
                f"the kernel's {call.extent(0)}×{call.extent(1)}; enlarge x or the padding"
            )
        if self.residual:
            check_residual(x, shape)
        return call

    def suits_cpu_kernels(self) -> bool:
        return self.x.dtype in CPU_KERNEL_DTYPES

    def has_small_groups(self) -> bool:
        """Whether, on a CPU, the grouped kernels are the ones for this layer."""
        outputs, inputs = self.weight_u.shape[0] // self.groups, self.weight_u.shape[1]
        small = self.groups > 1 and inputs < 8 and (outputs < 8 or self.groups >= 8)
        return small and self.suits_cpu_kernels()

    def is_cheap_to_recompute(self) -> bool:
        """Whether, on a CPU, the grouped kernels are likely to serve it, which save no branches."""
        narrow = self.groups == 1 and self.weight_u.shape[0] * self.weight_u.shape[1] <= 16
        return self.has_small_groups() or (narrow and self.suits_cpu_kernels())

    def is_plain(self) -> bool:
        return self.weight_v is None and self.gate == NONE

    def is_pointwise(self) -> bool:
        """Whether it is a 1×1 layer that amounts to one matrix product."""
        return max(*self.weight_u.shape[2:], *self.stride, self.groups) == 1 > max(self.padding)

    def is_left_to_compiler(self) -> bool:
        return self.x.is_cpu and (self.is_pointwise() or not self.suits_cpu_kernels())

    def needs_channels_first(self) -> bool:
        """With the channels last, torch 2.13 gets these weights' gradients wrong, or crashes."""
        _, inputs, rows, columns = self.weight_u.shape
        if rows == columns == 1 and max(self.stride) > 1 and inputs < 32:
            return self.x.is_cpu
        dilated = max(self.dilation) > 1 and max(self.groups, *self.stride) > 1
        return dilated and self.x.is_cpu and self.x.dtype == torch.bfloat16

    def needs_float32(self) -> bool:
        """In bfloat16 on such tiny maps, torch 2.13 leaves some weights' gradients unwritten."""
        if self.x.dtype != torch.bfloat16 or not self.x.is_cpu or self.x.is_nested:
            return False
        if torch.compiler.is_exporting():  # where a test of the sides would bound dynamic ones
            return False
        axes = zip(self.x.shape[2:], self.stride, self.padding, strict=True)
        return any(side < max(stride, padding) for side, stride, padding in axes)

    def _in_float32(self) -> "ConvCall":
        return rebuilder(self)([t if t is None else t.float() for t in self[:5]])

    def _is_unsafe(self) -> bool:
        return self.needs_channels_first() and any(map(is_channels_last, (self.x, *self.weights())))

    def _channels_first(self) -> "ConvCall":
        copies = [
            t if t is None else t.clone(memory_format=torch.contiguous_format) for t in self[:3]
        ]
        return rebuilder(self)([*copies, *self[3:5]])

    def branches(self) -> list[Tensor]:
        if torch.is_grad_enabled() and self.needs_float32():
            with torch.autocast("cpu", enabled=False):
                return [branch.bfloat16() for branch in self._in_float32().branches()]
        if self._is_unsafe():
            branches = self._channels_first().branches()
            if is_transformed(self[:5]):  # vmap refuses the memory format, but allows a view
                return [branch.movedim(1, 3).contiguous().movedim(3, 1) for branch in branches]
            return [branch.contiguous(memory_format=torch.channels_last) for branch in branches]
        return convolutions(self[5:9], *self[:5])

    def epilogue(self, branches: Sequence[Tensor]) -> Tensor:
        return gated(self.gate, branches, self.x if self.residual else None)

    def reference(self) -> Tensor:
        return self.epilogue(self.branches())

    def output_and_saved(self) -> tuple[Tensor, Tensor]:
        branches = self.branches()
        saved = branches[0][:, :0] if self.is_plain() else torch.cat(branches, 1)
        return self.epilogue(branches), saved

    def gradients(self, grad: Tensor, saved: Tensor, needs: Sequence[bool]) -> Tensors:
        if self.needs_float32():
            wide = self._in_float32().gradients(grad.float(), saved.float(), needs)
            return [each if each is None else each.bfloat16() for each in wide]
        if self._is_unsafe():
            return self._channels_first().gradients(grad, saved, needs)
        branches = saved.chunk(len(self.weights()), 1)
        branch_grads, geometry = gate_gradients(self.gate, grad, branches), self[5:9]
        results: list[Tensor | None] = [grad if self.residual else None, *[None] * 4]
        for i, (each, weight) in enumerate(zip(branch_grads, self.weights(), strict=True)):
            if needs[0]:
                share = conv2d_input(self.x.shape, weight, each, *geometry)
                results[0] = share if results[0] is None else share + results[0]
            if needs[1 + i]:
                results[1 + i] = conv2d_weight(self.x, weight.shape, each, *geometry)
            if needs[3 + i]:
                results[3 + i] = each.sum((0, 2, 3))
        return results

    def empty_output(self) -> Tensor:
        channels_last = is_channels_last(self.x) or is_channels_last(self.weight_u)
        return empty_images(self.x, self.output_shape(), channels_last)

    def saved_shape(self) -> tuple[int, int, int, int]:
        """It has no channels for a plain convolution, whose backward pass needs no branch."""
        count, channels, height, width = self.output_shape()
        branches = 0 if self.is_plain() else len(self.weights())
        return count, branches * channels, height, width

    def empty_saved(self) -> Tensor:
        return empty_images(self.x, self.saved_shape(), True)

    def saved_bytes(self) -> int:
        return math.prod(self.saved_shape()) * self.x.element_size()


def convolutions(
    geometry: Sequence[Any], x: Tensor, u: Tensor, v: Any, bias_u: Any, bias_v: Any
) -> list[Tensor]:
    """The branches. `geometry` is the stride, padding, dilation and groups."""
    first = torch.conv2d(x, u, bias_u, *geometry)
    return [first] if v is None else [first, torch.conv2d(x, v, bias_v, *geometry)]


def padding_amounts(
    padding: IntPair | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The rows and columns added before the map, and those added after it."""
    if not isinstance(padding, str) or padding == "valid":
        amounts = (0, 0) if isinstance(padding, str) else pair("padding", padding, 0)
        return amounts, amounts
    if padding != "same":
        raise ValueError(f"padding must be 'same', 'valid' or a number; got {padding!r}")
    if tuple(stride) != (1, 1):
        raise ValueError(f"padding='same' needs stride 1; got stride {tuple(stride)}")
    rows, columns = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    return (rows // 2, columns // 2), (rows - rows // 2, columns - columns // 2)


def check_filters(weight: Tensor) -> None:
    check_dimensions("weight_u", weight, "[C_out, C_in / groups, K_h, K_w]", 4)
    if 0 in weight.shape[2:]:
        raise ValueError(f"the kernel must be at least 1×1; got weights of {list(weight.shape)}")


def check_residual(x: Tensor, output_shape: Sequence[int]) -> None:
    if tuple(x.shape) != tuple(output_shape):
        raise ValueError(
            f"residual=True adds x, of shape {list(x.shape)}, to an output of shape "
            f"{list(output_shape)}; use equal channel counts, stride 1 and padding='same'"
        )
