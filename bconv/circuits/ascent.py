"""Finds the inputs that excite filters most, by projected gradient ascent.

Left free, the ascent finds bright noise that no image holds. So it moves in the data's terms: an
input is the mean image plus Σ^½ z, for the covariance Σ of the data's colours at each spatial
frequency, and z has a bounded length. For a linear filter w, the change is a multiple of Σ w.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.circuits.receptive_field import ReceptiveField

# The length of z: a linear filter ends this many standard deviations from its mean.
RADIUS = 10
# As shares of the radius. The noise breaks the ties of a flat mean image.
FIRST_STEP, NOISE = 0.5, 0.05
MOMENTUM = 0.5
# The share of its gradient that a pixel beyond the data's range keeps.
LEAK = 0.1


class ImageStatistics:
    """The mean, range and covariance of float images [N, C, H, W], gathered a batch at a time."""

    def __init__(self, first: Tensor) -> None:
        # About the first image's colour, so that a large offset cancels nothing later.
        self._origin = first.double().mean((0, 2, 3), keepdim=True)
        self.count, self.limits = 0, first[0, :, 0, 0].expand(2, -1)
        self._sum = self._products = torch.zeros(())

    def add(self, images: Tensor) -> None:
        lowest = images.amin((0, 2, 3)).minimum(self.limits[0])
        self.limits = torch.stack([lowest, images.amax((0, 2, 3)).maximum(self.limits[1])])
        centred = images - self._origin
        coefficients = torch.fft.rfft2(centred, norm="ortho")
        self._products = self._products + torch.einsum(
            "nchw,ndhw->hwcd", coefficients, coefficients.conj()
        )
        self._sum, self.count = self._sum + centred.sum(0), self.count + len(images)

    def mean(self) -> Tensor:
        """[1, C, H, W]."""
        return (self._origin + self._sum / self.count).to(self.limits)

    def root(self) -> Tensor:
        """[H, W // 2 + 1, C, C]: Σ^½ at each frequency, about the mean colour."""
        covariance, colour = self._products / self.count, self._sum.mean((1, 2)) / self.count
        covariance[0, 0] -= torch.outer(colour, colour) * self._sum[0].numel()
        values, vectors = torch.linalg.eigh(covariance)
        root = (vectors * values.clamp_min(0).sqrt()[..., None, :]) @ vectors.mH
        return root.to(self.limits.dtype.to_complex())


@torch.inference_mode(False)
def optimise(
    respond: Callable[[Tensor], Tensor],
    field: ReceptiveField,
    statistics: ImageStatistics,
    examples: Tensor,
    steps: int,
    batch: int,
) -> tuple[Tensor, Tensor]:
    """Crops [F, 2, C, h, w] for the highest and lowest activation at a central place, and those.

    `examples`, of the same shape, are the data's best.
    """
    count, mean, root = len(examples), statistics.mean(), statistics.root()
    lowest, highest = statistics.limits.clone()[:, :, None, None]
    place = field.central
    (top, left), (height, width) = field.corners[place].tolist(), field.size
    margins = (left, mean.shape[3] - left - width, top, mean.shape[2] - top - height)
    is_free = F.pad(mean.new_ones(field.size), margins)
    generator = torch.Generator(mean.device).manual_seed(0)
    noise = NOISE * _unit(torch.empty_like(mean).normal_(generator=generator))

    def coloured(z: Tensor) -> Tensor:
        """Σ^½ z, which is its own transpose."""
        coefficients = torch.einsum("hwcd,ndhw->nchw", root, torch.fft.rfft2(z))
        return torch.fft.irfft2(coefficients, mean.shape[2:])

    crops, activations = [], []
    for part in torch.arange(2 * count, device=mean.device).split(batch):
        signs, own = 1 - 2 * (part % 2), torch.arange(len(part), device=mean.device)
        z = noise.repeat(len(part), 1, 1, 1)
        guide = (F.pad(examples.flatten(0, 1)[part], margins) - mean).nan_to_num()
        best, scores, velocity = mean, mean.new_full([len(part)], -math.inf), 0 * z
        for step in range(steps + 1):
            unbounded = mean + RADIUS * coloured(z) * is_free
            with torch.enable_grad():
                x = unbounded.clamp(lowest, highest).requires_grad_()
                score = signs * respond(x).reshape(len(part), count, -1)[own, part // 2, place]
                gradient = _gradient(score, x)
            # Behind a closed ReLU there is no gradient, so the best example shows the way.
            gradient = gradient.where(gradient.any((1, 2, 3), keepdim=True), guide)
            # A pixel beyond the range still feels a pull back, or it would stay there for good.
            pull = LEAK * (gradient.sign() != (unbounded - x.detach()).sign())
            gradient = coloured(gradient * is_free * pull.where(unbounded != x, 1))
            is_better = score.detach() > scores
            best = x.detach().where(is_better[:, None, None, None], best)
            scores = score.detach().where(is_better, scores)
            velocity = MOMENTUM * velocity + _unit(gradient)
            length = FIRST_STEP * (1 + math.cos(math.pi * step / steps)) / 2
            z = (z + length * _unit(velocity)).renorm(2, 0, 1)
        crops.append(field.crop(best, own, place.expand(len(part))))
        activations.append(signs * scores)
    return torch.cat(crops).unflatten(0, (count, 2)), torch.cat(activations).view(count, 2)


def _gradient(scores: Tensor, x: Tensor) -> Tensor:
    if scores.requires_grad:
        (gradient,) = torch.autograd.grad(scores.sum(), x, allow_unused=True)
        if gradient is not None:
            return gradient
    raise ValueError(
        "the filters have no gradient in the model's input, so no input can be optimised for "
        "them; pass steps=0 for the examples alone"
    )


def _unit(images: Tensor) -> Tensor:
    # Through the sum first, so that the squares of a deep layer's gradient do not underflow.
    rows = F.normalize(images.flatten(1), p=1, eps=torch.finfo(images.dtype).tiny)
    return F.normalize(rows).view_as(images)
