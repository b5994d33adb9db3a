"""Refuses a run that memory cannot hold. ProcGen would abort, or the system kill it."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import torch

from bconv.agents import make_agent
from bconv.spectra.memory import free_bytes
from bconv.train.config import TrainConfig
from bconv.train.learner import pass_size

_HOST = torch.device("cpu")
_FRAME_BYTES = 64 * 64 * 3
# ProcGen takes 250 KiB. envpool's need is not measured, so its frame alone counts.
_GAME_BYTES = {"procgen": 240 << 10, "envpool": _FRAME_BYTES}
# A float32 weight, its gradient, and at least one moment in the optimiser.
_WEIGHT_BYTES = 12
# For each sample and channel: the inputs and outputs of the first two blocks, in bfloat16.
_ACTIVATION_BYTES = 3 * 32 * 32 * 2


def least_bytes(config: TrainConfig, device: torch.device, processes: int = 1) -> Counter:
    """A lower bound of what one of the run's `processes` holds, by device."""
    with torch.device("meta"):
        agent = make_agent(config.architecture, config.kernel_size, config.width, config.hidden)
    envs = config.envs // processes
    share = config.lesson_share if config.method == "imitate" else 1
    minibatch = int(share * envs * config.rollout) // config.minibatches
    needs = Counter({_HOST: envs * _GAME_BYTES[config.engine]})
    needs[device] += (
        envs * (config.rollout + 1) * _FRAME_BYTES
        + sum(weight.numel() for weight in agent.parameters()) * _WEIGHT_BYTES
        + min(minibatch, pass_size(config, device)) * config.width * _ACTIVATION_BYTES
    )
    return needs


def check_memory(
    config: TrainConfig, device: torch.device, processes: int = 1, jobs: int = 1
) -> None:
    """For `jobs` such runs at once."""
    for place, each in least_bytes(config, device, processes).items():
        needed, free = jobs * each, free_bytes(place) + (_free_swap() if place == _HOST else 0)
        if needed > free:
            runs = f"{jobs} jobs of " if jobs > 1 else ""
            raise MemoryError(
                f"{runs}envs {config.envs:,}, rollout {config.rollout:,}, width {config.width:,} "
                f"and hidden {config.hidden:,} need at least {needed / 2**30:,.1f} GiB, and "
                f"{place} has {free / 2**30:,.1f} GiB free; lower one of them, or samples_per_pass"
            )


def _free_swap() -> int:
    with contextlib.suppress(OSError):
        found = re.findall(rb"SwapFree:\s*(\d+)", Path("/proc/meminfo").read_bytes())
        return 1024 * sum(map(int, found))
    return 0
