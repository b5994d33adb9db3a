"""Writes the report's paragraphs, tables and figures as HTML for a notebook's cell."""

import io
from collections.abc import Iterable
from html import escape

import numpy as np
from PIL import Image
from tabulate import tabulate

from bconv.report.page import Picture, Table, png_url

Block = str | Table | Picture


def blocks_html(blocks: Iterable[Block]) -> str:
    body = "\n".join(map(_block_html, blocks))
    # Without these classes, Jupyter would typeset $...$ in a user's names as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def image_url(pixels: np.ndarray) -> str:
    """A data URL of uint8 pixels, [H, W, 3]."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format="png")
    return png_url(buffer.getvalue())


def _block_html(block: Block) -> str:
    if isinstance(block, str):
        return f'<p style="max-width: 48rem">{escape(block)}</p>'
    if isinstance(block, Table):
        body = tabulate(block.rows, block.headers, "html", disable_numparse=True)
    else:
        body = (
            f'<img src="{block.data_url()}" width="{block.width()}" '
            f'alt="{escape(block.caption)}" style="max-width: 100%; height: auto">'
        )
    return _block_html(block.caption) + body
