"""Ablates the principal components of a layer that has no eigenfilters.

Channels are standardised first, so that rescaling one changes no component.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bconv.envs.maze_engine import Frames
from bconv.spectra.patches import check_finite
from bconv.study.interventions import intervene
from bconv.study.layers import channel_axis, check_called_once, mix_channels
from bconv.study.passes import activations
from bconv.study.scales import random_rotation

Masks = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Components:
    """A layer's principal components as an ablation's target, with the methods of `Target`.

    A component that is left out keeps its mean at each place.
    """

    agent: nn.Module
    layer: str
    mean: Tensor  # of the output for one frame
    scales: Tensor  # [C]
    basis: Tensor  # [C, C]: a component in each column, by falling variance

    @staticmethod
    def of(agent: nn.Module, layer: str, frames: Frames | Tensor) -> "Components":
        check_called_once(agent, [layer], frames)
        y = activations(agent, frames, layer)[layer]
        check_finite(f"the output of {layer}", y)
        mean = y.mean(0)
        rows = (y - mean).movedim(channel_axis(y.dim()), -1).flatten(0, -2).to("cpu", torch.float64)
        scales = rows.square().mean(0).sqrt()
        scales = scales.where(scales > 0, 1)
        rows /= scales
        basis = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)
        return Components(agent, layer, mean, scales, basis)

    @property
    def layers(self) -> list[str]:
        return [self.layer]

    def masks(self, k: int, generator: torch.Generator | None = None) -> Masks:
        count = len(self.basis)
        places = torch.randperm(count, generator=generator) if generator else torch.arange(count)
        return {self.layer: places < k}

    def means(self, masks: Masks, frames: Frames | Tensor) -> Masks:
        return {self.layer: self.mean}

    def keeping(self, masks: Masks) -> AbstractContextManager[None]:
        return self.removing({self.layer: ~masks[self.layer]}, {self.layer: self.mean})

    def removing(
        self, masks: Masks, means: Masks, generator: torch.Generator | None = None
    ) -> AbstractContextManager[None]:
        """With a generator it is the control: an edit of the same size, in a random direction."""
        chosen, mean = self.basis[:, masks[self.layer]], means[self.layer]
        edit = chosen @ chosen.T
        if generator:
            edit = edit @ random_rotation(len(edit), generator).to(edit)
        edit = (edit / self.scales[:, None] * self.scales).to(mean)
        axis = channel_axis(mean.dim() + 1)
        return intervene(self.agent, self.layer, lambda y: y - mix_channels(y - mean, edit, axis))
