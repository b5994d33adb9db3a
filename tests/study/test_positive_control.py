"""The protocol finds a planted cheese detector, and shows that the agent uses it."""

import pytest
import torch

from bconv.study import (
    ablate,
    cheese_examples,
    fit_probe,
    measure_steering,
    probe_filters,
    score_pair,
)
from tests.study.planted import FILTER, LAYER, arenas, planted_agent


@pytest.fixture(scope="module")
def planted():
    torch.manual_seed(0)
    agent, examples = planted_agent(), cheese_examples(arenas(80, seed=0), cell=(8, 10))
    return agent, examples, fit_probe(agent, LAYER, examples)


def test_the_top_filter_is_the_planted_one(planted):
    agent, examples, probe = planted
    filters = probe_filters(agent, probe)
    top = filters.ranking()[:1]
    assert top == filters.pair()[0]
    assert (filters.chosen(top).filters * FILTER).sum().abs() > 0.99
    assert score_pair(agent, probe, examples).is_detector


def test_removing_it_loses_the_cheese(planted):
    agent, _, probe = planted
    found = ablate(agent, "probe", [1], arenas(40, seed=1), remove=True, probe=probe)
    (row,) = found.rows
    assert found.intact.success == 1
    assert row.high < row.control.low
    assert row.steps > 5 * found.intact.steps


def test_steering_through_it_works(planted):
    agent, _, probe = planted
    found = measure_steering(agent, probe_filters(agent, probe), arenas(30, 2), arenas(6, 3))
    pair = found.rows[0]
    assert pair.steered.value >= 0.8
    assert pair.steered.low > max(pair.random.high, found.unedited.high)
    assert found.paths["steered"][-1] == found.goal != found.paths["unedited"][-1]
    assert found.paths["steered"][0] == found.paths["unedited"][0]
