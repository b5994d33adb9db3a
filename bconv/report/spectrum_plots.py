"""Signed spectra, eigenfilters, activation maps and top examples, as Matplotlib figures."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bconv.agents.device import as_float64
from bconv.circuits import FilterImages
from bconv.spectra import Spectrum

POSITIVE, NEGATIVE = "#c53030", "#2b6cb0"
COLOUR_MAP = "RdBu_r"
PANELS_PER_ROW = 4
MOST_PANELS = 256
# Shows through the gaps of a mosaic, and beyond an image's edge.
BACKGROUND = "#4a5568"
# Filters with more input channels get a mosaic that is about square.
CHANNELS_IN_A_LINE = 3


def plot_spectrum(spectrum: Spectrum, labels: Sequence[str] | None = None) -> Figure:
    """Draws the eigenvalues from highest to lowest, in one panel per direction.

    Args:
        spectrum: from `decompose`, with at most 256 directions.
        labels: a title for each direction.

    Returns:
        A Matplotlib figure.

    Example:
        >>> from bconv.report.spectrum_plots import plot_spectrum
        >>> spectrum = bconv.decompose(bconv.BConv2D(3, 8, 3), torch.randn(1, 8))
        >>> plot_spectrum(spectrum, ["cheese"]).savefig("eigenvalues.png")
    """
    names = _names(spectrum, labels, panel_per_filter=False)
    columns = min(len(spectrum), PANELS_PER_ROW)
    rows = -(-len(spectrum) // columns)
    figure = Figure(figsize=(1.2 + 2.4 * columns, 0.6 + 2 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, values, name in zip(panels, as_float64(spectrum.eigenvalues), names, strict=False):
        draw_eigenvalues(axes, values.tolist(), name)
    for axes in panels[len(spectrum) :]:
        axes.remove()
    figure.supxlabel("eigenvalues, from highest to lowest", fontsize=10)
    figure.supylabel("λ")
    return figure


def draw_eigenvalues(axes: Axes, values: Sequence[float], title: str) -> None:
    ordered = torch.tensor(values, dtype=torch.float64).sort(descending=True).values
    edges = torch.arange(len(ordered) + 1) + 0.5
    axes.stairs(ordered.clamp(min=0).tolist(), edges.tolist(), fill=True, color=POSITIVE)
    axes.stairs(ordered.clamp(max=0).tolist(), edges.tolist(), fill=True, color=NEGATIVE)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize=10)


def plot_filters(
    spectrum: Spectrum,
    labels: Sequence[str] | None = None,
    shape: Sequence[int] | None = None,
) -> Figure:
    """Draws eigenfilters: a row per direction, a column per filter, and a tile per input channel.

    Args:
        spectrum: a few filters, as in `spectrum.top(4)`; at most 256 in all.
        labels: a name for each direction.
        shape: [H, W] or [C, H, W], to unflatten the filters of a dense layer.

    Returns:
        A Matplotlib figure.

    Example:
        >>> from bconv.report.spectrum_plots import plot_filters
        >>> spectrum = bconv.decompose(bconv.FCBilinear(64, 16), torch.randn(1, 16))
        >>> figure = plot_filters(spectrum.top(2), shape=[8, 8])
    """
    names = _names(spectrum, labels, panel_per_filter=True)
    filters = as_float64(spectrum.filters)
    if shape is not None:
        size = filters[0, 0].numel()
        if len(shape) not in (2, 3) or torch.Size(shape).numel() != size:
            raise ValueError(f"shape must be [H, W] or [C, H, W] of size {size}; got {list(shape)}")
        filters = filters.flatten(2).unflatten(2, (-1, *shape[-2:]))
    elif not spectrum.patches.is_conv:
        filters = filters[:, :, None, None, :]
    return _image_grid(_mosaics(filters), spectrum, names, "filter weight")


def plot_maps(spectrum: Spectrum, maps: Tensor, labels: Sequence[str] | None = None) -> Figure:
    """Draws one input's map for each eigenfilter, in a row per direction.

    Args:
        spectrum: a few filters of a convolution; at most 256 in all.
        maps: [m, r, H, W], such as `spectrum.contributions(x)[0]`.
        labels: a name for each direction.

    Returns:
        A Matplotlib figure.

    Example:
        >>> from bconv.report.spectrum_plots import plot_maps
        >>> spectrum, x = bconv.decompose(bconv.BConv2D(3, 8, 3))[0], torch.randn(1, 3, 12, 12)
        >>> figure = plot_maps(spectrum, spectrum.contributions(x)[0])
    """
    names = _names(spectrum, labels, panel_per_filter=True)
    if maps.shape[:-2] != spectrum.eigenvalues.shape:
        m, r = spectrum.eigenvalues.shape
        raise ValueError(
            f"maps must have shape [{m}, {r}, H, W], for one input; got {list(maps.shape)}"
        )
    return _image_grid(as_float64(maps), spectrum, names, "value")


def plot_examples(images: FilterImages, labels: Sequence[str] | None = None) -> Figure:
    """Draws what excites each filter, in a row: its highest activations, then its lowest.

    Each half has the optimised input and then the examples, with their activations above them.
    Three channels are drawn as colours, and any other number as their mean.

    Args:
        images: the result of `visualise_filters`.
        labels: a name for each filter, in place of `images.labels`.

    Returns:
        A Matplotlib figure.

    Example:
        >>> from bconv.report.spectrum_plots import plot_examples
        >>> model, x = nn.Sequential(bconv.BConv2D(3, 8, 3)).eval(), torch.rand(10, 3, 12, 12)
        >>> figure = plot_examples(bconv.visualise_filters(model, "0", x, [0], top=2, steps=0))
    """
    if not isinstance(images, FilterImages):
        raise TypeError(f"images must come from visualise_filters; got {type(images).__name__}")
    names = images.labels if labels is None else labels
    if len(names) != len(images.labels):
        raise ValueError(f"labels must name all {len(images.labels)} filters; got {len(names)}")
    crops, values = as_float64(images.examples), as_float64(images.activations)
    if images.optimised is not None and images.optimised_activations is not None:
        crops = torch.cat([as_float64(images.optimised)[:, :, None], crops], 2)
        values = torch.cat([as_float64(images.optimised_activations)[:, :, None], values], 2)
    rows, _, columns = values.shape
    if rows * columns > MOST_PANELS:
        raise ValueError(
            f"images must fill at most {MOST_PANELS} panels of each sign; got {rows} filters with "
            f"{columns} each. Pass fewer filters to visualise_filters"
        )
    low, high = as_float64(images.limits)[:, :, None, None]
    pictures = _pictures((crops - low) / (high - low).where(high > low, 1))
    figure = Figure(figsize=(1.3 + 1.7 * columns, 0.4 + 1.02 * rows), layout="constrained")
    widths = [1] * columns + [0.15] + [1] * columns
    grid = figure.add_gridspec(rows, len(widths), width_ratios=widths)
    for row, side, column in itertools.product(range(rows), range(2), range(columns)):
        axes = figure.add_subplot(grid[row, side * (columns + 1) + column])
        axes.imshow(pictures[row, side, column], interpolation="nearest")
        axes.set(xticks=[], yticks=[], facecolor=BACKGROUND)
        is_optimised = images.optimised is not None and column == 0
        heading = (("highest", "lowest")[side] + "\n") * (row == column == 0)
        caption = f"{heading}{'optimised ' * is_optimised}{values[row, side, column]:+.3g}"
        axes.set_title(caption, fontsize=7, pad=2, color=(POSITIVE, NEGATIVE)[side])
        if side == column == 0:
            name = names[row].replace(", ", "\n")
            axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
    return figure


def _pictures(crops: Tensor) -> Tensor:
    """[..., C, h, w] from 0 to 1 as RGBA, transparent where they are NaN."""
    colours = crops.movedim(-3, -1)
    if colours.shape[-1] != 3:
        colours = colours.mean(-1, keepdim=True).expand(*colours.shape[:-1], 3)
    return torch.cat([colours.nan_to_num().clamp(0, 1), colours[..., :1].isfinite()], -1)


def _image_grid(images: Tensor, spectrum: Spectrum, names: Sequence[str], unit: str) -> Figure:
    rows, columns = images.shape[:2]
    figure = Figure(figsize=(1.4 + 1.5 * columns, 0.2 + 1.65 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    limit = float(images.nan_to_num(0, 0, 0).abs().max()) or 1
    values = as_float64(spectrum.eigenvalues).flatten().tolist()
    for axes, image, value in zip(panels.flat, images.flatten(0, 1), values, strict=True):
        drawn = axes.imshow(image, COLOUR_MAP, vmin=-limit, vmax=limit, interpolation="nearest")
        _style(axes, value, is_strip=len(image) == 1)
    for axes, name in zip(panels[:, 0], names, strict=True):
        axes.set_ylabel(name)
    figure.colorbar(drawn, ax=panels, label=unit, shrink=0.8, aspect=12 * rows)
    return figure


def _style(axes: Axes, eigenvalue: float, is_strip: bool) -> None:
    axes.set(xticks=[], yticks=[], facecolor=BACKGROUND, aspect="auto" if is_strip else "equal")
    colour = POSITIVE if eigenvalue >= 0 else NEGATIVE
    axes.set_title(f"λ = {eigenvalue:+.3g}", fontsize=9, color=colour)


def _mosaics(filters: Tensor) -> Tensor:
    """[m, r, C, H, W] as [m, r] images of C tiles, with NaN in the gaps between them."""
    channels = filters.shape[2]
    across = channels if channels <= CHANNELS_IN_A_LINE else int((channels - 1) ** 0.5) + 1
    tiles = F.pad(filters, (0, 1, 0, 1, 0, -channels % across), value=torch.nan)
    grid = tiles.unflatten(2, (-1, across)).transpose(3, 4)
    return grid.flatten(4, 5).flatten(2, 3)[..., :-1, :-1]


def literal(name: str) -> str:
    """A user's name for a figure, in which Matplotlib would take $...$ for a formula."""
    return name.replace("$", r"\$")


def _names(
    spectrum: Spectrum, labels: Sequence[str] | None, panel_per_filter: bool
) -> Sequence[str]:
    if not isinstance(spectrum, Spectrum):
        raise TypeError(f"spectrum must come from decompose; got {type(spectrum).__name__}")
    filters = spectrum.eigenvalues.numel()
    if not filters or (filters if panel_per_filter else len(spectrum)) > MOST_PANELS:
        raise ValueError(
            f"spectrum must fill 1 to {MOST_PANELS} panels; got {spectrum!r}. "
            "Choose a part, as in spectrum[:4].top(8)"
        )
    if labels is None:
        return spectrum.labels
    if len(labels) != len(spectrum):
        raise ValueError(f"labels must name all {len(spectrum)} directions; got {len(labels)}")
    return labels
