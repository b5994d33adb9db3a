"""Arguments and checks that several commands share."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bconv.agents import Checkpoint
    from bconv.envs.vector import Spaces


def require_lab() -> None:
    for module in ("matplotlib", "msgspec", "scipy", "sklearn"):
        if not find_spec(module):
            raise RuntimeError(
                f"this needs {module}, from the lab extra. In bconv's checkout, run: "
                "pip install '.[lab]'"
            )


def add_agent_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", metavar="AGENT", help="a run's folder, a checkpoint, a state_dict, or maze")
    add(
        "--agent",
        dest="factory",
        metavar="MODULE:FACTORY",
        help="makes the module that takes the weights, if they are those of your own agent",
    )
    add("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    add("--seed", type=int, default=0, help="seeds the actions and other draws (0)")
    add("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N (auto)")


def import_from_here(*names: str | None) -> None:
    """Lets the named modules lie in the current folder, as they may under `python -m bconv`."""
    if any(names) and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def load_agent(arguments: argparse.Namespace, spaces: "Spaces | None" = None) -> "Checkpoint":
    """Loads AGENT onto the chosen device, in eval mode. `spaces` are ProcGen's by default."""
    from bconv.envs.vector import Spaces
    from bconv.evaluate.any_agent import build_agent, load_checkpoint
    from bconv.train.device import choose_device

    import_from_here(arguments.factory)
    module = build_agent(arguments.factory, spaces or Spaces()) if arguments.factory else None
    checkpoint = load_checkpoint(arguments.agent, module)
    if warning := checkpoint.engine_warning():
        print(warning, file=sys.stderr)
    checkpoint.agent.to(choose_device(arguments.device)).float().eval()
    return checkpoint


def new_folder(kind: str) -> Path:
    """A name that no other process takes in the same second."""
    return Path("runs") / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
