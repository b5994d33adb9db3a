"""Keeps max-pools' near ties, and a ReLU's kink, out of a check of gradients.

Rounding picks the winner of a near tie, and with it moves a whole term of the gradient. That is
rare in float32, so one right result may have a thousand times the error of another. The float64 run
therefore finds the windows with a clear winner, and in every run only those pass a gradient.
"""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.benchmark.accuracy import largest_limit
from bconv.benchmark.plain import PlainBilinear
from bconv.nn import BConv2D, MaxPool, Stem

# The lead that a clear winner needs, as a share of the map's RMS. More would leave too few.
_WIDEST_MARGIN = 1 / 32


def _margin(epsilon: float) -> float:
    return min(largest_limit(epsilon), _WIDEST_MARGIN)


@torch.no_grad()
def clear_of_the_kink(layer: BConv2D, x: Tensor, epsilon: float) -> Tensor:
    """The outputs of a ReLU-gated layer whose gate rounding can neither open nor shut."""
    wide = torch.promote_types(x.dtype, torch.float32)
    u = PlainBilinear(copy.deepcopy(layer).to(wide), stacked=False).branches[0](x.to(wide))
    return u.abs() > _margin(epsilon) * u.square().mean().sqrt()


class ClearWinnersPool(nn.Module):
    """The reference's max-pool. `clear` collects the windows whose winner rounding cannot move."""

    def __init__(self, pool: nn.MaxPool2d, epsilon: float) -> None:
        super().__init__()
        self.pool, self.margin = pool, _margin(epsilon)
        self.clear: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        y = self.pool(x)
        lead = y.detach() - self._runner_up(x.detach())
        self.clear.append(lead > self.margin * y.detach().square().mean((1, 2, 3), True).sqrt())
        return torch.where(self.clear[-1], y, y.detach())

    def _runner_up(self, x: Tensor) -> Tensor:
        size, stride, padding = self.pool.kernel_size, self.pool.stride, self.pool.padding
        assert isinstance(size, int) and isinstance(stride, int) and isinstance(padding, int)
        padded = F.pad(x, [padding] * 4, value=-torch.inf)
        windows = padded.unfold(2, size, stride).unfold(3, size, stride)
        first = second = x.new_tensor(-torch.inf)
        for row in windows.unbind(4):
            for tap in row.unbind(4):
                first, second = first.maximum(tap), second.maximum(first.minimum(tap))
        return second


class GradientMask(nn.Module):
    clear: Tensor

    def __init__(self, clear: Tensor) -> None:
        super().__init__()
        self.register_buffer("clear", clear)

    def forward(self, y: Tensor) -> Tensor:
        return torch.where(self.clear, y, y.detach())


def watch_pools(plain: nn.Module, epsilon: float) -> list[ClearWinnersPool]:
    """Replaces the pools inside a plain model. A lone pool's input is exact, so it stays."""
    pools = []
    for name, module in list(plain.named_modules())[1:]:
        if isinstance(module, nn.MaxPool2d):
            pools.append(ClearWinnersPool(module, epsilon))
            plain.set_submodule(name, pools[-1])
    return pools


def masked(model: nn.Module, masks: Sequence[Tensor]) -> nn.Module:
    """A copy of a bconv model with a `GradientMask` after each pool, the stem's included."""
    holder = nn.Sequential(copy.deepcopy(model))
    pools = [item for item in holder.named_modules() if isinstance(item[1], (MaxPool, Stem))]
    for (name, pool), clear in zip(pools, masks, strict=True):
        holder.set_submodule(name, nn.Sequential(pool, GradientMask(clear)))
    return holder[0]
