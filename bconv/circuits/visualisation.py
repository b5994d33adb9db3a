"""Shows what excites a filter: crops of real images, and an input optimised for it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bconv.circuits.ascent import ImageStatistics, optimise
from bconv.circuits.receptive_field import ReceptiveField, measure_field
from bconv.circuits.responses import Responses
from bconv.display import Displayed
from bconv.limits import check_size
from bconv.spectra import Spectrum
from bconv.spectra.arguments import Indices
from bconv.spectra.data import Data, batches
from bconv.spectra.memory import check_fits

# The pixels that pass through the model at a time.
PIXELS_PER_PASS = 1 << 18
MOST_TOP, MOST_STEPS, MOST_SIZE = 10_000, 100_000, 10_000
# An axis this short holds the colours.
MOST_COLOURS = 4


@dataclass(frozen=True, eq=False, repr=False)
class FilterImages(Displayed):
    """The images that excite each of F filters most, in the data's own units.

    `visualise_filters` makes them. The axis of 2 is the highest activations and then the lowest: an
    eigenfilter's contribution is a square, so both ends count. A crop holds NaN where it passes the
    image's edge.

    Attributes:
        labels: the filters' names.
        examples: [F, 2, k, C, h, w], crops of the data, the most extreme first.
        activations: [F, 2, k], the filters' activations on those.
        samples: [F, 2, k], the images' indices in the data.
        corners: [F, 2, k, 2], each crop's first row and column in its image.
        optimised: [F, 2, C, h, w], the inputs from gradient ascent; None after 0 steps.
        optimised_activations: [F, 2], or None.
        limits: [2, C], the data's lowest and highest values.

    Example:
        >>> model, x = nn.Sequential(bconv.BConv2D(3, 8, 5)).eval(), torch.rand(10, 3, 12, 12)
        >>> images = bconv.visualise_filters(model, "0", x, [0], steps=0)
        >>> row, column = images.corners[0, 0, 0]
        >>> crop = x[images.samples[0, 0, 0], :, row : row + 5, column : column + 5]
        >>> torch.equal(crop, images.examples[0, 0, 0])
        True
    """

    labels: Sequence[str]
    examples: Tensor
    activations: Tensor
    samples: Tensor
    corners: Tensor
    optimised: Tensor | None
    optimised_activations: Tensor | None
    limits: Tensor

    def __repr__(self) -> str:
        return f"FilterImages(examples={list(self.examples.shape)})"


def visualise_filters(
    model: nn.Module,
    name: str,
    data: Data,
    filters: Spectrum | Indices | None = None,
    *,
    top: int = 6,
    steps: int = 64,
    size: int | None = None,
) -> FilterImages:
    """Each filter's `top` examples, cropped to its receptive field, and an input optimised for it.

    Args:
        model: any module that takes a batch of images, in evaluation mode.
        name: one of its modules, as in `named_modules()`.
        data: the model's inputs, as a tensor or an iterable of batches: [N, C, H, W], [N, H, W], or
            [N, H, W, C] with up to 4 channels. If they are integers, the model must take floats
            too.
        filters: a `Spectrum` whose filters read the module's input, or channels of its output. None
            is all the channels.
        top: the examples of each sign. An image gives at most one.
        steps: of gradient ascent from the mean image. It keeps to the data's range, and to its
            colours and spatial frequencies. With 0, the model needs no gradient.
        size: the crops' side, in place of the receptive field's. Use it where a norm or attention
            lets every place see the whole image.

    Returns:
        :class:`~bconv.circuits.FilterImages`, which `plot_examples` draws.

    Example:
        >>> model, x = nn.Sequential(bconv.BConv2D(3, 8, 5)).eval(), torch.rand(10, 3, 12, 12)
        >>> filters = bconv.decompose(model[0], torch.randn(1, 8), top=4)
        >>> bconv.visualise_filters(model, "0", x, filters, steps=4).examples.shape
        torch.Size([4, 2, 6, 3, 5, 5])
    """
    responses = Responses(model, name, filters)
    check_size("top", top, MOST_TOP)
    check_size("steps", steps, MOST_STEPS, least=0)
    if size is not None:
        check_size("size", size, MOST_SIZE)
    parts = _parts(data)
    if (first := next(parts, None)) is None:
        raise ValueError("data must hold at least one image; got none")
    layout = _Layout(first)

    def respond(images: Tensor) -> Tensor:
        return responses(layout.as_input(images))

    with torch.no_grad():
        image = layout.as_images(first[:1])
        if not first.is_floating_point():
            _check_floats(respond, image, responses(first[:1]), first.dtype)
        corner = torch.zeros_like(image)
        corner[:, :, : 1 + image.shape[2] // 16, : 1 + image.shape[3] // 16] = 1
        responses.find_channel_axis(layout.as_input(image), layout.as_input(corner).bool())
        if not (count := (answer := respond(image)).shape[1]):
            raise ValueError("filters must hold at least one filter or channel; got none")
        spread = functools.partial(responses.spread, respond)
        field = measure_field(spread, image, answer.shape[2:], size, _batch(first))
        shape = (count, 2, 3 * top, image.shape[1], *field.size)
        check_fits("the crops", shape, image, "Pass fewer filters, or a lower top")
        best, statistics = None, ImageStatistics(image)
        for part in itertools.chain([first], parts):
            images = layout.as_images(part)
            found = _extremes(responses(part), images, field, top, statistics.count)
            best = _merged(best, found, top)
            statistics.add(images)
    assert best is not None
    scores, samples, corners, examples = best
    made: tuple[Tensor | None, Tensor | None] = (None, None)
    if steps:
        made = optimise(respond, field, statistics, examples[:, :, 0], steps, _batch(first))
    activations = scores * scores.new_tensor([1, -1])[:, None]
    labels = responses.labels(count)
    return FilterImages(labels, examples, activations, samples, corners, *made, statistics.limits)


class _Layout:
    """Converts between the model's inputs and float images [N, C, H, W]."""

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape[1:]
        self.dtype = x.dtype if x.is_floating_point() else torch.float32
        self.is_channels_last = x.dim() == 4 and x.shape[3] <= MOST_COLOURS < x.shape[1]

    def as_images(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape:
            shapes = f"{list(self.shape)} and {list(x.shape[1:])}"
            raise ValueError(f"data must hold images of one shape; got {shapes}")
        x = x.to(torch.promote_types(self.dtype, torch.float32))
        return x.movedim(3, 1) if self.is_channels_last else x.reshape(len(x), -1, *x.shape[-2:])

    def as_input(self, images: Tensor) -> Tensor:
        images = images.movedim(1, 3) if self.is_channels_last else images
        return images.reshape(-1, *self.shape).to(self.dtype).contiguous()


def _batch(x: Tensor) -> int:
    """The images of a pass, reckoned at three channels."""
    return max(1, 3 * PIXELS_PER_PASS // x.shape[1:].numel())


def _parts(data: Data) -> Iterator[Tensor]:
    for batch in batches("data", data):
        if batch.dim() not in (3, 4) or 0 in batch.shape[1:]:
            raise ValueError(
                "data must be images, of shape [N, C, H, W], [N, H, W, C] or [N, H, W]; "
                f"got {list(batch.shape)}. For a model of flat inputs, put an nn.Flatten before it"
            )
        if len(batch):
            yield from batch.detach().split(_batch(batch))


def _check_floats(
    respond: Callable[[Tensor], Tensor], image: Tensor, expected: Tensor, dtype: torch.dtype
) -> None:
    message = f"data is {dtype}, so the model must take the same values as floats and answer alike"
    try:
        actual = respond(image)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{message}; it raised {error!r}") from error
    if (actual - expected).norm() > 1e-2 * expected.norm():
        raise TypeError(f"{message}; its answers differ. Pass the floats that it expects")


def _extremes(
    values: Tensor, images: Tensor, field: ReceptiveField, k: int, seen: int
) -> list[Tensor]:
    """The scores, samples, corners and crops of each filter's best k images of either sign."""
    if not values.isfinite().all():
        raise ValueError("the filters' activations on data must be finite; got NaN or infinity")
    values = values.reshape(*values.shape[:2], -1)
    (highest, high_places), (lowest, low_places) = values.max(2), values.min(2)
    scores, samples = _best(torch.stack([highest.T, -lowest.T], 1), k)
    places = torch.stack([high_places.T, low_places.T], 1).gather(2, samples)
    return [scores, samples + seen, field.corners[places], field.crop(images, samples, places)]


def _merged(best: list[Tensor] | None, found: list[Tensor], k: int) -> list[Tensor]:
    if best is None:
        return found
    both = [torch.cat(pair, 2) for pair in zip(best, found, strict=True)]
    _, order = _best(both[0], k)
    return [t.take_along_dim(order.view(*order.shape, *[1] * (t.dim() - 3)), 2) for t in both]


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Stable, so that ties go to the earlier image however the data is batched."""
    values, order = scores.sort(dim=2, descending=True, stable=True)
    return values[:, :, :k], order[:, :, :k]
