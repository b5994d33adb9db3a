"""Finds the weights that Muon suits in any agent, by watching one call."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from bconv.evaluate.any_agent import call_agent, in_eval_mode
from bconv.internals import tree_map_only

# Their weights have several dimensions, but are no linear maps.
_TABLES = (nn.Embedding, nn.LayerNorm, nn.RMSNorm)


def hidden_weights(agent: nn.Module, frames: Tensor) -> set[str]:
    """The names of all matrices and filters but those of embeddings, norms, first layers and heads.

    No trained weight comes before a first layer, and no other layer's between a head and an output.
    """
    layers = [layer for layer in agent.modules() if _matrices(layer)]
    outer: set[nn.Module] = {layer for layer in layers if isinstance(layer, _TABLES)}
    makers: dict[Any, nn.Module] = {}

    def watch(layer: nn.Module, inputs: Any, outputs: Any) -> None:
        if (given := _tensors(inputs)) and not any(x.requires_grad for x in given):
            outer.add(layer)
        # What a container returns is the work of the layers in it.
        if not any(_matrices(inner) for inner in layer.modules() if inner is not layer):
            makers.update((y.grad_fn, layer) for y in _tensors(outputs) if y.grad_fn)

    with ExitStack() as stack, torch.enable_grad(), in_eval_mode(agent):
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watch))
        nodes = [output.grad_fn for output in call_agent(agent, frames)]
    seen = set()
    while nodes:
        if (node := nodes.pop()) in makers:
            outer.add(makers[node])
        elif node is not None and node not in seen:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
    left_out = {weight for layer in outer for weight in _matrices(layer)}
    return {
        name
        for name, weight in agent.named_parameters()
        # A weight norm's gains are a single column.
        if weight.shape[1:].numel() > 1 and not (weight.is_complex() or weight in left_out)
    }


def _matrices(layer: nn.Module) -> list[nn.Parameter]:
    """A parametrised layer, as under a weight norm, counts as the owner of its originals."""
    if isinstance(layer, ParametrizationList):
        return []
    weights = list(layer.parameters(recurse=False))
    if is_parametrized(layer):
        for originals in layer.get_submodule("parametrizations").children():
            weights += originals.parameters(recurse=False)
    return [weight for weight in weights if weight.dim() > 1]


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    tree_map_only(Tensor, found.append, tree)
    return found
