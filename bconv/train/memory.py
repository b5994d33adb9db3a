"""Refuses a run that memory cannot hold. ProcGen would abort, or the system kill it."""

import contextlib
import math
import re
from collections import Counter
from pathlib import Path

import torch

from bconv.agents import make_agent
from bconv.envs.vector import Spaces
from bconv.spectra.memory import free_bytes
from bconv.train.config import TrainConfig
from bconv.train.learner import pass_size

_HOST = torch.device("cpu")
# ProcGen takes 250 KiB. Other engines' needs are not measured, so their frames alone count.
_GAME_BYTES = {"procgen": 240 << 10}
# A float32 weight, its gradient, and at least one moment in the optimiser.
_WEIGHT_BYTES = 12
# For each sample, channel and pixel of a frame: the inputs and outputs of the first two blocks, in
# bfloat16, on a quarter of the pixels.
_ACTIVATION_BYTES = 3 * 2 / 4
# Stands in for a user's environment that has not been made yet.
_LEAST_SPACES = Spaces((1, 1, 1), actions=1)


def least_bytes(
    config: TrainConfig, device: torch.device, processes: int = 1, spaces: Spaces | None = None
) -> Counter:
    """A lower bound of each process's bytes, by device. A user's agent is not counted."""
    shape, actions, dtype = spaces or (_LEAST_SPACES if config.env else Spaces())
    envs, frame_bytes = config.envs // processes, math.prod(shape) * getattr(torch, dtype).itemsize
    needs = Counter({_HOST: envs * _GAME_BYTES.get(config.engine, frame_bytes)})
    needs[device] += envs * (config.rollout + 1) * frame_bytes
    if config.agent:
        return needs
    sizes = config.kernel_size, config.width, config.hidden
    with torch.device("meta"):
        agent = make_agent(config.architecture, *sizes, actions=actions, frame_shape=shape)
    share = config.lesson_share if config.method == "imitate" else 1
    minibatch = int(share * envs * config.rollout) // config.minibatches
    activations = min(minibatch, pass_size(config, device)) * config.width * shape[0] * shape[1]
    needs[device] += sum(weight.numel() for weight in agent.parameters()) * _WEIGHT_BYTES
    needs[device] += int(activations * _ACTIVATION_BYTES)
    return needs


def check_memory(
    config: TrainConfig,
    device: torch.device,
    processes: int = 1,
    jobs: int = 1,
    spaces: Spaces | None = None,
) -> None:
    """Raises a MemoryError unless `jobs` such runs can fit at once."""
    for place, each in least_bytes(config, device, processes, spaces).items():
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
