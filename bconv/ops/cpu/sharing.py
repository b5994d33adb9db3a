"""How teams of threads share out the tiles, as csrc/vector/pass.h does it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bconv.ops.cpu.shapes import Schedule, Task, ceil_div


class Shares(NamedTuple):
    """The runs of tiles that the teams take."""

    number: int
    largest: int  # in tiles

    def blocks(self, block: int) -> int:
        return self.number * ceil_div(self.largest, block)


def shares(task: Task, schedule: Schedule) -> Shares:
    grain, grains = _grains(task, schedule)
    count = schedule.teams * (2 if schedule.banded and task.backward else 1)
    return Shares(count, ceil_div(grains, count) * grain)


def team_choices(task: Task, schedule: Schedule, limit: int) -> Iterator[Schedule]:
    """With as many equal teams as the limit allows: on whole images, and if need be on bands."""
    batch = task.shape.batch
    sizes = [n for n in range(1, limit + 1) if task.threads % n == 0] or [1]
    teams = max(size for size in sizes if size <= batch)
    yield schedule._replace(teams=teams)
    if schedule.tiles != (1, 1) and (teams < sizes[-1] or imbalance(batch, teams) > 1.1):
        most = _grains(task, schedule._replace(banded=True))[1]
        if task.backward:
            reach = ceil_div(schedule.rows.transform, schedule.rows.step * schedule.rows.stride)
            most //= 2 * max(1, reach - 1)
        if (teams := max(size for size in sizes if size <= max(1, most))) > 1:
            yield schedule._replace(teams=teams, banded=True)


def imbalance(units: int, workers: int) -> float:
    """How much longer the work takes than if it divided evenly."""
    return ceil_div(units, workers) * workers / units


def miss_rate(working_bytes: float, cache_bytes: int = 8 << 20) -> float:
    """Roughly the share of accesses that miss such a cache."""
    return working_bytes / (working_bytes + cache_bytes)


def _grains(task: Task, schedule: Schedule) -> tuple[int, int]:
    """The tiles that always go to one team, and the number of such runs."""
    per_image = math.prod(schedule.tiles)
    grain = per_image if not schedule.banded else schedule.tiles[1] if task.backward else 1
    return grain, task.shape.batch * per_image // grain
