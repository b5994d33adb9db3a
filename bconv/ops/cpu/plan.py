"""Chooses the algorithm, tiles and schedule of a pass, within a fixed budget of memory."""

import functools
from collections.abc import Iterator

from bconv.ops.cpu import direct, spectral
from bconv.ops.cpu.cost import cost
from bconv.ops.cpu.shapes import WORKSPACE_BYTES, Plan, Task


@functools.lru_cache(maxsize=4096)
def choose_plan(task: Task) -> Plan | None:
    """None if no plan fits the budget."""
    return min(candidate_plans(task), key=functools.partial(cost, task), default=None)


@functools.lru_cache(maxsize=4096)
def has_plan(task: Task) -> bool:
    return any(candidate_plans(task))


def candidate_plans(task: Task) -> Iterator[Plan]:
    return (
        plan
        for algorithm in (direct, spectral)
        for plan in dict.fromkeys(algorithm.plans(task))
        if algorithm.workspace_bytes(task, plan) <= WORKSPACE_BYTES
    )


@functools.lru_cache(maxsize=4096)
def expected_gain(tasks: tuple[Task, ...], groups: int) -> float:
    """Over PyTorch in float32, for passes that all have a plan."""
    plans = [choose_plan(task) for task in tasks]
    # PyTorch takes all groups in one call, as it would a larger batch.
    whole = [
        task._replace(shape=task.shape._replace(batch=task.shape.batch * groups)) for task in tasks
    ]
    return sum(cost(task, None) for task in whole) / (groups * sum(map(cost, tasks, plans)))
