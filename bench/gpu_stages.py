"""The stages of `make gpu-check`, most telling first. Each is one command."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

PRECISIONS = ("tf32", "bfloat16")
BLOCKS = ("conv32", "conv16", "conv8")
# The cases of `bconv bench` in each stage. Compiling takes most of a stage's time.
BENCHMARKS = {
    **{name: [name] for name in BLOCKS},
    "3x3": ["3x3-32", "3x3-64", "3x3-128"],
    **{name: [name] for name in ("bimpala", "inference64", "ppo")},
}
TESTS = {
    "kernels": ["tests/kernels", "--ignore=tests/kernels/compile"],
    "device": ["tests/ops/test_gpu.py", "tests/train/test_device.py"],
    "conv": ["tests/ops/test_conv.py", "tests/ops/test_conv_range.py"],
    "layers": [
        *("tests/ops/test_linear.py", "tests/ops/test_pool_and_stem.py"),
        *("tests/nn/test_layers.py", "tests/agents"),
    ],
}
# Trials of a whole network would take the interpreter too long.
UNTIMED_IN_REHEARSAL = ("choices", "bimpala", "inference64", "profile")
# Each test worker holds a CUDA context.
MOST_WORKERS = 8


@dataclass(frozen=True)
class Stage:
    command: list[str]
    # Whether what it prints is its result, rather than its log.
    prints_json: bool = False
    # What the machine lacks for it, if anything.
    missing: str = ""
    variables: dict[str, str] = field(default_factory=dict)


def all_stages(out: Path, rehearsal: bool) -> dict[str, Stage]:
    device = ["--device", "cpu" if rehearsal else "cuda"]
    seconds = ["--seconds", "0" if rehearsal else "5"]

    def bconv(*words: str, precision: str, missing: str = "") -> Stage:
        command = [sys.executable, "-m", "bconv", *words, *device, "--precision", precision]
        return Stage([*command, "--json"], prints_json=True, missing=missing)

    stages = {
        f"{part}-{precision}": bconv("doctor", "--only", part, precision=precision)
        for part, precisions in (("checks", ("float32", *PRECISIONS)), ("choices", PRECISIONS))
        for precision in precisions
    }
    for name, paths in TESTS.items():
        stages[f"tests-{name}"] = _tests(paths, out / f"tests-{name}.xml", rehearsal)
    for tool in ("memcheck", "racecheck"):
        stages[tool] = _sanitized(tool, stages["checks-bfloat16"].command)
    has_games = find_spec("procgen") or find_spec("envpool")
    for name, cases in BENCHMARKS.items():
        missing = "procgen or envpool" if name == "ppo" and not has_games else ""
        for precision in PRECISIONS:
            stage = bconv("bench", *cases, *seconds, precision=precision, missing=missing)
            stages[f"{name}-{precision}"] = stage
    stages["jacobi"] = bconv("bench", "jacobi", *seconds, precision="float32")
    for precision in PRECISIONS:
        trace = str(out / f"profile-{precision}.trace.gz")
        command = [sys.executable, "-m", "bench.gpu_profile", device[1], precision, trace]
        stages[f"profile-{precision}"] = Stage(command)
    for name, stage in stages.items():
        if rehearsal and name.rsplit("-")[0] in UNTIMED_IN_REHEARSAL:
            stage.variables["BCONV_GPU_CANDIDATE"] = "triton"
    return stages


def _tests(paths: list[str], report: Path, rehearsal: bool) -> Stage:
    command = [sys.executable, "-m", "pytest", "-v", "-m", "triton", f"--junitxml={report}", *paths]
    if find_spec("xdist"):
        command += ["-n", "auto", f"--maxprocesses={MOST_WORKERS}"]
    # `make test` runs these same tests in the interpreter.
    if rehearsal:
        command.append("--collect-only")
    missing = " and ".join(name for name in ("pytest", "hypothesis") if not find_spec(name))
    return Stage(command, missing=missing)


def _sanitized(tool: str, command: list[str]) -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    return Stage(
        [str(program), "--tool", tool, "--error-exitcode", "1", *command],
        missing="" if program else "compute-sanitizer",
        # Otherwise a stray access lands in a block that torch keeps, and goes unseen.
        variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
