"""Lists the stages of `make gpu-check`, the most informative first."""

import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

PRECISIONS = ("bfloat16", "tf32")
BLOCKS = ("conv32", "conv16", "conv8")
# On an H200 no other plain form won, and compiling a whole network took minutes and lost.
_EAGER = ("stacked channels-last",)
_STACKED = (*_EAGER, "compiled stacked")
# Stacking makes a depthwise convolution a grouped one, which may be slower.
_GROUPED = (*_EAGER, "channels-last", "compiled")
# Each stage's cases of `bconv bench`, and the plain forms that it times beside the naive one.
BENCHMARKS = {
    "blocks": (BLOCKS, _STACKED),
    "bimpala": (("bimpala",), _EAGER),
    "ppo": (("ppo",), _EAGER),
    "shapes": (("3x3-32", "3x3-64", "3x3-128", "inference64"), _STACKED),
    "gates": (tuple(f"{name}-silu" for name in BLOCKS), _STACKED),
    "depthwise": (("depthwise-3x3", "depthwise-7x7", "groups4-3x3"), _GROUPED),
}
_TRAINING = (
    "tests/train/test_rollout.py",
    "tests/study/test_sweep.py",
    "tests/train/test_device.py",
)
_GATES = "tests/ops/test_gates.py"
# It takes most of the GPU's memory.
_HUGE = "test_over_2_to_the_31_elements"
# Each stage's arguments for pytest, and its workers, which each hold a CUDA context.
TESTS = {
    "training": (_TRAINING, 2),
    "kernels": ((_GATES, "tests/kernels", "--ignore=tests/kernels/compile"), 6),
    "layers": (
        (
            "tests/ops",
            f"--ignore={_GATES}",
            "tests/nn/test_layers.py",
            "tests/agents",
            f"-knot {_HUGE}",
        ),
        5,
    ),
    "huge": (("tests/ops/test_gpu.py", f"-k{_HUGE}"), 0),
}
# Trials of a whole network would take the interpreter too long.
_UNTIMED_IN_REHEARSAL = (
    "choices",
    "bimpala",
    "shapes",
    "profile",
    "compile-bimpala",
    "compile-shapes",
)


@dataclass(frozen=True)
class Stage:
    """One command of `make gpu-check`, and how to run it."""

    command: list[str]
    # Whether what it prints is its result, rather than its log.
    prints_json: bool = False
    # What the machine lacks for it, if anything.
    missing: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    # Neighbours that name the same group run side by side, so they must time nothing.
    group: str = ""
    # It gets this long while the budget lasts, and longer only if later stages leave room.
    seconds: float = 120
    # It only fills the compilers' caches, so it need not finish.
    warms_up: bool = False
    by_default: bool = True


def all_stages(out: Path, rehearsal: bool) -> dict[str, Stage]:
    device = "cpu" if rehearsal else "cuda"
    no_games = (
        "" if any(map(find_spec, ("procgen", "procgen_gym", "envpool"))) else "procgen or envpool"
    )

    def bconv(*words: str, precision: str) -> Stage:
        flags = ["--device", device, "--precision", precision, "--json"]
        return Stage(_module("bconv", *words, *flags), prints_json=True)

    def bench(name: str, precision: str, seconds: int = 0 if rehearsal else 1) -> Stage:
        cases, forms = BENCHMARKS[name]
        # The interpreter's cases have no compiled forms.
        forms = tuple(form for form in forms if not (rehearsal and "compiled" in form))
        flags = [
            "--seconds",
            str(seconds),
            "--forms",
            *forms,
            *(["--graph"] if seconds or rehearsal else []),
        ]
        stage = bconv("bench", *cases, *flags, precision=precision)
        return replace(stage, missing=no_games if name == "ppo" else "")

    def timed(precision: str, *names: str) -> dict[str, Stage]:
        sweep = Stage(_module("bench.gpu_sweep", device, precision), True, no_games)
        return {f"{n}-{precision}": sweep if n == "sweep" else bench(n, precision) for n in names}

    def warm_up(stage: Stage) -> Stage:
        return replace(stage, prints_json=False, warms_up=True)

    checks = {
        f"checks-{precision}": bconv("doctor", "--only", "checks", precision=precision)
        for precision in (*PRECISIONS, "float32")
    }
    choices = {p: bconv("doctor", "--only", "choices", precision=p) for p in PRECISIONS}
    compiling = {
        **{f"compile-bimpala-{p}": choices[p] for p in PRECISIONS},
        **{f"compile-{n}-{p}": bench(n, p, 0) for n in ("blocks", "shapes") for p in PRECISIONS},
        **{f"compile-{n}-bfloat16": bench(n, "bfloat16", 0) for n in ("gates", "depthwise")},
    }
    tests = {f"tests-{name}": _tests(name, out, rehearsal) for name in TESTS}
    huge = tests.pop("tests-huge")
    testing = {
        "nccl": Stage(_module("bench.gpu_nccl", device), missing=no_games),
        **tests,
        **{t: _sanitized(t, checks["checks-bfloat16"].command) for t in ("memcheck", "racecheck")},
    }
    on_request = {
        **timed("tf32", "gates", "depthwise"),
        **{f"choices-{precision}": stage for precision, stage in choices.items()},
        "jacobi": bconv("bench", "jacobi", "--seconds", "0", precision="float32"),
        **{
            f"profile-{p}": Stage(
                _module("bench.gpu_profile", device, p, str(out / f"profile-{p}.trace.gz"))
            )
            for p in PRECISIONS
        },
    }
    stages = {
        **_side_by_side("compiling", 150, checks | {n: warm_up(s) for n, s in compiling.items()}),
        **timed("bfloat16", "blocks", "bimpala", "ppo", "sweep"),
        **_side_by_side("testing", 240, testing),
        **timed("bfloat16", "shapes"),
        **timed("tf32", "blocks", "bimpala", "ppo", "sweep", "shapes"),
        **timed("bfloat16", "gates", "depthwise"),
        "tests-huge": huge,
        **{name: replace(stage, by_default=False) for name, stage in on_request.items()},
    }
    for name, stage in stages.items():
        if rehearsal and name.startswith(_UNTIMED_IN_REHEARSAL):
            stages[name] = replace(stage, variables={"BCONV_GPU_CANDIDATE": "triton"})
        elif rehearsal and name.startswith(("sweep", "nccl")):
            stages[name] = replace(stage, variables={"BCONV_BACKEND": "reference"})
    return stages


def _module(*words: str) -> list[str]:
    return [sys.executable, "-m", *words]


def _side_by_side(group: str, seconds: float, stages: dict[str, Stage]) -> dict[str, Stage]:
    return {name: replace(stage, group=group, seconds=seconds) for name, stage in stages.items()}


def _tests(name: str, out: Path, rehearsal: bool) -> Stage:
    arguments, workers = TESTS[name]
    command = _module("pytest", "-v", "-m", "triton", f"--junitxml={out / f'tests-{name}.xml'}")
    if find_spec("xdist"):
        command += ["-n", str(workers)]
    # `make test` runs these same tests in the interpreter.
    if rehearsal:
        command.append("--collect-only")
    missing = " and ".join(each for each in ("pytest", "hypothesis") if not find_spec(each))
    return Stage([*command, *arguments], missing=missing)


def _sanitized(tool: str, command: list[str]) -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    return Stage(
        [str(program), "--tool", tool, "--error-exitcode", "1", *command],
        missing="" if program else "compute-sanitizer",
        # Otherwise a stray access lands in a block that torch keeps, and goes unseen.
        variables={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
