"""An agent whose cheese detector is known, for mazes that are open but for their top row."""

import numpy as np
import torch
from torch import nn

from bconv import BConv2D
from bconv.agents import Bimpala
from bconv.envs.maze import Maze
from bconv.envs.maze_engine import render
from bconv.envs.maze_paths import MOVES

LAYER = "conv_seqs.0.res_block0"
YELLOW, MOUSE, DETECTOR, CHANNELS, SIDE = 0, 1, 2, 4, 32
# The mouse's channel must stand out from a random edit as large as the detector's output.
LOUDNESS = 64
# It reads the yellow channel alone.
FILTER = torch.zeros(CHANNELS, 3, 3)
FILTER[YELLOW] = torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) / 6


def arenas(count, seed):
    random, mazes = np.random.default_rng(seed), []
    for _ in range(count):
        walls = np.zeros((15, 15), bool)
        walls[0] = random.random(15) < 0.5
        mouse, cheese = (divmod(int(n), 15) for n in 30 + random.permutation(13 * 15)[:2])
        mazes.append(Maze(walls, mouse, cheese))
    return mazes


class Colours(nn.Module):
    """Marks what differs from the background, as yellow or not."""

    def __init__(self):
        super().__init__()
        walls = np.zeros((15, 15), bool)
        empty = render([Maze(walls, (0, 0), None)])[0]
        self.background = torch.from_numpy(empty).float()

    def forward(self, frames):
        pixels = frames.float()
        changed = (pixels != self.background).any(3)
        changed[:, :5] = False
        yellow = pixels[..., 0] - pixels[..., 2] > 90
        marks = torch.stack([changed & yellow, changed & ~yellow], 1).float()
        near_cheese = nn.functional.max_pool2d(marks[:, :1], 3, 1, 1)
        marks[:, 1:] *= LOUDNESS * (1 - near_cheese)
        return nn.functional.pad(nn.functional.avg_pool2d(marks, 2), (0, 0, 0, 0, 0, CHANNELS - 2))


class Bearing(nn.Module):
    """From the mouse to the detector's centre of mass, in cells; zero if the detector is silent."""

    def forward(self, x):
        maps = x.view(-1, CHANNELS, SIDE * SIDE)[:, [DETECTOR, MOUSE]]
        maps = (maps - torch.tensor([[0], [LOUDNESS / 5]])).clamp_min(0)
        places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)) * 15 / SIDE
        centres = maps @ places / maps.sum(2, keepdim=True).clamp_min(1e-6)
        return (centres[:, 0] - centres[:, 1]) * (maps[:, :1].sum(2) > 1)


@torch.no_grad()
def planted_agent():
    agent, block = Bimpala(3, CHANNELS, 2), BConv2D(CHANNELS, CHANNELS, 3, padding=1, residual=True)
    for weight in (block.weight_u, block.weight_v):
        weight[[YELLOW, MOUSE]] = 0
        weight[DETECTOR] = 3 * FILTER
    agent.conv, agent.hidden_fc = Colours(), Bearing()
    agent.conv_seqs = nn.Sequential(nn.Sequential())
    agent.conv_seqs[0].add_module("res_block0", block)
    agent.logits_fc.weight.copy_(4 * torch.from_numpy(MOVES))
    return agent
