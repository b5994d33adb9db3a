"""Names ProcGen's games and levels, and tells which game engine is installed."""

from dataclasses import dataclass
from importlib.util import find_spec

GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball"),
    *("fruitbot", "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
MODES = ("easy", "hard")
# The engines that play the games, in order of preference. They give equal rewards, but their
# frames differ.
ENGINES = ("procgen", "envpool")
# A run on a user's own environment records this as its engine.
GYMNASIUM = "gymnasium"
LARGEST_SEED = 2**31 - 1
# Far from where training usually starts, so that different agents meet the same levels.
FIRST_TEST_SEED = 1_000_000_000
# The largest batch of games. ProcGen needs 125 GiB for it.
MOST_ENVS = 2**19
# The largest set of episodes in an evaluation. It takes days.
MOST_EPISODES = 10**7


def has_package(name: str) -> bool:
    """Whether a package is installed, without importing it.

    A mere folder of that name, such as a clone beside the user's notebook, does not count.
    """
    spec = find_spec(name)
    return spec is not None and (spec.has_location or spec.submodule_search_locations is None)


def is_installed(engine: str) -> bool:
    """Whether an engine is installed. The package `procgen-gym` counts as "procgen"."""
    return has_package(engine) or (engine == "procgen" and has_package("procgen_gym"))


def installed_engine() -> str | None:
    """The engine that plays unless another is asked for: the first of `ENGINES` that is here."""
    return next(filter(is_installed, ENGINES), None)


@dataclass(frozen=True)
class Levels:
    """A range of one ProcGen game's levels: those with seeds first, ..., first + count − 1.

    Args:
        game: one of ProcGen's 16, such as "maze".
        first: the first seed.
        count: the number of seeds.
        mode: "easy" or "hard".

    Example:
        >>> from bconv.envs.games import Levels
        >>> Levels("heist", count=200)
        Levels(game='heist', first=0, count=200, mode='easy')
    """

    game: str
    first: int = 0
    count: int = 100_000
    mode: str = "easy"

    def __post_init__(self) -> None:
        # ProcGen would abort the process on a bad option.
        if self.game not in GAMES:
            raise ValueError(f"unknown game {self.game!r}; choose one of {', '.join(GAMES)}")
        if self.mode not in MODES:
            raise ValueError(f"mode must be {' or '.join(MODES)}; got {self.mode!r}")
        if not (self.first >= 0 and self.count >= 1 and self.first + self.count <= LARGEST_SEED):
            raise ValueError(
                f"level seeds must lie in 0 to {LARGEST_SEED - 1}; "
                f"got {self.count} levels from {self.first}"
            )
