"""Saves, loads and exports agents. Loading one runs no code."""

import io
import json
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from bconv.agents.impala import FRAME_SHAPE, STAGES, Impala
from bconv.agents.stored import architecture_of, describe_change, restore_agent, stored_tensors
from bconv.agents.weights import from_published, published_state_dict
from bconv.envs.games import Levels, installed_engine
from bconv.storage import FileFormat, FilePath, write_atomically

CHECKPOINT_NAME = "checkpoint.safetensors"
SHIPPED_MAZE = Path(__file__).with_name("maze.safetensors")
FORMAT = FileFormat("bconv-agent", version=2, noun="checkpoint")
# What torch.save writes first: a zip archive or, in its old format, a pickled magic number.
_TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
Agent = TypeVar("Agent", bound=nn.Module)


@dataclass(frozen=True)
class Stage:
    """One training run in an agent's history. Evaluation keeps clear of the levels that it names.

    Args:
        method: "ppo" or "imitate".
        levels: those that it played, or None outside ProcGen's games.
        steps: how many steps of the game it trained on.
        engine: "procgen" or "envpool", where that is known.
        env: the environment's name, outside ProcGen's games.

    Example:
        >>> from bconv.agents import Stage
        >>> from bconv.envs.games import Levels
        >>> Stage("ppo", Levels("maze"), steps=1_000_000).levels.game
        'maze'
    """

    method: str
    levels: Levels | None
    steps: int
    engine: str | None = None
    env: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    """An agent, which may be any module, and the runs that shaped it.

    bconv's own architectures are rebuilt from the file. Any other module, and one of ours that was
    changed, is stored as a custom agent, which loads with `into`.

    Args:
        agent: the module.
        history: a :class:`Stage` for each run, the first one first.
        value_unit: the game's points that a value of 1 stands for, where that is known.

    Example:
        >>> from bconv.agents import Checkpoint, Stage
        >>> history = [Stage("ppo", None, 500, env="MiniGrid-Empty-5x5-v0")]
        >>> Checkpoint(bconv.Bimpala(3, 4, 8), history).save("agent.safetensors")
        >>> Checkpoint.load("agent.safetensors").history[0].steps
        500
    """

    agent: nn.Module
    history: Sequence[Stage] = ()
    value_unit: float | None = None

    def save(self, path: FilePath) -> None:
        """Writes the file `path`. A failed save leaves an older file whole."""
        FORMAT.save(path, self.tensors(), self.notes())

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

    def tensors(self) -> dict[str, Tensor]:
        """What a file holds beside `notes`. Raises a ValueError if it could not hold the agent."""
        return stored_tensors(self.agent)

    def notes(self) -> dict[str, str]:
        notes = {
            "architecture": architecture_of(self.agent),
            "history": [asdict(stage) for stage in self.history],
            "value_unit": self.value_unit,
        }
        return {name: json.dumps(value) for name, value in notes.items()}

    @staticmethod
    def from_stored(
        tensors: dict[str, Tensor], notes: dict[str, str], into: nn.Module | None = None
    ) -> "Checkpoint":
        """Rebuilds a checkpoint from what `tensors` and `notes` gave, in any release."""
        try:
            history, unit = _history_from(notes), json.loads(notes["value_unit"])
            # Version 1 did not name the architecture.
            agent = restore_agent(tensors, json.loads(notes.get("architecture", "null")), into)
            return Checkpoint(agent, history, None if unit is None else float(unit))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"its metadata is incomplete ({error!r})") from error

    @staticmethod
    def load(path: FilePath, into: nn.Module | None = None) -> "Checkpoint":
        """Reads the agent with its history. The arguments are those of :func:`bconv.load`."""
        if not isinstance(into, nn.Module | None):
            raise TypeError(f"into must be an instance of nn.Module; got {into!r}")
        file = checkpoint_file(path)
        bare = _is_torch_file(file)
        tensors, notes = (_read_torch_file(file), {}) if bare else FORMAT.load(file)
        try:
            if not bare:
                return Checkpoint.from_stored(tensors, notes, into)
            if into is None or "hidden_fc1.weight" in tensors.keys() - into.state_dict().keys():
                tensors = from_published(tensors)
            return Checkpoint(restore_agent(tensors, None, into))
        except ValueError as error:
            what = "an agent that bconv can build" if into is None else "an agent that fits into"
            raise ValueError(f"{file} does not hold {what}: {error}") from error

    @staticmethod
    def load_history(path: FilePath) -> list[Stage]:
        """The history alone, for which a custom agent's class is not needed."""
        file = checkpoint_file(path)
        return [] if _is_torch_file(file) else _history_from(FORMAT.load(file)[1])


def _history_from(notes: dict[str, str]) -> list[Stage]:
    return [_stage_from(stage) for stage in json.loads(notes["history"])]


def _stage_from(stored: dict[str, Any]) -> Stage:
    # Release 0.2.0 did not name the engine, but imitation runs on ProcGen alone.
    engine = stored.get("engine", "procgen" if stored["method"] == "imitate" else None)
    levels = stored["levels"] and Levels(**stored["levels"])
    return Stage(stored["method"], levels, int(stored["steps"]), engine, stored.get("env"))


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


@overload
def load(path: FilePath, into: None = None) -> Impala: ...
@overload
def load(path: FilePath, into: Agent) -> Agent: ...
def load(path: FilePath, into: nn.Module | None = None) -> nn.Module:
    """Reads the agent in a run's folder, a checkpoint or a published `state_dict`.

    Loading runs no code and imports nothing that the file names. It warns if the agent was trained
    on another game engine than the one that is installed.

    Args:
        path: the folder or file, or "maze" for the shipped agent.
        into: a module that takes the weights, and keeps its own device and dtype. A custom agent
            needs one, with the layers that it was saved with.

    Returns:
        `into`, or else a new agent on the CPU, from frames [N, H, W, C] to logits [N, actions] and
        values [N].

    Example:
        >>> frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
        >>> logits, values = bconv.load("maze")(frames)
        >>> logits.shape, values.shape
        (torch.Size([2, 15]), torch.Size([2]))
    """
    checkpoint = Checkpoint.load(path, into)
    if warning := checkpoint.engine_warning():
        warnings.warn(warning, stacklevel=2)
    return checkpoint.agent


def save(agent: nn.Module, path: FilePath, *, custom: bool = False) -> None:
    """Writes a checkpoint of any module, or refuses one that would not load back the same.

    A class of your own loads with `bconv.load(path, into=module)`. One of bconv's classes is
    expected to load without `into`, so it is refused if its layers were changed.

    Args:
        agent: the module.
        path: the file. A failed save leaves an older one whole.
        custom: store a changed agent of bconv's classes as one of your own.

    Example:
        >>> from bconv.agents import save
        >>> save(mine := nn.Linear(4, 2), "mine.safetensors")
        >>> torch.equal(bconv.load("mine.safetensors", into=nn.Linear(4, 2)).weight, mine.weight)
        True
    """
    if not custom and (change := describe_change(agent)):
        raise ValueError(
            f"{change}, so it would not load again as it is. Save it with custom=True, and load it "
            "with into= a module that has the same changes"
        )
    Checkpoint(agent).save(path)


def export(agent: Impala, path: FilePath) -> None:
    """Writes a `state_dict` under the published keys, as `torch.save` does.

    Args:
        agent: one of bconv's, unchanged, with three stages of one width and frames of [64, 64, 3],
            since such a file names no architecture.
        path: the file.

    Example:
        >>> from bconv.agents import export
        >>> export(bconv.Bimpala(3, 4, 8), "published.pt")
        >>> torch.load("published.pt")["conv_seqs.0.res_block0.conv0.weight"].shape
        torch.Size([4, 4, 3, 3])
    """
    fault = describe_change(agent)
    if not fault and "name" not in architecture_of(agent):
        fault = f"the agent is a {type(agent).__name__}, none of bconv's architectures"
    if not fault and (agent.widths, agent.frame_shape) != ((agent.width,) * STAGES, FRAME_SHAPE):
        fault = f"the agent has widths {agent.widths} and frames of {agent.frame_shape}"
    if fault:
        raise ValueError(f"{fault}, so it would not load again from the published keys; use save")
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
