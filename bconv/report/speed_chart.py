"""Benchmark results as a bar chart."""

from pathlib import Path

from matplotlib.figure import Figure

from bconv.benchmark.runs import Runs
from bconv.report.speed_table import hardware_line


def draw_speed_chart(runs: Runs, path: Path) -> None:
    gains = [case.speedup() for case in runs.cases]
    medians = [gain.median for gain in gains]
    spread = [[g.median - g.low for g in gains], [g.high - g.median for g in gains]]

    figure = Figure(figsize=(9, 1.4 + 0.38 * len(gains)), layout="constrained")
    axes = figure.subplots()
    labels = [case.description for case in runs.cases]
    bars = axes.barh(labels, medians, 0.62, xerr=spread, color="#2b6cb0", ecolor="#1a202c")
    axes.bar_label(bars, [f"{median:.1f}×" for median in medians], padding=4)
    axes.axvline(1, color="#dd6b20", linewidth=1.5)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"speed over the best plain PyTorch (line at 1×)\nmedian and {runs.spread}")
    figure.supxlabel(hardware_line(runs), fontsize=8, color="#4a5568")
    figure.savefig(path, dpi=130, facecolor="white")
