"""Folds the affine maps around a layer into its weights and its directions."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bconv.nn import BConv2D
from bconv.spectra.affine import Affine, Maps, as_affine_maps, chained
from bconv.spectra.arguments import Directions, as_directions
from bconv.spectra.patches import Layer, Patches, branch_rows, has_residual


class Folded(NamedTuple):
    """A layer and its directions, with the maps around them folded in."""

    rows: Tensor  # [2, C, D]: U and V. In float64, if maps were folded into them
    mix: Tensor | None  # [m, C] or [m, C, h, w], on the layer's own output
    patches: Patches  # of the rows
    window: Patches  # all that a direction reads
    dtype: torch.dtype  # of the spectrum
    linear: Tensor | None = None  # [m, *window.shape]: a residual's share
    constants: Tensor | None = None  # [m]


def fold(
    layer: Layer, directions: Directions | None, before: Maps | None, after: Maps | None
) -> Folded:
    rows, patches = torch.stack(branch_rows(layer)), Patches.of(layer)
    channels, is_conv = rows.shape[1], patches.is_conv
    earlier = chained("before", as_affine_maps("before", before, is_conv), patches.shape[0], True)
    later = chained("after", as_affine_maps("after", after, is_conv), channels, False)
    outputs = len(later[-1].weight) if later else channels
    mix = None if directions is None else as_directions(directions, outputs, rows, is_conv)
    if not earlier and not later and (mix is None or mix.dim() == 2):
        return Folded(rows, mix, patches, patches, rows.dtype)

    readout = Affine.of(torch.eye(outputs).to(rows) if mix is None else mix, None)
    for each in reversed(later):
        readout = _on_device_of(each, rows).then(readout)
    if mix is not None or later:
        is_spatial = readout.weight.shape[2:] != (1, 1)
        mix = readout.weight if is_spatial else readout.weight.flatten(1)
    if not earlier and readout.patches.is_pointwise:
        return Folded(rows, mix, patches, patches, rows.dtype, None, readout.bias)

    branches = _branches(layer, rows, patches)
    # From the last map to the first, so that a stride meets the same places as in the model.
    window = branches.patches.then(readout.patches)
    for each in reversed(earlier):
        branches = _on_device_of(each, rows).then(branches)
        window = each.patches.undilated().then(window)
    patches, linear, constants = branches.patches, None, readout.bias
    window = replace(window, biased=patches.biased)
    if has_residual(layer):
        bias = None if branches.bias is None else branches.bias[2 * channels :]
        skip = Affine(branches.weight[2 * channels :], bias, patches).then(readout)
        linear, constants = skip.weight, skip.bias
    folded = branches.weight.flatten(1)
    if branches.bias is not None:
        folded = torch.cat([folded, branches.bias[:, None]], 1)
    if not is_conv:
        patches = window = Patches(patches.shape[:1], patches.biased)
    folded = folded[: 2 * channels].unflatten(0, (2, channels))
    return Folded(folded, mix, patches, window, rows.dtype, linear, constants)


def _on_device_of(affine: Affine, rows: Tensor) -> Affine:
    bias = None if affine.bias is None else affine.bias.to(rows.device)
    return affine._replace(weight=affine.weight.to(rows.device), bias=bias)


def _branches(layer: Layer, rows: Tensor, patches: Patches) -> Affine:
    """U, V and a residual's identity, stacked."""
    rows = rows.flatten(0, 1)
    branches = Affine.of(patches.weights(rows), patches.biases(rows) if patches.biased else None)
    if not isinstance(layer, BConv2D):
        return branches
    branches = branches._replace(patches=patches).undilated()
    if not layer.residual:
        return branches
    if not layer.keeps_shape():
        raise ValueError("a layer with residual=True must have stride 1 and 'same' padding")
    (top, left), _ = patches.amounts
    identity = branches.weight.new_zeros(layer.out_channels, *branches.weight.shape[1:])
    identity[:, :, top, left].fill_diagonal_(1)
    bias = branches.bias
    bias = None if bias is None else torch.cat([bias, bias.new_zeros(len(identity))])
    return branches._replace(weight=torch.cat([branches.weight, identity]), bias=bias)
