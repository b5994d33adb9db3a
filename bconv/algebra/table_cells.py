"""Finds the cells of a table in text, among titles, comments and notes."""

import csv
import re
from collections import Counter

from bconv.algebra.tasks import LARGEST_TABLE

# A number, however it was spelled, or else the cell's text.
Cell = float | str
# By line number.
Rows = dict[int, list[Cell]]

_MOST_LINES = 4 * LARGEST_TABLE
# The comma comes after those beside which it is a decimal mark.
_SEPARATORS = ";\t|, "
# A comment, Excel's note of its separator, or a rule such as |---|---|.
_IGNORED = re.compile(r'(^|\s)#.*|^"?sep=.*|^[-=+|:\s]*$')
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")


def find_rows(text: str) -> Rows:
    """The table's rows, with any labels, without the notes above and below it."""
    stripped = (_IGNORED.sub("", line).strip() for line in text.splitlines())
    lines = {number: line for number, line in enumerate(stripped, 1) if line.strip('";,|\t ')}
    if len(lines) > _MOST_LINES:
        raise ValueError(f"a table needs 2 to {LARGEST_TABLE} rows; got {len(lines)} lines")
    splits = ({n: _split(line, each) for n, line in lines.items()} for each in _SEPARATORS)
    texts = max(splits, key=lambda split: _largest_square(split)[0])
    width = _largest_square(texts)[1]
    rows = {number: [*map(_cell, cells)] for number, cells in texts.items()}
    # An element's name is in several rows, and the words of a note are not.
    uses = Counter(c for row in rows.values() if 0 <= width - len(row) <= 1 for c in set(row))

    def is_row(row: list[Cell]) -> bool:
        known = sum(isinstance(cell, float) or uses[cell] > 1 for cell in row)
        return 2 * known >= width if len(row) == width else len(row) > 1 and 2 * known > len(row)

    inside = [number for number, row in rows.items() if is_row(row)]
    rows = {
        number: row for number, row in rows.items() if inside and inside[0] <= number <= inside[-1]
    }
    while rows and all(row[:1] == [""] for row in rows.values()):
        rows = {number: row[1:] for number, row in rows.items()}
    return rows


def _split(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    while cells and not cells[-1].strip():
        cells.pop()
    # A bar may set the labels apart.
    return [cell for cell in cells if cell != "|"]


def _largest_square(rows: dict[int, list[str]]) -> tuple[int, int]:
    """The side of the largest square that rows of one width fill, and that width."""
    counts = Counter(map(len, rows.values()))
    return max(((min(count, width), width) for width, count in counts.items()), default=(0, 0))


def _cell(text: str) -> Cell:
    text = text.strip()
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text
