import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

from bconv.envs.games import Levels
from bconv.envs.maze_text import parse_maze
from bconv.evaluate import Policy
from bconv.study import (
    Examples,
    MazeSource,
    Probe,
    activations,
    cheese_examples,
    fit_probe,
    layer_input,
    movement_examples,
    played_frames,
    probe_filters,
    probe_layers,
    split_decision,
)
from bconv.study.concepts import best_move
from bconv.study.pairs import _auc
from bconv.study.probes import INVERSE_PENALTY, f1_interval
from bconv.study.targets import TargetSpec


@pytest.fixture(scope="module")
def mazes():
    return MazeSource([Levels("maze")], "easy").full_size(60, part=1)


@pytest.fixture(scope="module")
def cheese(mazes):
    return cheese_examples(mazes)


def test_no_maze_lies_in_two_parts(cheese):
    fit, select, test = (set(cheese.groups[rows]) for rows in cheese.rows.values())
    assert [len(fit), len(select), len(test), len(fit | select | test)] == [36, 9, 15, 60]


def test_cheese_twins_differ_at_the_cell_alone(cheese):
    rows, columns = (cheese.frames[0] != cheese.frames[1]).any(2).nonzero()
    assert (rows.mean() * 15 // 64, columns.mean() * 15 // 64) == (8, 14)
    assert cheese.label(None)[1][:2].tolist() == [True, False]


def test_movement_labels(mazes):
    assert best_move(parse_maze("...\nM#C")) == "up"
    labels = movement_examples(mazes).labels
    for direction in ("left", "right", "up", "down"):
        assert not labels[f"wall {direction}"][labels["next best move"] == direction].any()


def test_the_small_problem_has_the_large_ones_solution(agent, cheese):
    layer, rows = "conv_seqs.2.res_block1", cheese.rows["fit"]
    outputs = activations(agent, cheese.frames, layer)[layer]
    units = agent.conv.weight.detach().flatten(1).norm(dim=1)
    x = (outputs / units[:, None, None]).flatten(1).double().numpy()
    x = x - x[rows].mean(0)
    x /= np.sqrt(np.square(x[rows]).sum(1).mean())
    solver = LogisticRegression(C=INVERSE_PENALTY, tol=1e-10, max_iter=10_000)
    expected = solver.fit(x[rows], cheese.label(None)[1][rows]).decision_function(x)
    scores = fit_probe(agent, layer, cheese).scores(outputs)[:, 0]
    assert scores.tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("layer", ["conv_seqs.0.res_block1", "conv_seqs.2.res_block0", "hidden_fc"])
def test_the_parts_add_up_to_the_probes_score(agent, cheese, layer, tmp_path):
    fit_probe(agent, layer, cheese).save(tmp_path / "probe")
    probe, frames = Probe.load(tmp_path / "probe"), cheese.frames[:4]
    filters = probe_filters(agent, probe)
    parts = filters.parts(layer_input(agent, layer, frames))
    scores = probe.scores(activations(agent, frames, layer)[layer])[:, 0]
    size = parts.filters.abs().sum((1, 2)) + parts.skip.abs() + parts.bias.abs()
    assert ((parts.total() - scores).abs() < 1e-5 * size).all()
    assert (parts.filters.sum((1, 2)).abs() > 1e-3 * size).all()
    assert parts.skip.any() == (layer != "hidden_fc")
    assert filters.importance.numel() == TargetSpec.of(agent, "probe", layer).rank


def test_any_label_in_any_game(agent):
    frames, episodes = played_frames(Policy(None), Levels("bigfish"), episodes=16, every=12)
    frames[::2, :8] = 0
    examples = Examples(frames, {"dark top": np.arange(len(frames)) % 2 == 0}, episodes)
    (row,) = probe_layers(agent, examples, ["conv"])[0].rows
    assert row.f1.value == row.untrained.value == 1
    assert row.shuffled.value < 0.8


def test_episodes_of_one_level_share_a_group():
    assert len(set(played_frames(Policy(None), Levels("bigfish", 0, 2), episodes=6)[1])) == 2


def test_scores_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    truth, guesses = random.integers(3, size=(2, 200))
    found = f1_interval(truth, guesses, [0, 1, 2], np.arange(200) // 2)
    assert found.low < found.value == pytest.approx(f1_score(truth, guesses, average="macro"))
    assert found.count == 100
    weights = random.integers(3, size=(1, 200))
    expected = roc_auc_score(truth == 0, guesses, sample_weight=weights[0])
    assert _auc(torch.from_numpy(guesses), truth == 0, weights) == pytest.approx([expected])


def test_a_decision_splits_exactly(agent, cheese):
    decision = split_decision(agent, cheese.frames[0])
    logits = agent(torch.from_numpy(cheese.frames[:1]))[0][0]
    logits = (logits - logits.mean()).tolist()
    assert np.sum(decision.contributions, 1) + decision.biases == pytest.approx(logits, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([True] * 20, "one class only"),
        ([True] + [False] * 19, "too few groups"),
        ([True, False], "one entry for each of the 20 frames"),
        ([np.nan, 1] * 10, "no NaN"),
    ],
)
def test_unusable_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        Examples(np.zeros((20, 64, 64, 3), np.uint8), {"mine": labels}, np.arange(20))
