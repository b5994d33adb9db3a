"""Which runs a sweep holds. The default is the paper's comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bconv.limits import check_size
from bconv.train.config import TrainConfig

VARIED = ("game", "architecture", "seed")
MOST_RUNS, MOST_JOBS = 10**6, 1024


@dataclass(frozen=True)
class SweepPlan:
    games: Sequence[str] = ("maze", "heist", "plunder", "dodgeball")
    architectures: Sequence[str] = ("bimpala", "relu")
    seeds: int = 5
    # Of TrainConfig, for every run.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_size("seeds", self.seeds, MOST_RUNS)
        for name, names in (("games", self.games), ("architectures", self.architectures)):
            if not names or len(set(names)) < len(names):
                raise ValueError(f"{name} must list one or more, each once; got {list(names)}")
        for name in set(self.settings) & {*VARIED, "init"}:
            raise ValueError(f"a sweep's runs cannot share the setting {name}")
        runs = len(self.games) * len(self.architectures) * self.seeds
        check_size("games × architectures × seeds", runs, MOST_RUNS)
        for game in self.games:
            TrainConfig.create({**self.settings, "game": game})

    def configs(self) -> list[TrainConfig]:
        """Seed by seed, so that a sweep that is cut short still compares like with like."""
        return [
            TrainConfig.create({**self.settings, "game": game, "architecture": name, "seed": seed})
            for seed in range(self.seeds)
            for game in self.games
            for name in self.architectures
        ]
