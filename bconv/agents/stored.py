"""Converts between an agent and what a file holds of it: tensors and an architecture.

An architecture is `{"name": ..., "sizes": ...}` for one of ours, and `{"layers": ...}` for a custom
agent, whose structure is only ever compared with that of a module that the user built.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bconv.agents.device import first_weight
from bconv.agents.impala import Bimpala, ReluImpala, SwigluImpala
from bconv.agents.structure import (
    check_registered,
    check_structure,
    differences,
    is_intercepted,
    loose_tensors,
    structure_of,
)
from bconv.agents.weights import agent_from, inferred_architecture, load_weights

_OURS = (Bimpala, ReluImpala, SwigluImpala)
_LOOSE = "loose:"  # marks the tensors that are not in the state_dict


def architecture_of(agent: Any) -> dict[str, Any]:
    if type(agent) in _OURS and not describe_change(agent):
        return {"name": agent.architecture, "sizes": agent.sizes}
    return {"layers": structure_of(agent)}


def describe_change(agent: Any) -> str | None:
    """How an instance of one of our classes differs from what its sizes and weights would give."""
    if type(agent) not in _OURS:
        return None
    noun = f"this {type(agent).__name__}"
    try:
        rebuilt = agent_from(agent.state_dict(), agent.architecture, agent.sizes)
    except ValueError as error:
        return f"{noun} has other weights than its sizes give ({error})"
    for text, _ in differences(structure_of(rebuilt), structure_of(agent), noun):
        return text
    if is_intercepted(agent) and not _agree(agent, rebuilt):
        return f"a hook or a replaced method changes the outputs of {noun}"
    return None


def stored_tensors(agent: nn.Module) -> dict[str, Tensor]:
    """The tensors to save. Refuses an agent with state that a file cannot hold."""
    if not isinstance(agent, nn.Module):
        raise TypeError(f"the agent must be an instance of nn.Module; got {agent!r}")
    try:
        check_registered(agent)
        tensors = dict(agent.state_dict())
        if "layers" in architecture_of(agent):
            tensors |= {_LOOSE + key: tensor for key, tensor in loose_tensors(agent).items()}
        for key, tensor in tensors.items():
            _check_storable(key.removeprefix(_LOOSE), tensor)
    except ValueError as error:
        raise ValueError(f"the agent would not load again: {error}") from None
    # Copies, since tied weights share their memory.
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}


def restore_agent(
    tensors: Mapping[str, Tensor], architecture: Mapping[str, Any] | None, into: nn.Module | None
) -> nn.Module:
    """Builds the stored agent, or loads it `into` a module, which a refusal leaves as it was.

    Without an architecture, the keys and shapes tell it.
    """
    layers = architecture.get("layers") if architecture else None
    if into is None:
        if layers:
            raise ValueError(
                f"it holds a custom {layers['']['class'].rpartition('.')[2]}; build one, and call "
                "bconv.load(path, into=module)"
            )
        if architecture:
            return agent_from(tensors, architecture["name"], architecture["sizes"])
        return agent_from(tensors, *inferred_architecture(tensors))
    if layers:
        check_structure(layers, into)
    loose = {k.removeprefix(_LOOSE): t for k, t in tensors.items() if k.startswith(_LOOSE)}
    places = [_place_of(key, into) for key in loose]
    load_weights(
        into, {key: tensor for key, tensor in tensors.items() if not key.startswith(_LOOSE)}
    )
    weight = first_weight(into)
    for (layer, name), tensor in zip(places, loose.values(), strict=True):
        own = getattr(layer, name, None)
        if not isinstance(own, Tensor):  # such as a mean, which is None until it is measured
            tensor = tensor.to(weight if tensor.is_floating_point() else weight.device)
        elif not own.is_meta:
            tensor = tensor.to(own)
        setattr(layer, name, tensor)
    return into


def _place_of(key: str, into: nn.Module) -> tuple[nn.Module, str]:
    """The layer and attribute for a loose tensor, which may replace a tensor, a number or None."""
    path, _, name = key.rpartition(".")
    layer = into.get_submodule(path)
    own = getattr(layer, name, None)
    if isinstance(own, nn.Parameter) or not isinstance(own, Tensor | float | int | None):
        raise ValueError(f"{key} of into is a {type(own).__name__}, not a plain tensor")
    return layer, name


def _check_storable(key: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{key} is a {type(value).__name__}, but a checkpoint holds only tensors")
    if is_lazy(value) or value.is_meta:
        raise ValueError(f"{key} has no values yet; initialise the agent, or call it once")
    if value.layout != torch.strided or value.is_quantized:
        raise ValueError(f"{key} is sparse or quantised, but a checkpoint holds only dense tensors")


@torch.no_grad()
def _agree(agent: Any, rebuilt: nn.Module) -> bool:
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (2, *agent.frame_shape), generator=generator, dtype=torch.uint8)
    frames = frames.to(agent.conv.weight.device)
    try:
        # Not exactly: a replaced method may only choose another kernel.
        torch.testing.assert_close(agent(frames), rebuilt(frames), rtol=1e-5, atol=1e-7)
    except (AssertionError, TypeError):
        return False
    return True
