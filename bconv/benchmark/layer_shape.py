"""One BConv2D and its input, as a user describes them or as drawn at random."""

import functools
import math
import random
from dataclasses import dataclass

from bconv.limits import check_size

DTYPES = ("float32", "bfloat16", "float16", "float64")
GATES = ("silu", "gelu", "sigmoid", "relu")
# Multiplications in one branch's forward pass. Larger draws take PyTorch seconds per call.
LARGEST_DRAW = 2e10
MOST_DRAWS = 1000
# The check holds several float64 copies of each tensor, and computes the layer in float64.
MOST_ELEMENTS = 2**29
MOST_PRODUCTS = 10**13
_LARGEST = {
    **dict.fromkeys(("batch", "in_channels", "out_channels", "height", "width", "groups"), 2**20),
    **dict.fromkeys(("kernel", "stride", "dilation"), 255),
}


@dataclass(frozen=True)
class LayerShape:
    """The sizes of a layer and its input. The padding is half the kernel."""

    batch: int = 256
    in_channels: int = 32
    out_channels: int = 32
    height: int = 32
    width: int = 32
    kernel: int = 7
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    dtype: str = "float32"
    backward: bool = True
    gate: str | None = None

    def __post_init__(self) -> None:
        for name, most in _LARGEST.items():
            check_size(name, getattr(self, name), most)
        pixels, channels = self.batch * self.height * self.width, self.in_channels
        widest, filters = max(channels, self.out_channels), channels * self.out_channels
        check_size("batch × channels × height × width", pixels * widest, MOST_ELEMENTS)
        # Rounded up: the layer itself refuses groups that do not divide the channels.
        weights = -(-filters // self.groups) * self.kernel**2
        check_size("the number of weights in a branch", weights, MOST_ELEMENTS)
        multiplications = -(-pixels // self.stride**2) * weights
        check_size("the number of multiplications in a branch", multiplications, MOST_PRODUCTS)

    @property
    def padding(self) -> int:
        return self.kernel // 2 * self.dilation

    def __str__(self) -> str:
        unusual = [
            f"{name} {getattr(self, name)}"
            for name in ("stride", "dilation", "groups", "gate", "dtype")
            if getattr(self, name) != getattr(LayerShape, name)
        ]
        sizes = f"{self.in_channels}→{self.out_channels} on {self.height}×{self.width}"
        work = "forward + backward" if self.backward else "inference"
        return ", ".join(
            [f"{self.kernel}×{self.kernel}", sizes, *unusual, f"batch {self.batch}", work]
        )


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw_shapes(count: int, seed: int) -> list[LayerShape]:
    """Odd kernels of 3–11; 8–128 channels, maps of 7–128 and batches of 1–256, log-uniformly.

    Each gate is as likely as none. A quarter have stride 2. A quarter are depthwise, and a quarter
    have groups of 2–16 input channels.
    """
    check_size("the number of random layers", count, MOST_DRAWS, least=0)
    rng = random.Random(seed)

    between = functools.partial(log_uniform, rng)

    shapes: list[LayerShape] = []
    while len(shapes) < count:
        batch, inputs, outputs = between(1, 256), between(8, 128), between(8, 128)
        side, kernel = between(7, 128), rng.choice([3, 5, 7, 9, 11])
        gate, stride = rng.choice([None, *GATES]), rng.choice([1, 1, 1, 2])
        groups, kind = 1, rng.choice(["dense", "dense", "depthwise", "grouped"])
        if kind == "depthwise":
            groups = outputs = inputs
        elif kind == "grouped":
            size = rng.choice([2, 4, 8, 16])
            groups = max(2, inputs // size)
            inputs, outputs = groups * size, groups * max(1, outputs // groups)
        if batch * inputs * outputs / groups * (side * kernel / stride) ** 2 <= LARGEST_DRAW:
            sizes = (batch, inputs, outputs, side, side, kernel, stride)
            shapes.append(LayerShape(*sizes, groups=groups, gate=gate))
    return shapes
