"""Works out what a run starts from: its settings, environment and agent, new or saved."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from bconv.agents import Checkpoint, Stage, make_agent
from bconv.envs.factories import label_of, name_of
from bconv.envs.gymnasium import GymnasiumEnv
from bconv.envs.vector import Spaces
from bconv.evaluate.any_agent import build_agent, check_fit, check_learning, load_checkpoint
from bconv.storage import FilePath
from bconv.train.config import REPLACED_BY, TrainConfig, without_preset
from bconv.train.folder import RunFolder
from bconv.train.ranks import Ranks
from bconv.train.snapshot import Snapshot
from bconv.train.trainer import seeded

Start = Checkpoint | Snapshot


class Request:
    """A request holds the caller's settings, and the agent and environment that they name.

    Only the caller can name those two, since nothing that a file names is ever imported.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        own = {key: settings[key] for key in REPLACED_BY if settings.get(key) not in (None, "")}
        rest = {key: value for key, value in settings.items() if key not in REPLACED_BY}
        self.settings = rest | {key: name_of(given) for key, given in own.items()}
        self.agent = own.get("agent")
        self.env = GymnasiumEnv(own["env"]) if "env" in own else None
        self.spaces = self.env.spaces if self.env else Spaces()

    def new_config(self) -> TrainConfig:
        """The config of a new run. With `init`, that agent's architecture is the default."""
        settings = self.settings
        if init := settings.get("init"):
            found = {}
            if self.agent is None:
                agent = load_checkpoint(init, None).agent
                found = {name: getattr(agent, name) for name in REPLACED_BY["agent"]}
            settings = {**found, **settings, "init": os.fspath(init)}
        self.check_frames()
        return TrainConfig.create(settings)

    def resumed_config(self, folder: RunFolder) -> TrainConfig:
        """The config of the run in `folder`, checked against this request.

        An agent may come under another name, since its layers are compared with the saved ones. An
        environment may come from another module, such as a script that was `__main__` before.
        """
        stored, settings = folder.read_config(), dict(self.settings)
        if stored.agent and self.agent is not None:
            settings["agent"] = stored.agent
        if stored.env and self.env and label_of(self.env.name) == stored.game:
            settings["env"] = stored.env
        config = resumed_config(folder, settings)  # first, as it asks for an agent left out
        self.check_frames()
        return config

    def check_frames(self) -> None:
        """Refuses channels-first or float frames for bconv's agents, which would misread them."""
        shape, _, dtype = self.spaces
        if self.agent is None and (dtype != "uint8" or len(shape) != 3 or shape[0] < shape[2]):
            raise ValueError(
                "bconv's architectures take uint8 frames [height, width, channels], but env gives "
                f"{dtype} {list(shape)}; wrap the environment, or give an agent of your own"
            )

    def start(self, config: TrainConfig, ranks: Ranks, folder: RunFolder | None = None) -> Start:
        """The last save in `folder`, or else the initial agent. Only the leader reads files."""
        with seeded(config.seed):
            module = None if self.agent is None else build_agent(self.agent, self.spaces)
            if module is not None:
                check_learning(module, self.spaces)

        def read() -> Start:
            snapshot = folder.read_snapshot(module) if folder else None
            if folder and snapshot:
                _check_continuation(snapshot, config, folder)
            checkpoint = (
                snapshot.checkpoint if snapshot else self._initial_checkpoint(config, module)
            )
            if module is None and (self.env or config.init):
                check_fit(checkpoint.agent, self.spaces)
            return snapshot or checkpoint

        def stored() -> tuple[Any, dict[str, Any], dict[str, str]]:
            start = read()
            return type(start), start.tensors(), start.notes()

        if ranks.count == 1:
            return read()
        # Not pickled: each process has its own instance of a user's module.
        kind, tensors, notes = ranks.on_leader(stored)
        return kind.from_stored(tensors, notes, module)

    def _initial_checkpoint(self, config: TrainConfig, module: nn.Module | None) -> Checkpoint:
        if config.init:
            start = load_checkpoint(config.init, module)
            _check_sizes(start.agent, config, config.init)
        elif module is None:
            sizes = (getattr(config, name) for name in REPLACED_BY["agent"])
            shape, actions, _ = self.spaces
            with seeded(config.seed):
                start = Checkpoint(make_agent(*sizes, actions=actions, frame_shape=shape))
        else:
            start = Checkpoint(module)
        start.tensors()  # refuses an agent that could not be saved
        return start


def resumed_config(folder: RunFolder, settings: Mapping[str, Any]) -> TrainConfig:
    """The folder's settings. Of those given, only `steps` may differ."""
    stored, given = asdict(folder.read_config()), without_preset(settings)
    for name in REPLACED_BY:
        if stored[name] and not given.get(name):
            raise ValueError(
                f"the run in {folder.path} has the {name} {stored[name]!r}, and bconv imports "
                f"nothing that a file names; give it again with --{name}, or {name}= in Python"
            )
    for name, value in given.items():
        if name != "steps" and value != stored.get(name, value):
            raise ValueError(
                f"the run in {folder.path} has {name} {stored[name]!r}, not {value!r}; only steps "
                "can change. Start a new run with --init to change more"
            )
    return TrainConfig.create({**stored, **given})


def stage_of(config: TrainConfig, steps: int) -> Stage:
    if config.env:
        return Stage(config.method, None, steps, env=config.env)
    return Stage(config.method, config.training_levels(), steps, config.engine)


def _check_continuation(snapshot: Snapshot, config: TrainConfig, folder: RunFolder) -> None:
    _check_sizes(snapshot.checkpoint.agent, config, folder.state)
    steps = snapshot.updates * config.steps_per_update
    stage, envs = snapshot.checkpoint.history[-1], len(snapshot.statistics["episodes"])
    if stage != stage_of(config, steps) or envs != config.envs:
        raise ValueError(f"{folder.state} does not belong to the settings in {folder.config}")
    if snapshot.updates > config.updates:
        raise ValueError(f"the run has taken {steps} steps already; got steps {config.steps}")


def _check_sizes(agent: nn.Module, config: TrainConfig, source: FilePath) -> None:
    for name in () if config.agent else REPLACED_BY["agent"]:
        if (found := getattr(agent, name)) != (wanted := getattr(config, name)):
            raise ValueError(f"the agent in {source} has {name} {found!r}, not {wanted!r}")
