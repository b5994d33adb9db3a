"""What several commands share."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bconv.agents import Checkpoint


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
    add("--greedy", action="store_true", help="take the likeliest action instead of sampling")
    add("--seed", type=int, default=0, help="seeds the actions and other draws (0)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")


def load_agent(arguments: argparse.Namespace) -> "Checkpoint":
    """With its agent on the chosen device."""
    import torch

    from bconv.agents import Checkpoint
    from bconv.train.device import choose_device

    checkpoint = Checkpoint.load(arguments.agent)
    if warning := checkpoint.engine_warning():
        print(warning, file=sys.stderr)
    checkpoint.agent.to(choose_device(arguments.device), torch.float32)
    return checkpoint


def new_folder(kind: str) -> Path:
    """A name that no other process takes in the same second."""
    return Path("runs") / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
