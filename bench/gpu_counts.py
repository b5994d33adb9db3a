"""Counts recorded launches' arithmetic and memory traffic, and the least time they take on an H100.

`python -m bench.gpu_counts` prints a table for Bimpala's layers. It needs no GPU. The counts hold
for data on which the spectral path's fallback has nothing to do. GFLOP includes padding, and MB
counts each tensor once for each job that touches it. A call to torch is one launch without padding.

The bound adds up, for each launch, the longer of its arithmetic and its traffic at nominal peaks.
It does not rank the candidates. It leaves out launch latency, the pools' comparisons and the L2
cache, which may hold a small tensor between launches but also limits the direct kernels: to run at
its bound, `direct-128` would have to load 23 TB/s from it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from bconv_kernels import stem
from bconv_kernels.launch import Job, Launch, cdiv
from bconv_kernels.stacked import Stacked

from bench.gpu_workloads import Workload, bimpala_workloads

# An H100 SXM's nominal peaks, without sparsity.
BYTES_PER_SECOND = 3.35e12
HALF_FLOPS = 989e12
TF32_FLOPS = 495e12
FLOAT32_FLOPS = 67e12
# Their programs read the flags and exit, unless something is flagged.
FALLBACKS = ("recompute_rows", "recompute_taps")


class Products(NamedTuple):
    """The matrix products of one job, padding included."""

    multiply_adds: int
    dtype: torch.dtype
    tf32: bool

    @property
    def seconds(self) -> float:
        float32_flops = TF32_FLOPS if self.tf32 else FLOAT32_FLOPS
        flops = float32_flops if self.dtype == torch.float32 else HALF_FLOPS
        return 2 * self.multiply_adds / flops


@dataclass(frozen=True)
class Count:
    """The totals of some launches."""

    launches: int
    multiply_adds: int
    bytes_moved: int
    seconds: float


def products_of(job: Job) -> Products | None:
    """Counts a job's products from its grid and blocks. A test compares this with the kernels."""
    a = SimpleNamespace(**job.arguments)
    match job.name:
        case "torch" if isinstance(owner := getattr(a.function, "__self__", None), Stacked):
            return Products(owner.problem.multiply_adds, owner.problem.dtype, owner.problem.tf32)
        case "convolve":
            steps = job.programs * cdiv(a.packed.shape[2], a.BLOCK_K)
            block, operand = a.BLOCK_P * a.BLOCK_K * a.BLOCK_COLUMNS, a.packed
        case "weight_gradient":
            steps = job.programs // len(a.partials) * cdiv(a.pixels, a.BLOCK_P)
            block, operand = a.BLOCK_K * a.BLOCK_P * a.BLOCK_COLUMNS, a.source.data
        case "forward_transform":
            steps = job.programs * cdiv(a.CHANNELS, a.BLOCK_C) * a.ACTIVATION.branches
            block, operand = a.BLOCK_LINES * a.BLOCK_C * a.BLOCK_J * a.BLOCK_POINTS, a.coefficients
        case "inverse_transform":
            steps = job.programs * cdiv(a.GROUP, a.BLOCK_C) * a.OVERLAP * a.ACTIVATION.branches
            block, operand = a.BLOCK_LINES * a.BLOCK_C * a.BLOCK_POINTS * a.BLOCK_J, a.coefficients
        case "slide":
            steps = job.programs * a.source.height * a.PARTS * a.SLOTS
            block, operand = a.BLOCK_LINES * a.BLOCK_C * a.BLOCK_COLUMNS, a.packed
        case "slide_gradient":
            steps = cdiv(a.gated.height, a.ROWS) * cdiv(a.lines, a.BLOCK_LINES) * a.ROWS * a.SLOTS
            steps *= a.PARTS * a.matrices * cdiv(a.CHANNELS, a.BLOCK_C)
            block, operand = a.BLOCK_COLUMNS * a.BLOCK_LINES * a.BLOCK_C, a.source.data
        case "stem":
            bands, depth = cdiv(a.out_size.height, a.band), stem.BLOCK_DEPTH.value
            overlap = bands * ((a.POOL.kernel - 1) // a.POOL.stride)
            rows = (a.out_size.height + overlap) * min(a.POOL.stride, a.POOL.kernel)
            steps = job.programs // bands * rows * cdiv(a.CONV.depth, depth)
            block, operand = stem.BLOCK_W.value * depth * a.BLOCK_C, a.packed
        case "stem_gradient":
            cells = stem.BLOCK_DEPTH.value
            steps = job.programs // len(a.bias_partials) * cdiv(a.count, cells) * a.POOL.cell**2
            block, operand = a.BLOCK_K * cells * a.BLOCK_C, a.grad.data
        case _:
            return None
    return Products(steps * block, operand.dtype, a.CONV.tf32 if hasattr(a, "CONV") else a.TF32)


def bytes_moved_by(job: Job) -> int:
    """Each tensor moves once, but for those that only a fallback touches."""
    touched = [job.arguments["flags"]] if job.name in FALLBACKS else job.tensors
    sizes = {id(tensor): tensor.nbytes for tensor in touched}
    if corrections := job.arguments.get("corrections"):
        del sizes[id(corrections.partials)]
    return sum(sizes.values())


def count(launches: Iterable[Launch]) -> Count:
    """Launches run in turn, and each takes the longer of its arithmetic and its traffic."""
    number, multiply_adds, bytes_moved, seconds = 0, 0, 0, 0.0
    for launch in launches:
        products = [*filter(None, map(products_of, launch.jobs))]
        traffic = sum(map(bytes_moved_by, launch.jobs))
        number += 1
        multiply_adds += sum(each.multiply_adds for each in products)
        bytes_moved += traffic
        seconds += max(sum(each.seconds for each in products), traffic / BYTES_PER_SECOND)
    return Count(number, multiply_adds, bytes_moved, seconds)


def table(precision: str) -> str:
    """A Markdown table of every candidate's forward and backward pass."""
    rows = [
        ["layer", "candidate", "launches", "GFLOP", "of definition", "MB", "bound, ms"],
        ["---", "---", *["---:"] * 5],
        *map(_row, bimpala_workloads(precision)),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(workload: Workload) -> list[str]:
    forward, backward, both = map(count, (workload.forward, workload.backward, workload.launches))
    needed = workload.multiply_adds
    return [
        workload.layer,
        workload.candidate,
        f"{forward.launches} + {backward.launches}",
        f"{2 * both.multiply_adds / 1e9:.1f}" if needed else "",
        f"{both.multiply_adds / needed:.1%}" if needed else "",
        f"{both.bytes_moved / 1e6:.0f}",
        f"{forward.seconds * 1e3:.3f} + {backward.seconds * 1e3:.3f}",
    ]


if __name__ == "__main__":
    print(*(f"### {name}\n\n{table(name)}" for name in ("bfloat16", "tf32")), sep="\n\n")
