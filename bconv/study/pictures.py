"""Turns an agent's inputs, whatever their layout, into pictures that a result can store."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# As JSON holds them: RGB pixels [H, W, 3], and values [H, W].
Image = list[list[list[int]]]
Map = list[list[float]]


def channels_last(images: Tensor) -> Tensor:
    """Gives [N, H, W, C]. The channels are taken to be first, unless the last axis is shorter."""
    if images.dim() == 3:
        return images[..., None]
    return images if images.shape[3] < images.shape[1] else images.movedim(1, 3)


def as_pictures(frames: NDArray | Tensor) -> NDArray[np.uint8]:
    """Gives uint8 [N, H, W, 3]. Inputs that are no images become one row of pixels each.

    Three channels are colours, and any other number are shown by their mean. Values other than
    uint8 are stretched from the lowest to the highest.
    """
    given = torch.as_tensor(frames).detach().cpu()
    images = channels_last(given if given.dim() in (3, 4) else given.reshape(len(given), 1, -1))
    if images.shape[3] != 3:
        images = images.float().mean(3, keepdim=True)
    if given.dtype != torch.uint8:
        images = images.float()
        images = (255 * (images - images.min()) / (images.max() - images.min())).nan_to_num(0)
    return images.to(torch.uint8).expand(-1, -1, -1, 3).contiguous().numpy()
