"""The units in which the study measures an agent's layers.

A channel or a hidden unit can be scaled up, and the weights that read it scaled down, with no
change to the policy. Eigenvalues, singular values, a probe's penalty and a random direction would
all change with it. So each is taken in the equivalent agent whose stem filters, and whose rows of
the dense layer, have length 1. Skip paths and max-pools tie a channel's scale in every block to the
stem's, or to that of the 1×1 convolution that last changed the width. A layer of any other network
is measured as it stands.
"""

import copy
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.agents import Impala
from bconv.agents.device import as_float64
from bconv.nn import FCBilinear, Stem
from bconv.spectra import Spectrum, decompose, keep_filters
from bconv.spectra.patches import Layer, Patches, branch_rows, groups_of, has_residual
from bconv.study.layers import bilinear_named

_DENSE = "hidden_fc"


def output_scales(agent: nn.Module, name: str) -> Tensor:
    """The unit of each of the layer's output channels, in float64: [C], or [1] if all are 1."""
    scales = _stream_scales(agent, name)
    if name != _DENSE or not _has_stem(agent):
        return scales
    dense = agent.get_submodule(_DENSE)
    if isinstance(dense, FCBilinear):
        bare = copy.copy(dense)
        bare.gate = None
        u, v = (
            _lengths(as_float64(rows) * _row_scales(scales, bare)) for rows in branch_rows(bare)
        )
        # Behind any other gate, scaling u would change the policy.
        return u * v if dense.gate in (None, "relu") else v
    if isinstance(dense, nn.Linear):
        weights = as_float64(dense.weight)
        return _lengths(weights * expand_scales(scales, weights.shape[1]))
    return torch.ones(1, dtype=torch.float64)


def input_scales(agent: nn.Module, name: str) -> Tensor:
    """The unit of each entry of a bilinear layer's filters, in float64: [D]."""
    return _row_scales(_stream_scales(agent, name), bilinear_named(agent, name))


def form_rank(layer: Layer) -> int:
    """The most eigenfilters that the layer has along one direction."""
    return min(2 * len(layer.weight_u), Patches.of(layer).size)


@torch.no_grad()
def scaled_spectrum(
    agent: nn.Module, name: str, directions: Tensor | None = None, top: int | None = None
) -> Spectrum:
    """The layer's spectrum, with filters that are orthonormal when its input is in these units.

    The filters apply to the agent's own activations, and the directions to the layer's own output.
    """
    layer, scales = bilinear_named(agent, name), input_scales(agent, name)
    spectrum = decompose(_with_input_scales(layer, scales), directions, top=top)
    values, vectors = spectrum.unrounded()
    vectors = vectors / scales.to(vectors)
    precise = spectrum.precise and (values, vectors)
    return replace(spectrum, vectors=vectors.to(spectrum.vectors), precise=precise)


@torch.no_grad()
def truncated_channels(agent: nn.Module, name: str, mask: Tensor) -> Layer:
    """The layer with only the masked filters of `scaled_spectrum(agent, name)`."""
    layer, scales = bilinear_named(agent, name), input_scales(agent, name)
    truncated = cast(Layer, keep_filters(_with_input_scales(layer, scales), mask))
    return _with_input_scales(truncated, 1 / scales).to(layer.weight_u.dtype)


def centred(values: Tensor, axis: int) -> Tensor:
    """The values less their mean over the actions, which softmax ignores."""
    exact = values.to("cpu", torch.float64)
    return (exact - exact.mean(axis, keepdim=True)).to(values)


def random_rotation(size: int, generator: torch.Generator) -> Tensor:
    return nn.init.orthogonal_(torch.empty(size, size), generator=generator)


def expand_scales(scales: Tensor, count: int) -> Tensor:
    """The channels' units for each of `count` values. A layer that changes the width has none."""
    if count % len(scales):
        return scales.new_ones(count)
    return scales.repeat_interleave(count // len(scales))


def _has_stem(agent: nn.Module) -> bool:
    return isinstance(agent, Impala) and isinstance(agent.conv, Stem)


def _stream_scales(agent: Any, name: str) -> Tensor:
    """The units of the channels that a stage's layer gives, or that the dense layer reads."""
    ones = torch.ones(1, dtype=torch.float64)
    if not _has_stem(agent):
        return ones
    scales = _lengths(as_float64(agent.conv.weight).flatten(1))
    if name == "conv":
        return scales
    for number, stage in agent.conv_seqs.named_children():
        for part, layer in stage.named_children():
            if part == "project":
                weights = as_float64(layer.weight).flatten(1)
                scales = _lengths(weights * expand_scales(scales, weights.shape[1]))
            if name == f"conv_seqs.{number}.{part}":
                return scales
        if name == f"conv_seqs.{number}":
            return scales
    return scales if name in ("conv_seqs", _DENSE) else ones


def _row_scales(scales: Tensor, layer: Layer) -> Tensor:
    """The unit of each entry of a patch. The constant that biases read has unit 1."""
    patches = Patches.of(layer)
    entries = expand_scales(scales, patches.size - patches.biased)
    return F.pad(entries, (0, int(patches.biased)), value=1)


def _with_input_scales(layer: Layer, scales: Tensor) -> Layer:
    """A copy that takes its input in units of `scales`."""
    u, v = (rows * scales.to(rows) for rows in branch_rows(layer))
    return Patches.of(layer).layer(u, v, groups_of(layer), has_residual(layer))


def _lengths(rows: Tensor) -> Tensor:
    lengths = rows.norm(dim=1)
    return lengths.where(lengths > 0, 1)
