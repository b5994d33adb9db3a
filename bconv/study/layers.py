"""An agent's layers by name, and the chain that they form."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from bconv.agents.impala import Impala
from bconv.envs.maze_engine import Frames
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra.patches import Layer
from bconv.train.device import device_of

DENSE, LOGITS, VALUE = "hidden_fc", "logits_fc", "value_fc"
_FRAMES_PER_PASS = 128


def layer_names(agent: nn.Module) -> list[str]:
    """The modules that are not mere containers, in the order of their definition."""
    containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return [n for n, module in agent.named_modules() if n and not isinstance(module, containers)]


def layer_named(agent: nn.Module, name: str) -> nn.Module:
    if name not in (names := layer_names(agent)):
        raise ValueError(f"unknown layer {name!r}; choose one of {', '.join(names)}")
    return agent.get_submodule(name)


def bilinear_convolutions(agent: nn.Module) -> list[str]:
    """Those without a gate."""
    return _bilinear_names(agent, BConv2D)


def bilinear_named(agent: nn.Module, name: str) -> Layer:
    layer, names = layer_named(agent, name), _bilinear_names(agent, BConv2D, FCBilinear)
    if name in names:
        return cast(Layer, layer)
    cause = f" has gate={layer.gate!r} and" if isinstance(layer, Layer) else ""
    advice = f"choose one of {', '.join(names)}" if names else "this agent has no such layer"
    raise ValueError(f"{name}{cause} is not bilinear, so it has no eigenfilters; {advice}")


def _bilinear_names(agent: nn.Module, *kinds: type[Layer]) -> list[str]:
    return [n for n, layer in agent.named_modules() if isinstance(layer, kinds) and not layer.gate]


def trunk(agent: Impala) -> list[str]:
    """The layers that each feed the next. Both heads read the last."""
    return [name for name in layer_names(agent) if name not in (LOGITS, VALUE)]


@torch.no_grad()
def run_layers(agent: Impala, names: Sequence[str], x: Tensor) -> Tensor:
    """Through consecutive layers, a cache-sized part of x at a time. Hooks on them apply."""
    layers, outputs = [(name, agent.get_submodule(name)) for name in names], []
    for part in x.split(_FRAMES_PER_PASS):
        part = part.to(device_of(agent))
        for name, layer in layers:
            part = layer(part.flatten(1) if name == DENSE else part)
        outputs.append(part)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def layer_input(agent: Impala, name: str, frames: Frames | Tensor) -> Tensor:
    layer_named(agent, name)
    names = trunk(agent)
    x = run_layers(agent, names[: names.index(name)] if name in names else names, _tensor(frames))
    return x.flatten(1) if name == DENSE else x


def layer_outputs(
    agent: Impala, frames: Frames | Tensor, names: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """In the agent's order. Only two layers' outputs are in memory at a time."""
    for name in names:
        layer_named(agent, name)
    x, chain, done = _tensor(frames), trunk(agent), 0
    for end, name in enumerate(chain, start=1):
        if name in names:
            x, done = run_layers(agent, chain[done:end], x), end
            yield name, x
    if heads := [name for name in (LOGITS, VALUE) if name in names]:
        x = run_layers(agent, chain[done:], x)
        yield from ((name, run_layers(agent, [name], x)) for name in heads)


def activations(agent: Impala, frames: Frames | Tensor, *names: str) -> dict[str, Tensor]:
    """The outputs of the named layers, or of all, for uint8 frames [N, 64, 64, 3]."""
    return dict(layer_outputs(agent, frames, names or layer_names(agent)))


def mix_channels(x: Tensor, matrix: Tensor) -> Tensor:
    """[N, C, ...] times [C, C'] gives [N, C', ...]."""
    return (x.movedim(1, -1) @ matrix).movedim(-1, 1)


def _tensor(frames: Frames | Tensor) -> Tensor:
    tensor = torch.as_tensor(frames)
    if tensor.dtype != torch.uint8 or tensor.shape[1:] != (64, 64, 3):
        raise ValueError(
            f"frames must be uint8, of shape [N, 64, 64, 3]; got {tensor.dtype}, "
            f"{list(tensor.shape)}"
        )
    return tensor
