"""Checks every backend that can run on a device against float64 PyTorch, on small layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn

from bconv.benchmark.cases import Case, ModelCase, candidate_names
from bconv.benchmark.flags import environment
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.plain import BCONV
from bconv.benchmark.setting import Setting
from bconv.benchmark.spectra_cases import DecompositionCase, DenseCase
from bconv.nn import BConv2D, FCBilinear, MaxPool, Stem
from bconv.ops.backends import cpu_obstacle
from bconv.ops.gpu.device import obstacle
from bconv.ops.gpu.settings import VARIABLE
from bconv.ops.gpu.work import TRITON
from bconv.ops.pool import Window

# Bimpala's block at a ragged size, and one that the interpreter gets through in a second.
BLOCK = LayerShape(3, 32, 32, height=13, width=16, kernel=7)
SMALL_BLOCK = LayerShape(2, 3, 3, height=3, width=5, kernel=5)

Variables = dict[str, str]


@dataclass(frozen=True)
class Check:
    """The outcome of checking one layer on one backend."""

    backend: str
    layer: str
    # The largest relative RMS error of the output and the gradients, or why there is none.
    error: float | None
    failure: str | None


def unavailable_backends(setting: Setting) -> dict[str, str]:
    """Why each backend that cannot run on the device cannot."""
    cpu = "it serves CPU tensors" if setting.on_gpu else cpu_obstacle()
    reasons = {"cpu": cpu, "triton": obstacle(torch.device(setting.device))}
    return {backend: reason for backend, reason in reasons.items() if reason}


def run_checks(setting: Setting) -> list[Check]:
    interpreted = not setting.on_gpu and "triton" not in unavailable_backends(setting)
    block = SMALL_BLOCK if interpreted else BLOCK
    cases = _cases(block, setting)
    return [
        _check(backend, variables, layer, cases[layer])
        for backend, variables, layers in _backends(block, setting, [*cases])
        for layer in layers
    ]


def _backends(
    block: LayerShape, setting: Setting, layers: list[str]
) -> Iterator[tuple[str, Variables, list[str]]]:
    unavailable = unavailable_backends(setting)
    yield "reference", {"BCONV_BACKEND": "reference"}, layers
    if "cpu" not in unavailable:
        for name in import_module("bconv._cpu").LANES:
            yield f"cpu {name}", {"BCONV_BACKEND": "cpu", "BCONV_CPU_ISA": name}, layers
    if "triton" not in unavailable:
        yield "triton", {"BCONV_BACKEND": "triton", VARIABLE: TRITON}, layers[1:]
        with environment(BCONV_BACKEND="triton"):
            names = candidate_names(block, setting)
        for name in names:
            gated = ["block", "dense"] if name == "stacked" else ["block"]
            yield f"triton {name}", {"BCONV_BACKEND": "triton", VARIABLE: name}, gated


def _cases(shape: LayerShape, setting: Setting) -> dict[str, Case]:
    """The block comes first."""
    channels, size, side = shape.in_channels, (shape.height, shape.width), shape.kernel
    window = Window(side, stride=2, padding=shape.padding)

    def maps() -> Tensor:
        return torch.randn(shape.batch, channels, *size)

    def block() -> tuple[nn.Module, Tensor]:
        layer = BConv2D(channels, channels, side, padding="same", bias=True, residual=True)
        return layer, maps()

    def depthwise() -> tuple[nn.Module, Tensor]:
        return BConv2D(channels, channels, 3, padding=1, groups=channels, gate="silu"), maps()

    def dense() -> tuple[nn.Module, Tensor]:
        return FCBilinear(37, 19, bias=True), torch.randn(shape.batch, 37)

    def stem() -> tuple[nn.Module, Tensor]:
        frames = torch.randint(256, (shape.batch, *size, 3), dtype=torch.uint8)
        return Stem(3, channels, side, window), frames

    def even() -> FCBilinear:
        """Weights of unlike sizes would be decomposed in float64, past the kernels."""
        layer = FCBilinear(37, 3)
        for weight in layer.parameters():
            weight.detach().add_(weight.detach().sign())
        return layer

    def case(make: Callable[[], tuple[nn.Module, Tensor]]) -> ModelCase:
        return ModelCase("", make, setting=setting)

    return {
        "block": case(block),
        "depthwise": case(depthwise),
        "dense": case(dense),
        "pool": case(lambda: (MaxPool(window), maps())),
        "stem": case(stem),
        "b_sym": DenseCase("", lambda: FCBilinear(37, 3), device=setting.device),
        "decompose": DecompositionCase("", even, 2, setting.device),
    }


def _check(backend: str, variables: Variables, layer: str, case: Case) -> Check:
    try:
        with environment(**variables):
            return Check(backend, layer, max(case.job(BCONV).check().values()), None)
    except Exception as error:  # whatever goes wrong is a finding
        return Check(backend, layer, None, f"{type(error).__name__}: {error}")
