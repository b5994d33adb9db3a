"""Supplies held-out mazes, in separate sets for probing, for selection and for testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from bconv.agents import Checkpoint
from bconv.envs.games import Levels
from bconv.envs.maze import Maze, world_side
from bconv.envs.maze_engine import level_mazes
from bconv.evaluate import unseen_layouts, unseen_seeds
from bconv.evaluate.held_out import MOST_LISTED, unseen_range
from bconv.limits import check_size
from bconv.study.study_plan import HELD_OUT, MOST_LEVELS

PROBING, SELECTING, STEERING = 1, 2, 3


@dataclass(frozen=True)
class MazeSource:
    """A supply of mazes that an agent was not trained on. `MazeSource.of(checkpoint)` makes one.

    Args:
        trained_on: the levels to keep clear of.
        mode: "easy" or "hard".

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> source = study.MazeSource([Levels("maze")], "easy")
        >>> [maze.size for maze in source.full_size(2, part=1)]
        [15, 15]
    """

    trained_on: Sequence[Levels]
    mode: str

    @staticmethod
    def of(checkpoint: Checkpoint) -> "MazeSource":
        """From an agent's history. One without is taken to have the published training."""
        history = checkpoint.history
        levels = [stage.levels for stage in history if stage.levels] or [Levels("maze")]
        if (game := (history and history[-1].env) or levels[-1].game) != "maze":
            raise ValueError(
                f"this agent was trained on {game}, and cheese, mice and walls are "
                "Maze's concepts. For another game, probe your own labels with "
                "bconv.study.probe_layers, and score an ablated agent with bconv.evaluate"
            )
        return MazeSource(levels, levels[-1].mode)

    def check(self, held_out: str) -> None:
        if held_out not in HELD_OUT:
            raise ValueError(f"held_out must be layouts or seeds; got {held_out!r}")
        listed = {each for each in self.trained_on if (each.game, each.mode) == ("maze", self.mode)}
        if held_out == "layouts" and sum(each.count for each in listed) > MOST_LISTED:
            raise ValueError(
                f"over {MOST_LISTED:,} training levels are too many to list the layouts of; "
                "use --held-out seeds"
            )

    def behaviour(self, count: int, held_out: str, progress: bool = False) -> list[Maze]:
        """`count` mazes of any size to play, whose "seeds" or whose "layouts" are held out."""
        check_size("the number of levels", count, MOST_LEVELS)
        self.check(held_out)
        if held_out == "seeds":
            return unseen_seeds(self.trained_on, count, self.mode)
        return unseen_layouts(self.trained_on, count, self.mode, progress=progress)

    def full_size(self, count: int, part: int) -> list[Maze]:
        """Mazes that fill the world, from a range of seeds that belongs to `part` (1 to 3) alone.

        At that size, two seeds all but never give the same walls.
        """
        # Steering asks for more mazes than it has levels.
        check_size("the number of mazes", count, 2 * MOST_LEVELS, least=0)
        if part not in (PROBING, SELECTING, STEERING):
            raise ValueError(f"part must be 1, 2 or 3; got {part}")
        free = unseen_range(self.trained_on, "maze", self.mode)
        seeds = range(free.first + part * (free.count // 4), free.first + free.count)
        side = world_side(self.mode)
        return list(islice((m for m in level_mazes(seeds, self.mode) if m.size == side), count))
