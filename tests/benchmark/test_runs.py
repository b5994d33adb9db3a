"""Choosing what `bconv bench` times, and showing several runs of it."""

import json
from pathlib import Path

import pytest

from bconv.benchmark import timer
from bconv.benchmark.results import CaseResult, Measurement, Results
from bconv.cli import main

STORED = sorted((Path(__file__).parents[2] / "bench/results").glob("*-zen5.json"))


def write_run(path, ours, naive, stacked, name="conv8", processor="any"):
    times = {"bconv": ours, "naive": naive, "stacked": stacked}
    measurements = [
        Measurement(k, k != "bconv", [t] * 3, 1, {"output": 0}) for k, t in times.items()
    ]
    path.write_text(
        Results({"processor": processor}, [CaseResult(name, "", measurements)]).to_json()
    )
    return str(path)


def test_a_ratio_is_the_median_of_the_runs_own(tmp_path, capsys):
    times = [(1, 20, 9), (4, 8, 10), (2, 30, 6)]
    files = [write_run(tmp_path / f"{n}.json", *each) for n, each in enumerate(times)]
    assert main(["bench", "--show", *files, "--chart", str(tmp_path / "speed.png")]) == 0
    printed = capsys.readouterr().out
    assert "range of 3 runs" in printed and "3.00× (2.00–9.00)" in printed
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--show", *files, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["speedups"]["conv8"]["median"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "repeats"),
        ({"name": "conv16"}, "but absent in"),
        ({"processor": "other"}, "processor is any in"),
    ],
)
def test_only_separate_runs_of_one_command_are_joined(tmp_path, capsys, change, message):
    files = write_run(tmp_path / "a", 1, 2, 3), write_run(tmp_path / "b", 1, 2, 3, **change)
    assert main(["bench", "--show", *files]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_stored_results_are_shown(path, capsys):
    assert main(["bench", "--show", str(path)]) == 0
    assert "Geometric mean" in capsys.readouterr().out


def test_a_gated_layer_against_chosen_forms(monkeypatch, capsys):
    monkeypatch.setattr(timer, "interleaved_seconds", lambda runs, _: {n: [1, 2] for n in runs})
    layer = "--channels 4 --groups 2 --size 8 --batch 2 --gate gelu"
    assert main(["bench", *layer.split(), "--forms", "stacked", "--json"]) == 0
    (case,) = json.loads(capsys.readouterr().out)["cases"]
    assert "groups 2, gate gelu" in case["description"]
    assert [m["implementation"] for m in case["measurements"]] == ["bconv", "naive", "stacked"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--graph"], "--graph needs a GPU"),
        (["stride2-*", "--forms", "fast"], "'compiled stacked'; got 'fast'"),
        (["stride9-*"], "unknown case 'stride9-*'"),
    ],
)
def test_refusals(capsys, words, message):
    assert main(["bench", *words]) == 1
    assert message in capsys.readouterr().err
