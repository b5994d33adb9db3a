"""What is timed. Every implementation of a case gets the same weights and inputs."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bconv.agents import Bimpala
from bconv.benchmark.accuracy import checked_errors
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.plain import BCONV, BCONV_NCHW, NAIVE, PLAIN, Implementation, candidate
from bconv.benchmark.setting import CPU, Setting
from bconv.benchmark.switches import applied, environment, narrowed, runs_triton
from bconv.envs.vector import make_environments
from bconv.nn import BConv2D
from bconv.ops.conv import ConvCall
from bconv.train.clock import Clock
from bconv.train.config import TrainConfig
from bconv.train.device import game_threads
from bconv.train.ppo import PPO

# Of the relative RMS error against float64. They catch wrong values; tests hold the accuracy.
ERROR_LIMIT = 1e-4
# Rounding moves a few of a network's max-pool winners, and with them whole terms of a gradient.
POOLED_GRADIENT_LIMIT = 2e-2


class Job(NamedTuple):
    run: Callable[[], object]
    # Raises ArithmeticError on wrong values, and otherwise returns the errors.
    check: Callable[[], dict[str, float]]
    # Frees what the job holds between runs, so that its peak memory counts that too.
    release: Callable[[], None] = lambda: None


class Case(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def implementations(self) -> Sequence[Implementation]: ...

    def job(self, implementation: Implementation) -> Job: ...


@dataclass(frozen=True)
class ModelCase:
    """A forward pass, and a backward pass if `backward`."""

    description: str
    make: Callable[[], tuple[nn.Module, Tensor]]
    backward: bool = True
    output_limit: float = ERROR_LIMIT
    gradient_limit: float = ERROR_LIMIT
    implementations: Sequence[Implementation] = (BCONV, *PLAIN)
    setting: Setting = CPU

    @functools.cached_property
    def _inputs(self) -> tuple[nn.Module, Tensor, list[Tensor]]:
        with torch.random.fork_rng(devices=[]), environment(BCONV_BACKEND="reference"):
            torch.manual_seed(0)
            model, x = self.make()
            firsts = _outputs(model(x[:1]))
            grads = [out.new_empty(len(x), *out.shape[1:]).normal_() for out in firsts]
        x, *grads = (narrowed(tensor, self.setting) for tensor in (x, *grads))
        return model.to(self.setting.device), x, grads

    @functools.cached_property
    def _expected(self) -> dict[str, Tensor]:
        original, x, grads = self._inputs
        model = NAIVE.model(original).double()
        x = x.double() if x.is_floating_point() else x
        # In parts, since float64 convolutions unfold their whole input.
        parts = [
            self._named(model, *self._run(model, part, part_grads, autocast=False))
            for part, *part_grads in zip(*(t.split(8) for t in (x, *grads)), strict=True)
        ]
        stacked = {name: [part[name] for part in parts] for name in parts[0]}
        return {
            name: torch.stack(values).sum(0) if name == "weight gradient" else torch.cat(values)
            for name, values in stacked.items()
        }

    def job(self, implementation: Implementation) -> Job:
        original, x, grads = self._inputs
        model, x = implementation.model(original), implementation.input(x)
        grads, autocast = [*map(implementation.input, grads)], self.setting.precision == "bfloat16"
        run = applied(
            functools.partial(self._run, model, x, grads, autocast), self.setting, implementation
        )

        def check() -> dict[str, float]:
            limits = dict.fromkeys(self._expected, self.gradient_limit) | {
                "output": self.output_limit
            }
            actual = self._named(model, *run())
            return checked_errors(implementation.name, actual, self._expected, limits)

        return Job(run, check)

    def _run(
        self, model: nn.Module, x: Tensor, grads: Sequence[Tensor], autocast: bool
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        x = x.detach().requires_grad_(self.backward and x.is_floating_point())
        precision = torch.autocast(x.device.type, torch.bfloat16) if autocast else nullcontext()
        with torch.set_grad_enabled(self.backward), precision:
            outputs = _outputs(model(x))
        if not self.backward:
            return outputs, ()
        inputs = [*model.parameters(), x] if x.requires_grad else [*model.parameters()]
        return outputs, torch.autograd.grad(outputs, inputs, grads)

    @staticmethod
    def _named(
        model: nn.Module, outputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        named = {"output": torch.cat([out.detach().reshape(len(out), -1) for out in outputs], 1)}
        weights = len([*model.parameters()])
        if gradients[:weights]:
            named["weight gradient"] = torch.cat([g.flatten() for g in gradients[:weights]])
        if gradients[weights:]:
            named["input gradient"] = gradients[weights]
        return named


@dataclass(frozen=True)
class PPOCase:
    """A whole update on Maze, or only one optimiser step on a rollout made beforehand."""

    description: str
    config: TrainConfig
    plays: bool
    implementations: Sequence[Implementation] = (BCONV, *PLAIN)
    setting: Setting = CPU

    def job(self, implementation: Implementation) -> Job:
        setting = self.setting
        config = replace(
            self.config, precision="bf16" if setting.precision == "bfloat16" else "fp32"
        )
        original = bimpala(0, config.kernel_size, config.width, config.hidden)[0]
        threads = game_threads(torch.device(setting.device), config.envs)
        environments = make_environments(
            config.training_levels(), config.envs, config.seed, threads
        )
        ppo = PPO(implementation.model(original).to(setting.device), environments, config)
        frames = ppo.collector.frames[-1].to("cpu", copy=True)
        acting = network_case("", lambda: (original, frames), setting, backward=False)
        check = acting.job(implementation).check
        if self.plays:
            return Job(applied(ppo.update, setting, implementation), check, ppo.release_graphs)
        player = PPO(original.to(setting.device), environments, config)
        samples, _ = player.play(ppo.generator(), Clock())
        rows = torch.arange(config.steps_per_update, device=setting.device)
        step = functools.partial(ppo.learner.step, samples, rows)
        return Job(applied(step, setting, implementation), check)


def _outputs(result: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def bimpala(batch: int, *sizes: int) -> tuple[nn.Module, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Bimpala(*sizes), torch.randint(256, (batch, 64, 64, 3), dtype=torch.uint8)


def error_limit(epsilon: float) -> float:
    return max(ERROR_LIMIT, 8 * epsilon)


def network_case(
    description: str,
    make: Callable[[], tuple[nn.Module, Tensor]],
    setting: Setting,
    backward: bool = True,
) -> ModelCase:
    """A model with max-pools. Near ties are about as common as the rounding is coarse."""
    pooled_limit = max(POOLED_GRADIENT_LIMIT, 5 * setting.epsilon**0.5)
    limits = error_limit(setting.epsilon), pooled_limit
    return ModelCase(description, make, backward, *limits, setting=setting)


def layer_case(shape: LayerShape, setting: Setting = CPU) -> ModelCase:
    dtype = getattr(torch, shape.dtype)

    def make() -> tuple[nn.Module, Tensor]:
        sizes = (shape.in_channels, shape.out_channels, shape.kernel, shape.stride)
        layer = BConv2D(*sizes, shape.padding, shape.dilation, shape.groups, dtype=dtype)
        x = torch.randn(shape.batch, shape.in_channels, shape.height, shape.width, dtype=dtype)
        return layer, x

    limit = error_limit(max(torch.finfo(dtype).eps, setting.epsilon))
    ours = (BCONV, BCONV_NCHW, *map(candidate, candidate_names(shape, setting)))
    # Stacked weights would pair the wrong groups.
    plain = [each for each in PLAIN if shape.groups == 1 or not each.stacked]
    if not setting.on_gpu and _crashes_channels_last(shape, dtype):
        plain = [each for each in plain if not each.channels_last]
    return ModelCase(str(shape), make, shape.backward, limit, limit, (*ours, *plain), setting)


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
