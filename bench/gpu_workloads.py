"""Records the launches of Bimpala's layers on meta tensors, for compiling and counting them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from bconv_kernels import (
    Candidate,
    conv_candidates,
    conv_problem,
    linear_candidates,
    linear_problem,
    max_pool_backward,
    max_pool_forward,
    stem_candidates,
)
from bconv_kernels.generation import Generation, assuming
from bconv_kernels.launch import Launch, record
from torch import Tensor

PRECISIONS = {
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
# A minibatch of PPO.
BATCH = 2048
CHANNELS = 32
KERNEL = 7
POOL = (7, 2, 3)


@dataclass(frozen=True)
class Workload:
    """One candidate's training passes on one layer. `multiply_adds` is what the two need."""

    layer: str
    candidate: str
    forward: list[Launch]
    backward: list[Launch]
    multiply_adds: int

    @property
    def launches(self) -> list[Launch]:
        return self.forward + self.backward


def bimpala_workloads(precision: str, batch: int = BATCH, capability: int = 90) -> list[Workload]:
    """Every candidate for every layer, at one of PRECISIONS."""
    dtype = PRECISIONS[precision]
    tf32 = precision == "tf32"
    with assuming(Generation(capability)):
        return [
            *_stems(batch, dtype, tf32),
            *(_pool(batch, side, dtype) for side in (32, 16)),
            *(workload for side in (32, 16, 8) for workload in _blocks(batch, side, dtype, tf32)),
            *_linears(batch, dtype, tf32),
        ]


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _map(batch: int, side: int, dtype: torch.dtype, channels: int = CHANNELS) -> Tensor:
    return _empty(dtype, batch, side, side, channels).permute(0, 3, 1, 2)


def _stems(batch: int, dtype: torch.dtype, tf32: bool) -> Iterator[Workload]:
    frames = _empty(torch.uint8, batch, 64, 64, 3)
    weight, bias = _empty(dtype, CHANNELS, 3, KERNEL, KERNEL), _empty(dtype, CHANNELS)
    out, argmax = _map(batch, 32, dtype), _map(batch, 32, torch.uint8)
    for name, (run_forward, run_backward) in stem_candidates(frames, weight, tf32).items():
        with record() as forward:
            run_forward(frames, weight, bias, *POOL, out, argmax, tf32)
        with record() as backward:
            run_backward(out, frames, argmax, *POOL, weight, bias, tf32)
        yield Workload("stem", name, forward, backward, 2 * batch * 64 * 64 * weight.numel())


def _pool(batch: int, side: int, dtype: torch.dtype) -> Workload:
    x, out = _map(batch, side, dtype), _map(batch, side // 2, dtype)
    argmax = _map(batch, side // 2, torch.uint8)
    with record() as forward:
        max_pool_forward(x, *POOL, out, argmax)
    with record() as backward:
        max_pool_backward(out, argmax, *POOL, x)
    return Workload(f"pool {side}×{side}", "separable", forward, backward, 0)


def _blocks(batch: int, side: int, dtype: torch.dtype, tf32: bool) -> Iterator[Workload]:
    x, out = _map(batch, side, dtype), _map(batch, side, dtype)
    weights = [_empty(dtype, CHANNELS, CHANNELS, KERNEL, KERNEL) for _ in "uv"]
    branches = _map(batch, side, dtype, 2 * CHANNELS)
    problem = conv_problem(x, weights, padding=(KERNEL // 2, KERNEL // 2), residual=True)
    for candidate in conv_candidates(replace(problem, tf32=tf32)):
        passes = _train(candidate, x, weights, out, branches)
        yield Workload(f"block {side}×{side}", candidate.name, *passes, 3 * problem.multiply_adds)


def _linears(batch: int, dtype: torch.dtype, tf32: bool) -> Iterator[Workload]:
    x, out, branches = (_empty(dtype, batch, features) for features in (2048, 256, 512))
    weights = [_empty(dtype, 256, 2048) for _ in "uv"]
    problem = linear_problem(x, weights)
    for candidate in linear_candidates(replace(problem, tf32=tf32)):
        passes = _train(candidate, x, weights, out, branches)
        yield Workload("linear", candidate.name, *passes, 3 * problem.multiply_adds)


def _train(
    candidate: Candidate, x: Tensor, weights: list[Tensor], out: Tensor, branches: Tensor
) -> tuple[list[Launch], list[Launch]]:
    with record() as forward:
        candidate.forward(x, weights, [None, None], out, branches)
    with record() as backward:
        grad_x, *grad_weights = map(torch.empty_like, (x, *weights))
        candidate.backward(out, x, weights, branches, grad_x, grad_weights, [None, None])
    return forward, backward
