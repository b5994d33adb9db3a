"""The spectral kernels' schedules for a task, the memory they take, and the work they do."""

import itertools
import math
from collections.abc import Iterator

from bconv.ops.cpu.shapes import (
    LARGEST_TILE,
    WORKSPACE_BYTES,
    Chunk,
    Schedule,
    Task,
    axis_choices,
    ceil_div,
)
from bconv.ops.cpu.sharing import imbalance, miss_rate, shares, team_choices

# As kBlockRows in csrc/vector/product.h, and kGroupVectors in csrc/vector/pixels.h.
BLOCK_ROWS, GROUP_CHANNELS = 4, 32
CORE_CACHE_BYTES = 1 << 20
# Filters up to this size stay in cache beside a small block. Larger ones come from memory once per
# block, so the block should be large.
CACHED_FILTER_BYTES = 16 << 20
SMALL_BLOCK, LARGE_BLOCK = 16, 64
FEWEST_TEAM_TILES, FULL_SHARE = 8, 32
# Each block transforms chunked filters anew.
CHUNKED_BLOCKS = (48, 128)
# Inference caches the transformed filters, if they are no larger than this.
REUSE_BYTES = 16 << 20


def schedules(task: Task) -> Iterator[Schedule]:
    # Tiles far from square waste more on their halo than square ones of the same area.
    pairs = list(itertools.product(axis_choices(task.shape.rows), axis_choices(task.shape.columns)))
    squarish = [
        (rows, columns)
        for rows, columns in pairs
        if (rows[1] == 1 or 1.5 * rows[0].transform >= columns[0].transform)
        and (columns[1] == 1 or 1.5 * columns[0].transform >= rows[0].transform)
    ]
    for (rows, down), (columns, across) in squarish or pairs:
        tiled = Schedule(False, rows, columns, (down, across), block=1, teams=1)
        yield from _with_whole_filters(task, tiled)
        for wanted in CHUNKED_BLOCKS:
            chunk = _chunk(task, min(wanted, task.shape.batch * down * across))
            yield _with_block(task, tiled._replace(chunk=chunk), wanted)


def workspace_bytes(task: Task, schedule: Schedule) -> int:
    per_tile, fixed = _footprint(task, schedule)
    return fixed + per_tile * ceil_div(schedule.block, BLOCK_ROWS) * BLOCK_ROWS


def counts(task: Task, schedule: Schedule) -> dict[str, float]:
    shape, threads, bins = task.shape, task.threads, schedule.bins()
    # Rows and columns go through the transforms in pairs, so an odd size saves only products.
    height, width = (
        2 * ceil_div(axis.phase_length(), 2) for axis in (schedule.rows, schedule.columns)
    )
    split = shares(task, schedule)
    tiles, blocks = split.number * split.largest, split.blocks(schedule.block)
    inputs, outputs = _planes(task)
    planes = task.products() * inputs + outputs
    filters: float = shape.inputs * shape.phases() * outputs
    if task.backward:
        # The weights are for a pass with both gradients.
        filters = shape.branches * shape.outputs * inputs * task.products() / 2
    butterflies = height * width * math.log2(height * width)
    per_tile, filter_bytes = _footprint(task, schedule)
    slot_bytes = per_tile * schedule.block
    # Threads that have no tile to transform, or no columns to multiply, wait for the others.
    busy_tiles = max(tiles, threads / ceil_div(max(shape.inputs, shape.outputs), GROUP_CHANNELS))
    chunked, sweeps = schedule.chunk.rows > 0, 1
    if chunked:
        rows, columns = (outputs, inputs) if task.backward else (inputs, outputs)
        column_parts = ceil_div(columns, schedule.chunk.columns)
        filters *= imbalance(column_parts * (1 + task.backward), threads)
        sweeps = column_parts * ceil_div(rows, schedule.chunk.rows)
    fresh_filters = blocks * filters if chunked else (not schedule.reuses_filters) * filters
    products = blocks * ceil_div(tiles, blocks * BLOCK_ROWS) * BLOCK_ROWS * bins * filters
    tile_bins, shared = tiles * planes * bins, schedule.teams < threads
    return {
        "butterflies": busy_tiles * planes * butterflies,
        "lines": busy_tiles * planes * (height + width),
        "pixels": shape.pixels() * outputs,
        "overlaps": (schedule.tiles != (1, 1)) * tiles * inputs * bins,
        "bins": tile_bins,
        "input_pixels": tiles * inputs * height * width,
        "filter_bins": fresh_filters * bins,
        "filters": fresh_filters,
        "evicted_bins": tile_bins * miss_rate(per_tile / schedule.teams, CORE_CACHE_BYTES),
        "uncached_bins": tile_bins * miss_rate(slot_bytes + filter_bytes),
        "shared_bins": shared * tile_bins,
        "chunked_bins": chunked * tile_bins,
        "products": products,
        "chunked_products": chunked * products * miss_rate(slot_bytes),
        "matrices": blocks * bins * sweeps,
        "uncached_filter_reads": blocks * bins * filters * miss_rate(filter_bytes),
        "filter_butterflies": fresh_filters * butterflies,
        "uncached_filter_bins": fresh_filters * bins * miss_rate(filter_bytes),
        "filter_rows": fresh_filters * shape.rows.taps / shape.rows.stride,
        "filter_taps": filters * shape.taps() / shape.phases(),
        "strided_taps": (shape.phases() > 1) * fresh_filters * shape.taps() / shape.phases(),
        "copies": task.weight_gradients * (schedule.teams - 1) * bins * filters,
        "ragged_pixels": task.ragged_pixels(),
        "rounds": shared * blocks * threads,
        "calls": threads,
    }


def _planes(task: Task) -> tuple[int, int]:
    """Each phase of the input has planes of its own."""
    inputs, outputs = task.planes()
    return inputs * task.shape.phases(), outputs


def _footprint(task: Task, schedule: Schedule) -> tuple[int, int]:
    """The bytes for each tile of a block, and those that any block needs."""
    inputs, outputs = _planes(task)
    apart = task.backward or task.shape.phases() > 1
    slot = outputs + inputs if apart else max(outputs, task.shape.branches * inputs)
    if schedule.chunk.rows:
        # Packed planes hold three numbers for each two.
        slot += ceil_div(3 * outputs, 2) + inputs if task.backward else ceil_div(3 * inputs, 2)
        filters = task.threads * task.lanes * schedule.chunk.rows * schedule.chunk.columns
    else:
        filters = (1 + task.backward * schedule.teams) * task.lanes * inputs * outputs
    scratch = task.threads * max(2 * GROUP_CHANNELS // task.lanes, task.shape.columns.stride)
    plane_bytes = (
        8
        * task.lanes
        * (schedule.bins() + 2 + schedule.columns.phase_length() % 2 * LARGEST_TILE // 2)
    )
    fixed = (filters + scratch) * plane_bytes + _repair_bytes(task, schedule)
    packed = task.threads * 12 * task.lanes * (outputs if task.backward else inputs)
    return schedule.teams * slot * plane_bytes + packed, fixed


def _repair_bytes(task: Task, schedule: Schedule) -> int:
    """As in csrc/vector/row_repair.h and tap_check.h."""
    taps, vector = task.lanes * task.shape.taps(), 4 * task.lanes
    each_thread, shared = max(1 << 20, taps * vector), 0
    if task.backward:
        each_thread += (schedule.rows.transform * schedule.columns.transform + 3 * taps) * vector
        shared = task.lanes * math.prod(_planes(task)) * 3 * vector
    return task.threads * each_thread + shared


def _most_tiles(task: Task, schedule: Schedule) -> int:
    per_tile, fixed = _footprint(task, schedule)
    return (WORKSPACE_BYTES - fixed) // (per_tile * BLOCK_ROWS) * BLOCK_ROWS


def _with_whole_filters(task: Task, schedule: Schedule) -> Iterator[Schedule]:
    limit = min(task.threads, task.shape.batch * math.prod(schedule.tiles) // FEWEST_TEAM_TILES)
    while limit > 1 and _most_tiles(task, schedule._replace(teams=limit)) < SMALL_BLOCK:
        limit -= 1
    filter_bytes = 8 * task.lanes**2 * schedule.bins() * math.prod(_planes(task))
    wanted = SMALL_BLOCK if filter_bytes <= CACHED_FILTER_BYTES else LARGE_BLOCK
    schedule = schedule._replace(reuses_filters=task.inference and filter_bytes <= REUSE_BYTES)
    teamed = list(team_choices(task, schedule, limit))
    # Where each team would have few tiles, one team reads the filters less often.
    if shares(task, teamed[-1]).largest < FULL_SHARE:
        teamed.append(schedule)
    for each in teamed:
        yield _with_block(task, each, max(wanted, 2 * BLOCK_ROWS * task.threads // each.teams))


def _with_block(task: Task, schedule: Schedule, wanted: int) -> Schedule:
    tiles = shares(task, schedule).largest
    blocks = ceil_div(tiles, max(BLOCK_ROWS, min(wanted, _most_tiles(task, schedule))))
    return schedule._replace(block=min(tiles, ceil_div(tiles, blocks * BLOCK_ROWS) * BLOCK_ROWS))


def _chunk(task: Task, tiles: int) -> Chunk:
    """Deep for many tiles, whose sums each chunk rewrites; narrow if threads would idle."""
    rows, columns = _planes(task)[:: -1 if task.backward else 1]
    width = GROUP_CHANNELS // task.lanes
    while width > 1 and (1 + task.backward) * ceil_div(columns, width) < task.threads:
        width //= 2
    depth = ceil_div(max(32, tiles), task.lanes)
    return Chunk(ceil_div(rows, ceil_div(rows, depth)), min(width, columns))
