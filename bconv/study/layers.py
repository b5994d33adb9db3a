"""Finds a module's layers by name, and their order and shapes by tracing its `forward`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze_engine import Frames
from bconv.evaluate.any_agent import in_eval_mode, with_logits
from bconv.evaluate.policy import ACTIONS
from bconv.internals import uncompiled, version
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra.patches import Layer

MAZE_FRAME = (64, 64, 3)
# Set during bconv's own trial passes, since a user's intervention may be made for another batch.
INTERVENTIONS_OFF = ContextVar("interventions_off", default=False)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. `begin` and `end` count the calls' beginnings and ends together."""

    name: str
    begin: int
    end: int
    output: Any
    version: int  # of the output when the call ended. It grows if that is changed in place

    def shape(self, count: int) -> torch.Size | None:
        """The output's shape for one of `count` frames, if it has a row for each."""
        tensor = first_tensor(self.output)
        return tensor.shape[1:] if tensor is not None and tensor.shape[:1] == (count,) else None


@torch.inference_mode(False)  # which would keep no versions
@torch.no_grad()
def trace_calls(agent: nn.Module, frames: Tensor) -> list[LayerCall]:
    """The calls of one forward pass, in the order in which they end. The last is the agent's."""
    calls: list[LayerCall] = []
    begun: list[int] = []

    def clock() -> int:
        return 2 * len(calls) + len(begun)

    def ending(name: str) -> Callable[..., None]:
        def hook(layer: nn.Module, given: object, output: object) -> None:
            end, written = clock(), version(output) if isinstance(output, Tensor) else 0
            calls.append(LayerCall(name, begun.pop(), end, output, written))

        return hook

    with ExitStack() as stack, evaluating(agent), without_interventions():
        for name, layer in agent.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: begun.append(clock())))
            stack.enter_context(layer.register_forward_hook(ending(name)))
        agent(frames.to(device_of(agent), copy=True))
    return calls


def check_called_once(agent: nn.Module, names: Sequence[str], frames: Frames | Tensor) -> None:
    """Refuses a reused layer: an edit acts on every call, but is measured on the first alone."""
    counts = Counter(call.name for call in trace_calls(agent, sample_frames(agent, frames)))
    for name in (name for name in names if counts[name] > 1):
        raise ValueError(
            f"the agent calls {name} {counts[name]} times in a pass, and this edit needs one "
            "output; choose a layer that is called once, or give each use a module of its own"
        )


@torch.no_grad()
def last_for_policy(agent: nn.Module, names: Sequence[str], frames: Tensor) -> str | None:
    """The last of these layers on which the logits depend. Others may only serve the value."""

    def disturb(layer: nn.Module, given: object, y: Tensor) -> Tensor:
        # Noise that is only added would be lost in a trained agent's huge values on odd frames.
        return torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)

    def logits() -> Tensor | None:
        return first_tensor(with_logits(agent(frames.to(device_of(agent), copy=True))))

    with evaluating(agent), without_interventions():
        before = logits()
        for name in reversed(names):
            with agent.get_submodule(name).register_forward_hook(disturb):
                after = logits()
            if before is None or after is None or not before.allclose(after, 0, 0, equal_nan=True):
                return name
    return None


@contextmanager
def without_interventions() -> Iterator[None]:
    """Within it, `record` and `intervene` do nothing."""
    token = INTERVENTIONS_OFF.set(True)
    try:
        yield
    finally:
        INTERVENTIONS_OFF.reset(token)


@contextmanager
def evaluating(agent: nn.Module) -> Iterator[None]:
    """Puts the agent in evaluation mode, and turns off torch.compile, which would skip hooks."""
    with in_eval_mode(agent), uncompiled():
        yield


def sample_frames(agent: nn.Module, frames: Frames | Tensor | None = None) -> Tensor:
    """Three frames to trace the agent on: of those given, or else noise of the shape it takes."""
    if frames is not None:
        frames = as_batch(frames)
        return frames[torch.arange(3) % len(frames)]
    shape, generator = getattr(agent, "frame_shape", MAZE_FRAME), torch.Generator().manual_seed(0)
    return torch.randint(256, (3, *shape), generator=generator, dtype=torch.uint8)


def layer_names(agent: nn.Module, frames: Frames | Tensor | None = None) -> list[str]:
    """The names of a module's layers, without mere containers such as `nn.Sequential`.

    Args:
        agent: any module.
        frames: a batch of its inputs, [N, ...], on which its `forward` is watched.

    Returns:
        With `frames`, the layers that give an output for each frame, in the order in which they do.
        Without, all of them, in the order of their definition.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> study.layer_names(model, torch.randn(5, 4))
        ['0', '1', '2']
    """
    names = [n for n, layer in agent.named_modules() if n and not isinstance(layer, _CONTAINERS)]
    return names if frames is None else [n for n in output_shapes(agent, frames) if n in names]


def output_shapes(agent: nn.Module, frames: Frames | Tensor | None) -> dict[str, torch.Size]:
    """Each layer's output shape for one frame, in the order in which they give their first."""
    sample, shapes = sample_frames(agent, frames), {}
    for call in trace_calls(agent, sample)[:-1]:
        if call.name not in shapes and (shape := call.shape(len(sample))) is not None:
            shapes[call.name] = shape
    return shapes


def layer_named(agent: nn.Module, name: str) -> nn.Module:
    layer = dict(agent.named_modules(remove_duplicate=False)).get(name) if name else None
    if layer is None:
        raise ValueError(f"unknown layer {name!r}; choose one of {', '.join(layer_names(agent))}")
    return layer


def bilinear_convolutions(agent: nn.Module) -> list[str]:
    """The names of the `BConv2D` layers that have eigenfilters."""
    return bilinear_names(agent, BConv2D)


def bilinear_named(agent: nn.Module, name: str) -> Layer:
    layer, names = layer_named(agent, name), bilinear_names(agent, BConv2D, FCBilinear)
    if name in names:
        return cast(Layer, layer)
    cause = ""
    if isinstance(layer, Layer):
        cause = f" has gate={layer.gate!r} and" if layer.gate else " has a forward of its own and"
    advice = f"choose one of {', '.join(names)}" if names else "this agent has no such layer"
    raise ValueError(f"{name}{cause} is not bilinear, so it has no eigenfilters; {advice}")


def bilinear_names(agent: nn.Module, *kinds: type[Layer]) -> list[str]:
    """The layers of these kinds that have eigenfilters: no gate, and no `forward` of their own."""
    forwards = [kind.forward for kind in kinds]
    return [
        name
        for name, layer in agent.named_modules()
        if isinstance(layer, kinds) and not layer.gate and type(layer).forward in forwards
    ]


def logits_of(outputs: Any) -> Tensor:
    """The logits in an agent's outputs, the first of which is a tensor or a `Categorical`."""
    logits = with_logits(outputs)[0] if isinstance(outputs, tuple | list) else None
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise ValueError("the agent must return (logits, values), with logits [N, actions]")
    return logits


def maze_logits(outputs: Any) -> Tensor:
    logits = logits_of(outputs)
    if logits.shape[1] != ACTIONS:
        raise ValueError(f"Maze has {ACTIONS} actions, but the agent has {logits.shape[1]} logits")
    return logits


def logits_layer(calls: list[LayerCall]) -> str:
    """The layer whose output the agent returns as its logits, or else "", the agent itself."""
    outputs = calls[-1].output
    logits = outputs[0] if isinstance(outputs, tuple | list) else None
    if not isinstance(logits, Tensor):
        return ""
    # Not if they were changed in place since, as by `logits /= temperature`.
    return next((c.name for c in calls if c.output is logits and c.version == version(logits)), "")


def first_tensor(value: object) -> Tensor | None:
    """A layer such as an LSTM returns several things, of which the first is its output."""
    if isinstance(value, tuple | list):
        return first_tensor(value[0]) if value else None
    return value if isinstance(value, Tensor) else None


def channel_axis(dimensions: int) -> int:
    """The second axis of maps [N, C, H, W], and else the last, as in tokens [N, T, C]."""
    return 1 if dimensions == 4 else -1


def mix_channels(x: Tensor, matrix: Tensor, axis: int = 1) -> Tensor:
    """[N, C, ...] times [C, C'] gives [N, C', ...], or likewise along another `axis`."""
    return (x.movedim(axis, -1) @ matrix).movedim(-1, axis)


def as_batch(frames: Frames | Tensor) -> Tensor:
    tensor = torch.as_tensor(frames)
    if not tensor.dim() or not len(tensor):
        raise ValueError(f"frames must be a batch of at least one; got {list(tensor.shape)}")
    return tensor
