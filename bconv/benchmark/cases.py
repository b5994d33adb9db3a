"""What is timed. Every implementation of a case gets the same weights and inputs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from bconv.agents import Bimpala
from bconv.benchmark.flags import environment, epsilon, runs_triton, to_setting, under_setting
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.plain import BCONV, BCONV_NCHW, PLAIN, Implementation, candidate
from bconv.benchmark.reference import SAMPLES_PER_PART, Reference, Values, as_outputs
from bconv.benchmark.results import GRAPH_SUFFIX
from bconv.benchmark.setting import CPU, Setting
from bconv.benchmark.ties import clear_of_the_kink
from bconv.nn import BConv2D
from bconv.ops.conv import ConvCall
from bconv.spectra.memory import check_fits
from bconv.train.cuda_graphs import Graphed


class Job(NamedTuple):
    """One implementation of a case, ready to be checked and timed."""

    run: Callable[[], object]
    # Raises ArithmeticError on wrong values, and otherwise returns the errors.
    check: Callable[[], dict[str, float]]
    # Frees what the job holds between runs, so that its peak memory counts that too.
    release: Callable[[], None] = lambda: None


class Case(Protocol):
    """A piece of work that several implementations can do."""

    @property
    def description(self) -> str: ...

    @property
    def implementations(self) -> Sequence[Implementation]: ...

    def job(self, implementation: Implementation) -> Job: ...


@dataclass(frozen=True)
class ModelCase:
    """A forward pass, and a backward pass if `backward`. If `graphed`, as one CUDA graph."""

    description: str
    make: Callable[[], tuple[nn.Module, Tensor]]
    backward: bool = True
    implementations: Sequence[Implementation] = (BCONV, *PLAIN)
    setting: Setting = CPU
    graphed: bool = False

    @functools.cached_property
    def _inputs(self) -> tuple[nn.Module, Tensor, list[Tensor]]:
        with torch.random.fork_rng(devices=[]), environment(BCONV_BACKEND="reference"):
            torch.manual_seed(0)
            model, x = self.make()
            firsts = as_outputs(model(x[:1]))
            grads = [out.new_empty(len(x), *out.shape[1:]).normal_() for out in firsts]
        # An agent's values are nearly alike, so gradients of both signs could cancel by chance.
        grads = [grad.abs() if grad.dim() == 1 else grad for grad in grads]
        if isinstance(model, BConv2D) and model.gate == "relu":
            grads[0] *= clear_of_the_kink(model, x, epsilon(self.setting, x.dtype))
        x, *grads = (to_setting(tensor, self.setting) for tensor in (x, *grads))
        return model.to(self.setting.device), x, grads

    @functools.cached_property
    def _reference(self) -> Reference:
        model, x, grads = self._inputs

        def loss(outputs: Sequence[Tensor], rows: slice) -> Tensor:
            pairs = zip(outputs, grads, strict=True)
            return torch.stack([(out * grad[rows]).sum() for out, grad in pairs]).sum()

        def evaluate(implementation: Implementation, model: nn.Module) -> Values:
            return self._prepared(implementation, model)()

        rounding = epsilon(self.setting, next(model.parameters(), x).dtype)
        return Reference(model, x, loss if self.backward else None, evaluate, rounding)

    def job(self, implementation: Implementation) -> Job:
        run = self._prepared(implementation, self._inputs[0])

        def check() -> dict[str, float]:
            if self.graphed:
                run()  # captures it, which a check of a masked model would not
            return self._reference.check(implementation, run)

        return Job(run, check, run.graphs.clear) if isinstance(run, Graphed) else Job(run, check)

    def _prepared(
        self, implementation: Implementation, original: nn.Module
    ) -> Callable[[], Values]:
        model = implementation.model(original)
        x, *grads = map(implementation.input, (self._inputs[1], *self._inputs[2]))
        run: Any = functools.partial(self._run, model, x, grads)
        run = under_setting(run, self.setting, implementation)
        return cast(Any, Graphed(run, x.device)) if self.graphed else run

    def _run(self, model: nn.Module, x: Tensor, grads: Sequence[Tensor]) -> Values:
        x = x.detach().requires_grad_(self.backward and x.is_floating_point())
        autocast = self.setting.precision == "bfloat16"
        precision = torch.autocast(x.device.type, torch.bfloat16) if autocast else nullcontext()
        with torch.set_grad_enabled(self.backward), precision:
            outputs = as_outputs(model(x))
        if not self.backward:
            return outputs, ()
        inputs = [*model.parameters(), x] if x.requires_grad else [*model.parameters()]
        return outputs, torch.autograd.grad(outputs, inputs, grads)


def with_graphs(cases: Mapping[str, Case]) -> dict[str, Case]:
    """After each layer or network, the same under a CUDA graph. PPO makes its own graphs."""
    both: dict[str, Case] = {}
    for name, case in cases.items():
        both[name] = case
        if isinstance(case, ModelCase):
            description = f"{case.description}, under a CUDA graph"
            both[name + GRAPH_SUFFIX] = replace(case, description=description, graphed=True)
    return both


def bimpala(batch: int, *sizes: int) -> tuple[nn.Module, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Bimpala(*sizes), torch.randint(256, (batch, 64, 64, 3), dtype=torch.uint8)


def layer_case(shape: LayerShape, setting: Setting = CPU) -> ModelCase:
    dtype = getattr(torch, shape.dtype)

    def make() -> tuple[nn.Module, Tensor]:
        sizes = (shape.in_channels, shape.out_channels, shape.kernel, shape.stride)
        layer = BConv2D(
            *sizes, shape.padding, shape.dilation, shape.groups, dtype=dtype, gate=shape.gate
        )
        x = torch.randn(shape.batch, shape.in_channels, shape.height, shape.width, dtype=dtype)
        return layer, x

    ours = (BCONV, BCONV_NCHW, *map(candidate, candidate_names(shape, setting)))
    plain = list(PLAIN)
    if not setting.on_gpu and _crashes_channels_last(shape, dtype):
        plain = [each for each in plain if not each.channels_last]
    return ModelCase(str(shape), make, shape.backward, (*ours, *plain), setting)


def check_memory(shape: LayerShape, setting: Setting) -> None:
    """Refuses a layer if the float64 run that checks it cannot fit. The bound is a lower one."""
    outputs = -(-shape.height // shape.stride) * -(-shape.width // shape.stride)
    maps = shape.in_channels * shape.height * shape.width + shape.out_channels * outputs
    patch = shape.in_channels // shape.groups * shape.kernel**2
    elements = 3 * shape.batch * maps + 4 * shape.out_channels * patch
    if not setting.on_gpu:
        elements += min(shape.batch, SAMPLES_PER_PART) * outputs * patch
    like = torch.empty(0, dtype=torch.float64, device=setting.device)
    check_fits(f"for {shape}, a float64 check", [elements], like, "Choose a smaller layer")


def _crashes_channels_last(shape: LayerShape, dtype: torch.dtype) -> bool:
    weight = torch.empty(0, shape.in_channels // shape.groups, *[shape.kernel] * 2, dtype=dtype)
    stride, padding, dilation = ([n, n] for n in (shape.stride, shape.padding, shape.dilation))
    call = ConvCall(
        weight, weight, weight, None, None, stride, padding, dilation, shape.groups, False
    )
    return call.needs_channels_first()


def candidate_names(shape: LayerShape, setting: Setting) -> list[str]:
    """Those that the Triton backend offers for the layer; none if it does not serve the device."""
    if not runs_triton(setting):
        return []
    from bconv_kernels import Problem, conv_candidates

    dtype = getattr(torch, "bfloat16" if setting.precision == "bfloat16" else shape.dtype)
    sides = (shape.kernel, shape.stride, shape.padding, shape.dilation)
    kernel, stride, padding, dilation = ((side, side) for side in sides)
    problem = Problem(
        shape.batch,
        shape.in_channels,
        shape.out_channels,
        (shape.height, shape.width),
        kernel,
        stride,
        padding,
        dilation,
        shape.groups,
        dtype=dtype,
        tf32=setting.on_gpu and setting.precision == "tf32" and dtype == torch.float32,
    )
    return sorted(each.name for each in conv_candidates(problem))
