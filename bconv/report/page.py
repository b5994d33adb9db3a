"""A self-contained HTML page of paragraphs, verdicts, tables and figures. All text is escaped."""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bconv.storage import FilePath, write_atomically

BLUE, ORANGE, GREEN, RED, GREY = "#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#718096"


@dataclass(frozen=True)
class Verdict:
    claim: str
    holds: bool | None  # None if the results cannot say, as when an interval spans the threshold
    evidence: str
    measured: str = ""  # the deciding figure, in a few words

    @property
    def word(self) -> str:
        return {True: "Holds", False: "Does not hold", None: "Inconclusive"}[self.holds]


@dataclass(frozen=True)
class VerdictTable:
    """One line for each verdict."""

    caption: str
    verdicts: Sequence[Verdict]


@dataclass(frozen=True)
class Table:
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Picture:
    caption: str
    figure: Figure

    def width(self) -> int:
        return round(96 * self.figure.get_figwidth())

    def data_url(self) -> str:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=130, facecolor="white")
        return png_url(buffer.getvalue())


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Verdict | VerdictTable | Table | Picture]


def write_page(path: FilePath, title: str, sections: Sequence[Section]) -> None:
    """Writes the page. Its figures and tables are numbered in their order."""
    loader = jinja2.PackageLoader("bconv.report", "")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters["unbroken"] = _with_unbroken_intervals
    page = templates.get_template("page.html").render(title=title, sections=sections)
    write_atomically(path, page.encode())


def _with_unbroken_intervals(cell: str) -> str:
    return re.sub(r"(\[\S+) ", "\\1\N{NO-BREAK SPACE}", cell)


def panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """A page-wide figure, and its axes row by row."""
    figure = Figure(figsize=(10, height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **sharing)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat)


def verdict_lines(verdicts: Sequence[Verdict]) -> str:
    return "\n".join(
        f"{verdict.word + ':':<15}{line}" if number == 0 else f"{'':<17}{line}"
        for verdict in verdicts
        for number, line in enumerate(filter(None, (verdict.claim, verdict.measured)))
    )
