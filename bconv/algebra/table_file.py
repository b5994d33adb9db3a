"""Reads a user's operation table from a text file."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from bconv.algebra.table_cells import Cell, Rows, find_rows
from bconv.algebra.tasks import LARGEST_TABLE, Task
from bconv.storage import FilePath

_MOST_BYTES = 16 << 20


def load_table(path: FilePath) -> Task:
    """Reads a task from a CSV or text file, in which row a, column b holds a∘b.

    With n rows, the elements are 0 to n − 1, or else the labels of the rows and columns. A title,
    `#` comments and labels may be there or not. An unclear file raises a ValueError.

    Args:
        path: the file, with up to 256 rows.

    Returns:
        A :class:`Task`, named after the file.

    Example:
        >>> from bconv.algebra import load_table
        >>> np.savetxt("max.txt", np.maximum.outer(range(3), range(3)), header="max(a, b)")
        >>> load_table("max.txt").table.tolist()
        [[0, 1, 2], [1, 1, 2], [2, 2, 2]]
    """
    with Path(path).open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        if len(data) > _MOST_BYTES:
            raise ValueError(f"the file is too large for a table of {LARGEST_TABLE} rows")
        table = _table(find_rows(data.decode(json.detect_encoding(data), errors="replace")))
        # Not the bare stem, which could pass for a built-in task.
        return Task(f"table {Path(path).stem}", torch.tensor(table))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _table(rows: Rows) -> list[list[int]]:
    down, across, body = _without_labels(rows)
    try:
        return _codes(down, across, body)
    except ValueError as error:
        sides = (("row", across), ("column", down))
        read = " and ".join(side for side, labels in sides if labels)
        raise ValueError(f"{error}. The first {read} served as labels" if read else error) from None


def _codes(down: list[Cell], across: list[Cell], body: Rows) -> list[list[int]]:
    size = len(body)
    if not 2 <= size <= LARGEST_TABLE:
        raise ValueError(f"a table needs 2 to {LARGEST_TABLE} rows; got {size}")
    names = [f"row {row}" + f" (line {line})" * (row != line) for row, line in enumerate(body, 1)]
    cells = list(body.values())
    for name, row in zip(names, cells, strict=True):
        if len(row) != size:
            raise ValueError(
                f"{name} has {len(row)} values, but the table has {size} rows; it must be square"
            )
    elements = _elements(across or down, {cell for row in cells for cell in row}, size)
    codes = {element: code for code, element in enumerate(elements)}
    for name, row in zip(names, cells, strict=True):
        for column, cell in enumerate(row, 1):
            if cell not in codes:
                raise ValueError(
                    f"{name} holds {_shown(cell)} in column {column}, but a table of {size} rows "
                    f"takes whole numbers from 0 to {size - 1}, or its labels"
                )
    if down != across and set(down) == set(across) != set(elements):
        raise ValueError("the rows' and the columns' labels are in different orders; use one order")
    first, second = (_order(labels, elements) for labels in (down or across, across or down))
    return [[codes[cells[a][b]] for b in second] for a in first]


def _without_labels(rows: Rows) -> tuple[list[Cell], list[Cell], Rows]:
    """The labels of the rows, those of the columns, and the rest. Absent labels are empty."""
    if len(rows) < 2:
        return [], [], rows
    (line, top), *others = rows.items()
    rest, size = dict(others), len(others)
    width = len(others[0][1])
    if len(top) == width == size and _are_labels(top, alone=True):
        return [], top, rest
    firsts = [row[0] for row in rows.values() if row]
    trimmed = {number: row[1:] for number, row in rest.items()}
    if len(top) == width == size + 2 and _are_labels(firsts, alone=True):
        return firsts, [], {line: top[1:], **trimmed}
    down, across = firsts[1:], top[-size:]
    if (
        width == size + 1
        and len(top) in (size, width)
        and _are_labels(down)
        and _are_labels(across)
    ):
        if len(top) == size or isinstance(top[0], str):
            return down, across, trimmed
        inner = {cell for row in trimmed.values() for cell in row}
        if size > 1 and down == across == [*range(size)] and inner <= set(down):
            raise ValueError(
                f"line {line} and the first column may be labels or values. If they are labels, "
                f"empty the corner, which holds {_shown(top[0])}; if not, add labels"
            )
    return [], [], rows


def _are_labels(cells: Sequence[Cell], alone: bool = False) -> bool:
    """Numbers on one side alone must count the rows, or a row too few would pass for labels."""
    if len(set(cells)) < len(cells) or "" in cells:
        return False
    counts = any(set(cells) == set(range(start, start + len(cells))) for start in (0, 1))
    return counts or not alone or any(isinstance(cell, str) for cell in cells)


def _elements(labels: list[Cell], used: set[Cell], size: int) -> Sequence[Cell]:
    """The labels if the cells hold those, in order of size if they are numbers; else 0 to n − 1."""
    codes = range(size)
    if len(used - set(labels)) > len(used - set(codes)) or set(labels) in (set(), set(codes)):
        return codes
    if used <= set(codes):
        raise ValueError(
            f"a cell such as {_shown(min(used))} may be a label, or an element counted from 0; "
            f"label the rows and columns 0 to {size - 1}, and count the cells alike"
        )
    return labels if any(isinstance(label, str) for label in labels) else sorted(labels)


def _order(labels: list[Cell], elements: Sequence[Cell]) -> Sequence[int]:
    """Where each element's row, or column, is. Labels that name no elements only count them."""
    if set(labels) == set(elements):
        return [labels.index(element) for element in elements]
    if labels and not any(isinstance(label, str) for label in labels):
        return sorted(range(len(labels)), key=labels.__getitem__)
    return range(len(elements))


def _shown(cell: Cell) -> str:
    return repr(cell[:20]) if isinstance(cell, str) else f"{cell:.15g}"
