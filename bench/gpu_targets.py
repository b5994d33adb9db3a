"""Compares the stages' saved results with the speeds that the kernels aim for on an H100."""

import json
from collections.abc import Iterator
from pathlib import Path

from bconv.benchmark.results import GRAPH_SUFFIX, CaseResult, Results
from bench.gpu_stages import BENCHMARKS, PRECISIONS

# Against the best plain PyTorch. Other precisions are only recorded.
PRECISION = "bfloat16"
SPEEDUPS = {"conv32": 3, "conv16": 2, "conv8": 1, "bimpala": 5, "ppo": 3.5}
ANY_OTHER_SPEEDUP = 0.95
SWEEP_STEPS_PER_SECOND = 60_000


def target_lines(out: Path) -> Iterator[str]:
    for precision in PRECISIONS:
        yield f"In {precision}:"
        judged = precision == PRECISION
        for stage, (names, _) in BENCHMARKS.items():
            path = out / f"{stage}-{precision}.json"
            cases = {case.name: case for case in Results.load(path).cases} if path.exists() else {}
            for name in names:
                target = SPEEDUPS.get(name, ANY_OTHER_SPEEDUP) if judged else None
                yield f"  {name}: {_speedups(cases, name, target)}"
        yield f"  sweep: {_sweep(out / f'sweep-{precision}.json', judged)}"


def _speedups(cases: dict[str, CaseResult], name: str, target: float | None) -> str:
    if name not in cases:
        return "not measured"
    line = _times(cases[name]) + (_verdict(_gain(cases[name]), target, "×") if target else "")
    graphed = cases.get(name + GRAPH_SUFFIX)
    return f"{line}; under a CUDA graph, {_times(graphed)}" if graphed else line


def _sweep(path: Path, judged: bool) -> str:
    if not path.exists():
        return "not measured"
    rate = json.loads(path.read_bytes())["steps_per_second"]
    return f"{rate:,.0f} steps a second{_verdict(rate, SWEEP_STEPS_PER_SECOND) if judged else ''}"


def _gain(case: CaseResult) -> float:
    return case.speedup(case.fastest_plain()).median


def _times(case: CaseResult) -> str:
    return f"{_gain(case):.2f}× in {case.of('bconv').median * 1e3:,.2f} ms"


def _verdict(value: float, target: float, unit: str = "") -> str:
    return f", which {'meets' if value >= target else 'misses'} {target:,}{unit}"
