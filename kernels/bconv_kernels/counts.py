"""What recorded launches cost, and the H100 time that this bounds.

`python -m bconv_kernels.counts` prints the table for Bimpala's layers.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .launch import Dots, Launch
from .workloads import Workload, bimpala_workloads

# An H100 SXM's nominal peaks, without sparsity.
BYTES_PER_SECOND = 3.35e12
HALF_FLOPS = 989e12
TF32_FLOPS = 495e12
FLOAT32_FLOPS = 67e12


@dataclass(frozen=True)
class Count:
    """Totals on data that needs no fallback. Each job moves each of its tensors once."""

    launches: int
    multiply_adds: int
    bytes_moved: int
    seconds: float


def count(launches: Iterable[Launch]) -> Count:
    """Launches run in turn, and each takes the longer of its arithmetic and its traffic."""
    number, multiply_adds, bytes_moved, seconds = 0, 0, 0, 0.0
    for launch in launches:
        traffic, arithmetic_seconds = 0, 0.0
        for job in launch.jobs:
            touched = job.tensors if job.idle_tensors is None else job.idle_tensors
            traffic += sum({id(tensor): tensor.nbytes for tensor in touched}.values())
            if job.dots is not None and job.idle_tensors is None:
                multiply_adds += job.dots.multiply_adds
                arithmetic_seconds += 2 * job.dots.multiply_adds / _peak_flops(job.dots)
        number += 1
        bytes_moved += traffic
        seconds += max(arithmetic_seconds, traffic / BYTES_PER_SECOND)
    return Count(number, multiply_adds, bytes_moved, seconds)


def _peak_flops(dots: Dots) -> float:
    if dots.dtype != torch.float32:
        return HALF_FLOPS
    return TF32_FLOPS if dots.tf32 else FLOAT32_FLOPS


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
