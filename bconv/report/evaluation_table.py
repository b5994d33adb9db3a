"""Formats an evaluation as text."""

from tabulate import tabulate

from bconv.evaluate import Comparison, Evaluation, Score
from bconv.stats import Estimate

_COLUMNS = ("levels", "success", "return", "steps", "steps / shortest")
_SIZE_COLUMNS = ("size", "levels", "success", "random", "shortest", "steps", "steps / shortest")


def evaluation_table(evaluation: Evaluation) -> str:
    actions = "greedy" if evaluation.greedy else "sampled"
    engine = evaluation.engine and f"on {evaluation.engine}"
    title = ", ".join(filter(None, [evaluation.game, evaluation.mode, engine]))
    parts = [f"{title}; actions {actions}; 95% intervals"]
    for name, comparison in evaluation.sets.items():
        rows = [["agent", *_cells(comparison.agent)], ["random", *_cells(comparison.random)]]
        parts.append(_table([name.replace("_", " "), *_COLUMNS], rows))
        if len(comparison.by_size) > 1:
            sizes = [_size_row(size, part) for size, part in comparison.by_size.items()]
            parts.append(_table(list(_SIZE_COLUMNS), sizes))
    return "\n\n".join([*parts, *evaluation.notes])


def _cells(score: Score) -> list[str]:
    return [
        f"{score.episodes:,}",
        _shown(score.success, ".1%"),
        _shown(score.mean_return, ".2f"),
        f"{score.steps.value:.1f}",
        _shown(score.path_ratio, ".2f"),
    ]


def _size_row(size: int, part: Comparison) -> list[str]:
    levels, success, _, steps, ratio = _cells(part.agent)
    baseline = _shown(part.random.success, ".1%")
    return [str(size), levels, success, baseline, f"{part.shortest:.1f}", steps, ratio]


def _shown(estimate: Estimate | None, spec: str) -> str:
    return "" if estimate is None else format(estimate, spec)


def _table(headers: list[str], rows: list[list[str]]) -> str:
    """Formats the rows, and leaves out the columns that are empty."""
    columns = [column for column in zip(headers, *rows, strict=True) if any(column[1:])]
    alignment = ["left"] + ["right"] * (len(columns) - 1)
    return tabulate(
        zip(*columns, strict=True), "firstrow", colalign=alignment, disable_numparse=True
    )
