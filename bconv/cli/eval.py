"""Score an agent on levels it was not trained on, beside the random policy."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bconv.cli.common import add_agent_arguments, import_from_here, load_agent, require_lab
from bconv.envs.games import MODES, MOST_EPISODES, Levels
from bconv.limits import check_size

if TYPE_CHECKING:
    from bconv.agents import Checkpoint
    from bconv.evaluate import Evaluation
    from bconv.evaluate.episodes import Watcher

LEVELS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_agent_arguments(parser)
    add("--levels", type=int, default=LEVELS, metavar="N", help=f"episodes in a set ({LEVELS})")
    add("--game", help="(the one it was last trained on)")
    add("--mode", choices=MODES, help="(the one it was last trained on)")
    add("--env", metavar="ID", help="a Gymnasium ID, module:ID or module:factory, to play instead")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--size", type=int, help="only mazes of this side: 3, 5, ... 15, or to 25 if hard")
    only("--maze", type=Path, nargs="+", metavar="FILE", help="play these text grids instead")
    add(
        "--trained-on",
        type=int,
        nargs=2,
        metavar=("FIRST", "COUNT"),
        help="the level seeds of its training, where the file does not record them",
    )
    add("--gif", type=Path, metavar="FILE", help="record the first nine episodes")


def run(arguments: argparse.Namespace) -> None:
    check_size("--levels", arguments.levels, MOST_EPISODES)
    require_lab()
    gif = arguments.gif
    if gif and gif.exists():
        raise FileExistsError(f"{gif} exists; remove it or choose another name")
    if gif and not gif.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {gif.parent} for the GIF")

    from bconv.evaluate.episodes import unwatched
    from bconv.report.episode_gif import Recorder
    from bconv.report.evaluation_table import evaluation_table

    recorder = Recorder()
    score = _evaluate_env if arguments.env else _evaluate
    evaluation = score(arguments, recorder if gif else unwatched)
    print(evaluation.to_json() if arguments.json else evaluation_table(evaluation))
    if gif:
        recorder.save(gif)


def _evaluate_env(arguments: argparse.Namespace, watch: "Watcher") -> "Evaluation":
    from bconv.envs.gymnasium import GymnasiumEnv
    from bconv.evaluate import Policy, evaluate_env

    for name in ("game", "mode", "size", "maze", "trained_on"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for ProcGen's games, not for --env")
    import_from_here(arguments.env)
    agent = load_agent(arguments, GymnasiumEnv(arguments.env).spaces).agent
    policy, progress = Policy(agent, arguments.seed, arguments.greedy), sys.stderr.isatty()
    return evaluate_env(policy, arguments.env, arguments.levels, watch=watch, progress=progress)


def _evaluate(arguments: argparse.Namespace, watch: "Watcher") -> "Evaluation":
    from bconv.agents import Checkpoint
    from bconv.envs.maze_text import load_maze
    from bconv.evaluate import Policy, evaluate, evaluate_mazes

    # Before the agent is made, since it may not fit ProcGen's frames and actions.
    history = Checkpoint.load_history(arguments.agent)
    stage = history[-1] if history else None
    if stage and stage.env and not arguments.game:
        raise ValueError(
            f"the agent was last trained on {stage.env!r}, and bconv imports nothing that a file "
            "names; give it again with --env"
        )
    checkpoint, progress = load_agent(arguments), sys.stderr.isatty()
    policy = Policy(checkpoint.agent, arguments.seed, arguments.greedy)
    last = (stage and stage.levels) or Levels("maze")
    game, mode = arguments.game or last.game, arguments.mode or last.mode
    notes: list[str] = []
    if arguments.maze:
        if game != "maze":
            raise ValueError(f"--maze needs --game maze; the game is {game!r}")
        mazes = [load_maze(path, mode) for path in arguments.maze]
        repeats = -(-arguments.levels // len(mazes))
        found = evaluate_mazes(policy, mazes, repeats, watch=watch, progress=progress)
    else:
        trained_on, notes = _training_levels(checkpoint, arguments.trained_on, game, mode)
        options = {"game": game, "mode": mode, "size": arguments.size}
        found = evaluate(
            policy, trained_on, arguments.levels, **options, watch=watch, progress=progress
        )
    return replace(found, notes=[*notes, *_engine_notes(checkpoint), *found.notes])


def _engine_notes(checkpoint: "Checkpoint") -> list[str]:
    if checkpoint.engine is None:
        return [
            "The file does not record its game engine. ProcGen and envpool draw different pixels, "
            "so an agent may score lower on the one that it was not trained on."
        ]
    return [warning] if (warning := checkpoint.engine_warning()) else []


def _training_levels(
    checkpoint: "Checkpoint", given: list[int] | None, game: str, mode: str
) -> tuple[list[Levels], list[str]]:
    """The levels, and a note if they had to be assumed."""
    known = list(dict.fromkeys(stage.levels for stage in checkpoint.history if stage.levels))
    if given:
        known.append(Levels(game, given[0], given[1], mode))
    if known or checkpoint.history:
        return known, []
    published = Levels(game, mode=mode)
    return [published], [
        f"The file does not record its training, so the published one is assumed: {game}, {mode}, "
        f"{published.count:,} levels from seed 0. Otherwise pass --game, --mode and --trained-on."
    ]
