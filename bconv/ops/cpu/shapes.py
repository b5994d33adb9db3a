"""A convolution's sizes, and the ways to cut it into tiles."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from bconv import _cpu
from bconv.ops.reference.conv import ConvCall

LARGEST_TILE = max(_cpu.TRANSFORM_SIZES)
WORKSPACE_BYTES = 224 << 20

Pass = TypeVar("Pass")
Choice = TypeVar("Choice")


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def for_each_pass(choose: Callable[[Pass], Choice | None], passes: Sequence[Pass]) -> list[Choice]:
    """A schedule for each pass, or none at all."""
    schedules = [schedule for each in passes if (schedule := choose(each))]
    return schedules if len(schedules) == len(passes) else []


class AxisShape(NamedTuple):
    """One axis of a convolution."""

    inputs: int
    taps: int
    padding: int
    dilation: int
    stride: int = 1

    def extent(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def outputs(self) -> int:
        return (self.inputs + 2 * self.padding - self.extent()) // self.stride + 1


class ConvShape(NamedTuple):
    """The sizes of one group of a convolution."""

    batch: int
    inputs: int
    outputs: int
    branches: int
    rows: AxisShape
    columns: AxisShape

    @staticmethod
    def of_group(call: ConvCall) -> "ConvShape":
        x, weight = call.x.shape, call.weight_u.shape
        rows, columns = (
            AxisShape(x[2 + i], weight[2 + i], call.padding[i], call.dilation[i], call.stride[i])
            for i in (0, 1)
        )
        outputs = weight[0] // call.groups
        return ConvShape(x[0], weight[1], outputs, len(call.weights()), rows, columns)

    def output_sides(self) -> tuple[int, int]:
        return self.rows.outputs(), self.columns.outputs()

    def pixels(self) -> int:
        """The number of pixels in the output."""
        return self.batch * math.prod(self.output_sides())

    def map_vectors(self, inputs: int, outputs: int) -> int:
        """The vectors in both maps, given those in one pixel of each."""
        return (
            self.batch * self.rows.inputs * self.columns.inputs * inputs + self.pixels() * outputs
        )

    def phases(self) -> int:
        return self.rows.stride * self.columns.stride

    def taps(self) -> int:
        return self.rows.taps * self.columns.taps


class Axis(NamedTuple):
    """How one axis is cut into tiles, as `Axis` in csrc/api.h."""

    transform: int
    step: int
    padding: int
    dilation: int
    stride: int

    def phase_length(self) -> int:
        """The side of a spectral tile's transforms; see csrc/vector/phases.h."""
        return self.transform // self.stride


class Chunk(NamedTuple):
    """Planes of the filters that a thread transforms at a time, as `Chunk` in csrc/api.h."""

    rows: int
    columns: int


class Task(NamedTuple):
    """One pass over one shape, on this machine."""

    shape: ConvShape
    backward: bool
    lanes: int
    threads: int
    inference: bool = False  # so the weights will likely be the same in the next call
    bfloat16: bool = False  # and the processor can multiply it
    planar: bool = False  # the channels are not last
    gated: bool = False
    # What a backward pass computes. A first layer needs only the second, a frozen one the first.
    input_gradient: bool = True
    weight_gradients: bool = True

    def products(self) -> int:
        """How many sums of the forward pass's size it takes."""
        return self.input_gradient + self.weight_gradients if self.backward else 1

    def planes(self) -> tuple[int, int]:
        """Vectors of channels in the input, and in all branches of the output."""
        shape = self.shape
        return ceil_div(shape.inputs, self.lanes), shape.branches * ceil_div(
            shape.outputs, self.lanes
        )

    def ragged_pixels(self) -> int:
        """Vectors that are only part full, and so are moved through a buffer."""
        shape = self.shape
        inputs, outputs = (bool(count % self.lanes) for count in (shape.inputs, shape.outputs))
        return shape.map_vectors(inputs, shape.branches * outputs)


class Schedule(NamedTuple):
    """How the dense kernels run a pass: the algorithm, its tiles, and how threads share them."""

    direct: bool  # or else spectral
    rows: Axis
    columns: Axis
    tiles: tuple[int, int]  # of one image
    block: int
    teams: int
    banded: bool = False  # teams take parts of images
    chunk: Chunk = Chunk(0, 0)  # no rows: the transformed filters are held whole
    reuses_filters: bool = False
    paired: bool = False  # the direct kernels multiply in bfloat16

    def bins(self) -> int:
        """The frequencies in a tile's transform, as in csrc/vector/transform.h."""
        height, width = self.rows.phase_length(), self.columns.phase_length()
        return (2 - width % 2) * (height // 2 + 1) + (width - 1) // 2 * height


def axis_choices(shape: AxisShape) -> list[tuple[Axis, int]]:
    """For each number of tiles, the smallest transform that needs no more; and that number."""
    choices: dict[int, Axis] = {}
    # Each phase of the input must meet some taps.
    if shape.taps < shape.stride or math.gcd(shape.stride, shape.dilation) > 1:
        return []
    for size in (shape.stride * phase for phase in _cpu.TRANSFORM_SIZES):
        if shape.extent() <= size <= LARGEST_TILE:
            axis, tiles = cut_axis(shape, size)
            choices.setdefault(tiles, axis)
    return [(axis, tiles) for tiles, axis in choices.items()]


def cut_axis(shape: AxisShape, size: int) -> tuple[Axis, int]:
    """Cuts an axis into transforms of this size, and counts them."""
    outputs = shape.outputs()
    # A lone tile needs padding on one side only, since the zeros wrap around.
    whole = size >= max(shape.inputs + shape.padding, (outputs - 1) * shape.stride + 1)
    step = outputs if whole else (size - shape.extent()) // shape.stride + 1
    return Axis(size, step, *shape[2:]), ceil_div(outputs, step)
