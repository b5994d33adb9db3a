"""What each kind of result shows in a notebook. A view reads the result, and runs no model."""

from functools import singledispatch
from html import escape

import numpy as np
from matplotlib.figure import Figure

from bconv.circuits import Attribution, FilterImages
from bconv.envs.maze import Maze
from bconv.evaluate import Evaluation
from bconv.notebook.markup import Block, blocks_html, image_url
from bconv.records import Record
from bconv.report.attribution_plot import plot_attribution
from bconv.report.evaluation_table import evaluation_table
from bconv.report.page import Picture, Table
from bconv.report.spectrum_plots import MOST_PANELS, plot_examples, plot_filters, plot_spectrum
from bconv.spectra import Spectrum

MOST_DIRECTIONS, MOST_FILTERS, MOST_PRODUCTS = 4, 6, 24
# A mosaic of more weights than this is no picture.
MOST_WEIGHTS = 10_000
CELL_PIXELS = 16
WALL, FLOOR, MOUSE, CHEESE = (74, 85, 104), (237, 242, 247), (43, 108, 176), (236, 178, 20)


@singledispatch
def to_html(result: object) -> str | None:
    """A result's view, or None to leave it to its `repr`."""
    return None


@to_html.register
def _record(record: Record) -> str | None:
    # The study takes a second to import, which a spectrum need not wait for.
    from bconv.notebook.study_views import blocks_of

    blocks = blocks_of(record)
    return blocks_html(blocks) if blocks else None


@to_html.register
def _spectrum(spectrum: Spectrum) -> str | None:
    count, rank = spectrum.eigenvalues.shape
    if not count * rank:
        return None
    kind = "channel" if spectrum.directions is None else "direction"
    shown, labels = spectrum[:MOST_DIRECTIONS], spectrum.labels[:MOST_DIRECTIONS]
    part = f"the first {len(shown)} of {count} {kind}s" if len(shown) < count else f"each {kind}"
    blocks: list[Block] = [
        Picture(f"{spectrum!r}: the eigenvalues of {part}.", plot_spectrum(shown, labels))
    ]
    if spectrum.patches.is_conv and spectrum.filters[0, 0].numel() <= MOST_WEIGHTS:
        first = f"The first {MOST_FILTERS} of {rank}" if rank > MOST_FILTERS else "The"
        caption = f"{first} filters, with a tile for each input channel."
        blocks.append(Picture(caption, plot_filters(shown.top(MOST_FILTERS), labels)))
    return blocks_html(blocks)


@to_html.register
def _attribution(attribution: Attribution) -> str:
    if attribution.input.dim() in (3, 4):
        return _figure(f"{attribution!r}: the first sample.", plot_attribution(attribution))
    count = len(attribution.total)
    shares = {name: float(each.sum()) / count for name, each in attribution.products.items()}
    largest = sorted(shares, key=lambda name: -abs(shares[name]))[:MOST_PRODUCTS]
    rows = [["total", f"{attribution.total.mean():+.3g}"]]
    rows += [[name or "the model", f"{shares[name]:+.3g}"] for name in largest]
    caption = f"{attribution!r}: the largest shares that cross a product."
    return blocks_html([Table(caption, ["", "mean share"], rows)])


@to_html.register
def _filter_images(images: FilterImages) -> str | None:
    filters, _, examples = images.activations.shape
    if filters * (examples + 1) > MOST_PANELS:
        return None
    return _figure(repr(images), plot_examples(images))


@to_html.register
def _maze(maze: Maze) -> str:
    """A plan rather than the agent's frame, so that it needs no engine."""
    cells = np.where(maze.walls[..., None], WALL, FLOOR).astype(np.uint8)
    pixels = cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
    rows, columns = (np.indices(pixels.shape[:2]) + 0.5) / CELL_PIXELS - 0.5
    pixels[np.hypot(rows - maze.mouse[0], columns - maze.mouse[1]) < 0.42] = MOUSE
    if maze.cheese:
        down, right = rows - maze.cheese[0], columns - maze.cheese[1]
        pixels[(down < 0.4) & (2 * np.abs(right) < down + 0.5)] = CHEESE
    name = escape(repr(maze))
    return f'{blocks_html([repr(maze)])}<img src="{image_url(pixels)}" alt="{name}">'


@to_html.register
def _evaluation(evaluation: Evaluation) -> str:
    return f"<pre>{escape(evaluation_table(evaluation))}</pre>"


def _figure(caption: str, figure: Figure) -> str:
    return blocks_html([Picture(caption, figure)])
