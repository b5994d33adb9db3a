"""Supplies held-out mazes, in separate sets for probing, for selection and for testing."""

from collections.abc import Iterable, Sequence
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


def as_mazes(name: str, mazes: Iterable[Maze]) -> list[Maze]:
    """The argument `name` as a list. It may be an iterator, such as `level_mazes` gives."""
    if not isinstance(mazes, Iterable):
        raise TypeError(f"{name} must be a list of mazes; got {type(mazes).__name__}")
    listed = list(mazes)
    for other in (maze for maze in listed if not isinstance(maze, Maze)):
        raise TypeError(
            f"{name} must hold mazes, as from level_mazes or parse_maze; got {type(other).__name__}"
        )
    return listed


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
        """The source for an agent, from the history in its checkpoint.

        Args:
            checkpoint: one without a history is taken to have had the published training, on
                levels 0 to 99,999. One of another game is refused.

        Returns:
            A `MazeSource` in the mode of the agent's last training.
        """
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
        # Apart from `behaviour`, so that a long study can refuse this before it starts.
        if held_out not in HELD_OUT:
            raise ValueError(f"held_out must be layouts or seeds; got {held_out!r}")
        listed = {each for each in self.trained_on if (each.game, each.mode) == ("maze", self.mode)}
        if held_out == "layouts" and sum(each.count for each in listed) > MOST_LISTED:
            raise ValueError(
                f"over {MOST_LISTED:,} training levels are too many to list the layouts of; "
                "use --held-out seeds"
            )

    def behaviour(self, count: int, held_out: str, progress: bool = False) -> list[Maze]:
        """Held-out mazes of any size, to measure an agent's success on.

        Args:
            count: how many, up to 100,000.
            held_out: "seeds", or "layouts" to also leave out the walls and cheese of every maze
                that was trained on.
            progress: show a bar while the training levels' layouts are listed.

        Returns:
            A list of mazes, the same at every call.
        """
        check_size("the number of levels", count, MOST_LEVELS)
        self.check(held_out)
        if held_out == "seeds":
            return unseen_seeds(self.trained_on, count, self.mode)
        return unseen_layouts(self.trained_on, count, self.mode, progress=progress)

    def full_size(self, count: int, part: int) -> list[Maze]:
        """Held-out mazes that fill the world. Two seeds all but never give the same such walls.

        Args:
            count: how many, up to 200,000.
            part: 1, 2 or 3. Each has a range of seeds of its own. The study probes on the first,
                selects on the second and tests on the third.

        Returns:
            A list of mazes, the same at every call.
        """
        # Steering asks for more mazes than it has levels.
        check_size("the number of mazes", count, 2 * MOST_LEVELS, least=0)
        if part not in (PROBING, SELECTING, STEERING):
            raise ValueError(f"part must be 1, 2 or 3; got {part}")
        free = unseen_range(self.trained_on, "maze", self.mode)
        seeds = range(free.first + part * (free.count // 4), free.first + free.count)
        side = world_side(self.mode)
        return list(islice((m for m in level_mazes(seeds, self.mode) if m.size == side), count))
