"""Finds the agent that a set of weights belongs to, under our keys or the published ones."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from bconv.agents.impala import SWIGLU_KEY, Impala, make_agent
from bconv.nn.bilinear import BilinearLayer


def agent_from(weights: Mapping[str, Tensor]) -> Impala:
    """Keys and shapes give the architecture. The agent takes the tensors themselves."""
    bias = "hidden_fc.bias_u" in weights
    bilinear = "hidden_fc.weight_u" in weights
    return _filled(_empty_agent(weights, bilinear, bias), weights)


def agent_from_published(weights: Mapping[str, Tensor]) -> Impala:
    agent = _empty_agent(weights, "hidden_fc2.weight" in weights, "hidden_fc2.bias" in weights)
    ours = {_published_key(key): key for key in agent.state_dict()}
    _check_keys(set(ours), set(weights))
    return _filled(agent, {ours[key]: tensor for key, tensor in weights.items()})


def check_loadable(agent: Impala) -> None:
    """Refuses an agent that its weights alone would not bring back."""
    try:
        layers = dict(agent.named_modules())
        for name, loaded in agent_from(agent.state_dict()).named_modules():
            gate = getattr(layers.get(name), "gate", None)
            if isinstance(loaded, BilinearLayer) and gate != loaded.gate:
                raise ValueError(f"{name} has gate={gate!r}, but would get {loaded.gate!r}")
    except ValueError as error:
        raise ValueError(
            f"the agent is none of bconv's architectures, so it would not load again: {error}"
        ) from error


def published_state_dict(agent: Impala) -> dict[str, Tensor]:
    """Copies, on the CPU. The ReLU baseline's layers take the keys of the first branch."""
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


def _empty_agent(weights: Mapping[str, Tensor], bilinear: bool, bias: bool) -> Impala:
    for key, dimensions in (("conv.weight", 4), ("logits_fc.weight", 2)):
        if key not in weights or weights[key].dim() != dimensions:
            raise ValueError(f"there is no {key} with {dimensions} dimensions")
    width, _, kernel_size, _ = weights["conv.weight"].shape
    architecture = "relu" if not bilinear else "bimpala-bias" if bias else "bimpala"
    if SWIGLU_KEY in weights:
        architecture = "swiglu"
    with torch.device("meta"):
        return make_agent(architecture, kernel_size, width, weights["logits_fc.weight"].shape[1])


def _filled(agent: Impala, weights: Mapping[str, Tensor]) -> Impala:
    expected = agent.state_dict()
    _check_keys(set(expected), set(weights))
    for key, tensor in weights.items():
        if tensor.shape != expected[key].shape or not tensor.is_floating_point():
            raise ValueError(
                f"{key} must be floating-point, of shape {list(expected[key].shape)}; "
                f"got {tensor.dtype}, {list(tensor.shape)}"
            )
    agent.load_state_dict(weights, assign=True)
    return agent


def _check_keys(expected: set[str], found: set[str]) -> None:
    for keys, fault in ((expected - found, "missing"), (found - expected, "unknown")):
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{fault} keys: {', '.join(sorted(keys)[:3])}{more}")
