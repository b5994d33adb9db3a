"""How soon PPO learns: the preset and the published settings, beside OpenAI's IMPALA network.

python bench/learning.py [PATTERN ...]   # trains the runs that have no whole curve yet
python bench/learning.py --draw-only     # records the runs as they stand

Both write the curves to bench/results/learning, print their table and draw docs/learning.png.
A run that was stopped goes on, and copies of this command share the work, a core each.
"""

import argparse
import json
import time
from contextlib import suppress
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tabulate import tabulate

from bconv.benchmark.hardware import describe
from bconv.storage import write_atomically
from bconv.train.config import TrainConfig
from bconv.train.folder import RunFolder
from bconv.train.run import open_run

ROOT = Path(__file__).parent.parent
CURVES, FIGURE = ROOT / "bench/results/learning", ROOT / "docs/learning.png"
# Mean returns of three runs, from the easy-all results in github.com/openai/train-procgen.
OPENAI = {"starpilot": {500_000: 4.7, 1_000_000: 8.6}, "fruitbot": {500_000: 1.1, 1_000_000: 11.1}}
KINDS = {
    ("starpilot", "bimpala", "fast"): "#2b6cb0",
    ("fruitbot", "bimpala", "fast"): "#2b6cb0",
    ("starpilot", "bimpala", "published"): "#2f855a",
    ("starpilot", "relu", "published"): "#dd6b20",
    ("starpilot", "relu", "fast"): "#805ad5",
}
SEEDS, MARKS, GOAL = 3, (500_000, 1_000_000), 6
# A point sums up so many steps, and a reported return the three points up to its mark.
POINT_STEPS, WINDOW = 32_768, 3
CPU_LOG = "cpu-seconds.txt"


def planned() -> dict[str, TrainConfig]:
    """By name, the most wanted first."""
    runs = {}
    for seed in range(SEEDS):
        for game, architecture, kind in KINDS:
            settings = {"game": game, "architecture": architecture, "seed": seed}
            preset = None if kind == "published" else kind
            name = f"{game}-{architecture}-{kind}-{seed}"
            runs[name] = TrainConfig.create(settings | {"preset": preset})
    return dict(sorted(runs.items(), key=lambda run: "published" in run[0]))


def train(folder: RunFolder, config: TrainConfig) -> None:
    """Notes each update's processor time, which other work on the machine hardly changes."""
    with (
        open_run(folder.path, asdict(config), folder.config.exists(), "cpu") as run,
        (folder.path / CPU_LOG).open("a", buffering=1) as log,
    ):
        before = time.process_time()
        for metrics in run.updates():
            now = time.process_time()
            print(metrics.update, now - before, file=log)
            before = now


def curve_of(folder: RunFolder) -> dict[str, Any]:
    config = folder.read_config()
    # An update that was repeated after a stop counts once.
    seconds = dict(map(str.split, (folder.path / CPU_LOG).read_text().splitlines()))
    points, rows, spent = [], [], 0.0
    for row in (row for row in folder.read_metrics() if str(row.update) in seconds):
        rows.append(row)
        spent += float(seconds[str(row.update)])
        if row.steps % POINT_STEPS == 0 or row.update == config.updates:
            episodes = sum(each.episodes for each in rows)
            total = sum(each.episodes * (each.mean_return or 0) for each in rows)
            point = {"steps": row.steps, "core_minutes": spent / 60, "episodes": episodes}
            point["mean_return"] = total / max(episodes, 1)
            for name in ("entropy", "approximate_kl", "clipped_share", "unexplained_variance"):
                point[name] = float(np.mean([getattr(each, name) for each in rows]))
            points.append({name: round(value, 4) for name, value in point.items()})
            rows = []
    columns = {name: [point[name] for point in points] for name in (points or [{}])[0]}
    return {"settings": asdict(config), "processor": describe()["processor"], **columns}


def recorded(name: str) -> dict[str, Any]:
    file = CURVES / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else {"steps": [0]}


def record(name: str, folder: RunFolder) -> None:
    """A curve is replaced only by a longer one."""
    if (folder.path / CPU_LOG).exists():
        curve = curve_of(folder)
        if curve.get("steps", [0])[-1] > recorded(name)["steps"][-1]:
            lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in curve.items())
            write_atomically(CURVES / f"{name}.json", f"{{\n{lines}\n}}\n".encode())


def smoothed(curve: dict[str, Any]) -> np.ndarray:
    """At each point, the mean return of the episodes in the last `WINDOW` points."""
    episodes = np.array(curve["episodes"])
    total, count = (
        np.convolve(x, np.ones(WINDOW))[: len(x)]
        for x in (episodes * curve["mean_return"], episodes)
    )
    return total / count


def table(curves: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, curve in curves.items():
        steps, minutes, returns = np.array(curve["steps"]), curve["core_minutes"], smoothed(curve)
        marks = [f"{np.interp(m, steps, returns):.1f}" if steps[-1] >= m else "" for m in MARKS]
        reached = [f"{minutes[point]:.1f}" for point in np.flatnonzero(returns >= GOAL)]
        end = [f"{steps[-1]:,}", f"{minutes[-1]:.1f}", f"{returns[-1]:.1f}"]
        rows.append([name, *end, *marks, *reached[:1]])
    returns_at = [f"at {mark / 1e6:g}M" for mark in MARKS]
    headers = [
        "run",
        "steps",
        "core-minutes",
        "last return",
        *returns_at,
        f"core-minutes to {GOAL}",
    ]
    padded = [row + [""] * (len(headers) - len(row)) for row in rows]
    return tabulate(padded, headers, "github", disable_numparse=True)


def draw(curves: dict[str, dict[str, Any]]) -> Figure:
    games = [game for game in OPENAI if any(name.startswith(game) for name in curves)]
    figure = Figure(figsize=(10, 0.4 + 3 * len(games)), layout="constrained")
    panels = figure.subplots(len(games), 2, sharey="row", squeeze=False)
    for game, (by_steps, by_time) in zip(games, panels, strict=True):
        for kind, colour in KINDS.items():
            seeds = [c for name, c in curves.items() if name.startswith("-".join(kind))]
            for number, curve in enumerate(seeds if kind[0] == game else []):
                label = f"{kind[1]}, {kind[2]}: {len(seeds)} seed{'s' * (len(seeds) > 1)}"
                by_steps.plot(curve["steps"], smoothed(curve), colour, label="_" * number + label)
                by_time.plot(curve["core_minutes"], smoothed(curve), colour)
        label = "OpenAI's IMPALA: mean of 3"
        by_steps.plot(*zip(*OPENAI[game].items(), strict=True), "D", color="#1a202c", label=label)
        by_steps.set(xlabel="environment steps", ylabel=f"return in {game}")
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_steps.legend(frameon=False, loc="upper left")
        by_time.set_xlabel("core-minutes")
        for axes in (by_steps, by_time):
            axes.set_xlim(left=0)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color="#e2e8f0")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'starpilot-*-fast-*'")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"), help="their folder")
    parser.add_argument("--draw-only", action="store_true", help="train nothing")
    arguments, runs = parser.parse_args(), planned()
    torch.set_num_threads(1)
    CURVES.mkdir(exist_ok=True)
    for name in (n for pattern in arguments.patterns for n in runs if fnmatch(n, pattern)):
        folder = RunFolder(arguments.runs / name)
        if not arguments.draw_only and recorded(name)["steps"][-1] < runs[name].total_steps:
            with suppress(BlockingIOError, FileExistsError):  # another copy has this run
                train(folder, runs[name])
        record(name, folder)
    if curves := {name: curve for name in runs if (curve := recorded(name))["steps"][-1]}:
        print(table(curves))
        draw(curves).savefig(FIGURE, dpi=110, facecolor="white")


if __name__ == "__main__":
    main()
