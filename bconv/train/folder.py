"""Reads and writes a run's files. Whenever the writing stops, the run can be resumed."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout
from torch import nn

from bconv.agents import Checkpoint
from bconv.agents.checkpoint import CHECKPOINT_NAME
from bconv.json_format import JsonFormat
from bconv.storage import FilePath
from bconv.train.config import TrainConfig
from bconv.train.metrics import Metrics
from bconv.train.snapshot import Snapshot

CONFIG_FORMAT = JsonFormat("bconv-run", 3, "a run's settings")


class RunFolder:
    """The paths of one run's files, and the methods that read and write them."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / CHECKPOINT_NAME
        self.state = self.path / "state.safetensors"
        self.tensorboard = self.path / "tensorboard"

    def refuse_existing_run(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file; the run needs a folder")
        for file in (self.config, self.metrics, self.checkpoint, self.state):
            if file.exists():
                raise FileExistsError(
                    f"{self.path} already holds a run ({file.name}); resume it with --resume, "
                    "or choose another folder"
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out of the folder. The system frees the lock if this one dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise BlockingIOError(f"another process is training in {self.path}") from None
        with held:
            yield

    def write_config(self, config: TrainConfig) -> None:
        CONFIG_FORMAT.save(self.config, {"settings": asdict(config)}, indent=2)

    def read_config(self) -> TrainConfig:
        if not self.config.is_file():
            raise FileNotFoundError(f"there is no run in {self.path}: it has no {self.config.name}")
        version, config = CONFIG_FORMAT.load(
            self.config, lambda stored: (stored["version"], TrainConfig.create(stored["settings"]))
        )
        return self._from_version_1(config) if version == 1 else config

    def _from_version_1(self, config: TrainConfig) -> TrainConfig:
        """Migrates settings: rewards were discounted by γ, and only the state tells the engine."""
        engine = config.engine
        if self.state.exists():
            engine = Snapshot.load(self.state).checkpoint.engine or engine
        elif self.checkpoint.exists():
            message = f"the run in {self.path} does not record its engine; {engine} is assumed"
            warnings.warn(message, stacklevel=1)
        return replace(config, reward_discount=config.discount, engine=engine)

    def write_snapshot(self, snapshot: Snapshot) -> None:
        """Saves the run. The checkpoint comes last, so no other file is ever behind it."""
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())
        snapshot.save(self.state)
        snapshot.checkpoint.save(self.checkpoint)

    def read_snapshot(self, into: nn.Module | None = None) -> Snapshot | None:
        """The last save, or None if the run stopped before its first."""
        if self.state.exists():
            return Snapshot.load(self.state, into)
        if self.checkpoint.exists():
            raise FileNotFoundError(
                f"{self.state} is missing, so the run cannot go on; to train its weights further, "
                f"start a new run with --init {self.path}"
            )
        return None

    def saved_steps(self) -> int:
        history = Checkpoint.load_history(self.checkpoint) if self.checkpoint.exists() else ()
        return history[-1].steps if history else 0

    def append_metrics(self, metrics: Metrics) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(metrics)) + "\n")

    def read_metrics(self) -> list[Metrics]:
        return [self._parsed(line) for line in self._whole_lines()]

    def trim_metrics(self, updates: int) -> None:
        """Drops the rows of later updates, which are about to be repeated."""
        size = 0
        for line in self._whole_lines():
            if (update := self._parsed(line).update) <= updates:
                size += len(line)
            # What follows was never synced, so after a power cut it may be anything.
            if update >= updates:
                break
        if self.metrics.exists():
            os.truncate(self.metrics, size)

    def _whole_lines(self) -> list[bytes]:
        lines = self.metrics.read_bytes().splitlines(True) if self.metrics.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def _parsed(self, line: bytes) -> Metrics:
        try:
            return Metrics(**json.loads(line))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.metrics} has a damaged row: {line[:60]!r}") from error
