"""The direct kernels' schedules for a task, the memory they take, and the work they do."""

import math
from collections.abc import Iterator

from bconv.ops.cpu.shapes import LARGEST_TILE, Axis, AxisShape, Schedule, Task, ceil_div
from bconv.ops.cpu.sharing import imbalance, miss_rate, shares, team_choices

# A block should stay in a core's own cache, yet have enough pixels to repay packing the weights.
BLOCK_BYTES = 768 << 10
FEWEST_PIXELS, MOST_PIXELS = 384, 1024
# As kTermsAtOnce in csrc/vector/indexed.h, and the most that kStripVectors can be.
TERMS_AT_ONCE, STRIP_VECTORS = 128, 4


def schedules(task: Task) -> Iterator[Schedule]:
    shape, (inputs, outputs) = task.shape, task.planes()
    spread = shape.phases()
    planes = 2 * spread * inputs + outputs if task.backward else spread * inputs + STRIP_VECTORS
    pixels = min(max(BLOCK_BYTES // (4 * task.lanes * planes), FEWEST_PIXELS), MOST_PIXELS)
    columns, across = _cut(shape.columns, 1)
    fewest_down = ceil_div(shape.rows.outputs(), pixels // columns.step)
    # More tiles let the teams take bands of one image.
    for down in (fewest_down, ceil_div(fewest_down, task.threads) * task.threads):
        rows, down = _cut(shape.rows, down)
        tiled = Schedule(True, rows, columns, (down, across), block=1, teams=1)
        for schedule in (tiled, *team_choices(task, tiled, task.threads)):
            tiles = shares(task, schedule).largest
            blocks = ceil_div(tiles, max(1, pixels // (rows.step * columns.step)))
            for paired in {False, task.bfloat16 and task.lanes == 16}:
                yield schedule._replace(block=ceil_div(tiles, blocks), paired=paired)


def workspace_bytes(task: Task, schedule: Schedule) -> int:
    shape, (inputs, outputs) = task.shape, task.planes()
    slots = schedule.block * schedule.rows.transform * schedule.columns.transform * inputs
    pixels = schedule.block * schedule.rows.step * schedule.columns.step
    vectors = task.threads * (pixels * (STRIP_VECTORS + 1) + 2 * TERMS_AT_ONCE * STRIP_VECTORS)
    vectors += schedule.teams * slots
    if task.backward:
        vectors += schedule.teams * (
            slots + (1 + schedule.paired) * pixels * (outputs + STRIP_VECTORS)
        )
        vectors += task.threads * TERMS_AT_ONCE * shape.taps()
        vectors += (schedule.teams - 1) * shape.inputs * shape.taps() * outputs
    return 4 * task.lanes * vectors + 8 * shape.inputs * shape.taps()


def counts(task: Task, schedule: Schedule) -> dict[str, float]:
    shape, threads, (inputs, outputs) = task.shape, task.threads, task.planes()
    tiles, members = shape.batch * math.prod(schedule.tiles), threads // schedule.teams
    split = shares(task, schedule)
    blocks, waiting = split.blocks(schedule.block), split.number * split.largest / tiles
    pixels, weights = shape.pixels() * waiting, shape.inputs * shape.taps() * outputs
    if task.backward:
        columns = shape.taps() * inputs
        scattered = pixels * shape.branches * shape.outputs * columns
        # With few planes of inputs, the members divide into those with one and those without.
        if 2 * inputs <= members:
            products = max(scattered / inputs, pixels * weights / (members - inputs)) * members
        else:
            products = scattered * imbalance(inputs, members) + pixels * weights
        sums = pixels * columns * ceil_div(shape.branches * shape.outputs, TERMS_AT_ONCE)
        packed = blocks * shape.branches * shape.outputs * inputs
    else:
        products = pixels * weights * imbalance(ceil_div(outputs, task.lanes // 4), members)
        sums, packed = pixels * outputs * ceil_div(weights, outputs * TERMS_AT_ONCE), 0
    staged = tiles * schedule.rows.transform * schedule.columns.transform * inputs * waiting
    moved = staged + pixels * outputs
    if schedule.paired:
        share = _paired_share(task, schedule)
        products, sums = share * products, share * sums
    return {
        "products": products,
        "narrow_products": products / outputs,
        "sums": sums,
        "terms": shape.inputs * shape.taps() * threads,
        "weights": blocks * weights,
        "uncached_weights": blocks * weights * miss_rate(4 * task.lanes * weights),
        "packed_taps": packed,
        "copies": (schedule.teams - 1) * weights,
        "staged": staged,
        "paired": schedule.paired * (staged + task.backward * pixels * outputs),
        "paired_weights": schedule.paired * blocks * weights,
        "pixels": pixels * outputs,
        "runs": tiles * (schedule.rows.transform * inputs + schedule.rows.step * outputs),
        "uncached_pixels": moved * miss_rate(4 * task.lanes * moved),
        "shared_pixels": (members > 1) * moved,
        "ragged_pixels": task.ragged_pixels(),
        "idle_fills": (members > 1)
        * moved
        * (imbalance(schedule.block * ceil_div(max(shape.inputs, shape.outputs), 32), members) - 1),
        "rounds": (members > 1) * blocks * threads,
        "calls": threads,
    }


def _paired_share(task: Task, schedule: Schedule) -> float:
    """The share of the products that is left in bfloat16 pairs. An odd one out saves nothing."""
    shape, lanes = task.shape, task.lanes

    def share(terms: int, run: int) -> float:
        return (terms // (2 * run) * run + min(run, terms % (2 * run))) / terms

    if not task.backward:
        return share(shape.inputs, lanes)
    over_outputs = 0.5 if shape.branches == 2 else share(shape.outputs, lanes)
    return (over_outputs + share(schedule.columns.step, 1)) / 2


def _cut(shape: AxisShape, fewest: int) -> tuple[Axis, int]:
    """Cuts an axis into equal tiles, at least `fewest` if it can, and counts them."""
    outputs, longest = shape.outputs(), (LARGEST_TILE - shape.extent()) // shape.stride + 1
    step = ceil_div(outputs, max(fewest, ceil_div(outputs, longest)))
    return Axis((step - 1) * shape.stride + shape.extent(), step, *shape[2:]), ceil_div(
        outputs, step
    )
