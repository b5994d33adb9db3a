import math

import numpy as np
import pytest
import torch

from bconv.envs.games import Levels
from bconv.envs.maze_paths import STAY, shortest_path
from bconv.envs.maze_state import read_maze
from bconv.envs.vector import make_environments
from bconv.train.clock import Clock
from bconv.train.config import TrainConfig
from bconv.train.imitation import Imitation, ImitationSamples, LabelledGames, priority_sample
from tests.train.support import make_trainer


def test_answers_belong_to_the_state_before_each_step():
    games, random = make_environments(Levels("maze"), 4, seed=0), np.random.default_rng(0)
    teacher, lengths, ends = LabelledGames(games, patience=6), [], 0
    for _ in range(60):
        lengths.append([len(shortest_path(read_maze(state))) - 1 for state in games.states()])
        right = teacher.guide.optimal_actions().argmax(1)
        actions = np.where(random.random(4) < 0.6, right, random.integers(15, size=4))
        ends += teacher.step(actions).ended.sum()
    optimal, steps_left = teacher.take_labels()
    assert steps_left.tolist() == lengths
    assert set(optimal.sum(2).flat) == {1, 3}
    assert ends > 8


def test_a_stuck_mouse_gets_a_new_maze():
    teacher = LabelledGames(make_environments(Levels("maze"), 1, seed=0), patience=3)
    steps = [teacher.step(np.array([STAY])) for _ in range(6)]
    assert [bool(step.ended[0]) for step in steps] == [False, False, True] * 2
    assert not any(step.rewards.any() for step in steps)


def test_value_targets_are_the_shortest_paths_returns():
    trainer = make_trainer(method="imitate", discount=0.5)
    states = trainer.labelled_games[0].games.states()
    lengths = [len(shortest_path(read_maze(state))) - 1 for state in states]
    lessons, _ = trainer.play(trainer.generator(), Clock())
    assert lessons.returns[:4].tolist() == pytest.approx([0.5 ** (n - 1) for n in lengths])


def test_equivalent_actions_share_the_credit():
    optimal = torch.zeros(2, 15, dtype=torch.bool)
    optimal[0, :3] = optimal[1, 5] = True
    lessons = ImitationSamples(
        None, optimal, None, torch.tensor([1.0, 0.0]), None, torch.tensor([1, 2])
    )
    terms = make_trainer(method="imitate").losses(torch.zeros(2, 15), torch.zeros(2), lessons)
    assert terms.policy.tolist() == pytest.approx([math.log(5), 2 * math.log(15)])
    assert terms.value.tolist() == [0.5, 0]


def test_priority_sampling_prefers_large_rows_and_keeps_the_mean():
    sizes, generator = torch.tensor([9.0, 1, 1, 0.5, 0.2, 0.2]), torch.Generator().manual_seed(0)
    totals, counts = torch.zeros(2, 6)
    for _ in range(4000):
        rows, weights = priority_sample(sizes, 3, generator)
        totals[rows] += weights / 3
        counts[rows] += 1
    assert counts.sum() == 3 * 4000
    assert counts[0] == pytest.approx(4000, rel=0.02)
    assert counts[5] < 1000
    assert (totals / 4000).tolist() == pytest.approx([1 / 6] * 6, rel=0.1)


class Spotter(torch.nn.Linear):
    """Linear in what changed since the level's first frame, so it can learn one level at once."""

    def __init__(self, first):
        super().__init__(first.size, 16)
        self.first = torch.from_numpy(first).float()

    def forward(self, frames):
        out = super().forward((frames - self.first).flatten(1) / 255)
        return out[:, :15], out[:, 15]


def test_learns_a_levels_shortest_path():
    level = {"first_level": 20, "levels": 1, "steps": 30 * 64, "learning_rate": 0.1}
    level |= {"rollout": 4, "lesson_share": 0.75, "optimiser": "adam"}
    config = TrainConfig.create({"method": "imitate", "envs": 16, "minibatches": 4, **level})
    games = make_environments(config.training_levels(), config.envs, seed=0)
    steps = len(shortest_path(read_maze(games.states()[0]))) - 1
    trainer = Imitation(Spotter(games.first_frames()[0]), games, config)
    history = [trainer.update() for _ in range(config.updates)]
    assert history[0].policy_loss > 1.5
    assert history[-1].policy_loss < 0.1
    assert history[-1].mean_return == 10
    assert history[-1].mean_length < 1.2 * steps
