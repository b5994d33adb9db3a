"""Defines the interface of a batch of games, and implements it on ProcGen and on envpool."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bconv.envs.bindings import Frames as Frames, copied_into, installed_binding
from bconv.envs.games import (
    ENGINES,
    GYMNASIUM,
    LARGEST_SEED,
    MOST_ENVS,
    Levels,
    installed_engine,
    is_installed,
)
from bconv.limits import check_size

# As an action, it ends the episode. ProcGen only.
GIVE_UP = -1
_MOST_THREADS = 4096
_WHEELS = "has wheels for Python 3.10 to 3.13 on x86-64 Linux"
# The Debian packages that hold each library. Only envpool 1.2.5 on Arm, which Python 3.11 gets,
# brings no Qt of its own.
_SYSTEM_PACKAGES = {
    ("libGL.", "libglib", "libgthread"): "libgl1 libglib2.0-0",
    ("libQt5",): "libqt5gui5",
}


class Spaces(NamedTuple):
    """A game's frames, and the number of its actions. The defaults are ProcGen's."""

    frame_shape: tuple[int, ...] = (64, 64, 3)
    actions: int = 15
    dtype: str = "uint8"


class Step(NamedTuple):
    """The result of one step of a batch.

    Where an episode ended, by a time-out too, the frame is already the next level's first.
    """

    frames: Frames
    rewards: NDArray[np.float32]
    ended: NDArray[np.bool_]


class Environments(Protocol):
    """A batch of games that step together, and start a new episode when one ends."""

    def first_frames(self) -> Frames:
        """[count, *frame_shape], before the first step or after `restore`."""

    def step(self, actions: NDArray[np.int64]) -> Step: ...

    def states(self, indices: Iterable[int] | None = None) -> list[bytes]:
        """All that decides these games' futures, random generators included. None: every game."""

    def restore(self, states: Sequence[bytes]) -> None:
        """Takes one state per game. ProcGen aborts on bytes that `states` could not have given."""


class MissingDependencyError(RuntimeError):
    """A package or a system library is missing. The message says how to install it."""


class NoGameStateError(RuntimeError):
    """The games' state cannot be read or restored."""

    def __init__(
        self,
        reason: str = "this needs the games' state, which envpool does not expose; "
        f"ProcGen does, and {_WHEELS}",
    ) -> None:
        super().__init__(reason)


def make_environments(
    levels: Levels,
    count: int,
    seed: int,
    threads: int = 0,
    engine: str | None = None,
    frames: Frames | None = None,
) -> Environments:
    """Starts a batch of ProcGen games.

    Args:
        levels: what the games draw their levels from.
        count: the number of games.
        seed: fixes the order of the levels.
        threads: with none, the games step in the caller's thread, since others would fight torch's.
        engine: "procgen" or "envpool"; by default the first of them that is installed.
        frames: uint8 [count, 64, 64, 3] for the games to draw into. Each step then overwrites the
            results of the last.

    Returns:
        The games. Their `step` takes actions [count], and gives the frames [count, 64, 64, 3], the
        rewards [count], and where an episode ended [count].

    Example:
        >>> from bconv.envs.games import Levels
        >>> from bconv.envs.vector import make_environments
        >>> games = make_environments(Levels("maze"), count=4, seed=0)
        >>> frames, rewards, ended = games.step(np.zeros(4, np.int64))
        >>> frames.shape
        (4, 64, 64, 3)
    """
    check_size("the number of environments", count, MOST_ENVS)
    check_size("seed", seed, LARGEST_SEED, least=0)
    check_size("threads", threads, _MOST_THREADS, least=0)
    if frames is not None and not (
        (frames.shape, frames.dtype) == ((count, 64, 64, 3), np.uint8) and frames.flags.carray
    ):
        raise ValueError(
            f"frames must be a writable, contiguous uint8 array [{count}, 64, 64, 3]; "
            f"got {frames.dtype} {list(frames.shape)}"
        )
    if engine not in (None, *ENGINES):
        raise ValueError(f"engine must be {' or '.join(ENGINES)}; got {engine!r}")
    engine = require_engine(engine)
    try:
        return _ENGINE_CLASSES[engine](levels, count, seed, threads, frames)
    except (ImportError, OSError) as error:
        advice = "".join(
            f". It needs system libraries; on Debian or Ubuntu: sudo apt-get install {packages}"
            for libraries, packages in _SYSTEM_PACKAGES.items()
            if any(library in str(error) for library in libraries)
        )
        raise MissingDependencyError(f"{engine} could not be loaded ({error}){advice}") from error


def require_engine(engine: str | None) -> str:
    """`engine`, or the default one for None. Raises unless it is installed."""
    if engine == GYMNASIUM:
        if not is_installed(engine):
            raise MissingDependencyError("env needs Gymnasium; run: pip install gymnasium")
        return engine
    if (installed := installed_engine()) is None:
        raise MissingDependencyError(
            "ProcGen is not installed. In bconv's checkout, run: pip install '.[lab]'. ProcGen "
            f"{_WHEELS}, where before 3.13 it holds NumPy below 2. Elsewhere the extra installs "
            "envpool, but no engine on Arm under Python 3.10, or on an Intel Mac under a later one"
        )
    if engine and not is_installed(engine):
        raise MissingDependencyError(
            f"the run's games are played by {engine}, which is not installed, and {installed} "
            f"draws other pixels. Install {engine}, or start a new run on {installed}; --init "
            "takes over an old run's weights"
        )
    return engine or installed


class ProcgenEnvironments:
    """A batch of games on ProcGen itself."""

    def __init__(
        self, levels: Levels, count: int, seed: int, threads: int = 0, frames: Frames | None = None
    ) -> None:
        self._count, self._game = count, levels.game
        self._games = installed_binding()(
            count,
            frames,
            env_name=levels.game,
            start_level=levels.first,
            num_levels=levels.count,
            distribution_mode=levels.mode,
            rand_seed=seed,
            num_threads=threads,
        )

    def first_frames(self) -> Frames:
        return self._games.frames()

    def step(self, actions: NDArray[np.int64]) -> Step:
        actions = np.asarray(actions)
        # procgen-gym would broadcast a single action to every game.
        if actions.shape != (self._count,):
            raise ValueError(
                f"actions must be [{self._count}], one for each game; got {list(actions.shape)}"
            )
        return Step(*self._games.step(actions))

    def states(self, indices: Iterable[int] | None = None) -> list[bytes]:
        # ProcGen's own get_state reads every game, and each costs more than a step.
        games = range(self._count)  # indexing it checks the bounds, which the C library does not
        return [self._games.state(games[i]) for i in (games if indices is None else indices)]

    def restore(self, states: Sequence[bytes]) -> None:
        if len(states) != self._count:
            raise ValueError(f"there are {self._count} games; got {len(states)} states")
        if not all(state.startswith(self._header) for state in states):
            raise ValueError("the states come from another game or another version of ProcGen")
        self._games.restore(states)

    @functools.cached_property
    def _header(self) -> bytes:
        """A state opens with ProcGen's format version and the game's name, behind its length."""
        return self.states([0])[0][: 8 + len(self._game)]


class EnvpoolEnvironments:
    """A batch of games on envpool's port of ProcGen, which does not expose their state."""

    def __init__(
        self, levels: Levels, count: int, seed: int, threads: int = 0, frames: Frames | None = None
    ) -> None:
        import envpool

        self._frames = frames
        # envpool seeds game i with seed + i, so neighbouring seeds would share their games.
        first_seed = int(np.random.default_rng(seed).integers(LARGEST_SEED - count))
        self._games = envpool.make_gymnasium(
            f"{levels.game.capitalize()}{levels.mode.capitalize()}-v0",
            num_envs=count,
            start_level=levels.first,
            num_levels=levels.count,
            channel_first=False,
            seed=first_seed,
            num_threads=max(1, threads),
        )

    def first_frames(self) -> Frames:
        return copied_into(self._frames, self._games.reset()[0])

    def step(self, actions: NDArray[np.int64]) -> Step:
        frames, rewards, terminated, truncated, _ = self._games.step(actions.astype(np.int32))
        ended = terminated | truncated
        if ended.any():
            # Left alone, envpool would spend the agent's next step on the reset.
            frames[ended] = self._games.reset(np.flatnonzero(ended).astype(np.int32))[0]
        return Step(copied_into(self._frames, frames), rewards, ended)

    def states(self, indices: Iterable[int] | None = None) -> list[bytes]:
        raise NoGameStateError

    def restore(self, states: Sequence[bytes]) -> None:
        raise NoGameStateError


_ENGINE_CLASSES: dict[str, Callable[..., Environments]] = {
    "procgen": ProcgenEnvironments,
    "envpool": EnvpoolEnvironments,
}
