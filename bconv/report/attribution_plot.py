"""The figure that explains one prediction: by pixel, by product and by eigenfilter."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from bconv.agents.device import as_float64
from bconv.circuits import Attribution
from bconv.limits import check_size
from bconv.report.spectrum_plots import COLOUR_MAP, NEGATIVE, POSITIVE, literal
from bconv.spectra import Spectrum
from bconv.study.pictures import channels_last

COLUMNS = 6
MOST_BARS = 12


class _Filter(NamedTuple):
    share: float
    product: str
    direction: int
    number: int


def plot_attribution(
    attribution: Attribution, spectra: Mapping[str, Spectrum] | None = None, sample: int = 0
) -> Figure:
    """Draws the explanation of one prediction.

    It shows the pixels' shares, each product's share, and where the largest products act. Red
    raises the metric, and blue lowers it. Each map has its own scale, and its sum in its title.

    Args:
        attribution: from `attribute`, on images [N, C, H, W], [N, H, W, C] or [N, H, W].
        spectra: maps products' names to their spectra, and adds the eigenfilters with the largest
            shares, with the pixels behind each.
        sample: which of the N samples to explain.

    Returns:
        A Matplotlib figure.

    Example:
        >>> from bconv.report.attribution_plot import plot_attribution
        >>> model, x = nn.Sequential(bconv.BConv2D(3, 1, 3)).eval(), torch.rand(1, 3, 12, 12)
        >>> found = bconv.attribute(model, x, 0.0, lambda y: y.sum((1, 2, 3)))
        >>> figure = plot_attribution(found, {"0": bconv.decompose(model[0])})
    """
    if not isinstance(attribution, Attribution):
        raise TypeError(f"attribution must come from attribute; got {type(attribution).__name__}")
    if not isinstance(spectra, Mapping | None):
        raise TypeError(
            f"spectra must be a dict from products' names to spectra; got {type(spectra).__name__}"
        )
    check_size("sample", sample, len(attribution.total) - 1, least=0)
    if attribution.input.dim() not in (3, 4):
        raise ValueError(
            "the model's input must be images, [N, C, H, W], [N, H, W, C] or [N, H, W]; "
            f"got {list(attribution.input.shape)}"
        )
    products = {name: shares[sample].clone() for name, shares in attribution.products.items()}
    maps = {name: shares.sum(0) for name, shares in products.items() if shares.dim() == 3}
    filters = _largest_filters(attribution, spectra or {}, sample)

    heights = [2.8] + [2.8] * bool(maps) + [3.5] * bool(filters)
    figure = Figure(figsize=(2.1 * COLUMNS, 0.4 + sum(heights)), layout="constrained")
    rows = iter(figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False).flat)
    total, unexplained = float(attribution.total[sample]), float(attribution.unexplained[sample])
    figure.suptitle(
        f"The metric differs from the baseline's by {total:+.3g}, "
        f"of which {unexplained:+.2g} is unexplained"
    )
    *pictures, bars = next(rows).subplots(1, 4, width_ratios=[1, 1, 1, 1.7])
    image = _draw_input(pictures, attribution, sample)
    if products:
        _draw_bars(bars, _largest(products, MOST_BARS), total)
    else:
        bars.remove()
    if maps:
        maps = _largest(maps, COLUMNS)
        panels = _panels(next(rows), "Where the products act", len(maps))
        for axes, (name, shares) in zip(panels, maps.items(), strict=True):
            _draw_shares(axes, shares, _label(name))
    if spectra and filters:
        title = "The eigenfilters with the largest shares, and the pixels behind each"
        for axes, each in zip(_panels(next(rows), title, len(filters)), filters, strict=True):
            spectrum, place = spectra[each.product], (each.direction, each.number)
            alone = torch.zeros_like(spectrum.eigenvalues, dtype=torch.bool)
            alone[place], value = True, float(spectrum.eigenvalues.detach()[place])
            pixels = attribution.input_through(each.product, spectrum, alone)[sample]
            name = f"{spectrum.labels[each.direction]}, filter {each.number}"
            label = f"{_label(each.product)}\n{name}\nλ = {value:+.2g}"
            _draw_shares(axes, _channels_last(pixels).sum(2), label, image)
    return figure


def _largest_filters(
    attribution: Attribution, spectra: Mapping[str, Spectrum], sample: int
) -> list[_Filter]:
    found = []
    for name, spectrum in spectra.items():
        shares = attribution.filters(name, spectrum)[sample]
        for index in shares.flatten().abs().argsort(descending=True)[:COLUMNS].tolist():
            place = divmod(index, shares.shape[1])
            found.append(_Filter(float(shares[place]), name, *place))
    return sorted(found, key=lambda each: -abs(each.share))[:COLUMNS]


def _largest(shares: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """By the size of their sums, but in their own order."""
    chosen = sorted(shares, key=lambda name: -abs(float(shares[name].sum())))[:count]
    return {name: each for name, each in shares.items() if name in chosen}


def _draw_input(panels: list[Axes], attribution: Attribution, sample: int) -> Tensor:
    """Returns the input, as it is drawn."""
    pair = torch.stack([_channels_last(x[sample]) for x in (attribution.x, attribution.baseline)])
    pair = pair if pair.shape[3] == 3 else pair.mean(3, keepdim=True).expand(-1, -1, -1, 3)
    pair = ((pair - pair.min()) / (pair.max() - pair.min())).nan_to_num(0)
    for axes, image, title in zip(panels, pair, ("input", "baseline"), strict=False):
        axes.imshow(image, interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=9)
    _draw_shares(panels[2], _channels_last(attribution.input[sample]).sum(2), "pixels", pair[0])
    return pair[0]


def _draw_bars(axes: Axes, products: dict[str, Tensor], total: float) -> None:
    shares = [float(each.sum()) for each in products.values()]
    colours = [POSITIVE if share >= 0 else NEGATIVE for share in shares]
    axes.barh([*map(_label, products)], shares, color=colours)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.axvline(total, color="black", linewidth=0.8, linestyle="--")
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("the share that crosses each product (dashed: the total)", fontsize=9)


def _draw_shares(axes: Axes, shares: Tensor, title: str, image: Tensor | None = None) -> None:
    shares = as_float64(shares)
    limit = float(shares.nan_to_num(0, 0, 0).abs().max()) or 1
    axes.imshow(shares, COLOUR_MAP, vmin=-limit, vmax=limit, interpolation="nearest")
    if image is not None:
        axes.imshow(image.mean(2), "gray", alpha=0.2, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.set_title(f"{title}\n{float(shares.sum()):+.3g}", fontsize=9)


def _panels(row: SubFigure, title: str, count: int) -> list[Axes]:
    row.suptitle(title, fontsize=10, x=0.01, ha="left", fontweight="bold")
    panels = list(row.subplots(1, COLUMNS))
    for axes in panels[count:]:
        axes.set_axis_off()
    return panels[:count]


def _channels_last(image: Tensor) -> Tensor:
    return channels_last(as_float64(image[None]))[0]


def _label(name: str) -> str:
    name = name or "the model"
    return literal(name if len(name) <= 26 else f"…{name[-25:]}")
