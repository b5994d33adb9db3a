"""Defines every setting that shapes a run's result. The defaults are Bimpala's published ones."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from bconv.envs.factories import label_of
from bconv.envs.games import (
    ENGINES,
    GYMNASIUM,
    LARGEST_SEED,
    MODES,
    MOST_ENVS,
    Levels,
    installed_engine,
)
from bconv.limits import check_size

# Many mazes and short rollouts keep a minibatch's samples apart, and each is used once.
IMITATION_DEFAULTS: Mapping[str, Any] = {
    "envs": 1024,
    "rollout": 12,
    "epochs": 1,
    "minibatches": 16,
    "optimiser": "muon",
    "learning_rate": 1.2e-3,
    "schedule": "linear",
    "discount": 0.98,
    "entropy_weight": 0.0,
}
# Each sample is used once, which about halves a step's cost. Small updates come more often, and
# shorter horizons make the advantages less noisy.
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "fast": {
        "rollout": 64,
        "epochs": 1,
        "optimiser": "muon",
        "learning_rate": 6e-4,
        "schedule": "linear",
        "discount": 0.99,
        "gae_lambda": 0.9,
        "entropy_weight": 0.003,
    },
}
# The settings that a user's own agent, or own environment, takes the place of. The first of them
# then holds its label.
REPLACED_BY: Mapping[str, tuple[str, ...]] = {
    "agent": ("architecture", "kernel_size", "width", "hidden"),
    "env": ("game", "mode", "levels", "first_level"),
}
SAVE_SECONDS = 30.0
_WARM_UP_SHARE = 0.02
_POSITIVE = math.ulp(0)
_INT64 = 2**63 - 1
# The limits of one update: so many frames take 12 TiB, and so many optimiser steps take hours.
MOST_SAMPLES, MOST_OPTIMISER_STEPS = 2**30, 10**7


def _setting(
    default: Any, meaning: str, least: float = 1, most: float = math.inf, choices: Any = None
) -> Any:
    """Declares a setting with its help text. `least` and `most` bound a number."""
    most = min(most, _INT64) if isinstance(default, int) else most
    metadata = {"meaning": meaning, "least": least, "most": most, "choices": choices}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class TrainConfig:
    """The settings of one run. `bconv train` has an option for each field."""

    method: str = _setting(
        "ppo", "imitate follows Maze's shortest paths", choices=("ppo", "imitate")
    )
    init: str = _setting("", "start from this run, checkpoint or published state_dict")
    game: str = _setting("maze", "one of ProcGen's 16 games")
    mode: str = _setting("easy", "the levels' difficulty", choices=MODES)
    levels: int = _setting(100_000, "how many levels to train on", most=LARGEST_SEED)
    first_level: int = _setting(0, "the first level's seed", 0, LARGEST_SEED - 1)
    architecture: str = _setting("bimpala", "bimpala, bimpala-bias, relu or swiglu")
    kernel_size: int = _setting(7, "the side of the filters and of the max-pools")
    width: int = _setting(32, "channels in each convolution")
    hidden: int = _setting(256, "outputs of the dense layer")
    steps: int = _setting(1_000_000, "environment steps, rounded up to whole updates")
    seed: int = _setting(0, "seeds the weights, the levels' order and the actions", 0, LARGEST_SEED)
    envs: int = _setting(64, "environments played side by side, over all processes", most=MOST_ENVS)
    rollout: int = _setting(256, "steps of each environment between updates", most=MOST_SAMPLES)
    epochs: int = _setting(3, "passes over each rollout", most=MOST_OPTIMISER_STEPS)
    minibatches: int = _setting(8, "optimiser steps in each epoch", most=MOST_OPTIMISER_STEPS)
    optimiser: str = _setting(
        "adam", "muon orthogonalises the hidden layers' steps", choices=("adam", "muon")
    )
    learning_rate: float = _setting(1e-4, "the step size", _POSITIVE)
    schedule: str = _setting(
        "constant", "linear warms the step size up, then lowers it", choices=("constant", "linear")
    )
    adam_epsilon: float = _setting(1e-5, "Adam's ε", _POSITIVE)
    discount: float = _setting(0.999, "γ", 0, 1)
    gae_lambda: float = _setting(0.95, "PPO: λ of the advantage estimate", 0, 1)
    clip: float = _setting(0.2, "PPO: the clip of the policy's ratio and the value", _POSITIVE)
    patience: int = _setting(16, "imitation: wrong moves after which a maze is given up")
    lesson_share: float = _setting(
        0.33, "imitation: the share of the steps that is learned from", _POSITIVE, 1
    )
    entropy_weight: float = _setting(0.01, "of the entropy bonus", 0)
    value_weight: float = _setting(0.5, "of the value loss", 0)
    max_gradient_norm: float = _setting(0.5, "longer gradients are scaled down to this", _POSITIVE)
    precision: str = _setting(
        "fp32", "bf16 runs the agent under autocast", choices=("fp32", "bf16")
    )
    samples_per_pass: int = _setting(
        0, "bounds the memory; 0 stands for 256 on the CPU and 4,096 on a GPU", least=0
    )
    reward_discount: float = _setting(
        0.99, "PPO: the discount of the returns whose deviation scales the rewards", 0, 1
    )
    engine: str = _setting(
        installed_engine() or ENGINES[0],
        "plays the games; each draws its own pixels",
        choices=ENGINES,
    )
    agent: str = _setting("", "your own agent, as module:factory, in place of the architecture")
    env: str = _setting("", "a Gymnasium ID, module:ID or module:factory, in place of the game")

    @staticmethod
    def create(settings: Mapping[str, Any]) -> "TrainConfig":
        """Makes a config. Missing settings come from "preset", or else the method's defaults."""
        settings = without_preset(settings)
        for name in set(settings) - {setting.name for setting in fields(TrainConfig)}:
            raise ValueError(f"unknown setting {name!r}")
        defaults = IMITATION_DEFAULTS if settings.get("method") == "imitate" else {}
        return TrainConfig(**{**defaults, **settings})

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            metadata = setting.metadata
            if setting.name == "engine" and self.env:
                object.__setattr__(self, "engine", GYMNASIUM)
            elif isinstance(setting.default, int):
                check_size(setting.name, value, metadata["most"], least=metadata["least"])
                object.__setattr__(self, setting.name, int(value))  # JSON cannot hold NumPy's
            elif expected := _expectation(value, type(setting.default), metadata):
                raise ValueError(f"{setting.name} must be {expected}; got {value!r}")
        check_size("envs × rollout", self.steps_per_update, MOST_SAMPLES)
        check_size("epochs × minibatches", self.epochs * self.minibatches, MOST_OPTIMISER_STEPS)
        if self.steps_per_update < max(2, self.minibatches):
            raise ValueError(
                f"envs × rollout is {self.steps_per_update}, too few for {self.minibatches} "
                f"minibatches; make it at least {max(2, self.minibatches)}"
            )
        self._label_own()
        if not self.env:
            self.training_levels()
        if self.method == "imitate" and (self.env or self.game != "maze"):
            raise ValueError(f"only maze has a policy to imitate; got {self.env or self.game!r}")

    def _label_own(self) -> None:
        """Stores the label of a user's agent in `architecture`, and that of an env in `game`."""
        for own, names in REPLACED_BY.items():
            if not getattr(self, own):
                continue
            label = label_of(getattr(self, own))
            for name in names:
                if (value := getattr(self, name)) not in (getattr(TrainConfig, name), label):
                    raise ValueError(f"{own} takes the place of {name}; leave out {value!r}")
            object.__setattr__(self, names[0], label)

    def training_levels(self) -> Levels:
        """The ProcGen levels to train on. A run with an `env` has none."""
        return Levels(self.game, self.first_level, self.levels, self.mode)

    @property
    def steps_per_update(self) -> int:
        return self.envs * self.rollout

    @property
    def updates(self) -> int:
        """Enough whole updates to cover `steps`."""
        return -(-self.steps // self.steps_per_update)

    @property
    def total_steps(self) -> int:
        return self.updates * self.steps_per_update

    def learning_rate_after(self, updates: int) -> float:
        if self.schedule == "constant":
            return self.learning_rate
        rising = (updates + 1) / math.ceil(_WARM_UP_SHARE * self.updates)
        return self.learning_rate * min(rising, 1 - updates / self.updates)


def without_preset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces "preset" with the settings that it stands for. Given settings override those."""
    rest = dict(settings)
    if (preset := rest.pop("preset", None)) is None:
        return rest
    if preset not in list(PRESETS):
        raise ValueError(f"preset must be {' or '.join(PRESETS)}; got {preset!r}")
    if rest.get("method") == "imitate":
        raise ValueError(f"the preset {preset} is for PPO; imitation has its own defaults")
    return {**PRESETS[preset], **rest}


def _expectation(value: Any, kind: type, metadata: Mapping[str, Any]) -> str | None:
    """What the value should have been, or None if it is fine."""
    if choices := metadata["choices"]:
        return None if value in choices else " or ".join(choices)
    if kind is str:
        return None if isinstance(value, str) else "a string"
    least, most = metadata["least"], metadata["most"]
    if isinstance(value, (int, float)) and least <= value <= min(most, sys.float_info.max):
        return None
    if most < math.inf:
        return f"a number from {least} to {most}"
    return "positive" if least == _POSITIVE else f"a number of at least {least}"
