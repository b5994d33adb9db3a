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
# As kRows in csrc/vector/indexed.cpp.
ROWS = 6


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
    # Each channel may be a plane of its own, rounded up to an odd number of vectors.
    vectors += schedule.teams * (slots + 2 * shape.inputs)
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
    pixels, slots = shape.pixels() * waiting, tiles * waiting
    scatters = task.backward and task.input_gradient
    reads_x = not task.backward or task.weight_gradients
    # The product with x's patches gives the branches, or the weights' gradients.
    channels, patches = shape.inputs, reads_x * pixels
    if schedule.paired and task.backward:
        patches *= ceil_div(schedule.columns.step, 2) / schedule.columns.step
    elif schedule.paired:
        channels = ceil_div(channels, 2)
    terms, strip = channels * shape.taps(), task.lanes // 4
    columns = outputs - (shape.branches == 2 and (shape.outputs - 1) % task.lanes < task.lanes // 2)
    strips = ceil_div(columns, strip)
    # The input's gradient is a sum over the branches' channels.
    depth = shape.branches * shape.outputs
    if schedule.paired:
        depth = shape.outputs if shape.branches == 2 else max(min(depth, task.lanes), depth // 2)
    taps = scatters * shape.taps() * inputs
    if task.backward:
        gathered = patches * ROWS * ceil_div(terms, ROWS) * columns
        scattered = pixels * depth * taps
        busy = scatters * min(inputs, members)
        # With few planes of inputs, the members divide into those with one and those without.
        if busy and 2 * busy <= members:
            products = max(scattered / busy, gathered / (members - busy)) * members
        else:
            products = scattered * imbalance(inputs, members) + gathered
    else:
        products = patches * terms * columns * imbalance(strips, members)
    weights = reads_x * blocks * terms * columns
    rows, width = slots * schedule.rows.transform, schedule.columns.transform
    staged = (
        ceil_div(width, task.lanes) * channels
        if task.planar
        else width * ceil_div(channels, task.lanes)
    )
    drained = scatters * rows * width * inputs
    moved = reads_x * rows * width * shape.inputs / task.lanes + drained + pixels * outputs
    output_rows = slots * schedule.rows.step * outputs / shape.branches
    return {
        "products": products,
        "broadcasts": patches * terms * strips,
        "lone_products": patches * terms * (columns % strip == 1),
        "scattered_sums": pixels * taps * ceil_div(depth, TERMS_AT_ONCE),
        "weights": weights,
        "packed_filters": scatters * blocks * shape.branches * shape.outputs * inputs,
        "packed_taps": blocks * shape.branches * shape.outputs * taps,
        "copies": reads_x * (schedule.teams - 1) * terms * outputs,
        "rounded_weights": reads_x * task.bfloat16 * terms * outputs,
        "staged": reads_x * rows * staged,
        "drained": drained,
        "overlaps": (schedule.tiles != (1, 1) and shape.taps() > 1) * drained,
        "paired": schedule.paired * pixels * outputs,
        "listed": pixels * members * task.products(),
        "pixels": pixels * outputs,
        "runs": output_rows + scatters * rows * inputs,
        "squares": task.planar * output_rows * ceil_div(schedule.columns.step, task.lanes),
        "drained_squares": task.planar * drained / width * ceil_div(width, task.lanes),
        "uncached_pixels": moved * miss_rate(4 * task.lanes * moved),
        "shared_pixels": (members > 1) * moved,
        "ragged_pixels": task.ragged_pixels(),
        "idle_fills": (members > 1)
        * moved
        * (imbalance(schedule.block * ceil_div(max(shape.inputs, shape.outputs), 32), members) - 1),
        "rounds": (members > 1) * blocks * threads,
        "calls": threads,
    }


def _cut(shape: AxisShape, fewest: int) -> tuple[Axis, int]:
    """Cuts an axis into equal tiles, at least `fewest` if it can, and counts them."""
    outputs, longest = shape.outputs(), (LARGEST_TILE - shape.extent()) // shape.stride + 1
    step = ceil_div(outputs, max(fewest, ceil_div(outputs, longest)))
    return Axis((step - 1) * shape.stride + shape.extent(), step, *shape[2:]), ceil_div(
        outputs, step
    )
