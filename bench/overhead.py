"""What a call costs beside its kernels: `python bench/overhead.py`. It needs no GPU.

The GPU's rows run its plans on small CPU tensors, with every launch replaced by a no-op.
"""

import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import bconv_kernels
import torch
from bconv_kernels.launch import record
from tabulate import tabulate
from torch import nn

import bconv
from bconv.benchmark.flags import environment
from bconv.benchmark.timer import interleaved_seconds

PACKAGES = tuple(str(Path(package.__file__).parent) for package in (bconv, bconv_kernels))
NO_OP = "".format  # takes any arguments, and makes no Python call
Step = Callable[[], object]


class Pair(nn.Module):
    def __init__(self, make: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.a, self.b = make(), make()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.a(x) * self.b(x)


def step_of(layer: nn.Module, x: torch.Tensor, training: bool) -> Step:
    if not training:
        return lambda: layer(x)
    leaves, grad = [x.requires_grad_(), *layer.parameters()], torch.ones_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), leaves, grad)


def python_calls(step: Step) -> int:
    """Of functions in bconv's own files, comprehensions included."""
    files: list[str] = []
    step()
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    step()
    sys.setprofile(None)
    return sum(file.startswith(PACKAGES) for file in files)


def microseconds(steps: dict[str, Step], seconds: float) -> list[float]:
    times = interleaved_seconds(steps, seconds, turn_seconds=0.005)
    return [1e6 * statistics.median(times[name]) for name in steps]


def block(batch: int, side: int, dtype: torch.dtype = torch.float32) -> Step:
    x = torch.randn(batch, side, side, 32, dtype=dtype).permute(0, 3, 1, 2)
    return step_of(bconv.BConv2D(32, 32, 7, padding=3, residual=True, dtype=dtype), x, True)


def warm_calls() -> Iterator[list[object]]:
    for batch, side in ((8, 8), (256, 32)):
        yield [f"CPU, [{batch}, 32, {side}, {side}]", python_calls(block(batch, side))]
    torchs_own = step_of(nn.ReLU(), torch.ones(1), True)
    for candidate in ("direct", "spectral"):
        with (
            environment(BCONV_BACKEND="triton", BCONV_GPU_CANDIDATE=candidate),
            mock.patch("bconv_kernels.replay.bind", lambda *_: (NO_OP, ())),
        ):
            step = block(2, 8, torch.bfloat16)
            with record() as launches:
                step()
            times = microseconds({"ours": step, "torch's": torchs_own}, 1)
            yield [f"GPU, {candidate}", python_calls(step), len(launches), *map(round, times)]


def small_layers() -> Iterator[list[object]]:
    cases = [(1, 1, 1, 1), (1, 2, 3, 4), (1, 4, 3, 8), (1, 4, 3, 16), (4, 8, 1, 8), (2, 8, 5, 8)]
    cases += [(1, 16, 3, 8), (1, 32, 7, 8), (1, 64, 1, 4), (1, 3, 3, 64), (1, 128, 3, 2)]
    layers = {}
    for batch, width, taps, side in cases:
        options = (width, width, taps, 1, "same" if taps == 5 else taps // 2)
        plain = Pair(lambda options=options: nn.Conv2d(*options, bias=False))
        layers[f"{taps}×{taps}", (batch, width, side, side)] = bconv.BConv2D(*options), plain
    for shape in ((1,), (1, 1), (4, 16), (2, 3, 64), (32, 128)):
        plain = Pair(lambda width=shape[-1]: nn.Linear(width, width, bias=False))
        layers["dense", shape] = bconv.FCBilinear(shape[-1], shape[-1]), plain
    for (kind, shape), pair in layers.items():
        ratios = []
        for training in (False, True):
            steps = {id(each): step_of(each, torch.randn(shape), training) for each in pair}
            with torch.set_grad_enabled(training):
                ours, theirs = microseconds(steps, 0.2)
            ratios += [f"{theirs:.0f}", f"{theirs / ours:.2f}×"]
        yield [f"{kind}, {list(shape)}", *ratios]


if __name__ == "__main__":
    headers = ["7×7 forward and backward", "bconv's Python calls", "launches", "µs", "a ReLU's µs"]
    print(tabulate(warm_calls(), headers, "github"), end="\n\n")
    headers = ["layer, input", "eager inference, µs", "speed", "eager training, µs", "speed"]
    print(tabulate(small_layers(), headers, "github"))
