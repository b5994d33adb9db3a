"""Chooses the algorithm, tiles and schedule of a pass, within a fixed budget of memory."""

import functools
from collections.abc import Iterator, Sequence

from bconv.ops.cpu import direct, spectral
from bconv.ops.cpu.cost import Algorithm, cost, torch_cost
from bconv.ops.cpu.shapes import WORKSPACE_BYTES, Schedule, Task
from bconv.ops.reference.conv import ConvCall


@functools.lru_cache(maxsize=4096)
def choose_schedule(task: Task) -> Schedule | None:
    """The cheapest dense schedule, or None if no schedule fits the budget."""
    return min(candidate_schedules(task), key=functools.partial(cost, task), default=None)


def candidate_schedules(task: Task) -> Iterator[Schedule]:
    return (
        schedule
        for algorithm in (direct, spectral)
        for schedule in dict.fromkeys(algorithm.schedules(task))
        if algorithm.workspace_bytes(task, schedule) <= WORKSPACE_BYTES
    )


def expected_gain(tasks: Sequence[Task], schedules: Sequence[Algorithm], call: ConvCall) -> float:
    """PyTorch's cost over ours. It takes all groups in one call, as it would a larger batch."""
    if not schedules:
        return 0
    whole = [t._replace(shape=t.shape._replace(batch=t.shape.batch * call.groups)) for t in tasks]
    theirs = sum(torch_cost(task, call.x) for task in whole)
    return theirs / (call.groups * sum(map(cost, tasks, schedules)))
