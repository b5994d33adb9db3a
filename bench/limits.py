"""How near each CPU kernel comes to the machine's limits, and how a layer's cost grows.

python bench/limits.py
"""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate

from bconv import BConv2D
from bconv.benchmark.memory import peak_bytes
from bconv.benchmark.timer import interleaved_seconds
from bconv.ops.cpu import conv, pool, schedule, stem
from bconv.ops.cpu.shapes import AxisShape, Task, ceil_div
from bconv.ops.reference.call import split
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.pool import PoolCall
from bconv.ops.reference.stem import StemCall


class Kernel(NamedTuple):
    name: str
    run: Callable[[], object]
    operations: float
    bytes_moved: int  # each argument and result, once


def images(*shape: int) -> torch.Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def transform_operations(height: int, width: int) -> float:
    return 2.5 * height * width * math.log2(height * width)


def conv_operations(task: Task) -> float:
    shape, chosen = task.shape, schedule.choose_schedule(task)
    filters, products = shape.inputs * shape.branches * shape.outputs, 1 + task.backward
    if chosen.direct:
        return products * 2 * shape.pixels() * shape.taps() * filters
    tiles = shape.batch * math.prod(chosen.tiles)
    inputs, filters = shape.inputs * shape.phases(), filters * shape.phases()
    planes = tiles * (products * inputs + shape.branches * shape.outputs) + products * filters
    transforms = planes * transform_operations(
        chosen.rows.phase_length(), chosen.columns.phase_length()
    )
    return transforms + products * 6 * tiles * chosen.bins() * filters


def both_passes(name, kernels, call, operations) -> Iterator[Kernel]:
    out, saved = call.empty_output(), call.empty_saved()
    passes, (arguments, _) = kernels.prepare(call, [True] * 5, forced=True), split(call)
    passes.forward(arguments, out, saved)
    grad = torch.randn_like(out)
    outs = [None if t is None or t.dtype == torch.uint8 else torch.empty_like(t) for t in arguments]
    moved = sum(t.nbytes for t in (*arguments, out, saved) if t is not None)
    # A pool's backward pass writes the input's gradient without reading the input.
    written = 0 if kernels is pool else sum(t.nbytes for t in outs if t is not None)
    forward = functools.partial(passes.forward, arguments, out, saved)
    backward = functools.partial(passes.backward, arguments, grad, saved, outs)
    yield Kernel(f"{name}, forward", forward, operations[0], moved)
    yield Kernel(f"{name}, backward", backward, operations[1], moved + written)


def all_kernels() -> Iterator[Kernel]:
    layers = [(256, 32, side, 7, 1) for side in (32, 16, 8)]
    for batch, channels, side, taps, stride in [*layers, (32, 128, 14, 3, 1), (32, 128, 28, 3, 2)]:
        weights = torch.randn(2, channels, channels, taps, taps)
        geometry = ((stride, stride), (taps // 2, taps // 2), (1, 1), 1, False)
        call = ConvCall(images(batch, channels, side, side), *weights, None, None, *geometry)
        tasks = conv.tasks_of(call, [True] * 5)
        way = "direct" if schedule.choose_schedule(tasks[0]).direct else "spectral"
        name = f"{way} {taps}×{taps}, stride {stride}, [{batch}, {channels}, {side}, {side}]"
        yield from both_passes(name, conv, call, [conv_operations(task) for task in tasks])

    frames = torch.randint(256, (256, 64, 64, 3), dtype=torch.uint8)
    call = StemCall(frames, torch.randn(32, 3, 7, 7), torch.randn(32), 7, 2, 3)
    axis = stem.tiles_for(64, 7)
    tiles, side = 256 * ceil_div(AxisShape(64, 7, 3, 1).outputs(), axis.step) ** 2, axis.transform
    operations = tiles * (35 * transform_operations(side, side) + 8 * 3 * 32 * side**2 / 2)
    maps = F.conv2d(frames[:4].movedim(3, 1).float(), call.weight, padding=3)
    places = F.max_pool2d(maps, 7, 2, 3, return_indices=True)[1].flatten(0, 1)
    winners = 64 * sum(len(plane.unique()) for plane in places)
    yield from both_passes("stem, 256 frames", stem, call, [operations, 2 * 3 * 49 * winners])
    call = PoolCall(images(256, 32, 32, 32), 7, 2, 3)
    yield from both_passes("max-pool, [256, 32, 32, 32]", pool, call, [0, 0])


def roofline() -> str:
    """The limits are what PyTorch reaches in a large convolution and a large sum."""
    x, weight, values = images(16, 128, 32, 32), images(128, 128, 5, 5), torch.randn(64 << 20)
    kernels = list(all_kernels())
    runs = {"arithmetic": lambda: F.conv2d(x, weight), "memory": values.sum}
    times = interleaved_seconds(runs | {kernel.name: kernel.run for kernel in kernels}, 15, 0.03)
    seconds = {name: statistics.median(rounds) for name, rounds in times.items()}
    rate = 2 * 16 * 28 * 28 * weight.numel() / seconds["arithmetic"]
    bandwidth = values.nbytes / seconds["memory"]
    rows = []
    for name, _, operations, moved in kernels:
        bounds = operations / rate, moved / bandwidth
        milliseconds = [f"{1e3 * each:.1f}" for each in (seconds[name], *bounds)]
        rows.append([name, *milliseconds, f"{max(bounds) / seconds[name]:.0%}"])
    header = ["kernel", "ms", "arithmetic alone", "memory alone", "share of the nearer limit"]
    table = tabulate(rows, header, "github", disable_numparse=True)
    return f"Limits: {rate / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s.\n\n{table}"


def growth() -> str:
    layer = BConv2D(32, 32, 7, padding=3)

    def job(batch: int, side: int) -> Callable[[], object]:
        x, grad = images(batch, 32, side, side).requires_grad_(), images(batch, 32, side, side)
        return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

    sizes = {f"{b} × {s}×{s}": (b, s) for b, s in ((256, 32), (2560, 32), (256, 102))}
    jobs = {name: job(*size) for name, size in sizes.items()}
    times = interleaved_seconds(jobs, 0)
    rows = []
    for name, (batch, side) in sizes.items():
        pixels = batch * side**2
        time, memory = statistics.median(times[name]), peak_bytes(jobs[name])
        rows.append([name, f"{time * 1e9 / pixels:.0f}", f"{memory / pixels:.0f}"])
    return tabulate(rows, ["input", "ns per pixel", "peak bytes per pixel"], "github")


if __name__ == "__main__":
    print(roofline(), growth(), sep="\n\n")
