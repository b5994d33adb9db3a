"""Plays mazes under an edit that differs from maze to maze."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from bconv.envs.maze import TIME_LIMIT, Cell, Maze
from bconv.evaluate import Episode, Policy
from bconv.evaluate.walks import Position, walk
from bconv.limits import check_size
from bconv.study.layers import maze_logits
from bconv.study.maze_sets import as_mazes


def play_edited(
    forward: Callable[[list[Maze], list[int]], object],
    mazes: Iterable[Maze],
    goals: Iterable[Cell] | None = None,
    *,
    steps: int = TIME_LIMIT,
    greedy: bool = False,
    seed: int = 0,
) -> list[str]:
    """Plays mazes with a function that knows which maze it is in, and says how each one ended.

    A `Policy` sees only frames, so it cannot give each maze an edit of its own. Here your function
    draws the frames and calls the agent. It is asked about each position in a maze once.

    Args:
        forward: gets N mazes as they stand now, and their N indices in `mazes`. It returns what
            the agent does: logits [N, 15] and values.
        mazes: all easy or all hard, each with a cheese that the mouse can reach.
        goals: a cell (row, column) for each maze, at which its episode also ends.
        steps: the most that an episode may take, up to 500.
        greedy: take the likeliest action instead of drawing one.
        seed: for the actions.

    Returns:
        For each maze "goal" or "cheese", whichever the mouse reached first; "timeout"; or
        "overflow", if the logits were not finite.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.maze_engine import render
        >>> from bconv.envs.maze_text import parse_maze
        >>> agent, left_and_right = bconv.Bimpala(3, 4, 8), 100 * torch.eye(15)[[1, 7]]
        >>> def forward(mazes, numbers):
        ...     with study.intervene(agent, "logits_fc", lambda y: y + left_and_right[numbers]):
        ...         return agent(torch.from_numpy(render(mazes)))
        >>> study.play_edited(forward, [parse_maze("C.M..")] * 2, goals=[(7, 9)] * 2)
        ['cheese', 'goal']
    """
    check_size("steps", steps, TIME_LIMIT)
    starts = as_mazes("mazes", mazes)
    cells = None if goals is None else _checked_goals(list(goals), starts)

    def logits(asked: Sequence[Position]) -> Tensor:
        now = [starts[n].edit(mouse=mouse, faces_right=facing) for n, mouse, facing in asked]
        found = maze_logits(forward(now, [position.maze for position in asked]))
        if len(found) != len(now):
            raise ValueError(f"forward must give logits for its {len(now)} mazes; got {len(found)}")
        return found

    def ending(episode: Episode) -> str:
        if episode.steps > steps:
            return "overflow" if episode.overflowed else "timeout"
        return "goal" if cells and episode.solved else "cheese"

    # One step more tells a cheese that was eaten at the last step from a timeout.
    episodes = walk(logits, starts, Policy(None, seed, greedy), 0, cells, steps + 1)
    return [ending(episode) for episode in episodes]


def _checked_goals(goals: Sequence[Cell], mazes: Sequence[Maze]) -> list[Cell]:
    if len(goals) != len(mazes):
        raise ValueError(f"goals must have a cell for each of {len(mazes)} mazes; got {len(goals)}")
    cells = []
    for number, (maze, goal) in enumerate(zip(mazes, goals, strict=True)):
        try:
            cells.append(maze.edit(mouse=goal, cheese=None).mouse)
        except ValueError:
            raise ValueError(
                f"goals[{number}] must be an open cell (row, column) of its maze; got {goal!r}"
            ) from None
    return cells
