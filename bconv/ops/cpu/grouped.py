"""Plans for the grouped kernels: depthwise convolutions, and others with few channels in a group.

A layer of one group comes here too if it has so few channels that the other kernels would leave
most of their lanes idle.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import native
from bconv.ops.cpu.shapes import (
    WORKSPACE_BYTES,
    AxisShape,
    ConvShape,
    Task,
    ceil_div,
    for_each_pass,
)
from bconv.ops.cpu.sharing import miss_rate
from bconv.ops.reference.call import Plan, is_channels_last
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.gate import GATES

# A tile and the next, which is prefetched, should stay in a core's own cache.
TILE_BYTES = 384 << 10
WIDEST_TILE = 128  # vectors
# With the channels last, this much of each pixel is taken at once.
BUNDLE_BYTES = 256
# On larger maps PyTorch waits for memory, and for fresh pages.
CACHED_BYTES = 24 << 20
# With more inputs and more outputs than this, a layer of one group fills the other kernels' lanes.
MOST_UNGROUPED_CHANNELS = 8


class Schedule(NamedTuple):
    """How a pass is cut into tiles, as `Grouped` in csrc/api.h has it."""

    rows: int
    columns: int
    span: int
    bundle: int
    parts: int


class Layer(NamedTuple):
    """What a schedule depends on: the convolution, its input's layout, and the machine."""

    shape: ConvShape  # of one group
    groups: int
    channels_last: bool
    element_bytes: int
    lanes: int
    threads: int

    def spans(self) -> list[int]:
        """How many groups a vector may hold."""
        fewest = 1 if self.shape.columns.stride <= 2 else 2
        return [span for span in range(self.lanes, fewest - 1, -1) if self.lanes % span == 0]

    def images(self, span: int) -> int:
        """Those that share a vector count as one."""
        return self.shape.batch if span == 1 else ceil_div(self.shape.batch, self.lanes // span)


def prepare(call: ConvCall, training: bool, forced: bool) -> Plan | None:
    layout = is_channels_last(call.x), call.x.element_size()
    machine = native.lanes(), torch.get_num_threads()
    layer = Layer(ConvShape.of_group(call), call.groups, *layout, *machine)
    if not forced and _suits_torch(call, layer, training):
        return None
    schedules = for_each_pass(partial(choose_schedule, layer), [False, True][: 1 + training])
    return plan_of(call, schedules[0], schedules[-1]) if schedules else None


def plan_of(call: ConvCall, forward_schedule: Schedule, backward_schedule: Schedule) -> Plan:
    launch_forward = _bind(_cpu.grouped_forward, call, forward_schedule)
    launch_backward = _bind(_cpu.grouped_backward, call, backward_schedule)
    residual = call.residual

    def forward(tensors: Any, out: Tensor, _: Tensor | None) -> None:
        launch_forward(*tensors, tensors[0] if residual else None, out)

    def backward(tensors: Any, grad: Tensor, _: Tensor, outs: Any) -> None:
        launch_backward(*tensors, grad if residual else None, grad, *outs)

    return Plan(forward, backward, saves=False)


def ungrouped_schedule(task: Task) -> Schedule | None:
    """For a layer of one group. None if it has too many channels to gain from these kernels."""
    shape = task.shape
    if min(shape.inputs, shape.outputs) > MOST_UNGROUPED_CHANNELS:
        return None
    return choose_schedule(_layer_of(task), task.backward)


def counts(task: Task, schedule: Schedule) -> dict[str, float]:
    """The work of a layer of one group, for the cost model."""
    shape, layer, by_columns = task.shape, _layer_of(task), schedule.span == 1
    planes, height, width = shape.outputs * shape.branches, *shape.output_sides()
    per_image = ceil_div(height, schedule.rows) * ceil_div(width, schedule.columns)
    # A thread without a part waits, which costs as much as working.
    tiles = layer.images(schedule.span) * per_image * task.threads / schedule.parts
    rows = tiles * schedule.rows
    vectors = rows * ceil_div(schedule.columns, layer.lanes if by_columns else 1)
    filters = planes * shape.inputs * shape.taps()
    products = vectors * filters
    # A tile computes its neighbours' edges again.
    edges = (schedule.rows < height) * _halo(shape.rows) / schedule.rows
    input_planes = shape.inputs * shape.phases()
    copies = 1 if by_columns else layer.lanes // schedule.span
    interleaved = not task.planar and shape.outputs > 1
    recomputes = task.backward and (shape.branches == 2 or task.gated)
    for_x = task.backward and task.input_gradient
    for_weights = task.backward and task.weight_gradients
    sweeps = task.products() + recomputes
    return {
        "products": products * task.products(),
        "weight_products": for_weights * products,
        "recomputed_products": recomputes * products,
        "edge_products": for_x * recomputes * edges * products,
        "lone_products": products * (planes % 2) / planes,
        "lone_input_products": for_x * products * (shape.inputs % 2) / shape.inputs,
        "products_by_taps": sweeps * products / shape.rows.taps,
        "strided_products": (shape.phases() > 1) * sweeps * products,
        "sums": vectors * planes,
        "input_sums": vectors * input_planes * (1 + for_x),
        "interleaved_inputs": (not task.planar) * vectors * input_planes * (1 + for_x),
        "strided_rows": (shape.phases() > 1) * rows * (input_planes + shape.outputs + planes),
        "gates": task.gated * vectors * shape.outputs,
        "copied": vectors * (input_planes + shape.outputs) * copies,
        "transposed_outputs": interleaved * vectors * ceil_div(shape.outputs, layer.lanes),
        "transposed_inputs": (not task.planar and shape.inputs > 1)
        * vectors
        * shape.phases()
        * ceil_div(shape.inputs, layer.lanes)
        * (1 + for_x),
        "tile_filters": tiles * filters,
        "ragged_filters": for_weights * tiles * filters * bool(schedule.columns % layer.lanes),
        "evicted_filters": sweeps * tiles * filters * miss_rate(4 * layer.lanes * filters, 1 << 20),
        "filters": task.threads * filters,
        "summed_filters": for_weights * task.threads * filters,
        "calls": task.threads,
    }


def _suits_torch(call: ConvCall, layer: Layer, training: bool) -> bool:
    """Where it was as fast or faster, among random layers timed on Zen 5."""
    shape, taps, stride = layer.shape, layer.shape.taps(), max(call.stride)
    # Most taps would meet the padding, which oneDNN skips.
    if not training and shape.rows.inputs * shape.columns.inputs < taps:
        return True
    if not layer.channels_last or max(call.dilation) > (1 if training else 2):
        return False
    # oneDNN fills its lanes from within a group, and reads no pixel that a stride skips.
    if shape.inputs > 2 and layer.groups <= 4:
        return not training or (stride > 1 and shape.branches == 1)
    if shape.inputs > 4:
        return not training and taps > 1 and shape.branches == 1
    # There is nothing to fuse, and oneDNN runs these at the speed of the cache.
    if call.is_plain() and shape.inputs == shape.outputs == 1 and call.x.nbytes <= CACHED_BYTES:
        return taps <= 9 and stride <= 2 if training else taps <= 25 or stride > 1
    return False


def _layer_of(task: Task) -> Layer:
    layout = not task.planar, 2 if task.bfloat16 else 4
    return Layer(task.shape, 1, *layout, native.lanes(), task.threads)


def _cycles(layer: Layer, span: int) -> float:
    """Roughly, for one row of every map in one pass. The weights are from timings on Zen 5."""
    shape, columns = layer.shape, layer.shape.columns.outputs()
    planes = shape.outputs * shape.branches
    arithmetic = planes * (shape.inputs * shape.taps() / 2 + 2)
    copied = shape.inputs * shape.rows.stride * shape.columns.stride + shape.outputs
    if span == 1:
        # Loads are unaligned, and each row has padding to clear and lanes to drop.
        copy = shape.columns.stride + 6.0 * layer.channels_last
        row = ceil_div(columns, layer.lanes) * (1.2 * arithmetic + copy * copied)
        return shape.batch * layer.groups * (row + 4 * (copied + planes))
    copy = 1.5
    if not layer.channels_last:
        # Channels that lie a multiple of a page apart crowd into few of a cache's sets.
        apart = shape.inputs * shape.rows.inputs * shape.columns.inputs * layer.element_bytes
        copy = 6 if apart % 4096 == 0 else 2.5
    vectors = ceil_div(layer.groups, span) * columns
    return vectors * (layer.images(span) * arithmetic + shape.batch * copy * copied)


def choose_schedule(layer: Layer, backward: bool) -> Schedule | None:
    """None if the layer is past the kernels' limits, or no schedule fits the workspace."""
    shape, axes = layer.shape, (layer.shape.rows, layer.shape.columns)
    sides = (side for axis in axes for side in (axis.extent(), axis.padding, axis.stride))
    if max(shape.inputs, shape.outputs, *sides) > _cpu.LARGEST_GROUPED_SIDE:
        return None
    span = min(layer.spans(), key=lambda span: _cycles(layer, span))
    slots, channels = ceil_div(layer.groups, span), span * min(shape.inputs, shape.outputs)
    if not layer.channels_last:
        bundle = 1
    elif span == 1:
        bundle = min(slots, ceil_div(layer.lanes, channels))
    else:
        bundle = ceil_div(
            slots, ceil_div(slots, ceil_div(BUNDLE_BYTES, channels * layer.element_bytes))
        )
    bundles, images = ceil_div(slots, bundle), layer.images(span)
    planes = shape.inputs * shape.rows.stride * shape.columns.stride
    planes += shape.outputs * shape.branches
    vectors = TILE_BYTES // (4 * layer.lanes * planes * bundle)
    # A tile computes its neighbours' edges again, so it must be several times their size.
    fewest_rows, fewest_columns = (max(1, 8 * _halo(axis)) for axis in axes)
    per_vector = layer.lanes if span == 1 else 1
    columns = _even_step(shape.columns, max(WIDEST_TILE * per_vector, fewest_columns))
    rows = _even_step(shape.rows, max(vectors // ceil_div(columns, per_vector), fewest_rows))
    wanted = layer.threads // math.gcd(layer.threads, bundles)
    # Threads that take different channels of the same pixels prefetch each other's.
    if layer.channels_last and images * shape.rows.outputs() >= 32 * layer.threads:
        wanted = layer.threads
    while True:
        across, height = ceil_div(shape.columns.outputs(), columns), shape.rows.outputs()
        down = ceil_div(height, rows)
        # With few tiles, cut more, so that the threads get equal shares.
        if images * across * down < 4 * wanted and wanted > 1:
            multiple = wanted // math.gcd(wanted, images * across)
            rows = ceil_div(height, ceil_div(down, multiple) * multiple)
        tiles = images * across * ceil_div(height, rows)
        schedule = Schedule(rows, columns, span, bundle, min(wanted, tiles))
        if workspace_bytes(layer, schedule, backward) <= WORKSPACE_BYTES:
            return schedule
        if rows == columns == 1:
            return None
        rows, columns, wanted = ceil_div(rows, 2), ceil_div(columns, 2), ceil_div(wanted, 2)


def workspace_bytes(layer: Layer, schedule: Schedule, backward: bool) -> int:
    """An upper bound on the memory that a pass takes."""
    shape, lanes = layer.shape, layer.lanes
    planes = shape.outputs * shape.branches
    axes = (shape.rows, schedule.rows), (shape.columns, schedule.columns)
    # In the backward pass, a tile's inputs reach more outputs.
    rows, columns = (step + backward * (2 * _halo(axis) + 2) for axis, step in axes)
    height, width = (
        size * axis.stride + axis.extent()
        for (axis, _), size in zip(axes, (rows, columns), strict=True)
    )
    copies = 1
    if schedule.span == 1:
        columns, width, copies = columns // lanes + 4, width // lanes + 6, schedule.bundle
    # In vectors. Planes of x's size hold x, its columns split, its gradient and the addend.
    tile = (1 + (schedule.span == 1) + 2 * backward) * shape.inputs * (height * width + 2)
    tile += (planes + shape.outputs) * (rows * (columns + 1) + 2)
    filters = planes * (shape.inputs * shape.taps() + 1)
    own = copies * tile + (schedule.bundle + backward * (schedule.bundle + 1)) * filters
    totals = backward * 2 * schedule.parts * ceil_div(layer.groups, lanes) * filters
    tables = 2 * (filters + height + width)
    # Each thread lists what it will prefetch, and there are gaps between the buffers.
    rest = (layer.threads + 2) * (80 << 10)
    return 4 * lanes * (layer.threads * own + totals + tables) + rest


def _halo(axis: AxisShape) -> int:
    return ceil_div(axis.extent() - 1, axis.stride)


def _even_step(axis: AxisShape, longest: int) -> int:
    longest = min(longest, _cpu.LARGEST_GROUPED_SIDE // axis.stride)
    return ceil_div(axis.outputs(), ceil_div(axis.outputs(), longest))


def _bind(kernel: Callable[..., Any], call: ConvCall, schedule: Schedule) -> Callable[..., None]:
    rows, columns = zip(schedule[:2], call.padding, call.dilation, call.stride, strict=True)
    numbers = (call.groups, [*GATES].index(call.gate), *schedule[2:])
    return native.bind(kernel, rows, columns, tuple(map(int, numbers)))
