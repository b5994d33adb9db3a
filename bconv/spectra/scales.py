"""Detects a layer whose inputs, or whose biases, have weights of very different sizes.

An eigensolver's error follows the largest entry of a form. An input with small weights may be as
much larger itself, and then that error swamps its share of the output. Such a form is *graded*.
"""

import math

import torch
from torch import Tensor

from bconv.spectra.backend import full_matmul
from bconv.spectra.patches import Patches

# Float32 keeps 1e-5 while no input's weights are this many times smaller than another's,
SPREAD = 6
# and no bias is this many times the length of its filter.
LARGEST_BIAS = 1.5


def is_graded(rows: Tensor, mix: Tensor | None, patches: Patches) -> bool:
    """Takes U and V as [2, C, D], and directions [m, C, ...]. Scaling U against V has no effect."""
    rows = rows.detach().abs()
    # [2, C, C_in]. All taps of an input channel see values of one size.
    sizes = patches.weights(rows)
    sizes = sizes.mean((-2, -1)) if patches.is_conv else sizes
    typical = sizes.mean(2)
    if mix is None:
        counts = typical.where(typical > 0, math.inf).reciprocal_()[:, None]
    else:
        mix = mix.detach().to(rows).abs()
        counts = (mix.sum((2, 3)) if mix.dim() == 4 else mix) * typical.flip(0)[:, None]
    # [2, m, C_in]: how much each input adds to each form through each branch.
    sizes = full_matmul(counts, sizes)
    least = sizes.amax((0, 2), keepdim=True) / SPREAD
    if patches.biased:
        biases = patches.biases(rows)
        if (biases > LARGEST_BIAS * math.sqrt(patches.size) * typical).any():
            return True
        sizes = torch.cat([sizes, full_matmul(counts, biases[:, :, None])], 2)
    # An input that neither branch reads stays exactly out of every filter.
    return bool(((sizes < least) & sizes.any(0)).any())


def coordinate_sizes(rows: Tensor) -> Tensor:
    """[D]: the largest weight on each entry of a patch, once U and V are of one size."""
    rows = rows.detach().abs()
    roots = rows.amax(2, keepdim=True).sqrt()
    return (rows * (roots.flip(0) / roots.where(roots > 0, 1))).amax((0, 1))
