"""Starts or resumes a run, and keeps its folder up to date."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from bconv.agents import Checkpoint
from bconv.envs.vector import require_engine
from bconv.storage import FilePath
from bconv.train.clock import Clock
from bconv.train.collapse import CollapseDetector
from bconv.train.config import SAVE_SECONDS, TrainConfig
from bconv.train.device import choose_device
from bconv.train.folder import RunFolder
from bconv.train.forward import DivergedError
from bconv.train.games import make_games
from bconv.train.imitation import Imitation
from bconv.train.memory import check_memory
from bconv.train.metrics import ACTIVITIES, Metrics
from bconv.train.ppo import PPO
from bconv.train.ranks import ALONE, Ranks, process_group
from bconv.train.snapshot import Snapshot
from bconv.train.start import Request, Start, stage_of
from bconv.train.tensorboard_log import open_tensorboard
from bconv.train.trainer import Trainer, derived_seed

METHODS: dict[str, type[Trainer]] = {"ppo": PPO, "imitate": Imitation}


def train(
    out: FilePath,
    *,
    agent: nn.Module | Callable[..., nn.Module] | str | None = None,
    env: str | Callable[[], Any] | None = None,
    preset: str | None = None,
    resume: bool = False,
    device: str = "auto",
    **settings: Any,
) -> nn.Module:
    """Trains an agent to the end, and keeps the run in a folder.

    Args:
        out: the run's folder.
        agent: a module that maps frames [N, H, W, C] to logits [N, actions] or a `Categorical`, and
            values [N]. It is trained in place. Or a function or class that makes one, or the
            `module:name` of that. By default, the setting `architecture` names one of bconv's.
        env: a Gymnasium ID, or a function that makes an environment. It must observe images and
            have discrete actions. By default, the setting `game` names one of ProcGen's.
        preset: "fast" takes the place of the published settings.
        resume: go on with the run in `out`. Its `agent` and `env`, if any, must be given again.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        settings: the fields of `TrainConfig`, which :doc:`/docs/training` lists.

    Returns:
        The trained agent.

    Example:
        >>> from bconv.train.run import train
        >>> agent = train("runs/tiny", game="starpilot", steps=16, envs=2, rollout=8, device="cpu")
        >>> logits, values = agent(torch.zeros(1, 64, 64, 3, dtype=torch.uint8))
        >>> logits.shape
        torch.Size([1, 15])
    """
    given = settings | {"agent": agent, "env": env, "preset": preset}
    with open_run(out, given, resume, device) as run:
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
    """Starts or resumes the run in `out`, and holds its folder's lock.

    Under torchrun the processes train together, and only the first reads and writes files.

    `settings` may hold `train`'s `agent`, `env` and `preset`. With `jobs`, the run is this
    process's alone, and one of so many that share the device.
    """
    place, folder, request = choose_device(device), RunFolder(out), Request(settings)
    with process_group(place, alone=jobs is not None) as ranks, ExitStack() as stack:

        def resolve_config() -> TrainConfig:
            if not resume:
                folder.refuse_existing_run()
            config = request.resumed_config(folder) if resume else request.new_config()
            require_engine(config.engine)
            check_memory(config, place, ranks.count, spaces=request.spaces)
            if not resume:
                return config
            stack.enter_context(folder.locked())  # only now, since it makes a file
            return request.resumed_config(folder)

        # Settings that fail do so here, before the folder changes.
        config = ranks.on_leader(resolve_config)
        start = request.start(config, ranks, folder if resume else None)
        run = Run(folder, config, request, start, place, ranks, jobs or 1)
        stack.callback(run.trainer.release_graphs)

        def prepare_folder() -> None:
            if not resume:
                stack.enter_context(folder.locked())
                folder.refuse_existing_run()
            folder.write_config(run.config)
            folder.trim_metrics(run.trainer.updates)
            for metrics in folder.read_metrics():
                run.detect_collapse(metrics)
            run.log_to_tensorboard = stack.enter_context(
                open_tensorboard(folder.tensorboard, run.trainer.steps)
            )

        ranks.on_leader(prepare_folder)
        yield run


def dry_run(config: TrainConfig, device: torch.device) -> None:
    """Makes a run's first update, in which a GPU's kernels are chosen, and keeps nothing of it."""
    request = Request(asdict(config))
    with suppress(DivergedError):
        start = request.start(config, ALONE)
        trainer = Run(RunFolder(""), config, request, start, device, ALONE).trainer
        try:
            trainer.update()
        finally:
            trainer.release_graphs()


class Run:
    """A run joins a trainer to its folder. Iterate over `updates()` to train it."""

    def __init__(
        self,
        folder: RunFolder,
        config: TrainConfig,
        request: Request,
        start: Start,
        device: torch.device,
        ranks: Ranks,
        jobs: int = 1,
    ) -> None:
        self.folder, self.config, self.ranks, self.jobs = folder, config, ranks, jobs
        self.env, self.detect_collapse = request.env, CollapseDetector(request.spaces.actions)
        # Counts this process's time since the run was opened; "saving" includes the logs.
        self.clock = Clock()
        self.log_to_tensorboard: Callable[[Metrics], None] = lambda metrics: None
        if isinstance(start, Snapshot):
            self.agent, self.history = start.checkpoint.agent, start.checkpoint.history[:-1]
            self.trainer = self._make_trainer(device, start.updates)
            start.restore(self.trainer)
        else:
            self.agent, self.history = start.agent, start.history
            self.trainer = self._make_trainer(device, 0)
            if start.value_unit is not None:
                self.trainer.rescale_values(start.value_unit)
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
        games = make_games(config, device, envs, seed, self.jobs, self.env)
        agent = self.agent.to(device).float()  # `to` would make complex weights real
        return METHODS[config.method](agent, games, config, ranks)

    def updates(self, save_seconds: float = SAVE_SECONDS) -> Iterator[Metrics]:
        """Trains to the end, and yields each update's metrics.

        It saves at the start, at the end, and after any update `save_seconds` past the last save.
        """
        if not save_seconds >= 0:
            raise ValueError(f"the seconds between saves must be at least 0; got {save_seconds}")
        self._save()
        while self.trainer.updates < self.config.updates:
            number = self.trainer.updates + 1
            try:
                metrics = self.trainer.update()
                self._record(metrics, save_seconds)
            except DivergedError as error:
                advice = "try a lower learning rate"
                if not self.trainer.collector.frames.isfinite().all():
                    advice = "the environment gave frames with NaN or infinite values"
                raise DivergedError(
                    f"training stopped in update {number}: {error}. {self.folder.checkpoint} holds "
                    f"the weights after {self.saved_steps} steps; {advice}"
                ) from None
            yield metrics

    def _record(self, metrics: Metrics, save_seconds: float) -> None:
        for activity in ACTIVITIES:
            self.clock.seconds[activity] += getattr(metrics, f"{activity}_seconds")

        def log() -> bool:
            self.folder.append_metrics(metrics)
            self.log_to_tensorboard(metrics)
            if collapse := self.detect_collapse(metrics):
                warnings.warn(f"in {self.folder.path}, {collapse}", stacklevel=1)
            return time.monotonic() - self._saved_at >= save_seconds

        with self.clock.timing("saving"):
            due = self.ranks.on_leader(log)
        if due or metrics.update == self.config.updates:
            with self.clock.timing("inference"):
                self.trainer.check_outputs()
            self._save()

    def _save(self) -> None:
        trainer, stage = self.trainer, stage_of(self.config, self.trainer.steps)
        checkpoint = Checkpoint(self.agent, [*self.history, stage], trainer.value_unit)
        with self.clock.timing("saving"):
            snapshot = Snapshot.take(trainer, checkpoint)
            self.ranks.on_leader(lambda: self.folder.write_snapshot(snapshot))
        self.saved_steps, self._saved_at = trainer.steps, time.monotonic()
