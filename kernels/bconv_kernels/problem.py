"""Describes a layer to compute, and the interface of the algorithms that can compute it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .activation import GATES, Activation
from .indexing import Window
from .precision import uses_tf32

Pair = tuple[int, int]
# One for each branch. None stands for a bias that is absent, or a gradient that is not wanted.
PerBranch = Sequence[Tensor | None]


def any_wanted(gradients: PerBranch) -> bool:
    return any(gradient is not None for gradient in gradients)


@dataclass(frozen=True)
class Problem:
    """A layer's shapes and arithmetic. `branches` is 2 for gate(u)·v and 1 for gate(u).

    `gate` is "none", "relu", "sigmoid", "silu" or "gelu". None means u·v, or relu(u).
    """

    batch: int
    in_channels: int
    out_channels: int
    size: Pair
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    branches: int = 2
    residual: bool = False
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    gate: str | None = None

    def __post_init__(self) -> None:
        if self.gate is not None and self.gate not in GATES:
            raise ValueError(f"gate must be None or one of {', '.join(GATES)}; got {self.gate!r}")

    @property
    def activation(self) -> Activation:
        return Activation(self.gate or ("none" if self.branches == 2 else "relu"), self.branches)

    @property
    def out_size(self) -> Pair:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        height, width = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
        return height, width

    @property
    def window(self) -> Window:
        return Window(*self.kernel, *self.stride, *self.padding, *self.dilation)

    @property
    def patch(self) -> int:
        """The inputs that one output sees."""
        return self.kernel[0] * self.kernel[1] * self.in_channels // self.groups

    @property
    def multiply_adds(self) -> int:
        """The arithmetic of one pass by the definition: forward, or either gradient."""
        height, width = self.out_size
        return self.batch * height * width * self.patch * self.branches * self.out_channels


def conv_problem(
    x: Tensor,
    weights: Sequence[Tensor],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    residual: bool = False,
    *,
    gate: str | None = None,
) -> Problem:
    """Describe a convolution of x [N, C, H, W] under torch's present TF32 setting."""
    batch, in_channels, height, width = x.shape
    out_channels, _, kernel_h, kernel_w = weights[0].shape
    return Problem(
        batch,
        in_channels,
        out_channels,
        size=(height, width),
        kernel=(kernel_h, kernel_w),
        stride=(stride[0], stride[1]),
        padding=(padding[0], padding[1]),
        dilation=(dilation[0], dilation[1]),
        groups=groups,
        branches=len(weights),
        residual=residual,
        dtype=x.dtype,
        tf32=uses_tf32(x),
        gate=gate,
    )


def linear_problem(
    x: Tensor, weights: Sequence[Tensor], residual: bool = False, *, gate: str | None = None
) -> Problem:
    """Describe a linear layer on x [rows, in] under torch's present TF32 setting."""
    return Problem(
        x.shape[0],
        x.shape[1],
        weights[0].shape[0],
        size=(1, 1),
        kernel=(1, 1),
        branches=len(weights),
        residual=residual,
        dtype=x.dtype,
        tf32=uses_tf32(x, matmul=True),
        gate=gate,
    )


class Candidate(Protocol):
    """One way to compute one problem. It keeps no state between calls."""

    @property
    def name(self) -> str: ...

    def forward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: PerBranch,
        out: Tensor,
        branches: Tensor | None,
    ) -> None:
        """Overwrite `out`, and `branches` with u's channels then v's, channels last.

        A plain convolution, one branch with the gate "none", takes `branches` without channels.
        """

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weights: Sequence[Tensor],
        branches: Tensor,
        grad_x: Tensor | None,
        grad_weights: PerBranch,
        grad_biases: PerBranch,
    ) -> None:
        """Overwrite the gradients that are not None."""
