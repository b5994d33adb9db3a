"""Measures a sweep's steps a second, as JSON. Its arguments are a device and a precision."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bconv.benchmark import hardware
from bconv.benchmark.setting import Setting
from bconv.study.sweep import run_sweep
from bconv.study.sweep_plan import SweepPlan
from bconv.train.config import TrainConfig
from bconv.train.run import Run

RUNS, UPDATES = 4, 12
# The trainer's float32 leaves torch's flags as they are, which allows TF32 in convolutions.
TRAINER_PRECISIONS = {"bfloat16": "bf16", "tf32": "fp32"}
TINY = {"kernel_size": 3, "width": 4, "hidden": 8, "envs": 4, "rollout": 8, "minibatches": 1}
LOG = "times.txt"


def follow(run: Run) -> None:
    """Logs the time and the steps after each update. All runs leave their first one together."""
    with (run.folder.path / LOG).open("w") as log:
        for metrics in run.updates():
            if metrics.update == 1:
                (run.folder.path / "ready").touch()
                while len(list(run.folder.path.parent.glob("*/ready"))) < RUNS:
                    time.sleep(0.01)
            print(time.monotonic(), metrics.steps, file=log)


def joint_rate(logs: Sequence[np.ndarray]) -> tuple[float, float]:
    """Steps a second while every run is between its first and last update, and those seconds.

    Each log has rows of a time and the steps taken by then.
    """
    start, end = max(log[0, 0] for log in logs), min(log[-1, 0] for log in logs)
    if end <= start:
        raise RuntimeError("one run ended before another began, so they have no joint rate")
    steps = sum(np.ptp(np.interp([start, end], *log.T)) for log in logs)
    return steps / (end - start), end - start


def main(device: str, precision: str) -> None:
    settings = {"precision": TRAINER_PRECISIONS[precision]} | (TINY if device == "cpu" else {})
    steps = UPDATES * TrainConfig.create(settings).steps_per_update
    plan = SweepPlan(["maze"], ["bimpala"], RUNS, settings | {"steps": steps})
    with TemporaryDirectory() as folder:
        run_sweep(plan, Path(folder), device, follow, jobs=RUNS)
        logs = [np.loadtxt(path, ndmin=2) for path in sorted(Path(folder).rglob(LOG))]
    rate, seconds = joint_rate(logs)
    found = {"runs": len(logs), "steps_per_second": rate, "seconds": seconds}
    print(json.dumps({"hardware": hardware.describe(Setting(device, precision))} | found, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
