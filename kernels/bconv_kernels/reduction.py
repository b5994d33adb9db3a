"""Adds up the partial results of split sums in a fixed order, so that they repeat bit for bit.

    out = Σ_s partials[s]

Partials are contiguous. Each branch's output has any strides, which is how a weight gradient
summed as (row, column, channel) lands in torch's order. A program takes as many splits at once as
there are, up to 64, so that a few columns with many splits do not become one long serial loop.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .entry import job
from .indexing import block_indices, strided_offset
from .launch import block_for, cdiv, launch, split_run
from .precision import round_to
from .problem import PerBranch


class Corrections(NamedTuple):
    """The fallback's partial sums of a weights' gradient, which replace the flagged ones.

    `partials` is [splits, groups, columns, depth], valid where `flags` [groups, depth] is set.
    """

    partials: Any
    flags: Any


@triton.jit
def _total(
    partials: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:
    total = tl.full((BLOCK_S, index.shape[0]), 0, tl.float32)
    for start in range(0, splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S).to(index.dtype)[:, None]
        mask = (split < splits) & wanted[None, :]
        total += tl.load(partials + split * count + index[None, :], mask, other=0)
    return tl.sum(total, 0)


@job("splits", "corrected_splits")
def _sum_partials_kernel(
    program: tl.tensor,
    partials: tl.tensor,
    corrections: Corrections | None,
    out_u: tl.tensor | None,
    out_v: tl.tensor | None,
    splits: int,
    corrected_splits: int,
    depth: int,
    count: tl.tensor,
    branch_step: tl.tensor,
    sizes: tl.tuple,
    strides_u: tl.tuple,
    strides_v: tl.tuple,
    BRANCHES: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index = program.to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    value = _total(partials, splits, count, index, index < count, BLOCK_S)
    if corrections is not None:
        place = index // (branch_step * BRANCHES) * depth + index % depth
        flagged = tl.load(corrections.flags + place, index < count, other=0) != 0
        if tl.max(flagged.to(tl.int32)) != 0:
            better = _total(corrections.partials, corrected_splits, count, index, flagged, BLOCK_S)
            value = tl.where(flagged, better, value)
    branch = tl.where(index < count, index // branch_step % BRANCHES, -1)
    if out_u is not None:
        target = out_u + strided_offset(index, sizes, strides_u)
        tl.store(target, round_to(value, out_u.dtype.element_ty, False), branch == 0)
    if out_v is not None:
        target = out_v + strided_offset(index, sizes, strides_v)
        tl.store(target, round_to(value, out_v.dtype.element_ty, False), branch == 1)


def sum_partials(
    partials: Tensor | None,
    outs: PerBranch,
    groups: int = 1,
    corrections: Corrections | None = None,
) -> None:
    """Sum [splits, group, branch, ...] into the `outs` that are wanted, in row-major order."""
    wanted = [out for out in outs if out is not None]
    if partials is None or not wanted:
        return
    first = wanted[0]
    out_u, out_v = (*outs, None)[:2]
    count = first.numel() * len(outs)

    def strides(out: Tensor | None) -> tuple[int, ...]:
        group, *others = (first if out is None else out).unflatten(0, (groups, -1)).stride()
        return group, 0, *others

    block_s = min(block for block in (4, 16, 64) if block >= min(len(partials), 64))
    block = 2048 // block_s
    launch(
        _sum_partials_kernel,
        cdiv(count, block),
        partials=partials,
        corrections=corrections,
        out_u=out_u,
        out_v=out_v,
        splits=len(partials),
        corrected_splits=0 if corrections is None else len(corrections.partials),
        depth=first[0].numel(),
        count=count,
        branch_step=first.numel() // groups,
        sizes=(groups, len(outs), len(first) // groups, *first.shape[1:]),
        strides_u=strides(out_u),
        strides_v=strides(out_v),
        BRANCHES=len(outs),
        BLOCK_S=block_s,
        BLOCK=block,
    )


def sum_weight_partials(
    partials: Tensor | None, outs: PerBranch, groups: int, corrections: Corrections | None = None
) -> None:
    """Sum [splits, group, branch, out, row, column, in] into weights of torch's shape."""
    permuted = [None if out is None else out.permute(0, 2, 3, 1) for out in outs]
    sum_partials(partials, permuted, groups, corrections)


@job("splits", "run")
def _sum_runs_kernel(
    program: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    run: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    index, number = block_indices(program.to(INDEX), COUNT, BLOCK)
    mine, length = partials + number * run * COUNT, tl.minimum(run, splits - number * run)
    total = _total(mine, length, COUNT, index, index < COUNT, BLOCK_S)
    tl.store(out + number * COUNT + index, total, index < COUNT)


def sum_runs(partials: Tensor) -> Tensor:
    """Shorten [splits, count] to a few hundred splits, with the whole GPU."""
    splits, count = partials.shape
    block = block_for(count, largest=64)
    block_s, blocks = 2048 // block, cdiv(count, block)
    run = split_run(splits, block_s, blocks, min_steps=1)
    out = partials.new_empty(cdiv(splits, run), count)
    launch(
        _sum_runs_kernel,
        len(out) * blocks,
        partials=partials,
        out=out,
        splits=splits,
        run=run,
        COUNT=count,
        BLOCK_S=block_s,
        BLOCK=block,
    )
    return out
