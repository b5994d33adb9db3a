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
        "products": 0.127,
        "sums": 0.832,
        "weights": 3.23,
        "staged": 1.06,
        "paired": 0.602,
        "paired_weights": 0.552,
        "pixels": 0.925,
        "runs": 14.4,
        "uncached_pixels": 0.156,
        "shared_pixels": 2.68,
        "ragged_pixels": 0.148,
        "calls": 9430.0,
        "narrow_products": 0.0292,
        "rounds": 808.0,
        "terms": 2.34,
        "planar_pixels": 0.764,
        "bfloat16_pixels": 0.887,
        "gates": 4.05,
    },
    "direct backward": {
        "products": 0.135,
        "narrow_products": 0.0285,
        "sums": 0.457,
        "weights": 8.21,
        "packed_taps": 1.89,
        "copies": 4.03,
        "staged": 4.21,
        "paired": 1.39,
        "paired_weights": 4.61,
        "pixels": 0.917,
        "runs": 32.7,
        "uncached_pixels": 0.608,
        "shared_pixels": 6.94,
        "idle_fills": 3.36,
        "rounds": 1910.0,
        "calls": 15100.0,
        "uncached_weights": 1.49,
        "ragged_pixels": 0.328,
        "planar_pixels": 0.61,
        "bfloat16_pixels": 1.19,
        "gates": 2.28,
    },
    # For a layer of one group.
    "grouped forward": {
        "calls": 7840.0,
        "copied": 0.251,
        "edge_products": 0.00998,
        "evicted_filters": 0.231,
        "filters": 1.78,
        "gates": 1.91,
        "input_sums": 2.43,
        "lone_products": 0.0128,
        "products": 0.0687,
        "products_by_taps": 0.353,
        "strided_products": 0.043,
        "sums": 1.94,
        "tile_filters": 0.0707,
        "transposed_outputs": 8.14,
    },
    "grouped backward": {
        "calls": 14100.0,
        "copied": 0.127,
        "edge_products": 0.0567,
        "evicted_filters": 3.83,
        "filters": 35.7,
        "gates": 4.06,
        "input_sums": 5.92,
        "products": 0.107,
        "products_by_taps": 0.746,
        "ragged_filters": 1.29,
        "recomputed_products": 0.196,
        "rows": 1.34,
        "strided_products": 0.259,
        "sums": 4.21,
        "tiles": 196.0,
    },
    "torch forward": {
        "products": 0.159,
        "ragged_products": 0.00405,
        "values": 0.119,
        "uncached_pixels": 0.0438,
        "filters": 7.35,
        "calls": 56400.0,
        "pixels": 0.218,
        "strided_products": 0.018,
        "reordered_outputs": 1.99,
        "weights": 17.1,
        "reordered": 1.34,
        "strided_pixels": 0.856,
        "gates": 0.304,
        "large_values": 0.511,
        "second_calls": 35400.0,
    },
    "torch backward": {
        "products": 0.197,
        "ragged_products": 0.0565,
        "pixels": 2.01,
        "values": 0.376,
        "filters": 28.2,
        "calls": 313000.0,
        "strided_products": 0.0449,
        "transposed_products": 0.0878,
        "reordered_outputs": 17.4,
        "weights": 49.2,
        "reordered": 3.12,
        "strided_pixels": 15.8,
        "narrow_products": 0.0539,
        "large_values": 0.523,
        "second_calls": 144000.0,
    },
    # On a processor with bfloat16 dot products.
    "bfloat16 forward": {
        "products": 0.0681,
        "reordered": 4.64,
        "uncached_pixels": 0.203,
        "filters": 18.6,
        "calls": 40900.0,
        "ragged_products": 0.0143,
        "strided_products": 0.00702,
        "transposed_products": 0.00945,
        "reordered_outputs": 1.3,
        "weights": 1.85,
        "narrow_products": 0.0136,
        "gates": 0.554,
        "large_values": 0.164,
        "second_calls": 38000.0,
    },
    "bfloat16 backward": {
        "products": 0.13,
        "ragged_products": 0.0855,
        "strided_products": 0.0506,
        "reordered": 10.9,
        "calls": 105000.0,
        "transposed_products": 0.0202,
        "reordered_outputs": 4.08,
        "weights": 66.0,
        "strided_pixels": 7.13,
        "narrow_products": 0.137,
        "gates": 1.47,
        "values": 0.294,
        "second_calls": 127000.0,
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
    # oneDNN skips the taps that fall on padding.
    for axis in (shape.rows, shape.columns):
        products *= max(0.2, 1 - axis.padding * (axis.padding + 1) / (axis.extent() * axis.inputs))
    vectors = shape.map_vectors(inputs, outputs)
    return {
        "products": products,
        "ragged_products": products * (inputs * lanes / shape.inputs - 1),
        "strided_products": products * (shape.phases() > 1),
        "transposed_products": products * transposed,
        "pixels": vectors,
        "reordered_outputs": task.planar * shape.pixels() * outputs,
        "weights": shape.branches * shape.outputs * shape.taps() * inputs,
        "reordered": vectors * task.planar,
        "strided_pixels": vectors * (shape.phases() > 1),
        "narrow_products": products / outputs,
        "gates": task.gated * shape.pixels() * shape.outputs,
        "large_values": shape.pixels()
        * shape.branches
        * shape.outputs
        * miss_rate(4 * shape.pixels() * shape.branches * shape.outputs),
        "values": shape.pixels() * shape.branches * shape.outputs,
        "uncached_pixels": vectors * miss_rate(4 * lanes * vectors),
        "filters": filters,
        "calls": task.threads,
        "second_calls": task.threads * (shape.branches - 1),
    }
