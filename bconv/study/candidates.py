"""Finds the eigenfilters among which a circuit is chosen.

A layer's product q has the share Σ g·Δq, for its multipliers g. That is the trace of M = Σ Δq·gᵀ,
over frames and places. M's right singular vectors are the directions among the channels that later
layers read where q changes. The layer is decomposed along the first few, in the units of scales.py.

The eigenvectors of M + Mᵀ would have larger shares, but false ones. They lie halfway between a
direction that changes and one that is read, so patching them joins two that the agent keeps apart.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bconv.circuits import Attribution
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra import Spectrum
from bconv.spectra.patches import check_finite, has_residual
from bconv.study.forks import Forks
from bconv.study.layers import bilinear_named, bilinear_names
from bconv.study.passes import Tap, read
from bconv.study.scales import expand_scales, form_rank, output_scales, scaled_spectrum

# In each layer. The differences between four moves span three directions.
DIRECTIONS, FILTERS_PER_DIRECTION = 3, 32
# Of the first singular value. Below it, rounding would choose the direction.
_NEGLIGIBLE = 1e-4


@dataclass(frozen=True, eq=False)
class Candidates:
    """One layer's candidate filters. A number counts through the [m, r] table of `spectrum`."""

    spectrum: Spectrum
    steps: Tensor  # [m, C]: the directions, orthonormal in these units
    scales: Tensor  # [C]

    @staticmethod
    def along(agent: nn.Module, name: str, steps: Tensor) -> "Candidates":
        """Decomposes a layer along `steps`."""
        scales = expand_scales(output_scales(agent, name), steps.shape[1]).to(steps)
        # Short of the whole spectrum, which would be checked against `chosen`'s directions.
        top = max(1, min(FILTERS_PER_DIRECTION, form_rank(bilinear_named(agent, name)) - 1))
        return Candidates(scaled_spectrum(agent, name, steps / scales, top), steps, scales)

    def __len__(self) -> int:
        return self.spectrum.eigenvalues.numel()

    def chosen(self, numbers: Tensor, turn: Tensor | None = None) -> Spectrum:
        """For `attribute` and `patch`: a row for each direction in use, padded with λ = 0.

        With a rotation `turn`, a patch changes the output by as much, but in other directions.
        """
        rows, places = self.slots(numbers)
        used = (numbers // self.spectrum.eigenvalues.shape[1]).unique()
        table = numbers.new_full((len(used), int(places.max()) + 1), -1)
        table[rows, places] = numbers % self.spectrum.eigenvalues.shape[1]
        taken = self.spectrum[used].take(table.clamp_min(0))
        steps = self.steps[used] if turn is None else self.steps[used] @ turn.to(self.steps)
        # Both write along the pseudo-inverse of a spectrum's directions. For the layer's own
        # directions that would depend on the channels' scales.
        directions = torch.linalg.pinv((steps * self.scales).T.double(), rtol=0).to(steps)
        values = taken.eigenvalues * (table >= 0).to(steps)
        return replace(taken, eigenvalues=values, directions=directions, residual=False)

    def slots(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Each filter's row and place in `chosen(numbers)`."""
        rows = (numbers // self.spectrum.eigenvalues.shape[1]).unique(return_inverse=True)[1]
        return rows, (rows[:, None] == rows).tril(-1).sum(1)


@torch.no_grad()
def find_candidates(agent: nn.Module, forks: Forks, found: Attribution) -> dict[str, Candidates]:
    """Each bilinear layer's candidates, in running order. `found` attributes these forks."""
    bilinear = bilinear_names(agent, BConv2D, FCBilinear)
    return {
        name: _candidates(agent, name, forks, found.multipliers[name])
        for name in found.products
        if name in bilinear
    }


def _candidates(agent: nn.Module, name: str, forks: Forks, multipliers: Tensor) -> Candidates:
    layer, taps = bilinear_named(agent, name), [Tap(name, is_input=True), Tap(name)]
    (x, y), (x0, y0) = (read(agent, each, taps) for each in (forks.frames, forks.decoy_frames))
    change = (y - y0) - (x - x0) if has_residual(layer) else y - y0
    axis = 1 if isinstance(layer, BConv2D) else -1
    change, multipliers = (each.movedim(axis, -1).flatten(0, -2) for each in (change, multipliers))
    check_finite(f"the shares of {name}", crossed := change.T @ multipliers)
    scales = expand_scales(output_scales(agent, name), change.shape[1])
    shares = crossed.to(scales) * scales / scales[:, None]
    _, sizes, steps = torch.linalg.svd(shares)
    steps = steps[: min(DIRECTIONS, int((sizes >= _NEGLIGIBLE * sizes[0]).sum()))]
    signs = steps.gather(1, steps.abs().argmax(1, keepdim=True)).sign()
    return Candidates.along(agent, name, (steps * signs).to(y))
