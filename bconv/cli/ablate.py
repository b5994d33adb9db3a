"""Keep or remove a Maze agent's top k eigenfilters, and score it beside three controls."""

import argparse
import sys
from pathlib import Path

from bconv.cli.common import add_agent_arguments, load_agent, require_lab
from bconv.cli.study import add_plan_arguments, given_plan
from bconv.study.study_plan import TARGETS, StudyPlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_agent_arguments(parser)
    add("--target", default="actions", help=f"{', '.join(TARGETS)}, or a layer's name (actions)")
    add("--k", type=_counts, metavar="K,K,...", help="how many (0,1,2 and more)")
    add(
        "--remove",
        action="store_true",
        help="replace the top k by their means, instead of keeping only them",
    )
    add("--probe", type=Path, metavar="FILE", help="a saved probe, in place of the cheese probe")
    add_plan_arguments(parser)


def _counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split() or [text]]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write whole numbers, as in 0,1,2; got {text!r}"
        ) from None


def run(arguments: argparse.Namespace) -> None:
    plan, target = given_plan(arguments, StudyPlan()), arguments.target
    given = [n for n in ("probe", "layer", "cell", "probe_mazes") if getattr(arguments, n)]
    flags = [f"--{name.replace('_', '-')}" for name in given]
    if flags and target != "probe":
        raise ValueError(f"{flags[0]} needs --target probe; the target is {target}")
    if arguments.probe and flags[1:]:
        raise ValueError(f"{flags[1]} sets up the cheese probe, which --probe replaces")
    require_lab()

    from bconv.agents.device import device_of
    from bconv.report.ablation_table import ablation_table
    from bconv.storage import cache_folder
    from bconv.study.ablation import ablate
    from bconv.study.maze_sets import MazeSource
    from bconv.study.probes import Probe
    from bconv.study.protocol import cheese_probe
    from bconv.study.targets import TargetSpec
    from bconv.train.ranks import process_group

    checkpoint = load_agent(arguments)
    agent, source = checkpoint.agent, MazeSource.of(checkpoint)
    probe = Probe.load(arguments.probe) if arguments.probe else None
    source.check(plan.held_out)
    spec = TargetSpec.of(agent, target, probe.layer if probe else plan.layer)
    counts = spec.checked(arguments.k or spec.usual_counts())

    with process_group(device_of(agent)) as ranks:
        progress = ranks.is_leader and sys.stderr.isatty()
        if target == "probe" and not probe:
            probe = ranks.on_leader(lambda: cheese_probe(agent, source, plan))
        ablation = ablate(
            agent,
            target,
            counts,
            ranks.on_leader(lambda: source.behaviour(plan.levels, plan.held_out, progress)),
            maze_set=f"unseen {plan.held_out}",
            remove=arguments.remove,
            probe=probe,
            greedy=plan.greedy,
            seed=plan.seed,
            ranks=ranks,
            scratch=cache_folder(),
            progress=progress,
        )
    if ranks.is_leader:
        print(ablation.to_json() if arguments.json else ablation_table(ablation))
