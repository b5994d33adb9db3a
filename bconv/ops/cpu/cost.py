"""A model of how long a pass of a convolution takes, in the kernels and in PyTorch.

Each cost is a weighted sum of counts. The weights are nanoseconds of one core, fitted by
bench/fit_costs.py; only their ratios matter, and they are the same on every machine and run.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import direct, grouped, native, spectral
from bconv.ops.cpu.shapes import Schedule, Task, ceil_div
from bconv.ops.cpu.sharing import miss_rate

# None stands for PyTorch.
Algorithm = Schedule | grouped.Schedule | None

WEIGHTS: Mapping[str, Mapping[str, float]] = {
    "spectral forward": {
        "butterflies": 0.0292,
        "lines": 19.1,
        "pixels": 2.51,
        "overlaps": 2.36,
        "uncached_bins": 4.16,
        "shared_bins": 4.59,
        "chunked_bins": 3.65,
        "products": 0.352,
        "chunked_products": 0.124,
        "matrices": 64.9,
        "uncached_filter_reads": 5.0,
        "filter_butterflies": 0.0519,
        "uncached_filter_bins": 15.4,
        "filter_rows": 19.7,
        "filter_taps": 3.06,
        "ragged_pixels": 0.815,
        "rounds": 3230.0,
        "calls": 11400.0,
        "copies": 2.96,
        "bins": 0.907,
        "input_pixels": 1.77,
        "filter_bins": 3.25,
        "filters": 69.8,
        "evicted_bins": 10.5,
        "planar_pixels": 1.66,
        "bfloat16_pixels": 0.45,
        "gates": 13.0,
    },
    "spectral backward": {
        "butterflies": 0.0614,
        "lines": 22.8,
        "pixels": 7.93,
        "overlaps": 7.79,
        "uncached_bins": 4.11,
        "shared_bins": 5.5,
        "chunked_bins": 2.27,
        "products": 0.871,
        "chunked_products": 0.242,
        "matrices": 125.0,
        "uncached_filter_reads": 2.09,
        "filter_butterflies": 0.064,
        "uncached_filter_bins": 28.1,
        "filter_rows": 17.0,
        "filter_taps": 16.2,
        "strided_taps": 4.11,
        "copies": 8.84,
        "calls": 17700.0,
        "rounds": 3290.0,
        "bins": 0.795,
        "filter_bins": 0.877,
        "filters": 203.0,
        "evicted_bins": 9.23,
        "planar_pixels": 3.25,
        "bfloat16_pixels": 1.65,
        "gates": 2.91,
    },
    "direct forward": {
        "products": 0.135,
        "lone_products": 0.0307,
        "weights": 6.69,
        "rounded_weights": 1.04,
        "staged": 1.54,
        "paired": 0.31,
        "pixels": 1.56,
        "runs": 24.0,
        "squares": 10.1,
        "uncached_pixels": 0.748,
        "shared_pixels": 4.57,
        "calls": 9230.0,
        "planar_pixels": 0.692,
        "bfloat16_pixels": 0.217,
        "gates": 3.74,
    },
    "direct backward": {
        "products": 0.125,
        "broadcasts": 0.0252,
        "lone_products": 0.0169,
        "scattered_sums": 0.504,
        "weights": 5.21,
        "packed_filters": 14.1,
        "packed_taps": 5.36,
        "copies": 6.8,
        "rounded_weights": 0.451,
        "staged": 1.42,
        "drained": 1.46,
        "overlaps": 2.23,
        "paired": 1.57,
        "listed": 0.674,
        "pixels": 1.14,
        "runs": 25.3,
        "squares": 15.8,
        "drained_squares": 9.61,
        "uncached_pixels": 1.06,
        "shared_pixels": 7.87,
        "ragged_pixels": 0.0523,
        "idle_fills": 6.7,
        "rounds": 2610.0,
        "calls": 12300.0,
        "bfloat16_pixels": 1.68,
        "gates": 2.48,
    },
    # For a layer of one group.
    "grouped forward": {
        "products": 0.0846,
        "lone_products": 0.00639,
        "products_by_taps": 0.336,
        "strided_products": 0.0117,
        "sums": 1.73,
        "input_sums": 1.16,
        "interleaved_inputs": 1.6,
        "strided_rows": 2.2,
        "gates": 2.31,
        "copied": 0.36,
        "transposed_outputs": 10.4,
        "tile_filters": 0.314,
        "evicted_filters": 0.157,
        "filters": 1.93,
        "calls": 6840.0,
    },
    "grouped backward": {
        "products": 0.0944,
        "weight_products": 0.0115,
        "recomputed_products": 0.113,
        "edge_products": 0.065,
        "lone_input_products": 0.0143,
        "products_by_taps": 0.276,
        "strided_products": 0.0597,
        "sums": 4.12,
        "input_sums": 2.24,
        "interleaved_inputs": 1.56,
        "strided_rows": 3.21,
        "gates": 3.6,
        "copied": 0.0752,
        "transposed_inputs": 5.19,
        "tile_filters": 0.0741,
        "ragged_filters": 2.09,
        "evicted_filters": 0.273,
        "filters": 3.45,
        "summed_filters": 32.3,
        "calls": 10300.0,
    },
    "torch forward": {
        "products": 0.148,
        "strided_products": 0.0111,
        "crowded_products": 0.0323,
        "copied_values": 0.962,
        "reordered_outputs": 1.03,
        "weights": 6.02,
        "reordered": 1.53,
        "window_values": 0.298,
        "gates": 0.547,
        "large_values": 0.284,
        "uncached_pixels": 0.087,
        "filters": 14.9,
        "calls": 49800.0,
        "second_calls": 37300.0,
    },
    "torch backward": {
        "products": 0.179,
        "strided_products": 0.0312,
        "transposed_products": 0.128,
        "crowded_products": 0.051,
        "copied_values": 0.665,
        "weights": 22.7,
        "reordered": 2.76,
        "strided_pixels": 9.89,
        "input_sums": 0.19,
        "planar_input_sums": 1.38,
        "window_values": 0.625,
        "narrow_products": 0.0116,
        "gates": 0.393,
        "large_values": 0.435,
        "uncached_pixels": 1.76,
        "filters": 8.98,
        "calls": 59100.0,
        "input_calls": 71400.0,
        "second_calls": 144000.0,
    },
    # On a processor with bfloat16 dot products.
    "bfloat16 forward": {
        "products": 0.0805,
        "ragged_products": 0.00274,
        "strided_products": 0.00638,
        "crowded_products": 0.018,
        "copied_values": 1.3,
        "reordered_outputs": 1.91,
        "reordered": 1.73,
        "window_values": 0.135,
        "narrow_products": 0.00996,
        "gates": 0.464,
        "large_values": 0.174,
        "uncached_pixels": 0.134,
        "filters": 14.5,
        "calls": 49800.0,
        "second_calls": 46500.0,
    },
    "bfloat16 backward": {
        "products": 0.102,
        "strided_products": 0.038,
        "transposed_products": 0.0756,
        "crowded_products": 0.0329,
        "pixels": 0.303,
        "copied_values": 1.59,
        "weights": 17.7,
        "reordered": 5.73,
        "strided_pixels": 3.32,
        "input_sums": 0.0515,
        "planar_input_sums": 0.373,
        "window_pixels": 0.32,
        "window_values": 0.47,
        "narrow_products": 0.066,
        "gates": 0.521,
        "large_values": 0.0515,
        "calls": 75700.0,
        "input_calls": 76000.0,
        "second_calls": 98600.0,
    },
}


def counts(task: Task, schedule: Algorithm) -> tuple[str, dict[str, float]]:
    """The name of the weights that apply, and what they apply to."""
    direction = "backward" if task.backward else "forward"
    if schedule is None:
        return f"{'bfloat16' if task.bfloat16 else 'torch'} {direction}", torch_counts(task)
    if isinstance(schedule, grouped.Schedule):
        return f"grouped {direction}", grouped.counts(task, schedule)
    name, algorithm = ("direct", direct) if schedule.direct else ("spectral", spectral)
    return f"{name} {direction}", algorithm.counts(task, schedule) | _map_counts(task)


def cost(task: Task, schedule: Algorithm) -> float:
    name, counted = counts(task, schedule)
    return sum(weight * counted[key] for key, weight in WEIGHTS[name].items())


def torch_cost(task: Task, x: Tensor) -> float:
    """With no bfloat16 instructions PyTorch is slower in that type, and with AMX far faster."""
    if x.dtype == torch.float32 or (task.bfloat16 and not _cpu.HAS_MATRIX_UNIT):
        return cost(task, None)
    return cost(task._replace(bfloat16=False), None) / (8 if _cpu.HAS_MATRIX_UNIT else 0.7)


def _map_counts(task: Task) -> dict[str, float]:
    """What the layout, the type and the gate add, under any schedule."""
    vectors = task.shape.map_vectors(*task.planes())
    return {
        "planar_pixels": task.planar * vectors,
        "bfloat16_pixels": task.bfloat16 * vectors,
        "gates": task.gated * task.shape.pixels() * ceil_div(task.shape.outputs, task.lanes),
    }


def torch_counts(task: Task) -> dict[str, float]:
    # PyTorch keeps to the widest vectors, and the branches share them.
    shape, lanes = task.shape, native.lanes()
    inputs, outputs = ceil_div(shape.inputs, lanes), ceil_div(shape.branches * shape.outputs, lanes)
    filters = shape.inputs * shape.taps() * outputs
    products: float = shape.pixels() * filters
    # The input's gradient has the inputs along the lanes.
    transposed = shape.branches * shape.outputs * inputs / (shape.inputs * outputs)
    # oneDNN skips the taps that fall on padding, but has no fast kernel for a map of little else.
    crowded = (shape.columns.inputs < shape.columns.extent()) * products * task.products()
    for axis in (shape.rows, shape.columns):
        products *= max(0.2, 1 - axis.padding * (axis.padding + 1) / (axis.extent() * axis.inputs))
    for_x = task.backward and task.input_gradient
    reads_x = not task.backward or task.weight_gradients
    # As in ConvCall.needs_channels_first.
    copies = shape.taps() < shape.phases() and shape.inputs < 32 and not task.planar
    vectors = shape.map_vectors(inputs, outputs) * task.products()
    input_sums = for_x * shape.map_vectors(inputs, 0) * shape.taps() / shape.phases()
    return {
        "products": reads_x * products,
        "ragged_products": reads_x * products * (inputs * lanes / shape.inputs - 1),
        "strided_products": task.products() * products * (shape.phases() > 1),
        "transposed_products": for_x * products * transposed,
        "crowded_products": crowded,
        "pixels": vectors,
        "copied_values": copies * shape.map_vectors(shape.inputs, shape.branches * shape.outputs),
        "reordered_outputs": task.planar * shape.pixels() * outputs * task.products(),
        "weights": shape.branches * shape.outputs * shape.taps() * inputs * task.products(),
        "reordered": vectors * task.planar,
        "strided_pixels": for_x * shape.map_vectors(inputs, 0) * (shape.phases() > 1),
        "input_sums": input_sums,
        "planar_input_sums": task.planar * input_sums,
        "window_pixels": (shape.taps() > 1) * vectors,
        "window_values": (shape.taps() > 1) * shape.pixels() * shape.branches * shape.outputs,
        "narrow_products": reads_x * products / outputs,
        "gates": task.gated * shape.pixels() * shape.outputs,
        "large_values": shape.pixels()
        * shape.branches
        * shape.outputs
        * miss_rate(4 * shape.pixels() * shape.branches * shape.outputs),
        "uncached_pixels": vectors * miss_rate(4 * lanes * vectors),
        "filters": filters,
        "calls": task.threads * reads_x,
        "input_calls": task.threads * for_x,
        "second_calls": task.threads * (shape.branches - 1) * task.products(),
    }
