"""Measures, on the model itself, which pixels each place of a layer can see.

A row of NaN in the image reaches every value that reads it. A gradient would miss the pixels that
lose a max-pool or lie behind a closed ReLU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class ReceptiveField(NamedTuple):
    """The window of the image that each place of a layer sees."""

    size: tuple[int, int]
    corners: Tensor  # [places, 2]: each window's first row and column, which may be negative
    central: Tensor  # the place whose window is nearest the image's middle

    def crop(self, images: Tensor, samples: Tensor, places: Tensor) -> Tensor:
        """[..., C, h, w] of float images [N, C, H, W], with NaN beyond their edges."""
        corners = self.corners[places][..., None, None, :]
        down, across = (torch.arange(side, device=corners.device) for side in self.size)
        rows, columns = corners[..., 0] + down[:, None], corners[..., 1] + across
        inner = rows.clamp(0, images.shape[2] - 1), columns.clamp(0, images.shape[3] - 1)
        crops = images[samples[..., None, None], :, inner[0], inner[1]]
        is_outside = (inner[0] != rows) | (inner[1] != columns)
        return crops.masked_fill_(is_outside[..., None], torch.nan).movedim(-1, -3)


@torch.no_grad()
def measure_field(
    spread: Callable[[Tensor, Tensor], Tensor],
    image: Tensor,
    places: torch.Size,
    size: int | None,
    batch: int,
) -> ReceptiveField:
    """`spread` maps `image` [1, C, H, W] and N masks of NaN to their reach, [N, F, *places]."""
    sides, corners, distances = [], [], []
    for axis, length in enumerate(image.shape[2:]):
        lines, hits = torch.arange(length, device=image.device), []
        for part in lines.split(batch):
            nan_mask = (part[:, None, None] == lines).unsqueeze(3 - axis)
            hits.append(spread(image, nan_mask).any(1).reshape(len(part), -1))
        table = torch.cat(hits)
        if size is not None and len(places) != 2 and table.all(0).any():
            raise ValueError(
                "size needs a layer whose places have positions: a map, or tokens that each see a "
                "part of the image. This one's see all of it, so leave size out"
            )
        side, starts = _window(table, _middles(places, axis, length).to(lines), size)
        # A class token may see no pixel at all.
        distances.append((2 * starts + side - length).abs().where(table.any(0), 4 * length))
        sides.append(side)
        corners.append(starts)
    central = _most_central(distances[0] + distances[1], places)
    return ReceptiveField((sides[0], sides[1]), torch.stack(corners, 1), central)


def _most_central(distances: Tensor, places: torch.Size) -> Tensor:
    """Of the places at the least distance, as when all see the whole image, the map's middle."""
    candidates = (distances == distances.min()).nonzero()[:, 0]
    if len(places) != 2:
        return candidates[0]
    rows, columns = torch.unravel_index(candidates, places)
    offsets = (2 * rows + 1 - places[0]).abs() + (2 * columns + 1 - places[1]).abs()
    return candidates[offsets.argmin()]


def _middles(places: torch.Size, axis: int, length: int) -> Tensor:
    """Each place's pixel, if a map covers the image evenly. Other places get the image's middle."""
    if len(places) != 2:
        return torch.full([math.prod(places)], length // 2)
    middles = (torch.arange(places[axis]) + 0.5) * length / places[axis]
    return middles.long().unsqueeze(1 - axis).expand(places).flatten()


def _window(hits: Tensor, middles: Tensor, size: int | None) -> tuple[int, Tensor]:
    """Along one axis, from whether each line reaches each place, [lines, places]."""
    length = len(hits)
    first, end = hits.byte().argmax(0), length - hits.flip(0).byte().argmax(0)
    is_inner = (first > 0) & (end < length)
    is_local = end - first < length
    if is_inner.any():
        side = int((end - first)[is_inner].max())
    elif size is None:
        return length, torch.zeros_like(first)
    else:
        return size, (middles - size // 2).clamp(min(0, length - size), max(0, length - size))
    # A window is placed by its end that is further from an edge. One that wraps around has none.
    starts = torch.where(first + end < length, end - side, first)
    starts = starts.where(is_local, middles - side // 2)
    return (side, starts) if size is None else (size, starts + (side - size) // 2)
