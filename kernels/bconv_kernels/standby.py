"""Launches that serve only the samples that `outliers` has flagged, which is usually none.

Starting thousands of programs just to end them takes tens of microseconds. So a standby launch has
few, which look at all the flags and, if any is set, take turns at the blocks of work.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import PROGRAMS_TO_FILL_GPU


def programs_for(blocks: int, flags: Tensor | None) -> int:
    return blocks if flags is None else min(blocks, PROGRAMS_TO_FILL_GPU)


@triton.jit
def any_flagged(flags: tl.tensor, samples: tl.tensor) -> tl.tensor:
    found = tl.full((2048,), 0, tl.uint8)
    for start in range(0, samples, 2048):
        n = start + tl.arange(0, 2048)
        found |= tl.load(flags + n, n < samples, other=0)
    return tl.max(found) != 0


@triton.jit
def my_blocks(
    flags: tl.tensor | None, samples: tl.tensor, blocks: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of this program's blocks. Without flags it has one, and the loop compiles away."""
    first = tl.program_id(0)
    if flags is None:
        end, step = first + 1, 1
    else:
        end, step = tl.where(any_flagged(flags, samples), blocks, 0), tl.num_programs(0)
    return first, end, step


@triton.jit
def keep_flagged(
    flags: tl.tensor | None, n: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Narrow `live` to the flagged samples, if there are flags, and say if any is left."""
    wanted = True
    if flags is not None:
        live &= tl.load(flags + n, live, other=0) != 0
        wanted = tl.max(live.to(tl.int32)) != 0
    return live, wanted
