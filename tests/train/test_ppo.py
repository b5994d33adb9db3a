import copy
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from bconv.envs.vector import Step
from bconv.train.clock import Clock
from bconv.train.config import PRESETS, TrainConfig
from bconv.train.ppo import PPO, Samples, clipped_losses
from bconv.train.returns import EpisodeStatistics, RewardNormaliser, advantages

CONFIG = TrainConfig(envs=16, rollout=16, minibatches=2, learning_rate=0.05)


class Quiz:
    """One-step episodes that pay for the action that the frame shows."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def first_frames(self):
        self.answers = self.random.integers(3, size=CONFIG.envs)
        return np.eye(3, dtype=np.uint8)[self.answers]

    def step(self, actions):
        rewards = (actions == self.answers).astype(np.float32)
        return Step(self.first_frames(), rewards, np.ones(CONFIG.envs, bool))


class Table(nn.Linear):
    def __init__(self, actions=15):
        super().__init__(3, actions + 1)

    def forward(self, frames):
        out = super().forward(frames.float())
        return out[:, :-1], out[:, -1]


@pytest.mark.parametrize("actions", [7, 15])
def test_learns_a_quiz(actions):
    ppo = PPO(Table(actions), Quiz(), CONFIG)
    history = [ppo.update() for _ in range(25)]
    assert history[0].mean_return < 0.5
    assert history[-1].mean_return > 0.95
    assert (history[-1].steps, history[-1].episodes) == (25 * 256, 256)


def rollout(ppo):
    return ppo.play(ppo.generator(), Clock())[0]


def test_actions_follow_the_policy():
    agent, policy = Table(), torch.tensor([0.1, 0.2, 0.58, *[0.01] * 12])
    agent.load_state_dict({"weight": torch.zeros(16, 3), "bias": torch.tensor([*policy.log(), 0])})
    samples = rollout(PPO(agent, Quiz(), replace(CONFIG, rollout=500)))
    torch.testing.assert_close(samples.actions.bincount() / 8000, policy, atol=0.02, rtol=0)
    torch.testing.assert_close(samples.log_probabilities, policy.log()[samples.actions])
    assert samples.frames.dtype == torch.uint8


def test_passes_add_up_to_the_minibatch():
    agent = Table()
    samples = rollout(PPO(agent, Quiz(), CONFIG))
    results = []
    for size in (256, 100):
        ppo = PPO(copy.deepcopy(agent), Quiz(), replace(CONFIG, samples_per_pass=size))
        results.append((ppo.learner.step(samples, torch.arange(256)), ppo.agent.weight.grad))
    torch.testing.assert_close(*results)


def test_inference_in_passes_plays_the_same():
    agent = Table()
    whole, parts = (PPO(agent, Quiz(), replace(CONFIG, samples_per_pass=n)) for n in (16, 5))
    torch.testing.assert_close(rollout(parts), rollout(whole))


def test_clipped_losses():
    # Both actions had probability 1/4 and now have 1/2, and both values moved from 0 to 1.
    samples = Samples(
        frames=None,
        actions=torch.tensor([0, 1]),
        log_probabilities=torch.full((2,), math.log(0.25)),
        values=torch.zeros(2),
        advantages=torch.tensor([1.0, -1.0]),
        returns=torch.tensor([1.0, 0.0]),
    )
    terms = clipped_losses(torch.zeros(2, 2), torch.ones(2), samples, clip=0.2)
    assert terms.policy.tolist() == pytest.approx([-1.2, 2.0])
    assert terms.value.tolist() == pytest.approx([0.8**2 / 2, 0.5])
    assert terms.entropy.tolist() == pytest.approx([math.log(2)] * 2)


def test_the_diagnoses_match_the_exact_kl_and_clipped_share():
    torch.manual_seed(0)
    config = replace(CONFIG, rollout=2000, epochs=2, minibatches=1, learning_rate=0.15)
    agent, frames = Table(), torch.eye(3)
    one, two = (PPO(copy.deepcopy(agent), Quiz(), replace(config, epochs=n)) for n in (1, 2))
    unmoved, moved = one.update(), two.update()
    assert (unmoved.approximate_kl, unmoved.clipped_share) == (pytest.approx(0, abs=1e-9), 0)
    # The second of the two steps sees the policy that the first step made.
    old, new = (each(frames)[0].detach().softmax(1) for each in (agent, one.agent))
    kl, clipped = (old * (old / new).log()).sum() / 3, old[(new / old - 1).abs() > 0.2].sum() / 3
    assert clipped > 0.1
    assert 2 * moved.approximate_kl == pytest.approx(kl.item(), rel=0.05)
    assert 2 * moved.clipped_share == pytest.approx(clipped.item(), rel=0.05)


def test_settings_override_the_preset():
    config = TrainConfig.create({"preset": "fast", "rollout": 7})
    assert config == TrainConfig(**{**PRESETS["fast"], "rollout": 7}) != TrainConfig(rollout=7)
    for settings in ({"preset": "slow"}, {"preset": "fast", "method": "imitate"}):
        with pytest.raises(ValueError, match="preset"):
            TrainConfig.create(settings)


def test_advantages_stop_at_an_episodes_end():
    rewards, values = (
        torch.tensor([[1.0], [2.0], [3.0]]),
        torch.tensor([[1.0], [4.0], [2.0], [8.0]]),
    )
    ended = torch.tensor([[False], [True], [False]])
    # The one-step errors are 2, −2 and 5.
    assert advantages(rewards, ended, values, 0.5, 0.5).flatten().tolist() == [1.5, -2, 5]


def test_normaliser_tracks_discounted_returns():
    normalise, seen = RewardNormaliser(1, discount=0.5), []
    for _ in range(3):
        scaled = normalise(np.ones(1), np.zeros(1, bool))
        seen.append(normalise.returns[0])
    assert seen == [1, 1.5, 1.75]
    assert scaled[0] == pytest.approx(1 / np.std(seen), rel=1e-3)
    normalise(np.ones(1), np.ones(1, bool))
    assert normalise.returns[0] == 0


@pytest.mark.parametrize(("settings", "expected"), [({}, 0.99), ({"reward_discount": 0.5}, 0.5)])
def test_the_normaliser_has_its_own_discount(settings, expected):
    class Salary(Quiz):
        def step(self, actions):
            return Step(self.first_frames(), np.ones(16, np.float32), np.zeros(16, bool))

    ppo = PPO(Table(), Salary(), replace(CONFIG, discount=0.8, **settings))
    rollout(ppo)
    assert ppo.value_unit == pytest.approx(np.cumsum(expected ** np.arange(16)).std(), rel=1e-3)


def test_episodes_span_rollouts():
    score = EpisodeStatistics(2)
    assert score(np.array([[1, 2], [3, 4]]), np.array([[False, False], [False, True]])) == [(6, 2)]
    assert score.count_at_least(2) == 1
    assert score(np.array([[5, 7]]), np.array([[True, True]])) == [(9, 3), (7, 1)]


def test_linear_schedule_warms_up_then_falls():
    config = replace(CONFIG, steps=200 * 256, schedule="linear", learning_rate=1.0)
    rates = [config.learning_rate_after(updates) for updates in (0, 1, 4, 100, 199)]
    assert rates == pytest.approx([0.25, 0.5, 0.98, 0.5, 0.005])
    ppo = PPO(Table(), Quiz(), config)
    with mock.patch.object(ppo.learner.optimiser, "set_learning_rate") as setter:
        assert ppo.update().learning_rate == 0.25
    setter.assert_called_once_with(0.25)
