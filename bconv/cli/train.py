"""Train an agent on a ProcGen game or a Gymnasium environment, with PPO or by imitation."""

import argparse
import json
import sys
from collections.abc import Collection
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bconv.cli.common import import_from_here
from bconv.train.config import IMITATION_DEFAULTS, PRESETS, REPLACED_BY, SAVE_SECONDS, TrainConfig

if TYPE_CHECKING:
    from bconv.train.metrics import Metrics
    from bconv.train.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for this run")
    add("--resume", action="store_true", help="go on with the run in --out, under its settings")
    add_run_arguments(parser)


def add_run_arguments(parser: argparse.ArgumentParser, omit: Collection[str] = ()) -> None:
    add = parser.add_argument
    add(
        "--device",
        default="auto",
        help="auto, cpu, mps, cuda or cuda:N (auto: CUDA if there is any)",
    )
    meaning = f"the least time between saves ({SAVE_SECONDS:g})"
    add("--save-every", type=float, default=SAVE_SECONDS, metavar="SECONDS", help=meaning)
    group = parser.add_argument_group("settings")
    meaning = "fast makes more and cheaper updates than the published settings; options override it"
    group.add_argument("--preset", choices=list(PRESETS), help=meaning)
    for setting in fields(TrainConfig):
        if setting.name in omit:
            continue
        default = str(setting.default) or "none"
        if setting.name in IMITATION_DEFAULTS:
            default += f"; imitation {IMITATION_DEFAULTS[setting.name]}"
        for name, preset in PRESETS.items():
            if setting.name in preset:
                default += f"; {name} {preset[setting.name]}"
        kind, choices = type(setting.default), setting.metadata["choices"]
        group.add_argument(
            "--" + setting.name.replace("_", "-"),
            type=kind,
            choices=choices,
            metavar=None if choices else {int: "N", float: "X"}.get(kind),
            help=f"{setting.metadata['meaning']} ({default})",
        )


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.save_every >= 0:
        raise ValueError(f"--save-every must be at least 0; got {arguments.save_every}")
    names = ["preset", *(setting.name for setting in fields(TrainConfig))]
    values = {name: getattr(arguments, name, None) for name in names}
    import_from_here(*(values[name] for name in REPLACED_BY))
    return {name: value for name, value in values.items() if value is not None}


def run(arguments: argparse.Namespace) -> None:
    settings = given_settings(arguments)
    if not arguments.resume:
        TrainConfig.create(settings)  # refuses bad settings before torch is loaded

    from bconv.train.run import open_run

    with open_run(arguments.out, settings, arguments.resume, arguments.device) as training:
        try:
            history = _follow(training, arguments.save_every)
        except (KeyboardInterrupt, OSError):
            if training.ranks.is_leader:
                command = f"bconv train --resume --out {arguments.out}"
                command += "".join(f" --{n} {settings[n]}" for n in REPLACED_BY if n in settings)
                print(f"To go on from step {training.saved_steps:,}: {command}", file=sys.stderr)
            raise
    if training.ranks.is_leader:
        summary = _summary(training, history)
        print(json.dumps(summary) if arguments.json else _sentence(summary))


def _follow(training: "Run", save_seconds: float) -> "list[Metrics]":
    """Trains to the end behind a progress bar."""
    from tqdm import tqdm

    config, trainer, history = training.config, training.trainer, []
    with tqdm(
        desc=run_title(training),
        total=config.total_steps,
        initial=trainer.steps,
        unit="step",
        disable=not training.ranks.is_leader,
    ) as bar:
        for metrics in training.updates(save_seconds):
            history.append(metrics)
            bar.set_postfix(progress_fields(metrics), refresh=False)
            bar.update(config.steps_per_update)
    return history


def run_title(training: "Run") -> str:
    config = training.config
    return f"{config.game}, {config.architecture}, seed {config.seed}, {training.trainer.device}"


def progress_fields(metrics: "Metrics") -> dict[str, str]:
    score = "none" if metrics.mean_return is None else f"{metrics.mean_return:.2f}"
    label = "return of quick episodes" if metrics.first_episodes else "return"
    shown = {label: score, "entropy": f"{metrics.entropy:.2f}"}
    if metrics.approximate_kl is not None:
        shown["KL"] = f"{metrics.approximate_kl:.2g}"
    return shown


def _summary(training: "Run", history: "list[Metrics]") -> dict[str, Any]:
    new_steps = len(history) * training.config.steps_per_update
    seconds = sum(training.config.steps_per_update / m.steps_per_second for m in history)
    return {
        "out": str(training.folder.path),
        "device": str(training.trainer.device),
        "steps": training.trainer.steps,
        "new_steps": new_steps,
        "steps_per_second": new_steps / (seconds + training.clock.seconds["saving"]),
        "seconds": dict(sorted(training.clock.seconds.items())),
        "last_update": asdict(history[-1]) if history else None,
    }


def _sentence(summary: dict[str, Any]) -> str:
    if not summary["new_steps"]:
        return f"The run in {summary['out']} has taken its {summary['steps']:,} steps already."
    total = sum(summary["seconds"].values())
    split = ", ".join(f"{a} {s:.1f} s ({s / total:.0%})" for a, s in summary["seconds"].items())
    return (
        f"{summary['new_steps']:,} steps at {summary['steps_per_second']:,.0f} steps/s: {split}.\n"
        f"The run is in {summary['out']}."
    )
