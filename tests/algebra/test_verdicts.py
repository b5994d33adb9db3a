"""Findings depend on the predictions alone, and say no more than their intervals do."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from bconv.algebra import AlgebraPlan, AlgebraStudy, make_task, run_algebra, study as module
from bconv.algebra.study import Measures, Row, TaskSummary
from bconv.algebra.training import Trained, seeded_model
from bconv.report.algebra_page import write_algebra_page
from bconv.report.algebra_tables import algebra_text, task_verdicts

PLAN = AlgebraPlan(seeds=3, embedding=6, hidden=8)


def shift_the_head(model):
    model.head.weight += 30 * model.head.weight[0].cos()


def add_a_function_of_the_inputs(model):
    """And a constant. Only `from_logits` can see it."""
    model.register_forward_hook(lambda _, pair, y: y + 9 + (pair[0] * pair[1] ** 2).sin()[:, None])


def rescale_the_weights(model):
    """U against V, hidden units against the head, and the embeddings against the first layer."""
    layer, units, features = model.layers[0], torch.logspace(-3, 3, 8), torch.logspace(2, -2, 6)
    model.head.weight /= units
    model.embedding.weight *= features
    if hasattr(layer, "linear"):
        layer.linear.weight[-8:] *= units[:, None]
        layer.linear.weight /= features.repeat(2)
    else:
        layer.weight_u *= 1e4 * units[:, None] / features
        layer.weight_v *= 1e-4 / features


def study_of(change, monkeypatch):
    """Of fixed random models, which count as trained."""

    @torch.no_grad()
    def make(task, kind, plan, seed):
        model = seeded_model(task, kind, plan, seed).double()
        change(model)
        return model

    def trained(task, kind, plan):
        models = [make(task, kind, plan, seed + 9) for seed in range(plan.seeds)]
        return [Trained(each, n, "accuracy", True, 1, 1.0, 0.0) for n, each in enumerate(models)]

    monkeypatch.setattr(module, "seeded_model", make)
    monkeypatch.setattr(module, "train_seeds", trained)
    return run_algebra([make_task(name, 11) for name in ("add", "mul", "cycle")], PLAN)


def numbers(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in numbers(part)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize(
    "change", [shift_the_head, add_a_function_of_the_inputs, rescale_the_weights]
)
def test_equal_predictions_give_equal_findings(change, monkeypatch):
    plain, changed = study_of(lambda model: None, monkeypatch), study_of(change, monkeypatch)
    assert algebra_text(changed) == algebra_text(plain)
    actual, expected = (json.loads(study.to_json()) for study in (changed, plain))
    assert numbers(actual["rows"]) == pytest.approx(numbers(expected["rows"]), rel=1e-5)
    # The drawings are stored to four digits.
    assert numbers(actual["tasks"]) == pytest.approx(numbers(expected["tasks"]), 2e-3, 1e-6)


def verdicts(task, measure, **values):
    facts = {
        "task": task,
        "stop": "accuracy",
        "reached": True,
        "steps": 1,
        "accuracy": 1,
        "loss": 0,
    }
    rows = [
        Row(model=model, seed=seed, **facts, **{measure: value})
        for model, own in values.items()
        for seed, value in enumerate(own)
    ]
    summary = TaskSummary(task, 97, 0, Measures(), {}, [])
    study = AlgebraStudy(dataclasses.replace(PLAN, models=list(values)), rows, [summary])
    return [verdict.word for verdict in task_verdicts(study, summary)]


@pytest.mark.parametrize(
    ("shares", "word"),
    [
        ([0.95, 0.96, 0.97], "Holds"),
        ([0.85, 0.95, 0.99], "Inconclusive"),
        ([0.8, 0.85, 0.95], "Inconclusive"),
        ([0.8, 0.81, 0.82], "Does not hold"),
    ],
)
def test_a_threshold(shares, word):
    assert verdicts("add", "diagonal_share", bilinear=shares) == [word]


@pytest.mark.parametrize(
    ("bilinear", "relu", "word"),
    [
        ([4, 5, 6], [20, 21, 22], "Holds"),
        ([4, 5, 6], [4, 6, 8], "Inconclusive"),
        ([4, 6, 8], [4, 5, 6], "Inconclusive"),
        ([20, 21, 22], [4, 5, 6], "Does not hold"),
        ([5, 5, 5], [5, 5, 5], "Does not hold"),
    ],
)
def test_an_ordering(bilinear, relu, word):
    assert verdicts("mul", "rank90", bilinear=bilinear, swiglu=[20, 21, 22], relu=relu) == [word]


def test_version_1_opens_whole_and_is_shown_as_raw(tmp_path):
    file = Path(__file__).with_name("algebra-v1.json")
    AlgebraStudy.load(file).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(file.read_bytes()) | {
        "version": 2,
        "centred": False,
    }
    old = AlgebraStudy.load(tmp_path / "again.json")
    old = dataclasses.replace(old, rows=[dataclasses.replace(r, reached=True) for r in old.rows])
    (verdict,) = task_verdicts(old, old.tasks[0])
    assert verdict.holds is None
    assert "raw logits" in verdict.measured
    assert algebra_text(old).count("as release 0.2.0 measured them") == 1  # not of the cycle
    write_algebra_page(tmp_path / "page.html", old)
    page = (tmp_path / "page.html").read_text()
    assert "raw logits" in page
    assert "less their mean" not in page
