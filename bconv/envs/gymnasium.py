"""Plays any Gymnasium environment with image observations and discrete actions, in batches.

Each episode is reset with a seed of its own. So a game's state is that seed and the actions since,
and playing them again restores it, with nothing pickled.
"""

import functools
import struct
import weakref
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bconv.envs.factories import import_attribute, name_of
from bconv.envs.games import FIRST_TEST_SEED, GYMNASIUM, LARGEST_SEED, MOST_ENVS
from bconv.envs.vector import Frames, NoGameStateError, Spaces, Step, require_engine
from bconv.limits import check_size

TRAINING_SEEDS, TEST_SEEDS = range(FIRST_TEST_SEED), range(FIRST_TEST_SEED, LARGEST_SEED)
# A state opens with the game's stream of seeds, its episode's number and its frame's checksum.
_HEADER = struct.Struct("<QQI")


class GymnasiumEnv:
    """An environment that has been found and checked, and of which batches can be made.

    `env` is a Gymnasium ID, `module:ID` if importing the module registers it, a function that
    makes a new environment in each call, or `module:function`. `spaces` describes its frames and
    actions.

        env = GymnasiumEnv("minigrid:MiniGrid-Empty-5x5-v0")
        frames = env.batch(count=8, seed=0).first_frames()  # [8, 7, 7, 3]
    """

    def __init__(self, env: str | Callable[[], Any]) -> None:
        require_engine(GYMNASIUM)
        self.name, self._factory = name_of(env), _factory_of(env)
        with closing(self.make()) as sample:
            self._key, image = _image_of(sample.observation_space, self.name)
            actions, self.first_action = _actions_of(sample.action_space, self.name)
            shape = (*image.shape, 1) if len(image.shape) == 2 else image.shape
            self.spaces = Spaces(shape, actions, "uint8" if image.dtype == np.uint8 else "float32")
            self._check_interface(sample)

    def _check_interface(self, sample: Any) -> None:
        try:
            first, _ = sample.reset(seed=TEST_SEEDS.start)
            second, reward, _, _, _ = sample.step(self.first_action)
            float(reward)
        except Exception as error:  # the user's code
            raise ValueError(
                f"env {self.name!r} must return (observation, info) from reset(seed=...), and "
                "(observation, reward, terminated, truncated, info) from step(action); a trial "
                f"failed with {error!r}"
            ) from error
        self.frame(first)
        self.frame(second)

    def make(self) -> Any:
        import gymnasium

        try:
            made = self._factory()
        except Exception as error:  # the user's code, or one of Gymnasium's own types
            raise ValueError(
                f"env {self.name!r} could not be made: {error!r}. Give a Gymnasium ID, module:ID "
                "if a module registers it, or a function without arguments"
            ) from error
        if not isinstance(made, gymnasium.Env):
            raise ValueError(
                f"env {self.name!r} must make one gymnasium.Env; got a {type(made).__name__}"
            )
        return made

    def frame(self, observation: Any) -> Frames:
        """The observation's image, checked and copied, since the environment may overwrite it."""
        image = np.array(observation if self._key is None else observation[self._key])
        image = image[..., None] if image.ndim == 2 else image
        if image.shape != self.spaces.frame_shape:
            raise ValueError(
                f"env {self.name!r} declares frames of {list(self.spaces.frame_shape)}, but gave "
                f"{list(image.shape)}"
            )
        frame = image.astype(self.spaces.dtype, copy=False)
        # A wrapper that scales frames to 0–1 and keeps their space would leave the agent blind.
        if frame is not image and frame.dtype == np.uint8 and not np.array_equal(frame, image):
            raise ValueError(
                f"env {self.name!r} declares uint8 frames, but gave {image.dtype} values that "
                "uint8 cannot hold; set the dtype of its observation_space"
            )
        return frame

    def batch(self, count: int, seed: int, seeds: range = TRAINING_SEEDS) -> "GymnasiumGames":
        """`count` games that draw their episodes' seeds from `seeds`, in an order `seed` fixes."""
        check_size("the number of environments", count, MOST_ENVS)
        streams = np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist()
        games = [_Game(self, stream, seeds) for stream in streams]
        if len({id(game.env.unwrapped) for game in games}) < count:
            raise ValueError(f"env {self.name!r} must make a new environment in each call")
        return GymnasiumGames(games)


class _Game:
    """One environment, with the seed and the actions that led to its present frame."""

    def __init__(self, source: GymnasiumEnv, stream: int, seeds: range) -> None:
        self.source, self.seeds, self.env = source, seeds, source.make()
        weakref.finalize(self, self.env.close)
        self.start(stream, 0)

    def start(self, stream: int, episode: int) -> None:
        self.stream, self.episode, self.actions = stream, episode, array("i")
        seed = self.seeds[np.random.default_rng([stream, episode]).integers(len(self.seeds))]
        self.frame = self.source.frame(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> tuple[float, bool, Frames | None]:
        """The reward, whether the episode ended, and its last frame if it was only truncated."""
        self.actions.append(action)
        action += self.source.first_action
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self.frame = last = self.source.frame(observation)
        if terminated or truncated:
            self.start(self.stream, self.episode + 1)
        cut_short = truncated and not terminated
        return float(reward), terminated or truncated, last if cut_short else None

    def state(self) -> bytes:
        header = _HEADER.pack(self.stream, self.episode, zlib.crc32(self.frame.tobytes()))
        return header + self.actions.tobytes()

    def replay(self, state: bytes) -> bool:
        """Plays a state's seed and actions again, and tells whether they led to the same frame."""
        self.start(*_HEADER.unpack_from(state)[:2])
        for action in array("i", state[_HEADER.size :]):
            self.step(action)
        return self.state() == state


class GymnasiumGames:
    """A batch of Gymnasium games, which step one after another in the caller's thread."""

    def __init__(self, games: Sequence[_Game]) -> None:
        self._games = games
        self._truncated: dict[int, Frames] = {}

    def first_frames(self) -> Frames:
        return np.stack([game.frame for game in self._games])

    def step(self, actions: NDArray[np.int64]) -> Step:
        pairs = zip(self._games, actions.tolist(), strict=True)
        outcomes = [game.step(action) for game, action in pairs]
        rewards, ended, last_frames = zip(*outcomes, strict=True)
        self._truncated = {i: frame for i, frame in enumerate(last_frames) if frame is not None}
        return Step(self.first_frames(), np.array(rewards, np.float32), np.array(ended, np.bool_))

    def truncated(self) -> dict[int, Frames]:
        """By game, the last frames of the episodes that the last step cut short."""
        return self._truncated

    def states(self, indices: Iterable[int] | None = None) -> list[bytes]:
        chosen = self._games if indices is None else [self._games[index] for index in indices]
        return [game.state() for game in chosen]

    def restore(self, states: Sequence[bytes]) -> None:
        """Replays the states. If that fails, every game is left at the start of a new episode."""
        if not all(game.replay(state) for game, state in zip(self._games, states, strict=True)):
            for game in self._games:
                game.start(game.stream, game.episode + 1)
            raise NoGameStateError("the same seeds and actions now lead to other frames")


def _factory_of(env: Any) -> Callable[[], Any]:
    import gymnasium

    if isinstance(env, str):
        function = import_attribute("env", env) if ":" in env else None
        return function if callable(function) else functools.partial(gymnasium.make, env)
    if not callable(env):
        raise ValueError(
            "env must be a Gymnasium ID or a function that makes an environment, since several "
            f"play at once; got a {type(env).__name__}"
        )
    return env


def _image_of(space: Any, name: str) -> tuple[str | None, Any]:
    """The key of the image in an observation that is a dictionary, and the image's space."""
    from gymnasium.spaces import Box, Dict

    parts: dict[Any, Any] = dict(space.spaces) if isinstance(space, Dict) else {None: space}
    images = [(k, s) for k, s in parts.items() if isinstance(s, Box) and len(s.shape) >= 2]
    if len(images) != 1:
        raise ValueError(
            f"env {name!r} must observe an image: a Box of two or more dimensions, or a Dict with "
            f"just one such; got {space}. gymnasium.wrappers.AddRenderObservation makes one"
        )
    return images[0]


def _actions_of(space: Any, name: str) -> tuple[int, int]:
    """The number of actions, and the first one's index."""
    from gymnasium.spaces import Discrete

    if not isinstance(space, Discrete):
        raise ValueError(f"env {name!r} must have Discrete actions; got {space}")
    return int(space.n), int(space.start)
