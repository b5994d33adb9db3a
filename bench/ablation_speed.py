"""Times an ablation sweep against the same sweep in plain PyTorch with dense eigh.

python bench/ablation_speed.py [mazes]

The plain sweep is batched too, drops finished episodes, and decomposes once for all conditions.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bconv.agents import Checkpoint, Impala
from bconv.benchmark.plain import PLAIN
from bconv.envs.maze import Maze
from bconv.evaluate import Policy, play_mazes
from bconv.study import MazeSource, ablate

COUNTS = (0, 1, 2)


def dense_spectra(agent: Impala) -> tuple[Tensor, Tensor]:
    """Each action's eigenvalues and eigenvectors, as `action_spectra` defines and orders them."""
    u, v, values, vectors = agent.hidden_fc.weight_u, agent.hidden_fc.weight_v, [], []
    head, units = agent.logits_fc.weight, agent.conv.weight.flatten(1).norm(dim=1)
    units = units.repeat_interleave(u.shape[1] // len(units))
    for direction in head - head.mean(0):
        form = (u * units).T @ (direction[:, None] * v * units)
        found = torch.linalg.eigh((form + form.T) / 2)
        order = found.eigenvalues.abs().argsort(descending=True)[: 2 * len(u)]
        values.append(found.eigenvalues[order])
        vectors.append(found.eigenvectors.T[order] / units)
    return torch.stack(values), torch.stack(vectors)


def truncated(plain: nn.Module, values: Tensor, vectors: Tensor) -> Callable:
    def agent(frames: Tensor) -> tuple[Tensor, None]:
        x = plain.conv_seqs(plain.conv(frames)).flatten(1)
        shares = values * torch.einsum("nd,akd->nak", x, vectors).square()
        return shares.sum(2) + plain.logits_fc.bias, None

    return agent


@torch.no_grad()
def plain_sweep(agent: Impala, mazes: list[Maze]) -> list[float]:
    """The intact agent, the floor, and the top and random k. Returns the top's successes."""
    plain = next(each for each in PLAIN if each.name == "stacked channels-last").model(agent)
    start, (values, vectors) = time.perf_counter(), dense_spectra(agent)
    print(f"of which dense eigh: {time.perf_counter() - start:.1f} s")
    play_mazes(Policy(plain), mazes)
    play_mazes(Policy(None), mazes)
    successes = []
    for k in COUNTS:
        episodes = play_mazes(Policy(truncated(plain, values[:, :k], vectors[:, :k])), mazes)
        successes.append(sum(episode.solved for episode in episodes) / len(mazes))
        if k:
            drawn = torch.randperm(values.shape[1])[:k]
            play_mazes(Policy(truncated(plain, values[:, drawn], vectors[:, drawn])), mazes)
    return successes


def main(count: int) -> None:
    checkpoint = Checkpoint.load("maze")
    agent, mazes = checkpoint.agent, MazeSource.of(checkpoint).behaviour(count, "seeds")
    sweeps = {
        "bconv": lambda: [row.success for row in ablate(agent, "actions", COUNTS, mazes).rows],
        "plain": lambda: plain_sweep(agent, mazes),
    }
    for name in ("bconv", "plain", "bconv"):
        start, successes = time.perf_counter(), sweeps[name]()
        print(f"{name}: {time.perf_counter() - start:.1f} s; success at k = {COUNTS}: {successes}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 32)
