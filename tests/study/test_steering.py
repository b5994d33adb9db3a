import pytest
import torch

from bconv.envs.maze_engine import render
from bconv.evaluate.walks import Position
from bconv.study import Probe, activations, probe_filters, steer
from bconv.study.steering import _Edit, _SteeredAgent
from tests.study.planted import arenas


@pytest.mark.parametrize("layer", ["conv_seqs.1.res_block0", "hidden_fc"])
@pytest.mark.parametrize("edit", [_Edit(2, 4.0), _Edit(5, 2.0, random=True)])
@torch.no_grad()
def test_the_measurement_plays_what_steer_gives(agent, frames, layer, edit):
    weights = torch.randn_like(activations(agent, frames, layer)[layer][:1])
    filters = probe_filters(agent, Probe(layer, "any", [0, 1], weights, torch.zeros(1)))
    mazes = [maze.edit(faces_right=False) for maze in arenas(3, seed=0)]
    goals = [next(c for c in m.open_cells() if c not in (m.mouse, m.cheese)) for m in mazes]
    rotation = torch.randn(weights.shape[1], weights.shape[1])
    asked = [Position(n, maze.mouse, False) for n, maze in enumerate(mazes)]
    actual = _SteeredAgent(agent, filters, mazes, goals, {2, 5}).logits(edit, rotation, asked)

    real = torch.from_numpy(render(mazes))
    like = render([maze.edit(cheese=goal) for maze, goal in zip(mazes, goals, strict=True)])
    with steer(agent, filters, like, edit.count, edit.gain, rotation if edit.random else None):
        expected = agent(real)[0]
    assert (actual - expected).norm() < 0.05 * (expected - agent(real)[0]).norm()
