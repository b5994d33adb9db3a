"""Separate runs of the same cases. Each figure is the median of the runs' own."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bconv.benchmark.results import GRAPH_SUFFIX, CaseResult, Results, Speedup


@dataclass(frozen=True)
class CaseRuns:
    """One case, as each run found it."""

    name: str
    description: str
    results: Sequence[CaseResult]

    def median(self, figure: Callable[[CaseResult], float]) -> float:
        return statistics.median(map(figure, self.results))

    def speedup(self, implementation: str = "bconv") -> Speedup:
        """Over each run's own best plain form."""
        gains = [case.speedup(case.fastest_plain(), implementation) for case in self.results]
        medians = [gain.median for gain in gains]
        across = Speedup(statistics.median(medians), min(medians), max(medians))
        return across if len(gains) > 1 else gains[0]


@dataclass(frozen=True)
class Runs:
    """The results of one or more runs of `bconv bench`, on the same hardware and software.

    Runs.load([Path("1.json"), Path("2.json"), Path("3.json")]).cases[0].speedup().median
    """

    results: Sequence[Results]

    @staticmethod
    def load(paths: Sequence[Path]) -> "Runs":
        results = [Results.load(path) for path in paths]
        for number, (path, run) in enumerate(zip(paths, results, strict=True)):
            if (earlier := results.index(run)) < number:
                raise ValueError(f"{path} repeats {paths[earlier]}; give separate runs")
            ours, firsts = _conditions(run), _conditions(results[0])
            for name in firsts | ours:
                if ours.get(name) != firsts.get(name):
                    raise ValueError(
                        f"{name} is {firsts.get(name, 'absent')} in {paths[0]}, but "
                        f"{ours.get(name, 'absent')} in {path}; give runs of one command on one "
                        "kind of machine"
                    )
        return Runs(results)

    @property
    def cases(self) -> list[CaseRuns]:
        named = [{case.name: case for case in run.cases} for run in self.results]
        return [
            CaseRuns(name, first.description, [run[name] for run in named])
            for name, first in named[0].items()
        ]

    @property
    def spread(self) -> str:
        """What the two ends of a speed-up are."""
        return f"range of {len(self.results)} runs" if len(self.results) > 1 else "quartiles"

    def mean_speedup(self) -> float:
        """The geometric mean over the cases, leaving out their repeats under a CUDA graph."""
        cases = [case for case in self.cases if not case.name.endswith(GRAPH_SUFFIX)]
        return statistics.geometric_mean(case.speedup().median for case in cases)


def _conditions(run: Results) -> dict[str, str]:
    cases = {
        f"the case {case.name}": f"{case.description} "
        f"({', '.join(m.implementation for m in case.measurements if not m.candidate)})"
        for case in run.cases
    }
    return run.hardware | cases
