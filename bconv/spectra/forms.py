"""Multiplies vectors by a layer's quadratic forms, without writing the matrices out."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.spectra.backend import full_conv, matmul
from bconv.spectra.patches import Patches


class Forms(NamedTuple):
    """A layer's quadratic forms along m directions, kept as their factors.

    Q_j = Σ_cp mix_jcp sym(U_cp V_cpᵀ), where U_cp is row c of U at place p of a window.
    Directions without spatial extent have one place, and their window is the layer's patch.
    """

    rows: Tensor  # [2, C, D]: U and V
    mix: Tensor  # [m, C], or [m, C, h, w]: the directions, on the layer's own channels
    patches: Patches  # of the rows. Undilated, if there are several places
    window: Patches  # all that the places read

    @property
    def is_spatial(self) -> bool:
        return self.mix.dim() == 4

    @property
    def row_count(self) -> int:
        return 2 * self.mix.shape[1:].numel()

    @property
    def rank(self) -> int:
        return min(self.row_count, self.window.size)

    def responses(self, vectors: Tensor) -> Tensor:
        """Vectors [m, k, window size] on both branches: [m, k, 2, C], or [m, k, 2, C, h, w]."""
        rows, flat = self.rows.flatten(0, 1), vectors.flatten(0, 1)
        if self.is_spatial:
            images, weights = self.window.weights(flat), self.patches.weights(rows)
            both = full_conv(F.conv2d, images, weights, self.patches.stride)
            if self.patches.biased:
                both = both + (flat[:, -1:] * rows[:, -1])[:, :, None, None]
        else:
            both = matmul(flat, rows.T)
        return both.reshape(*vectors.shape[:2], 2, *self.mix.shape[1:])

    def quotients(self, vectors: Tensor) -> Tensor:
        """fᵀQf, [m, k]. Differentiable under `torch.func`."""
        u, v = self.responses(vectors).unbind(2)
        return (u * v * self.mix[:, None]).flatten(2).sum(2)

    def times(self, vectors: Tensor) -> Tensor:
        """Qf, without a gradient: one pass through the branches, and one back."""
        rows = self.rows.flatten(0, 1)
        shares = self.responses(vectors).flip(2).mul_(self.mix[:, None, None] / 2)
        shares = shares.flatten(2, 3).flatten(0, 1)
        if not self.is_spatial:
            return matmul(shares, rows).view(vectors.shape)
        weights = self.patches.weights(rows)
        images = full_conv(F.conv_transpose2d, shares, weights, self.patches.stride).flatten(1)
        if self.patches.biased:
            images = torch.cat([images, (shares.sum((2, 3)) * rows[:, -1]).sum(1, True)], 1)
        return images.view(vectors.shape)

    def written_out(self) -> tuple[Tensor, Tensor]:
        """U and V with a row for each channel and place, and the directions on those rows."""
        if not self.is_spatial:
            return self.rows, self.mix
        weights, (down, across) = self.patches.weights(self.rows), self.patches.stride
        height, width = down * (self.mix.shape[2] - 1), across * (self.mix.shape[3] - 1)
        placed = [
            F.pad(weights, (left, width - left, top, height - top)).flatten(2)
            for top in range(0, height + 1, down)
            for left in range(0, width + 1, across)
        ]
        if self.patches.biased:
            placed = [torch.cat([rows, self.rows[:, :, -1:]], 2) for rows in placed]
        return torch.stack(placed, 2).flatten(1, 2), self.mix.flatten(1)
