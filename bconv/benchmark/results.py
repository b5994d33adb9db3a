"""A benchmark's measurements, and the hardware that they were taken on."""

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bconv.json_format import JsonFormat

FORMAT = JsonFormat("bconv-bench", 1, "bconv bench's results", needs_name=False)
# Ends the name of a case that is timed under a CUDA graph.
GRAPH_SUFFIX = "-graph"


@dataclass(frozen=True)
class Measurement:
    """The times, memory and errors of one implementation in one case."""

    implementation: str
    plain: bool  # whether it is plain PyTorch, and so a baseline
    seconds: list[float]  # one per round
    peak_bytes: int | None  # None where the system cannot measure it
    errors: dict[str, float]
    candidate: str = ""  # the Triton candidate that was asked for

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Speedup:
    """The median and the quartiles of the rounds' ratios, or the median and range of runs'."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class CaseResult:
    """The measurements of every implementation in one case."""

    name: str
    description: str
    measurements: list[Measurement]
    # Why each candidate that has no measurement has none.
    failures: dict[str, str] = field(default_factory=dict)

    def of(self, implementation: str) -> Measurement:
        return next(m for m in self.measurements if m.implementation == implementation)

    def fastest_plain(self) -> Measurement:
        return min((m for m in self.measurements if m.plain), key=lambda m: m.median)

    def leanest_plain(self) -> Measurement:
        return min((m for m in self.measurements if m.plain), key=lambda m: m.peak_bytes or 0)

    def speedup(self, over: Measurement, implementation: str = "bconv") -> Speedup:
        pairs = zip(over.seconds, self.of(implementation).seconds, strict=True)
        ratios = [theirs / ours for theirs, ours in pairs]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        return Speedup(median, low, high)


@dataclass(frozen=True)
class Results:
    """One run of `bconv bench`, as its `--json` prints it."""

    hardware: dict[str, str]
    cases: list[CaseResult]

    def to_json(self) -> str:
        return FORMAT.dumps(asdict(self), indent=1)

    @staticmethod
    def load(path: Path) -> "Results":
        return FORMAT.load(path, _parse_results)


def _parse_results(stored: dict[str, Any]) -> Results:
    """This is no `Record`, since benchmarks must run without the `lab` extra's msgspec."""
    cases = [
        CaseResult(
            case["name"],
            case["description"],
            [Measurement(**measurement) for measurement in case["measurements"]],
            dict(case.get("failures", {})),
        )
        for case in stored["cases"]
    ]
    return Results(stored["hardware"], cases)
