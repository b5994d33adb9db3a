"""Puts stored weights into an agent, under our keys or the published ones."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bconv.agents.impala import SWIGLU_KEY, Impala, make_agent


def agent_from(
    weights: Mapping[str, Tensor], architecture: str, sizes: Mapping[str, Any]
) -> Impala:
    """Builds an agent around the tensors themselves, so it takes their dtype and device."""
    with torch.device("meta"):
        agent = make_agent(architecture, **sizes)
    load_weights(agent, weights)
    return agent


def inferred_architecture(weights: Mapping[str, Tensor]) -> tuple[str, dict[str, Any]]:
    """The architecture and sizes of weights that come without them, from keys and shapes."""
    for key, dimensions in (("conv.weight", 4), ("logits_fc.weight", 2)):
        if key not in weights or weights[key].dim() != dimensions:
            raise ValueError(f"there is no {key} with {dimensions} dimensions")
    width, _, kernel_size, _ = weights["conv.weight"].shape
    actions, hidden = weights["logits_fc.weight"].shape
    if SWIGLU_KEY in weights:
        architecture = "swiglu"
    elif weights.keys() & {"hidden_fc.bias_v", "hidden_fc2.bias"}:
        architecture = "bimpala-bias"
    elif weights.keys() & {"hidden_fc.weight_v", "hidden_fc2.weight"}:
        architecture = "bimpala"
    else:
        architecture = "relu"
    sizes = {"kernel_size": kernel_size, "width": width, "hidden": hidden, "actions": actions}
    return architecture, sizes


def from_published(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors under our keys."""
    architecture, sizes = inferred_architecture(weights)
    with torch.device("meta"):
        ours = {_published_key(key): key for key in make_agent(architecture, **sizes).state_dict()}
    _check_keys(set(ours), set(weights))
    return {ours[key]: tensor for key, tensor in weights.items()}


def load_weights(agent: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, but a refusal leaves the agent as it was."""
    expected = agent.state_dict(keep_vars=True)
    _check_keys(set(expected), set(weights))
    firsts: dict[int, str] = {}
    for key, tensor in weights.items():
        own = expected[key]
        fits = is_lazy(own) or tensor.shape == own.shape
        if not fits or tensor.is_floating_point() != own.is_floating_point():
            kind = "floating-point" if own.is_floating_point() else own.dtype
            shape = "" if is_lazy(own) else f", of shape {list(own.shape)}"
            raise ValueError(
                f"{key} must be {kind}{shape}; got {tensor.dtype}, {list(tensor.shape)}"
            )
        first = firsts.setdefault(id(own), key)
        if first != key and not torch.equal(weights[first].nan_to_num(), tensor.nan_to_num()):
            raise ValueError(f"{first} and {key} are tied, but were saved with different values")
    agent.load_state_dict(weights, assign=any(tensor.is_meta for tensor in expected.values()))


def published_state_dict(agent: Impala) -> dict[str, Tensor]:
    """An agent's weights under the keys of the paper's code.

    Args:
        agent: one of bconv's agents. A ReLU agent's layers take the keys of the first branch.

    Returns:
        Copies of its tensors, on the CPU.

    Example:
        >>> from bconv.agents import published_state_dict
        >>> published_state_dict(bconv.Bimpala(3, 4, 8))["hidden_fc2.weight"].shape
        torch.Size([8, 256])
    """
    return {
        _published_key(key): tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in agent.state_dict().items()
    }


def _published_key(key: str) -> str:
    match = re.fullmatch(r"(hidden_fc|.*res_block\d)\.(weight|bias)(_[uv])?", key)
    if not match:
        return key
    layer, kind, branch = match[1], match[2], int(match[3] == "_v")
    return f"{layer}{branch + 1}.{kind}" if layer == "hidden_fc" else f"{layer}.conv{branch}.{kind}"


def _check_keys(expected: set[str], found: set[str]) -> None:
    for keys, fault in ((expected - found, "missing"), (found - expected, "unknown")):
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{fault} keys: {', '.join(sorted(keys)[:3])}{more}")
