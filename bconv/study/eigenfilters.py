"""Splits a probe's score among the eigenfilters of its layer.

The probe's weights are Σ_j s_j u_j v_jᵀ, over channels and places, and the layer's product along
u_j is Σ_i λ_ji (f_ji ∗ x)². So its score is Σ_ji s_j λ_ji ⟨v_j, (f_ji ∗ x)²⟩ + skip term + bias.
Channels are measured in the units of `scales.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bconv.nn import FCBilinear
from bconv.spectra import Spectrum
from bconv.study.layers import bilinear_named
from bconv.study.probes import Probe
from bconv.study.scales import expand_scales, output_scales, scaled_spectrum


class ScoreParts(NamedTuple):
    """The three terms that add up to a probe's score."""

    filters: Tensor  # [N, J, R]
    skip: Tensor  # [N]
    bias: Tensor

    def total(self) -> Tensor:
        return self.filters.sum((1, 2)) + self.skip + self.bias


@dataclass(frozen=True, eq=False)
class ProbeFilters:
    """A probe's score as a sum over its layer's eigenfilters, as :func:`probe_filters` gives.

    The probe's weights are Σ s_j u_j v_jᵀ over channels and places, and the layer is decomposed
    along each u_j. A filter's number counts through the [J, R] table of directions and filters.

    Attributes:
        layer: the layer's name.
        singular_values: [J]: the s_j.
        spatial: [J, H·W]: the v_j, each with its largest entry positive.
        spectrum: along the u_j, each divided by `scales`.
        weights: the probe's, [C, H, W].
        bias: the probe's.
        scales: [C]: the unit of each output channel.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> probe = study.Probe(block, "any", [0, 1], torch.randn(1, 4, 32, 32), torch.zeros(1))
        >>> filters = study.probe_filters(agent, probe)
        >>> filters.chosen(filters.ranking()[:3]).filters.shape  # the three most important
        torch.Size([3, 1, 4, 3, 3])
    """

    layer: str
    singular_values: Tensor
    spatial: Tensor
    spectrum: Spectrum
    weights: Tensor
    bias: Tensor
    scales: Tensor

    @property
    def importance(self) -> Tensor:
        """Each filter's importance s_j · λ_ji, as [J, R]."""
        return self.singular_values[:, None] * self.spectrum.eigenvalues

    def ranking(self) -> Tensor:
        """Every filter's number, [J · R], by falling |importance|."""
        return self.importance.abs().flatten().argsort(descending=True, stable=True)

    def pair(self) -> Tensor:
        """The numbers of the first direction's most positive and most negative filter."""
        return self.spectrum.extremes()[0]

    def chosen(self, numbers: Tensor) -> Spectrum:
        """A `Spectrum` with one row for each of the filters' `numbers`, a tensor [k]."""
        directions, places = torch.unravel_index(numbers, self.importance.shape)
        return self.spectrum[directions].take(places[:, None])

    def contributions(self, x: Tensor, numbers: Tensor) -> Tensor:
        """The shares [N, k] of the score that the filters `numbers` have on the layer's input x."""
        directions = numbers // self.importance.shape[1]
        maps = self.chosen(numbers).contributions(x).flatten(2)
        return (maps * self.spatial[directions]).sum(2) * self.singular_values[directions]

    def parts(self, x: Tensor) -> ScoreParts:
        """The score's parts for the layer's input x: `filters` [N, J, R], `skip` [N] and `bias`."""
        numbers = torch.arange(self.importance.numel(), device=x.device).view_as(self.importance)
        filters = torch.stack([self.contributions(x, row) for row in numbers], 1)
        skip = (
            (x * self.weights).flatten(1).sum(1) if self.spectrum.residual else x.new_zeros(len(x))
        )
        return ScoreParts(filters, skip, self.bias)


@torch.no_grad()
def probe_filters(agent: nn.Module, probe: Probe, score: int = 0) -> ProbeFilters:
    """Decomposes a probe's layer along the directions that the probe reads.

    Rescaling a channel or a hidden unit, with no change to the policy, changes none of the singular
    values, eigenvalues or contributions.

    Args:
        agent: a module in which the probe's layer is a `BConv2D` or an `FCBilinear` without a gate.
        probe: such as :func:`fit_probe` gives.
        score: with more than two classes, the number of one.

    Returns:
        A :class:`ProbeFilters`.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> probe = study.Probe(block, "any", [0, 1], torch.randn(1, 4, 32, 32), torch.zeros(1))
        >>> filters = study.probe_filters(agent, probe)
        >>> filters.importance.shape  # 4 directions, with 8 filters each
        torch.Size([4, 8])
    """
    layer = bilinear_named(agent, probe.layer)
    if not 0 <= score < len(probe.weights):
        raise ValueError(f"score must be 0 to {len(probe.weights) - 1}; got {score}")
    weights, bias = (each[score].to(layer.weight_u) for each in (probe.weights, probe.biases))
    if isinstance(layer, FCBilinear) and weights.dim() > 1:
        raise ValueError(
            f"{probe.layer} gives {list(weights.shape)} for each frame, but a probe has "
            "eigenfilters only on a convolution's map or on one vector"
        )
    if len(weights) != len(layer.weight_u):
        raise ValueError(
            f"the probe reads {len(weights)} channels, but {probe.layer} has "
            f"{len(layer.weight_u)}; it was fitted to another agent"
        )
    scales = expand_scales(output_scales(agent, probe.layer), len(weights)).to(weights)
    scaled = scales[:, None] * weights.reshape(len(weights), -1)
    left, values, right = torch.linalg.svd(scaled, full_matrices=False)
    signs = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()
    spectrum = scaled_spectrum(agent, probe.layer, left.T * signs / scales)
    return ProbeFilters(probe.layer, values, right * signs, spectrum, weights, bias, scales)
