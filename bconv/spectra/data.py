"""Computes statistics over a user's data, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from bconv.spectra.patches import Patches, check_finite

Data = Tensor | Iterable[Tensor]

# The values that are computed at a time.
CHUNK_VALUES = 1 << 23


@torch.no_grad()
def moments(
    function: Callable[[Tensor], Tensor], name: str, data: Data, patches: Patches, channels: int
) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each of `function`'s channels, over samples and places.

    The function maps inputs [n, C_in, H, W] or [n, in] to [n, channels, ...]. Both are float64.
    """
    count, mean, squares = 0, torch.zeros(()), torch.zeros(())
    for part in _chunks(name, data, patches, channels):
        values = function(part).to(torch.float64, copy=True)
        axes, more = [0, *range(2, values.dim())], len(values) * values.shape[2:].numel()
        own_mean = values.mean(axes, keepdim=True)
        change, share = own_mean.flatten() - mean, more / (count + more)
        own_squares = values.sub_(own_mean).square_().sum(axes)
        squares = squares + own_squares + change.square() * count * share
        mean, count = mean + change * share, count + more
    if not count:
        raise ValueError(f"{name} must hold at least one input; got none")
    return mean, squares / count


def _chunks(name: str, data: Data, patches: Patches, channels: int) -> Iterator[Tensor]:
    for batch in batches(name, data):
        patches.check_shape(name, batch)
        batch = batch.reshape(-1, *batch.shape[patches.channel_axis :])
        if len(batch):
            yield from batch.split(
                max(1, CHUNK_VALUES // max(1, channels * batch.shape[2:].numel()))
            )


def batches(name: str, data: Data) -> Iterator[Tensor]:
    is_batched = isinstance(data, Iterable) and not isinstance(data, Tensor | np.ndarray)
    for batch in data if is_batched else [data]:
        if not isinstance(batch, Tensor):
            raise TypeError(
                f"{name} must be a tensor of inputs or an iterable of such batches, without "
                f"labels; got {type(batch).__name__}"
            )
        if batch.is_floating_point():
            check_finite(name, batch)
        yield batch
