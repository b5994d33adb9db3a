"""Agents in files. Loading one runs no code."""

import io
import json
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bconv.agents.impala import Impala
from bconv.agents.weights import (
    agent_from,
    agent_from_published,
    check_loadable,
    published_state_dict,
)
from bconv.envs.games import Levels, installed_engine
from bconv.storage import FileFormat, FilePath, write_atomically

CHECKPOINT_NAME = "checkpoint.safetensors"
SHIPPED_MAZE = Path(__file__).with_name("maze.safetensors")
FORMAT = FileFormat("bconv-agent", version=1, noun="checkpoint")
# What torch.save writes first: a zip archive or, in its old format, a pickled magic number.
_TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


@dataclass(frozen=True)
class Stage:
    """One run that shaped the weights."""

    method: str
    levels: Levels
    steps: int
    engine: str | None = None  # "procgen" or "envpool", where that is known


@dataclass(frozen=True)
class Checkpoint:
    agent: Impala
    history: Sequence[Stage] = ()
    # The game's points that a value of 1 stands for, where that is known.
    value_unit: float | None = None

    def save(self, path: FilePath) -> None:
        """A failed save leaves an older file whole."""
        check_loadable(self.agent)
        FORMAT.save(path, self.agent.state_dict(), self.notes())

    @property
    def engine(self) -> str | None:
        """The game engine whose frames the agent saw last, as far as its history tells."""
        return next((stage.engine for stage in reversed(self.history) if stage.engine), None)

    def engine_warning(self) -> str | None:
        """A sentence for the user, if the games here would not look like those of its training."""
        here = installed_engine()
        if None in (self.engine, here) or self.engine == here:
            return None
        return (
            f"The agent was trained on {self.engine}, but {here} plays the games here. It draws "
            "other pixels, so scores and findings may differ from those on the agent's own engine."
        )

    def notes(self) -> dict[str, str]:
        history = [asdict(stage) for stage in self.history]
        return {"history": json.dumps(history), "value_unit": json.dumps(self.value_unit)}

    @staticmethod
    def from_stored(weights: dict[str, Tensor], notes: dict[str, str]) -> "Checkpoint":
        agent = agent_from(weights)
        try:
            history = [_stage_from(stage) for stage in json.loads(notes["history"])]
            unit = json.loads(notes["value_unit"])
            return Checkpoint(agent, history, None if unit is None else float(unit))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"its metadata is incomplete ({error!r})") from error

    @staticmethod
    def load(path: FilePath) -> "Checkpoint":
        """From a checkpoint, a run's folder, a published `state_dict`, or the name "maze"."""
        file = checkpoint_file(path)
        published = _is_torch_file(file)
        weights, notes = (_read_torch_file(file), {}) if published else FORMAT.load(file)
        try:
            if published:
                return Checkpoint(agent_from_published(weights))
            return Checkpoint.from_stored(weights, notes)
        except ValueError as error:
            raise ValueError(f"{file} does not hold an agent: {error}") from error


def _stage_from(stored: dict[str, Any]) -> Stage:
    # Release 0.2.0 did not name the engine, but imitation runs on ProcGen alone.
    engine = stored.get("engine", "procgen" if stored["method"] == "imitate" else None)
    return Stage(stored["method"], Levels(**stored["levels"]), int(stored["steps"]), engine)


def checkpoint_file(path: FilePath) -> Path:
    file = Path(path) / CHECKPOINT_NAME if Path(path).is_dir() else Path(path)
    if path != "maze":
        return file
    if file.exists():
        raise ValueError(
            f"'maze' names both the shipped agent and {file}; write ./maze for yours, or give "
            f"the shipped one's path, {SHIPPED_MAZE}"
        )
    return SHIPPED_MAZE


def load(path: FilePath) -> Impala:
    """The agent in a run's folder, a checkpoint or a published `state_dict`, on the CPU.

    "maze" names the shipped agent. Warns if the agent was trained on another game engine than the
    one that is installed.

        logits, values = bconv.load("maze")(frames)  # uint8 [N, 64, 64, 3] to [N, 15] and [N]
    """
    checkpoint = Checkpoint.load(path)
    if warning := checkpoint.engine_warning():
        warnings.warn(warning, stacklevel=2)
    return checkpoint.agent


def save(agent: Impala, path: FilePath) -> None:
    Checkpoint(agent).save(path)


def export(agent: Impala, path: FilePath) -> None:
    """Writes a `state_dict` under the published keys, as `torch.save` does."""
    check_loadable(agent)
    buffer = io.BytesIO()
    torch.save(published_state_dict(agent), buffer)
    write_atomically(path, buffer.getvalue())


def _is_torch_file(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(4) in _TORCH_SIGNATURES


def _read_torch_file(file: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises turning the protection off.
        raise ValueError(
            f"{file} holds objects other than tensors, and reading them could run code; "
            "save model.state_dict() instead"
        ) from None
    except Exception as error:  # damage surfaces as any of a dozen types
        raise ValueError(f"{file} is cut off, or was not written by torch.save") from error
    if not isinstance(stored, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in stored.items()
    ):
        raise ValueError(f"{file} does not hold a state_dict, which maps names to tensors")
    # Copies, since tied weights would share their memory.
    return {key: tensor.detach().contiguous().clone() for key, tensor in stored.items()}
