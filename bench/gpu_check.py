"""Runs `make gpu-check`: all that needs a GPU, offline, in stages that save their results."""

import argparse
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.gpu_stages import Stage, all_stages
from bench.gpu_targets import target_lines

ROOT = Path(__file__).parents[1]
MINUTES = 15
# For this program's own start and its report.
RESERVED_SECONDS = 15
REHEARSAL = {"TRITON_INTERPRET": "1", "BCONV_BACKEND": "triton", "BCONV_GPU_CANDIDATE": "fastest"}
PASSED, OUT_OF_TIME = "passed", "unfinished: out of time"


def run_group(stages: dict[str, Stage], out: Path, limit: float) -> Iterator[tuple[str, str]]:
    """Runs them side by side for at most `limit` seconds, and tells how each went as it ends.

    Each leaves NAME.log, and NAME.json if it printed a result.
    """
    deadline, running = time.monotonic() + limit, {}
    with ExitStack() as stack:
        for name, stage in stages.items():
            for suffix in ("json", "log", "xml"):
                (out / f"{name}.{suffix}").unlink(missing_ok=True)
            if stage.missing:
                yield name, f"skipped: it needs {stage.missing}"
            elif limit <= 0:
                yield name, _outcome(name, stage, None)
            else:
                running[name] = _start(name, stage, out, stack)
        while running:
            time.sleep(0.05)
            for name, process in list(running.items()):
                if (status := process.poll()) is not None or time.monotonic() > deadline:
                    _end(running.pop(name), out / f"{name}.json")
                    yield name, _outcome(name, stages[name], status)


def _start(name: str, stage: Stage, out: Path, stack: ExitStack) -> subprocess.Popen:
    log, result = stack.enter_context((out / f"{name}.log").open("wb")), out / f"{name}.json"
    # Each stage would start a pool of compilers, for a kernel or two.
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | stage.variables
    if stage.group:
        # Kernels' times on a shared GPU must not decide a later stage's choices.
        cache = stack.enter_context(TemporaryDirectory())
        variables |= {"BCONV_CACHE_DIR": cache, "OMP_NUM_THREADS": "2"}
    process = subprocess.Popen(
        stage.command,
        cwd=ROOT,
        env=os.environ | variables,
        stdout=stack.enter_context(result.open("wb")) if stage.prints_json else log,
        stderr=log,
        start_new_session=True,
    )
    stack.callback(lambda: process.returncode is None and _end(process, result))
    return process


def _end(process: subprocess.Popen, result: Path) -> None:
    # The whole group, since its workers would go on holding the GPU.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    if process.wait() < 0 or (result.exists() and not result.stat().st_size):
        result.unlink(missing_ok=True)


def _outcome(name: str, stage: Stage, status: int | None) -> str:
    if status is None:
        return "stopped: later stages compile the rest" if stage.warms_up else OUT_OF_TIME
    return f"failed: see {name}.log" if status else PASSED


def run_stages(stages: dict[str, Stage], out: Path, budget: float) -> dict[str, str]:
    """Their outcomes, within `budget` seconds. summary.json also keeps those of earlier runs."""
    out.mkdir(parents=True, exist_ok=True)
    path, deadline = out / "summary.json", time.monotonic() + budget
    summary = json.loads(path.read_bytes()) if path.exists() else {}
    neighbours = itertools.groupby(stages.items(), lambda item: item[1].group or item[0])
    groups = [dict(group) for _, group in neighbours]
    claims = [max(stage.seconds for stage in group.values()) for group in groups]
    for number, group in enumerate(groups):
        start = time.monotonic()
        left = deadline - start
        limit = min(left, max(claims[number], left - sum(claims[number + 1 :])))
        with closing(run_group(group, out, limit)) as outcomes:
            for name, outcome in outcomes:
                summary[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
                path.write_text(json.dumps(summary, indent=1))
                print(f"{name:<27}{summary[name]['seconds']:>4} s  {outcome}", flush=True)
    return {name: summary[name]["outcome"] for name in stages}


def choose_stages(stages: dict[str, Stage], words: list[str]) -> dict[str, Stage]:
    """A word is a name or its first words. The stages keep their order."""

    def matches(word: str, name: str) -> bool:
        return f"{name}-".startswith(f"{word}-")

    for word in words:
        if not any(matches(word, name) for name in stages):
            raise ValueError(f"unknown stage {word!r}; choose from {', '.join(stages)}")
    return {
        name: stage
        for name, stage in stages.items()
        if (any(matches(word, name) for word in words) if words else stage.by_default)
    }


def default_folder(rehearsal: bool) -> Path:
    if rehearsal:
        return ROOT / "build" / "gpu-rehearsal"
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(
            f"torch {torch.__version__} in {sys.executable} sees no GPU. Choose another with "
            "PYTHON=..., or try the stages on the CPU: make gpu-check REHEARSE=1"
        )
    name = re.sub(r"\W+", "-", torch.cuda.get_device_name()).lower()
    return ROOT / "bench" / "results" / name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="names, or their first words")
    parser.add_argument("--out", type=Path, help="(bench/results/, under the GPU's name)")
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"for all ({MINUTES})")
    parser.add_argument("--rehearse", action="store_true", help="tiny cases, in the interpreter")
    arguments, start = parser.parse_args(), time.monotonic()
    if not arguments.minutes >= 1:
        parser.error(f"--minutes must be at least 1; got {arguments.minutes}")
    default = default_folder(arguments.rehearse)
    out = (arguments.out or default).resolve()
    try:
        stages = choose_stages(all_stages(out, arguments.rehearse), arguments.stages)
    except ValueError as error:
        parser.error(str(error))
    # Times left by other runs on this machine would stand in for the trials.
    os.environ["BCONV_CACHE_DIR"] = str(out / "cache")
    if arguments.rehearse:
        os.environ.update(REHEARSAL)
    # So that the running stages are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    budget = 60 * arguments.minutes - RESERVED_SECONDS - (time.monotonic() - start)
    outcomes = run_stages(stages, out, budget)
    print("", *target_lines(out), f"The results are in {out}.", sep="\n")
    if unfinished := [name for name, outcome in outcomes.items() if outcome == OUT_OF_TIME]:
        print(f'To finish, with what is compiled by now, add STAGES="{" ".join(unfinished)}"')
    if arguments.rehearse:
        print("This was a rehearsal: its times say nothing about a GPU.")
    return int(any(outcome.startswith(("failed", OUT_OF_TIME)) for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
