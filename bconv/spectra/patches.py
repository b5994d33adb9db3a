"""Describes how a layer reads its input, and turns its weights into rows of length D and back.

A row lists a patch's entries in `unfold`'s order, over all input channels, and then the bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.nn import BConv2D, FCBilinear
from bconv.ops.checks import check_alike, check_dimensions
from bconv.ops.conv import gated_conv2d
from bconv.ops.linear import bilinear_linear
from bconv.ops.reference.conv import padding_amounts

Layer = BConv2D | FCBilinear


@dataclass(frozen=True)
class Patches:
    """The shape of the patches that a layer reads, and where they lie in its input."""

    shape: tuple[int, ...]  # (C_in, K_h, K_w), or (in_features,)
    biased: bool
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] | str = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    padding_mode: str = "zeros"
    # Rows and columns of the padded input that come before the first patch.
    skip: tuple[int, int] = (0, 0)

    @staticmethod
    def of(layer: Layer) -> "Patches":
        # Another `forward` may do more than the weights say.
        if getattr(type(layer), "forward", None) not in (BConv2D.forward, FCBilinear.forward):
            own = ", which has a forward of its own" if isinstance(layer, Layer) else ""
            raise TypeError(
                f"layer must be a BConv2D or an FCBilinear; got {type(layer).__name__}{own}. "
                "bconv.find_bilinear(model, x) gives one for each bilinear product in a model"
            )
        if layer.gate is not None:
            raise ValueError(
                f"this layer has gate={layer.gate!r}, so its output is not a quadratic form of its "
                "input, and it has no exact spectrum. Only a layer with gate=None has one"
            )
        biased = layer.bias_u is not None or layer.bias_v is not None
        if isinstance(layer, FCBilinear):
            return Patches((layer.in_features,), biased)
        shape = (layer.in_channels, *layer.kernel_size)
        return Patches(
            shape, biased, layer.stride, layer.padding, layer.dilation, layer.padding_mode
        )

    @property
    def is_conv(self) -> bool:
        return len(self.shape) == 3

    @property
    def channel_axis(self) -> int:
        return -3 if self.is_conv else -1

    @property
    def size(self) -> int:
        """D, the length of a row."""
        return math.prod(self.shape) + self.biased

    @property
    def extent(self) -> tuple[int, int]:
        """The rows and columns from a patch's first tap to its last."""
        (_, height, width), (down, across) = self.shape, self.dilation
        return (height - 1) * down + 1, (width - 1) * across + 1

    @property
    def amounts(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The padding before the map, and that after it."""
        return padding_amounts(self.padding, self.shape[1:], self.stride, self.dilation)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel is one patch."""
        return self.extent == self.stride == (1, 1) and self.amounts[1] == self.skip == (0, 0)

    def grid(self, size: Sequence[int]) -> tuple[int, ...]:
        """The rows and columns of patches in a map of this size."""
        axes = zip(size, *self.amounts, self.skip, self.extent, self.stride, strict=True)
        return tuple(
            (side + before + after - skip - extent) // stride + 1
            for side, before, after, skip, extent, stride in axes
        )

    def undilated(self) -> "Patches":
        return replace(self, shape=(self.shape[0], *self.extent), dilation=(1, 1))

    def then(self, second: "Patches") -> "Patches":
        """The windows of the input that `second` reads through these patches. Both are undilated.

        A place that reads the padding between the two is another function of its window, so it
        is left out, unless padding the input comes to the same.
        """
        if second.is_pointwise:
            return self
        if self.is_pointwise and not (self.biased and second.padding_mode == "zeros"):
            return replace(second, shape=(self.shape[0], *second.shape[1:]), biased=self.biased)
        (before, after), sides = self.amounts, []
        for axis in range(2):
            step, start = self.stride[axis], second.skip[axis] - second.amounts[0][axis]
            start = max(start, start % second.stride[axis])
            # Uneven padding becomes even, and its excess is skipped.
            skip = self.skip[axis] + after[axis] - before[axis] + start * step
            size = (second.extent[axis] - 1) * step + self.extent[axis]
            sides.append((size, step * second.stride[axis], skip))
        kernel, stride, skips = zip(*sides, strict=True)
        shape = (self.shape[0], *kernel)
        return replace(self, shape=shape, stride=stride, padding=after, skip=skips)

    def padded(self, x: Tensor) -> Tensor:
        """x as the patches read it, from the corner of the first."""
        before, after = self.amounts
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        x = F.pad(x, (before[1], after[1], before[0], after[0]), mode)
        return x[..., self.skip[0] :, self.skip[1] :]

    def weights(self, rows: Tensor) -> Tensor:
        return rows[..., : math.prod(self.shape)].unflatten(-1, self.shape)

    def biases(self, rows: Tensor) -> Tensor:
        return rows[..., -1] if self.biased else rows.new_zeros(rows.shape[:-1])

    def check_shape(self, name: str, x: Tensor) -> None:
        check_dimensions(name, x, "")
        ranks = (3, 4) if self.is_conv else range(1, x.dim() + 1)
        if x.dim() not in ranks or x.shape[self.channel_axis] != self.shape[0]:
            axes = f"[N, {self.shape[0]}, H, W]" if self.is_conv else f"[..., {self.shape[0]}]"
            raise ValueError(
                f"{name} must be the layer's input, of shape {axes}; got {list(x.shape)}"
            )
        if self.is_conv:
            sides = zip(self.extent, self.skip, *self.amounts, strict=True)
            least = [size + skip - before - after for size, skip, before, after in sides]
            if x.shape[-2] < least[0] or x.shape[-1] < least[1]:
                raise ValueError(
                    f"{name} must be at least {least[0]}×{least[1]}, to hold one filter; "
                    f"got shape {list(x.shape)}"
                )

    def as_input(self, x: Tensor, rows: Tensor) -> Tensor:
        """x, checked. A half precision is widened, as its layer's weights were."""
        self.check_shape("x", x)
        if x.dtype in (torch.float16, torch.bfloat16):
            x = x.to(rows.dtype)
        check_alike("x", x, spectrum=rows)
        return x

    def respond(self, x: Tensor, rows: Tensor) -> Tensor:
        """Each row's inner product with each patch of x, as one channel per row."""
        weights, biases = self.weights(rows), self.biases(rows)
        if not self.is_conv:
            return F.linear(x, weights, biases)
        if not len(rows):
            # conv2d refuses an empty set of filters.
            return self.respond(x, rows.new_zeros(1, self.size)).narrow(self.channel_axis, 0, 0)
        if self._gains_from_kernels(x):
            # A second branch that is 1 everywhere wastes less than the kernels gain.
            parameters = weights, torch.zeros_like(weights), biases, torch.ones_like(biases)
            return self._gated(x, *parameters)
        return F.conv2d(self.padded(x), weights, biases, self.stride, 0, self.dilation)

    def multiply(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """`respond(x, u) * respond(x, v)`, on the fast kernels."""
        parameters = (self.weights(u), self.weights(v), self.biases(u), self.biases(v))
        if not self.is_conv:
            return bilinear_linear(x, *parameters)
        return self._gated(x, *parameters)

    def _gated(self, x: Tensor, u: Tensor, v: Tensor, bias_u: Tensor, bias_v: Tensor) -> Tensor:
        if any(self.skip):
            unpadded = replace(self, padding=(0, 0), skip=(0, 0))
            return unpadded._gated(self.padded(x), u, v, bias_u, bias_v)
        geometry = (self.stride, self.padding, self.dilation)
        return gated_conv2d(
            x, (u, v, bias_u, bias_v), (*geometry, 1, False, None), self.padding_mode
        )

    def _gains_from_kernels(self, x: Tensor) -> bool:
        channels, height, width = self.shape
        dense = self.stride == self.dilation == (1, 1)
        large = channels >= 8 and height * width >= 25 and x.numel() >= 1024 * channels
        return dense and large and x.is_cpu and x.dtype == torch.float32

    def layer(self, u: Tensor, v: Tensor, groups: int = 1, residual: bool = False) -> Layer:
        """The layer with these rows. It drops what a row holds outside its group."""
        layer: Layer
        # On the meta device, so that no random numbers are drawn.
        options: dict[str, Any] = {"bias": self.biased, "device": "meta"}
        if self.is_conv:
            options |= {"padding_mode": self.padding_mode, "residual": residual}
            geometry = (self.stride, self.padding, self.dilation, groups)
            layer = BConv2D(self.shape[0], len(u), self.shape[1:], *geometry, **options)
        else:
            layer = FCBilinear(self.shape[0], len(u), **options)
        for branch, rows in (("u", u), ("v", v)):
            weights = self.weights(rows).reshape(groups, len(u) // groups, groups, -1)
            own = weights.diagonal(dim1=0, dim2=2).movedim(-1, 0).reshape(layer.weight_u.shape)
            setattr(
                layer,
                f"weight_{branch}",
                nn.Parameter(own.clone(memory_format=torch.contiguous_format)),
            )
            if self.biased:
                setattr(layer, f"bias_{branch}", nn.Parameter(rows[:, -1].clone()))
        return layer


def groups_of(layer: Layer) -> int:
    return layer.groups if isinstance(layer, BConv2D) else 1


def has_residual(layer: Layer) -> bool:
    return isinstance(layer, BConv2D) and layer.residual


def branch_rows(layer: Layer) -> tuple[Tensor, Tensor]:
    """U and V as differentiable [C_out, D] matrices, in float32 or better."""
    biased = Patches.of(layer).biased
    if not layer.weight_u.is_floating_point():
        raise TypeError(f"layer must have real weights; got {layer.weight_u.dtype}")

    def rows(branch: str) -> Tensor:
        weight, bias = getattr(layer, f"weight_{branch}"), getattr(layer, f"bias_{branch}")
        check_finite(f"layer.weight_{branch}", weight)
        matrix = weight.flatten(1)
        if groups_of(layer) > 1:
            matrix = torch.block_diag(*matrix.chunk(groups_of(layer)))
        if bias is not None:
            check_finite(f"layer.bias_{branch}", bias)
            matrix = torch.cat([matrix, bias[:, None]], 1)
        elif biased:
            matrix = F.pad(matrix, (0, 1))
        return matrix.to(torch.promote_types(matrix.dtype, torch.float32))

    return rows("u"), rows("v")


def count_non_finite(tensor: Tensor) -> int:
    # The sum is the cheap test; it can also overflow.
    return 0 if math.isfinite(tensor.detach().sum()) else int((~tensor.isfinite()).sum())


def check_range(tensor: Tensor) -> None:
    if count_non_finite(tensor):
        raise OverflowError(
            f"the eigenvalues are too large for {tensor.dtype}; scale the weights or the "
            "directions down, or use layer.double()"
        )


def check_finite(name: str, tensor: Tensor) -> None:
    if count := count_non_finite(tensor):
        raise ValueError(f"{name} must be finite; got {count} NaN or infinite values")
