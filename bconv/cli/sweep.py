"""Train architectures and agents over games and seeds, and draw curves. Repeat it to resume."""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from bconv.cli.common import import_from_here, require_lab
from bconv.cli.train import add_run_arguments, given_settings, progress_fields, run_title
from bconv.study.sweep_plan import VARIED, SweepPlan
from bconv.train.config import TrainConfig

if TYPE_CHECKING:
    from bconv.train.run import Run

_REPORT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for the runs and the curves")
    for name in ("games", "architectures"):
        add(f"--{name}", nargs="+", metavar="NAME", help=f"({' '.join(getattr(SweepPlan, name))})")
    meaning = "your own agents, trained beside the --architectures that you name"
    add("--agent", dest="agents", nargs="+", action="extend", metavar="MODULE:NAME", help=meaning)
    meaning = f"runs of each, with seeds 0 to N − 1 ({SweepPlan.seeds})"
    add("--seeds", type=int, default=SweepPlan.seeds, metavar="N", help=meaning)
    meaning = "runs that train at once on each device (1 on the CPU; up to 4 on a GPU)"
    add("--jobs", type=int, metavar="N", help=meaning)
    add("--draw-only", action="store_true", help="draw the runs as they stand; train nothing")
    add_run_arguments(parser, omit=(*VARIED, "init"))
    # Otherwise --seed 3 would pass for --seeds 3.
    parser.allow_abbrev = False


def run(arguments: argparse.Namespace) -> None:
    out, settings = arguments.out, given_settings(arguments)
    agents = [agent for agent in arguments.agents or () if agent]
    import_from_here(*agents)
    # --env takes the place of TrainConfig's one default game.
    games = arguments.games or ([TrainConfig.game] if arguments.env else SweepPlan.games)
    architectures = arguments.architectures or (() if agents else SweepPlan.architectures)
    plan = SweepPlan(games, architectures, arguments.seeds, settings, agents)
    require_lab()

    from bconv.report.learning_curves import final_table, plot_learning_curves
    from bconv.study.curves import Curves
    from bconv.study.sweep import read_curves, run_sweep

    numbers, picture = out / "curves.json", out / "curves.png"
    if numbers.exists():
        Curves.load(numbers)  # only a sweep's own curves are ever replaced
    elif picture.exists():
        raise FileExistsError(f"{picture} is not a sweep's; choose another folder")
    if arguments.draw_only and not any(out.glob("*/*/seed*")):
        raise FileNotFoundError(f"there is no sweep in {out}")

    train = functools.partial(_follow, save_seconds=arguments.save_every)
    results = (
        read_curves(plan, out)
        if arguments.draw_only
        else run_sweep(plan, out, arguments.device, train, arguments.jobs)
    )
    if results:
        results.save(numbers)
        plot_learning_curves(results).savefig(picture, dpi=130, facecolor="white")
        print(
            results.to_json()
            if arguments.json
            else f"{final_table(results)}\nThe figure is {picture}."
        )


def _follow(training: "Run", save_seconds: float) -> None:
    """Reports in whole lines, since the progress bars of several processes would collide."""
    total, reported = training.config.total_steps, time.monotonic()
    for metrics in training.updates(save_seconds):
        if metrics.steps == total or time.monotonic() - reported >= _REPORT_SECONDS:
            shown = ", ".join(f"{name} {value}" for name, value in progress_fields(metrics).items())
            steps = f"{metrics.steps:,} of {total:,} steps at {metrics.steps_per_second:,.0f}/s"
            sys.stderr.write(f"{run_title(training)}: {steps}, {shown}\n")
            reported = time.monotonic()
