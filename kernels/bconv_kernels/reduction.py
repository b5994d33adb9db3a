"""out = Σ_s partials[s], in a fixed order, so that split sums repeat bit for bit.

Partials are contiguous. Each branch's output has any strides, which is how a weight gradient
summed as (row, column, channel) lands in torch's order. A program takes as many splits at once as
there are, up to 64, so that a few columns with many splits do not become one long serial loop.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .indexing import strided_offset
from .launch import cdiv, launch
from .precision import narrow
from .problem import PerBranch


@triton.jit(do_not_specialize=["splits", "later_splits"])
def _sum_partials_kernel(
    partials: tl.tuple,
    out_u: tl.tensor | None,
    out_v: tl.tensor | None,
    splits: int,
    later_splits: int,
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
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full((BLOCK_S, BLOCK), 0, tl.float32)
    for part in tl.static_range(len(partials)):
        length = splits if part == 0 else later_splits
        for start in range(0, length, BLOCK_S):
            split = start + tl.arange(0, BLOCK_S).to(INDEX)[:, None]
            live = (split < length) & (index < count)[None, :]
            total += tl.load(partials[part] + split * count + index[None, :], live, other=0)
    value = tl.sum(total, 0)
    branch = tl.where(index < count, index // branch_step % BRANCHES, -1)
    if out_u is not None:
        target = out_u + strided_offset(index, sizes, strides_u)
        tl.store(target, narrow(value, out_u.dtype.element_ty, False), branch == 0)
    if out_v is not None:
        target = out_v + strided_offset(index, sizes, strides_v)
        tl.store(target, narrow(value, out_v.dtype.element_ty, False), branch == 1)


def sum_partials(partials: Sequence[Tensor], outs: PerBranch, groups: int = 1) -> None:
    """Sum one or two tensors [splits, group, branch, ...] into `outs`, in row-major order."""
    first = next(out for out in outs if out is not None)
    out_u, out_v = (*outs, None)[:2]
    count = first.numel() * len(outs)

    def strides(out: Tensor | None) -> tuple[int, ...]:
        group, *others = (first if out is None else out).unflatten(0, (groups, -1)).stride()
        return group, 0, *others

    block_s = min(block for block in (4, 16, 64) if block >= min(len(partials[-1]), 64))
    block = 2048 // block_s
    launch(
        _sum_partials_kernel,
        cdiv(count, block),
        partials=tuple(partials),
        out_u=out_u,
        out_v=out_v,
        splits=len(partials[0]),
        later_splits=len(partials[-1]),
        count=count,
        branch_step=first.numel() // groups,
        sizes=(groups, len(outs), len(first) // groups, *first.shape[1:]),
        strides_u=strides(out_u),
        strides_v=strides(out_v),
        BRANCHES=len(outs),
        BLOCK_S=block_s,
        BLOCK=block,
    )


def sum_weight_partials(partials: Sequence[Tensor], outs: PerBranch, groups: int) -> None:
    """Sum [splits, group, branch, out, row, column, in] into weights of torch's shape."""
    sum_partials(partials, [None if o is None else o.permute(0, 2, 3, 1) for o in outs], groups)
