"""Chooses the algorithm, tiles and schedule of a pass, within a fixed budget of memory."""

import functools
from collections.abc import Iterator, Sequence

from bconv.ops.cpu import direct, spectral
from bconv.ops.cpu.cost import cost
from bconv.ops.cpu.shapes import WORKSPACE_BYTES, Schedule, Task


@functools.lru_cache(maxsize=4096)
def choose_schedule(task: Task) -> Schedule | None:
    """None if no schedule fits the budget."""
    return min(candidate_schedules(task), key=functools.partial(cost, task), default=None)


def candidate_schedules(task: Task) -> Iterator[Schedule]:
    return (
        schedule
        for algorithm in (direct, spectral)
        for schedule in dict.fromkeys(algorithm.schedules(task))
        if algorithm.workspace_bytes(task, schedule) <= WORKSPACE_BYTES
    )


def expected_gain(tasks: Sequence[Task], schedules: Sequence[Schedule], groups: int) -> float:
    """Over PyTorch in float32."""
    # PyTorch takes all groups in one call, as it would a larger batch.
    whole = [
        task._replace(shape=task.shape._replace(batch=task.shape.batch * groups)) for task in tasks
    ]
    return sum(cost(task, None) for task in whole) / (groups * sum(map(cost, tasks, schedules)))
