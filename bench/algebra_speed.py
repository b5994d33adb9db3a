"""Times the batched training step against a plain loop over five seeds.

python bench/algebra_speed.py [batch]
"""

import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tabulate import tabulate

from bconv.algebra.plan import KINDS, SIZES, AlgebraPlan
from bconv.algebra.tasks import Task, make_task
from bconv.algebra.training import Ensemble, SeedData, seeded_model, weight_decay
from bconv.benchmark.timer import interleaved_seconds


def plain_step(task: Task, kind: str, plan: AlgebraPlan) -> Callable[[], None]:
    """One step of each seed in turn, with the same fused optimiser, on a batch made beforehand."""
    runs = []
    for seed in range(plan.seeds):
        model = seeded_model(task, kind, plan, seed)
        entries = SeedData(task, seed).epoch(plan.batch)[0]
        optimiser = torch.optim.AdamW(
            model.parameters(),
            plan.learning_rate,
            weight_decay=weight_decay(task, plan),
            fused=True,
        )
        runs.append(
            (model, optimiser, *(c[entries] for c in (*task.pairs(), task.table.flatten())))
        )

    def step() -> None:
        for model, optimiser, a, b, answers in runs:
            optimiser.zero_grad()
            F.cross_entropy(model(a, b), answers).backward()
            optimiser.step()

    return step


def main(plan: AlgebraPlan) -> None:
    rows = []
    for task in map(make_task, SIZES):
        for kind in KINDS:
            runs = {"plain": plain_step(task, kind, plan), "ours": Ensemble(task, kind, plan).step}
            plain, ours = interleaved_seconds(runs, seconds=1, turn_seconds=0.05).values()
            ratio = statistics.median(a / b for a, b in zip(plain, ours, strict=True))
            rows.append(
                [task.name, kind, *(1e3 * statistics.median(t) for t in (plain, ours)), ratio]
            )
    print(tabulate(rows, ["task", "model", "loop, ms", "batched, ms", "speed-up"], floatfmt=".2f"))


if __name__ == "__main__":
    main(AlgebraPlan(batch=int(sys.argv[1])) if len(sys.argv) > 1 else AlgebraPlan())
