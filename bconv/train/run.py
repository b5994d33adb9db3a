"""Starts or resumes a run, and keeps its folder up to date."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch

from bconv.agents import Checkpoint, Impala, Stage, make_agent
from bconv.envs.vector import require_engine
from bconv.storage import FilePath
from bconv.train.board import open_board
from bconv.train.clock import Clock
from bconv.train.config import SAVE_SECONDS, TrainConfig
from bconv.train.device import choose_device
from bconv.train.folder import RunFolder
from bconv.train.games import make_games
from bconv.train.imitation import Imitation
from bconv.train.memory import check_memory
from bconv.train.metrics import ACTIVITIES, Metrics
from bconv.train.ppo import PPO
from bconv.train.ranks import ALONE, Ranks, joined
from bconv.train.snapshot import Snapshot
from bconv.train.trainer import DivergedError, Trainer, derived_seed

METHODS: dict[str, type[Trainer]] = {"ppo": PPO, "imitate": Imitation}
AGENT_SETTINGS = ("architecture", "kernel_size", "width", "hidden")


def train(out: FilePath, *, resume: bool = False, device: str = "auto", **settings: Any) -> Impala:
    """Trains to the end in the folder `out`. `settings` are the fields of `TrainConfig`."""
    with open_run(out, settings, resume, device) as run:
        for _ in run.updates():
            pass
        return run.agent


@contextmanager
def open_run(
    out: FilePath,
    settings: Mapping[str, Any],
    resume: bool = False,
    device: str = "auto",
    jobs: int | None = None,
) -> Iterator["Run"]:
    """Under torchrun the processes train together, and only the first reads and writes files.

    With `jobs`, the run is this process's alone, and one of so many that share the device.
    """
    place, folder = choose_device(device), RunFolder(out)
    with joined(place, alone=jobs is not None) as ranks, ExitStack() as stack:

        def check(config: TrainConfig) -> None:
            require_engine(config.engine)
            check_memory(config, place, ranks.count)

        def prepare() -> tuple[TrainConfig, Checkpoint | Snapshot]:
            if not resume:
                folder.refuse_existing_run()
                return _beginning(settings, check)
            check(resumed_config(folder, settings))  # before the lock's file is made
            stack.enter_context(folder.locked())
            return _continuation(folder, resumed_config(folder, settings))

        # Settings that fail do so here, before the folder changes.
        run = Run(folder, *ranks.on_leader(prepare), place, ranks, jobs or 1)
        stack.callback(run.trainer.release_graphs)

        def claim() -> None:
            if not resume:
                stack.enter_context(folder.locked())
                folder.refuse_existing_run()
            folder.write_config(run.config)
            folder.trim_metrics(run.trainer.updates)
            run.mirror = stack.enter_context(open_board(folder.tensorboard, run.trainer.steps))

        ranks.on_leader(claim)
        yield run


def rehearse(config: TrainConfig, device: torch.device) -> None:
    """Makes a run's first update, in which a GPU's kernels are chosen, and keeps nothing of it."""
    with suppress(DivergedError):
        trainer = Run(RunFolder(""), *_beginning(asdict(config)), device, ALONE).trainer
        try:
            trainer.update()
        finally:
            trainer.release_graphs()


def resumed_config(folder: RunFolder, settings: Mapping[str, Any]) -> TrainConfig:
    """The folder's settings. Of those given, only `steps` may differ."""
    stored = asdict(folder.read_config())
    config = TrainConfig.create({**stored, **settings})
    for name, value in settings.items():
        if name != "steps" and value != stored[name]:
            raise ValueError(
                f"the run in {folder.path} has {name} {stored[name]!r}, not {value!r}; only steps "
                "can change. Start a new run with --init to change more"
            )
    return config


def _beginning(
    settings: Mapping[str, Any], check: Callable[[TrainConfig], None] = lambda config: None
) -> tuple[TrainConfig, Checkpoint]:
    """`check` sees the settings before any weights are made."""
    if not settings.get("init"):
        config = TrainConfig.create(settings)
        check(config)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            return config, Checkpoint(make_agent(*(getattr(config, n) for n in AGENT_SETTINGS)))
    start = Checkpoint.load(settings["init"])
    found = {name: getattr(start.agent, name) for name in AGENT_SETTINGS}
    config = TrainConfig.create({**found, **settings, "init": os.fspath(settings["init"])})
    _check_agent(start.agent, config, config.init)
    check(config)
    return config, start


def _continuation(
    folder: RunFolder, config: TrainConfig
) -> tuple[TrainConfig, Checkpoint | Snapshot]:
    snapshot = folder.read_snapshot()
    if snapshot is None:
        return _beginning(asdict(config))
    _check_agent(snapshot.checkpoint.agent, config, folder.state)
    steps = snapshot.updates * config.steps_per_update
    stage, envs = snapshot.checkpoint.history[-1], len(snapshot.statistics["episodes"])
    if stage != _stage(config, steps) or envs != config.envs:
        raise ValueError(f"{folder.state} does not belong to the settings in {folder.config}")
    if snapshot.updates > config.updates:
        raise ValueError(f"the run has taken {steps} steps already; got steps {config.steps}")
    return config, snapshot


def _stage(config: TrainConfig, steps: int) -> Stage:
    return Stage(config.method, config.training_levels(), steps, config.engine)


def _check_agent(agent: Impala, config: TrainConfig, source: FilePath) -> None:
    for name in AGENT_SETTINGS:
        if (found := getattr(agent, name)) != (wanted := getattr(config, name)):
            raise ValueError(f"the agent in {source} has {name} {found!r}, not {wanted!r}")


class Run:
    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        start: Checkpoint | Snapshot,
        device: torch.device,
        ranks: Ranks,
        jobs: int = 1,
    ) -> None:
        self.folder, self.config, self.ranks, self.jobs = folder, config, ranks, jobs
        # Of this process since the start or the resumption; "saving" includes the logs.
        self.clock = Clock()
        self.mirror: Callable[[Metrics], None] = lambda metrics: None
        if isinstance(start, Snapshot):
            self.agent, self.history = start.checkpoint.agent, start.checkpoint.history[:-1]
            self.trainer = self._make_trainer(device, start.updates)
            start.restore(self.trainer)
        else:
            self.agent, self.history = start.agent, start.history
            self.trainer = self._make_trainer(device, 0)
            if start.value_unit is not None:
                self.trainer.adopt_values(start.value_unit)
        self.trainer.check_outputs()
        self.saved_steps = self.trainer.steps

    def _make_trainer(self, device: torch.device, updates: int) -> Trainer:
        config, ranks = self.config, self.ranks
        envs, rest = divmod(config.envs, ranks.count)
        if rest or envs * config.rollout < config.minibatches:
            raise ValueError(
                f"{ranks.count} processes cannot share {config.envs} envs evenly, with a sample "
                "each in every minibatch; make envs a larger multiple of the processes"
            )
        seed = derived_seed(config.seed, ranks.rank, updates, 1)
        games = make_games(config, device, envs, seed, self.jobs)
        agent = self.agent.to(device, torch.float32)
        return METHODS[config.method](agent, games, config, ranks)

    def updates(self, save_seconds: float = SAVE_SECONDS) -> Iterator[Metrics]:
        """Saves at the start, at the end, and after any update `save_seconds` past a save."""
        if not save_seconds >= 0:
            raise ValueError(f"the seconds between saves must be at least 0; got {save_seconds}")
        self._save()
        while self.trainer.updates < self.config.updates:
            number = self.trainer.updates + 1
            try:
                metrics = self.trainer.update()
                self._record(metrics, save_seconds)
            except DivergedError as error:
                raise DivergedError(
                    f"training stopped in update {number}: {error}. {self.folder.checkpoint} holds "
                    f"the weights after {self.saved_steps} steps; try a lower learning rate"
                ) from None
            yield metrics

    def _record(self, metrics: Metrics, save_seconds: float) -> None:
        for activity in ACTIVITIES:
            self.clock.seconds[activity] += getattr(metrics, f"{activity}_seconds")

        def log() -> bool:
            self.folder.append_metrics(metrics)
            self.mirror(metrics)
            return time.monotonic() - self._saved_at >= save_seconds

        with self.clock.timing("saving"):
            due = self.ranks.on_leader(log)
        if due or metrics.update == self.config.updates:
            with self.clock.timing("inference"):
                self.trainer.check_outputs()
            self._save()

    def _save(self) -> None:
        trainer, stage = self.trainer, _stage(self.config, self.trainer.steps)
        checkpoint = Checkpoint(self.agent, [*self.history, stage], trainer.value_unit)
        with self.clock.timing("saving"):
            snapshot = Snapshot.take(trainer, checkpoint)
            self.ranks.on_leader(lambda: self.folder.write_snapshot(snapshot))
        self.saved_steps, self._saved_at = trainer.steps, time.monotonic()
