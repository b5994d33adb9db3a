"""Lists the runs of a sweep. The default is the paper's comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bconv.envs.factories import label_of
from bconv.limits import check_size
from bconv.train.config import REPLACED_BY, TrainConfig

# The settings that differ between a sweep's runs.
VARIED = ("game", "architecture", "agent", "seed")
MOST_RUNS, MOST_JOBS = 10**6, 1024


@dataclass(frozen=True)
class SweepPlan:
    """A sweep trains each architecture and each agent on each game, once for each seed."""

    games: Sequence[str] = ("maze", "heist", "plunder", "dodgeball")
    architectures: Sequence[str] = ("bimpala", "relu")
    seeds: int = 5
    # TrainConfig's settings for every run. The network's sizes apply to the architectures only.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The user's own agents, each as module:factory.
    agents: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_size("seeds", self.seeds, MOST_RUNS)
        networks = [*self.architectures, *self.agents]
        for name, names in (("games", self.games), ("architectures and agents", networks)):
            if not names or len(set(names)) < len(names):
                raise ValueError(f"{name} must list one or more, each once; got {list(names)}")
        self._check_labels()
        for name in set(self.settings) & {*VARIED, "init"}:
            raise ValueError(f"a sweep's runs cannot share the setting {name}")
        runs = len(self.games) * len(networks) * self.seeds
        check_size("games × architectures × seeds", runs, MOST_RUNS)
        self._configs_of(seed=0)  # refuses bad settings

    def configs(self) -> list[TrainConfig]:
        """Every run, seed by seed, so that a sweep that is cut short compares like with like."""
        return [config for seed in range(self.seeds) for config in self._configs_of(seed)]

    def _configs_of(self, seed: int) -> list[TrainConfig]:
        # Without an architecture to apply to, a size is passed on, and so refused.
        sizes = REPLACED_BY["agent"] if self.architectures else ()
        unsized = {name: value for name, value in self.settings.items() if name not in sizes}
        networks = [{**self.settings, "architecture": name} for name in self.architectures]
        networks += [unsized | {"agent": agent} for agent in self.agents]
        return [
            TrainConfig.create(settings | {"game": game, "seed": seed})
            for game in self.games
            for settings in networks
        ]

    def _check_labels(self) -> None:
        # A label names a folder, and the file systems of macOS and Windows ignore case.
        taken = {name.casefold(): name for name in self.architectures}
        for agent in self.agents:
            other = taken.setdefault(label_of(agent).casefold(), agent)
            if other != agent:
                raise ValueError(
                    f"agent {agent!r} would share its label and folder with {other!r}; give the "
                    f"factory another name in its module, as with `Mine = {label_of(agent)}`"
                )
