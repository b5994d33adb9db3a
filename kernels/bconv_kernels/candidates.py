"""Lists the algorithms that can compute a problem, best guess first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .depthwise import depthwise_candidates
from .direct import direct_candidates
from .problem import Candidate, PerBranch, Problem
from .spectral import spectral_candidates
from .stacked import Stacked, StackedMatmul
from .stem import stem_backward, stem_forward
from .stem_unfused import can_unfuse, unfused_stem_backward, unfused_stem_forward

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# With fewer channels in a group, most of a tensor core's tile is padding.
MIN_CHANNELS = 16
# A guess at where the spectral path starts to save more than its extra launches cost.
SPECTRAL_MULTIPLY_ADDS = 10**10


def conv_candidates(problem: Problem) -> list[Candidate]:
    """Every candidate for a convolution; none for a dtype that the kernels lack."""
    if problem.dtype not in DTYPES:
        return []
    return [*depthwise_candidates(problem), *_matrix_products(problem)]


def _matrix_products(problem: Problem) -> list[Candidate]:
    direct: list[Candidate] = [*direct_candidates(problem)]
    spectral: list[Candidate] = [*spectral_candidates(problem)]
    stacked: list[Candidate] = [Stacked(problem)]
    narrow = min(problem.in_channels, problem.out_channels) < MIN_CHANNELS * problem.groups
    # At a stride, the direct input gradient multiplies the zeros between the outputs too.
    if narrow or problem.stride != (1, 1):
        return stacked + direct + spectral
    if problem.multiply_adds >= SPECTRAL_MULTIPLY_ADDS:
        return spectral + direct + stacked
    return direct + spectral + stacked


def linear_candidates(problem: Problem) -> list[Candidate]:
    """Every candidate for a linear layer. They take matrices where a convolution's take maps."""
    if problem.dtype not in DTYPES:
        return []
    on_maps: list[Candidate] = [*direct_candidates(problem), StackedMatmul(problem)]
    return [_OnMatrices(inner) for inner in on_maps]


def stem_candidates(
    frames: Tensor, weight: Tensor, tf32: bool
) -> dict[str, tuple[Callable[..., None], Callable[..., None]]]:
    """The forward and backward launcher of each candidate for a stem on frames [N, H, W, C].

    Example:
        forward, backward = stem_candidates(frames, weight, tf32=False)["triton"]
    """
    fused = {"triton": (stem_forward, stem_backward)}
    unfused = {"unfused": (unfused_stem_forward, unfused_stem_backward)}
    return {**unfused, **fused} if can_unfuse(frames, weight, tf32) else {**fused}


def _as_map(matrix: Tensor) -> Tensor:
    """[rows, columns, 1, 1], with strides of 0 for the new axes, which Triton sees as aligned."""
    return matrix.as_strided((*matrix.shape, 1, 1), (*matrix.stride(), 0, 0))


@dataclass(frozen=True)
class _OnMatrices:
    """An adapter that runs a linear layer as a 1×1 convolution of 1×1 maps."""

    inner: Candidate

    @property
    def name(self) -> str:
        return self.inner.name

    def forward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: PerBranch,
        out: Tensor,
        branches: Tensor | None,
    ) -> None:
        saved = None if branches is None else _as_map(branches)
        self.inner.forward(_as_map(x), [*map(_as_map, weights)], biases, _as_map(out), saved)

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
        self.inner.backward(
            _as_map(grad),
            _as_map(x),
            [*map(_as_map, weights)],
            _as_map(branches),
            None if grad_x is None else _as_map(grad_x),
            [None if each is None else _as_map(each) for each in grad_weights],
            grad_biases,
        )
