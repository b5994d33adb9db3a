"""Finds the linear map from an agent's last bilinear dense layer to its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze_engine import Frames
from bconv.nn import FCBilinear
from bconv.study.layers import (
    bilinear_named,
    evaluating,
    last_for_policy,
    logits_layer,
    logits_of,
    sample_frames,
    trace_calls,
    without_interventions,
)
from bconv.study.scales import centred


@dataclass(frozen=True, eq=False)
class Readout:
    """The logits are y · weightᵀ for the output y of `dense`, plus what does not depend on y."""

    dense: str
    weight: Tensor  # [actions, hidden]
    logits_layer: str  # "" if no layer's output is the logits

    @staticmethod
    def of(agent: nn.Module, frames: Frames | Tensor | None = None) -> "Readout":
        """Raises a ValueError if there is no such layer, or the logits are not linear in it."""
        sample = sample_frames(agent, frames)
        calls = trace_calls(agent, sample)
        names = [c.name for c in calls if isinstance(agent.get_submodule(c.name), FCBilinear)]
        if not (dense := last_for_policy(agent, names, sample)):
            raise ValueError(
                "the actions' eigenvectors are those of an FCBilinear, and this agent has no such "
                "layer on which its logits depend; name another layer to ablate"
            )
        slopes = _slopes(agent, bilinear_named(agent, dense), sample)
        shown = centred(slopes, 1)
        linear = (shown - shown[0]).norm() <= 1e-4 * shown.norm()
        if not linear or slopes.dim() != 3 or names.count(dense) > 1:
            raise ValueError(
                f"the logits are not linear in one output of {dense}, so the actions have no "
                f"eigenvectors; name a layer to ablate, such as {dense} itself"
            )
        return Readout(dense, slopes[0], logits_layer(calls))


def _slopes(agent: nn.Module, dense: nn.Module, frames: Tensor) -> Tensor:
    """[N, actions, hidden]: the logits' derivatives, at another random output for each frame."""
    outputs: list[Tensor] = []

    def replace(layer: nn.Module, given: object, y: Tensor) -> Tensor:
        noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        outputs.append(noise.to(y).requires_grad_())
        return outputs[-1].clone()

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(agent),
        without_interventions(),
        dense.register_forward_hook(replace, prepend=True),  # so that the agent's own hooks count
    ):
        totals = logits_of(agent(frames.to(device_of(agent), copy=True))).sum(0)
        y = outputs[-1]
        totals = totals + 0 * y.sum()  # the agent may have detached y
        return torch.stack([torch.autograd.grad(t, y, retain_graph=True)[0] for t in totals], 1)
