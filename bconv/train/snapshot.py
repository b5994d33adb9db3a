"""Saves all that a run needs to resume exactly: weights, optimiser, statistics and games."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bconv.agents import Checkpoint
from bconv.envs.vector import NoGameStateError
from bconv.storage import FileFormat
from bconv.train.trainer import Trainer

# A checksum is required, since ProcGen would abort on a damaged game.
FORMAT = FileFormat("bconv-training-state", version=2, noun="training state", needs_checksum=True)


@dataclass(frozen=True)
class Snapshot:
    """The contents of state.safetensors. It shares memory with the trainer that it came from."""

    checkpoint: Checkpoint
    updates: int
    optimiser: Mapping[str, Tensor]
    statistics: Mapping[str, Tensor]
    # Each environment's state, over all processes. It is empty with envpool.
    games: list[bytes]

    @staticmethod
    def take(trainer: Trainer, checkpoint: Checkpoint) -> "Snapshot":
        try:
            states = trainer.collector.states()
        except NoGameStateError:
            states = []
        games = [state for share in trainer.ranks.gather(states) for state in share]
        statistics = {name: torch.from_numpy(a) for name, a in trainer.statistics().items()}
        optimiser = trainer.learner.optimiser.state()
        return Snapshot(checkpoint, trainer.updates, optimiser, statistics, games)

    def restore(self, trainer: Trainer) -> None:
        """Puts this state into a trainer that was made with this snapshot's agent."""
        trainer.updates = self.updates
        trainer.learner.optimiser.restore(self.optimiser)
        same_games = all(trainer.ranks.gather(self._restore_games(trainer)))
        for name, array in trainer.statistics().items():
            # The others belong to the episodes under way.
            if same_games or name == "moments":
                array[:] = self.statistics[name].numpy()

    def _restore_games(self, trainer: Trainer) -> bool:
        try:
            if not self.games:
                raise NoGameStateError
            trainer.collector.restore(self.games[trainer.ranks.share(len(self.games))])
        except NoGameStateError as error:
            message = f"new episodes replace those under way. They cannot be restored, as {error}"
            warnings.warn(message, stacklevel=1)
            return False
        return True

    def save(self, path: Path) -> None:
        FORMAT.save(path, self.tensors(), self.notes())

    def tensors(self) -> dict[str, Tensor]:
        games = {
            "bytes": torch.from_numpy(np.frombuffer(bytearray().join(self.games), np.uint8)),
            "lengths": torch.tensor([len(state) for state in self.games], dtype=torch.int64),
        }
        groups = {
            "agent": self.checkpoint.tensors(),
            "adam": self.optimiser,  # Muon's slots too
            "statistics": self.statistics,
            "games": games,
        }
        return {f"{name}/{k}": t for name, group in groups.items() for k, t in group.items()}

    def notes(self) -> dict[str, str]:
        """The file's metadata."""
        return self.checkpoint.notes() | {"updates": str(self.updates)}

    @staticmethod
    def from_stored(
        tensors: dict[str, Tensor], notes: dict[str, str], into: nn.Module | None = None
    ) -> "Snapshot":
        """Inverts `tensors` and `notes`. A user's own agent is loaded `into` a module."""

        def group(name: str) -> dict[str, Tensor]:
            prefix = f"{name}/"
            return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

        data, ends = tensors["games/bytes"].numpy(), tensors["games/lengths"].cumsum(0)
        games = [part.tobytes() for part in np.split(data, ends.tolist())[:-1]]
        checkpoint = Checkpoint.from_stored(group("agent"), notes, into)
        *earlier, last = checkpoint.history
        if not (last.engine or last.env):
            # Release 0.2.0 did not name the engine, but only ProcGen's games can be saved.
            last = replace(last, engine="procgen" if games else "envpool")
        checkpoint = replace(checkpoint, history=[*earlier, last])
        updates = int(notes["updates"])
        return Snapshot(checkpoint, updates, group("adam"), group("statistics"), games)

    @staticmethod
    def load(path: Path, into: nn.Module | None = None) -> "Snapshot":
        tensors, notes = FORMAT.load(path)
        try:
            return Snapshot.from_stored(tensors, notes, into)
        except (KeyError, ValueError) as error:
            what = "a whole training state" if into is None else "a training state of this agent"
            raise ValueError(f"{path} does not hold {what}: {error!r}") from error
