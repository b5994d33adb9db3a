import math
from dataclasses import fields, replace

import numpy as np
import pytest

from bconv.train.collapse import CollapseDetector
from bconv.train.metrics import Metrics
from bconv.train.run import train
from tests.train.own import Agent, Lamps

BLANK = Metrics(*[0] * len(fields(Metrics)))
UNIFORM = math.log(15)


def told(returns, entropies, noise=0.3, quick=0):
    """Over 240 updates, whose figures run evenly through the given ones."""
    random, watch, places = np.random.default_rng(0), CollapseDetector(15), np.linspace(0, 1, 240)
    scores, entropy = (
        np.interp(places, np.linspace(0, 1, len(x)), x) for x in (returns, entropies)
    )
    rows = (
        replace(BLANK, episodes=30, mean_return=score, entropy=entropy[n], first_episodes=n < quick)
        for n, score in enumerate(random.normal(scores, noise))
    )
    return list(filter(None, map(watch, rows)))


@pytest.mark.parametrize(
    ("returns", "entropies", "symptoms"),
    [
        ([2, 9, 9, 2, 2], [UNIFORM], ["its return fell"]),
        ([-20, -5, -20], [UNIFORM], ["its return fell"]),
        ([5, 5, 1], [UNIFORM], ["its return fell"]),
        ([2, 9, 2, 9, 2], [UNIFORM], ["its return fell"] * 2),
        ([0], [UNIFORM, 0, 0], ["its entropy fell"]),
        ([2, 9, 8], [UNIFORM, 1], []),
        ([2, 10, 10], [UNIFORM, 0, 0], []),  # solved
        ([10], [0.7, 0, 0], []),  # a good agent, tuned further
    ],
)
def test_each_collapse_is_told_once(returns, entropies, symptoms):
    found = told(returns, entropies, noise=0.01 if len(returns) > 1 else 0)
    assert len(found) == len(symptoms)
    assert all(symptom in sentence for symptom, sentence in zip(symptoms, found, strict=True))


def test_noise_and_the_first_quick_wins_are_no_collapse():
    assert not told([3], [UNIFORM], noise=2)
    assert not told([10, 0, *[5] * 23], [UNIFORM], quick=20)


def test_a_run_warns_also_of_a_fall_from_before_it_was_resumed(tmp_path):
    class Stingy(Lamps):
        pays = True

        def step(self, action):
            frame, _, *rest = super().step(action)
            return frame, float(self.pays), *rest

    settings = {"agent": Agent, "env": Stingy, "envs": 16, "rollout": 10, "device": "cpu"}
    train(tmp_path, **settings, epochs=1, minibatches=1, steps=8 * 160)
    Stingy.pays = False
    with pytest.warns(UserWarning, match="collapsed by step 2,560: its return fell to 0, from 5"):
        train(tmp_path, **settings, resume=True, steps=16 * 160)
