"""Runs a few PPO updates over NCCL, on up to two GPUs. Its argument is cuda or cpu.

NCCL lets no two processes share a GPU. With one, its calls still run beside the trainer's CUDA
graphs, but nothing passes between devices. On the CPU two processes rehearse this over Gloo.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import Tensor

from bconv.agents import Bimpala
from bconv.train.config import TrainConfig
from bconv.train.games import make_games
from bconv.train.ppo import PPO
from bconv.train.ranks import Ranks, process_group

CONFIG = TrainConfig(envs=8, rollout=8, epochs=1, minibatches=2, precision="bf16")
UPDATES = 3


class Reducing(Ranks):
    """Ranks that call all_reduce even when there is only one process."""

    def average(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor.div_(self.count)


def train(rank: int, count: int, kind: str, meeting: str) -> None:
    device = torch.device(kind, rank) if kind == "cuda" else torch.device(kind)
    backend = "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, meeting, rank=rank, world_size=count)
    with process_group(device):
        ranks = Reducing(rank, count)
        # So that NCCL's watchdog is at work while the graphs are captured.
        ranks.average(torch.ones(1, device=device))
        torch.manual_seed(0)
        agent = Bimpala(3, 16, 32).to(device)
        first = torch.nn.utils.parameters_to_vector(agent.parameters()).detach()
        trainer = PPO(agent, make_games(CONFIG, device, CONFIG.envs // count, rank), CONFIG, ranks)
        for _ in range(UPDATES):
            trainer.update()
        trainer.release_graphs()
        last = torch.nn.utils.parameters_to_vector(agent.parameters()).detach()
        if torch.equal(last, first) or not torch.equal(ranks.average(last.clone()), last):
            raise RuntimeError("the processes did not learn the same weights")
    dist.destroy_process_group()


def main(kind: str) -> None:
    count = min(2, torch.cuda.device_count()) if kind == "cuda" else 2
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if kind == "cuda":
        os.environ["BCONV_GPU_CANDIDATE"] = "direct"  # the trials would compile every candidate
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (count, kind, Path(folder, "store").as_uri()), count)
    print(f"{UPDATES} updates on {count} × {kind} left every process with the same new weights.")


if __name__ == "__main__":
    main(*sys.argv[1:])
