"""Makes a trainer's games, in the groups that suit its device."""

import numpy as np
import torch

from bconv.agents.impala import FRAME_SHAPE
from bconv.envs.gymnasium import GymnasiumEnv
from bconv.envs.vector import Environments, make_environments
from bconv.train.config import TrainConfig
from bconv.train.device import game_threads, pinned
from bconv.train.trainer import derived_seed

# The CPU cannot infer one group while it steps another, and is faster on one large batch.
GROUPS = {"cpu": 1, "mps": 1, "cuda": 2}


def make_games(
    config: TrainConfig,
    device: torch.device,
    count: int,
    seed: int,
    jobs: int = 1,
    env: GymnasiumEnv | None = None,
) -> list[Environments]:
    """`count` games of `config`, in the groups that take turns in a rollout on `device`.

    They are `env`'s, if it is given. ProcGen's draw their frames straight into memory that the
    device can fetch. `jobs` runs share the device and its part of the processor.

        trainer = PPO(agent, make_games(config, device, config.envs, config.seed), config)
    """
    groups: list[Environments] = []
    for number, part in enumerate(np.array_split(range(count), min(count, GROUPS[device.type]))):
        size, own_seed = len(part), derived_seed(seed, number) if number else seed
        if env:
            groups.append(env.batch(size, own_seed))
            continue
        frames = pinned(torch.empty(size, *FRAME_SHAPE, dtype=torch.uint8), device).numpy()
        levels, threads = config.training_levels(), game_threads(device, size, jobs)
        groups.append(make_environments(levels, size, own_seed, threads, config.engine, frames))
    return groups
