"""Carries multipliers back through max-pools and other maxima.

With winners i on x and j on x′, and d = x − x′, the maxima's difference lies between d[j] and d[i].
So it is a convex mix of those two, and the multiplier is split between them in that proportion.
"""

from typing import Any

import torch
from torch import Tensor

from bconv.circuits.steps import Step
from bconv.ops.autograd import gradients
from bconv.ops.buffers import recycled
from bconv.ops.reference.call import empty_images, is_channels_last
from bconv.ops.reference.pool import PoolCall, Window

# So that their maps stay in the cache.
WINDOWS_AT_A_TIME = 1 << 17
# If more of the windows than this have two winners, picking them out costs more than it saves.
MANY_WINDOWS = 0.3


def torch_pool(axes: int, now: Step, before: Step, multiplier: Tensor) -> Tensor:
    x, baseline = (step.leaves[0].tensor.flatten(-axes) for step in (now, before))
    i, j = (step.outputs[1].tensor.flatten(-axes) for step in (now, before))
    return _split(x, baseline, i, j, multiplier.flatten(-axes)).view(now.leaves[0].shape)


def kernel_pool(now: Step, before: Step, multiplier: Tensor) -> Tensor:
    call = PoolCall(*now.arguments()[0][:-1])
    winners = [step.outputs[1].tensor for step in (now, before)]
    first, second = (each[:: max(1, len(each) // 8)] for each in winners)
    is_many = (first != second).count_nonzero() > MANY_WINDOWS * first.numel()
    return (_split_all if is_many else _split_some)(call, now, before, multiplier)


def _split_all(call: PoolCall, now: Step, before: Step, multiplier: Tensor) -> Tensor:
    """As `_split`, but the pooled maps hold two of the four values that it would gather."""
    found = recycled(empty_images(call.x, call.x.shape, is_channels_last(call.x)))
    runs = [(step.leaves[0], *step.outputs) for step in (now, before)]
    maps = [found, multiplier, *(value.tensor for run in runs for value in run)]
    windows, width = _Windows(call.window(), multiplier), call.x.shape[3]
    corners = (windows.top * width + windows.left).int()

    def pixels(winners: Tensor) -> Tensor:
        row, column = windows.within(winners)
        return (corners + column).add_(row, alpha=width).long().flatten(1, 2)

    for chunk in zip(*(t.permute(0, 2, 3, 1).split(windows.samples) for t in maps), strict=True):
        target, given, x, top, _, baseline, other_top, _ = (t.flatten(1, 2) for t in chunk)
        i, j = pixels(chunk[4]), pixels(chunk[7])
        moved = _second_part(top - x.gather(1, j), other_top - baseline.gather(1, i)).mul_(given)
        target.zero_().scatter_add_(1, j, moved).scatter_add_(1, i, given - moved)
    return found


def _split_some(call: PoolCall, now: Step, before: Step, multiplier: Tensor) -> Tensor:
    """The kernel gives everything to x's winners. Where the baseline's differ, they get a part."""
    winners = [step.outputs[1].tensor for step in (now, before)]
    found: Any = gradients(call, multiplier, winners[0], [True])[0]
    maps = [_like(found, step.leaves[0].tensor) for step in (now, before)]
    windows = _Windows(call.window(), multiplier)
    step, steps = windows.samples, found.stride()
    sample, channel = (torch.arange(size, device=found.device) for size in found[:step].shape[:2])
    corners = windows.top * steps[2] + windows.left * steps[3] + channel * steps[1]
    corners = corners + sample[:, None, None, None] * steps[0]

    def addresses(winners: Tensor, chosen: Tensor) -> Tensor:
        row, column = (each.take(chosen) for each in windows.within(winners))
        return corners.take(chosen).add_(row, alpha=steps[2]).add_(column, alpha=steps[3])

    for start in range(0, len(found), step):
        rows = slice(start, start + step)
        first, second, given = (t[rows].permute(0, 2, 3, 1) for t in (*winners, multiplier))
        chosen = (first != second).flatten().nonzero()[:, 0]
        i, j = addresses(first, chosen), addresses(second, chosen)
        target, x, baseline = (t[rows].as_strided([t[rows].numel()], [1]) for t in (found, *maps))
        moved = _second_part(x.take(i) - x.take(j), baseline.take(j) - baseline.take(i))
        moved *= given.flatten().take(chosen)
        target.index_add_(0, j, moved).index_add_(0, i, moved.neg_())
    return found


class _Windows:
    """Where a pooled map's windows begin, as [H, W, C]."""

    def __init__(self, window: Window, pooled: Tensor) -> None:
        _, channels, height, width = pooled.shape
        row, column = (torch.arange(size, device=pooled.device) for size in (height, width))
        self.top, self.left = (
            (each * window.stride - window.padding).expand(height, width, channels).contiguous()
            for each in (row[:, None, None], column[:, None])
        )
        self._bytes = self.top.byte(), self.left.byte()
        self.samples = max(1, WINDOWS_AT_A_TIME // max(1, self.top.numel()))

    def within(self, winners: Tensor) -> tuple[Tensor, Tensor]:
        """The winners' rows and columns in their windows. As `Window.locate`, but in bytes."""
        top, left = self._bytes
        return (winners >> 4).sub_(top).bitwise_and_(15), (winners - left).bitwise_and_(15)


def _like(dense: Tensor, x: Tensor) -> Tensor:
    return x if x.stride() == dense.stride() else torch.empty_like(dense).copy_(x)


def reduction(now: Step, before: Step, multiplier: Tensor) -> Tensor:
    (x, *options), baseline = now.arguments()[0], before.leaves[0].tensor
    axes = options[0] if options else []
    axes = [axes] if isinstance(axes, int) else axes or list(range(x.dim()))
    last = list(range(-len(axes), 0))
    shape = x.movedim(axes, last).shape
    x, baseline = (each.movedim(axes, last).flatten(last[0]) for each in (x, baseline))
    winner = torch.argmin if now.name.endswith("min") else torch.argmax
    i, j = (winner(each, -1, keepdim=True) for each in (x, baseline))
    return _split(x, baseline, i, j, multiplier.reshape(i.shape)).view(shape).movedim(last, axes)


def _split(x: Tensor, baseline: Tensor, i: Tensor, j: Tensor, multiplier: Tensor) -> Tensor:
    """Along the last axis, in which i and j are indices."""
    lead, lag = x.gather(-1, i) - x.gather(-1, j), baseline.gather(-1, j) - baseline.gather(-1, i)
    moved, found = multiplier * _second_part(lead, lag), multiplier.new_zeros(x.shape)
    return found.scatter_add_(-1, i, multiplier - moved).scatter_add_(-1, j, moved)


def _second_part(lead: Tensor, lag: Tensor) -> Tensor:
    """j's weight in the mix, if i leads by `lead` on x and lags by `lag` on the baseline."""
    return (lag / (lead + lag)).nan_to_num_(0.5)
