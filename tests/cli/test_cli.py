import json
import os
import re
import subprocess
import sys
from dataclasses import fields
from unittest import mock

import pytest

from bconv.benchmark import cases
from bconv.benchmark.plain import NAIVE
from bconv.cli import COMMANDS, main
from bconv.train import memory
from bconv.train.config import TrainConfig
from bconv.train.run import open_run
from tests.train.support import SHORT, flags as as_flags


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "bconv", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--rollout" in result.stdout
    assert "torch" not in [line.split("|")[-1].strip() for line in result.stderr.splitlines()]


def test_train(tmp_path, capsys):
    command = ["train", "--steps", "8", "--envs", "4", "--rollout", "2", "--out", str(tmp_path)]
    assert main([*command, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["steps"] == 8
    assert set(summary["seconds"]) == {"environment", "inference", "learning", "saving"}
    assert main(command) == 1
    assert "already holds a run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--game", "pong"], "unknown game 'pong'"),
        (["--steps", "0"], "steps must be"),
        (["--seed", "-1"], "seed must be"),
        (["--discount", "1.5"], "discount must be a number from 0 to 1"),
        (["--kernel-size", "4"], "kernel_size must be odd"),
        (["--architecture", "vit"], "unknown architecture 'vit'"),
        (["--method", "imitate", "--game", "heist"], "only maze"),
        (["--init", "nowhere"], "there is no checkpoint"),
        (["--device", "tpu"], "device must be"),
        (["--save-every", "-1"], "--save-every must be"),
        (["--resume"], "there is no run"),
        (["--envs", "1", "--rollout", "2"], "too few for 8 minibatches"),
        (["--learning-rate", "nan"], "learning_rate must be"),
        (["--envs", "1000000"], "envs must be a whole number from 1 to 524,288; got 1000000"),
        (["--envs", "65536", "--rollout", "65536"], "envs × rollout must be"),
        (["--epochs", "10000", "--minibatches", "10000"], "epochs × minibatches must be"),
    ],
)
def test_bad_settings_create_nothing(tmp_path, capsys, flags, message):
    assert main(["train", *flags, "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", [s.name for s in fields(TrainConfig) if type(s.default) is int])
def test_every_size_has_a_limit(tmp_path, capsys, name):
    assert main(["train", *as_flags({name: 10**24 + 1}), f"--out={tmp_path}"]) == 1
    assert re.search(rf"{name} must be .* to [\d,]+; got {10**24 + 1}", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_sizes_that_cost_nothing_may_be_huge(tmp_path):
    sizes = {"levels": 2**31 - 1, "steps": 2**63 - 1, "samples_per_pass": 2**63 - 1}
    with open_run(tmp_path, SHORT | sizes, device="cpu") as run:
        assert next(run.updates()).update == 1


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"envs": 500_000, "rollout": 1},
        {"rollout": 10**6},
        {"width": 8000},
        {"hidden": 10**7},
        {"envs": 4096, "minibatches": 1, "samples_per_pass": 10**6},
    ],
    ids=str,
)
def test_runs_that_memory_cannot_hold(tmp_path, capsys, monkeypatch, command, sizes):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 32 << 30)
    monkeypatch.setattr(memory, "_free_swap", lambda: 0)
    assert main([command, *as_flags(sizes), "--device=cpu", f"--out={tmp_path}"]) == 1
    assert "and cpu has 32.0 GiB free" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError, "out of memory"), (OverflowError, "OverflowError")]
)
def test_no_error_is_empty(monkeypatch, capsys, error, message):
    monkeypatch.setattr(COMMANDS["doctor"], "run", mock.Mock(side_effect=error))
    assert main(["doctor"]) == 1
    assert f"error: {message}" in capsys.readouterr().err


def test_an_ascii_locale(tmp_path):
    script = """
import contextlib, sys
from bconv.cli import COMMANDS, main

out, *flags = sys.argv[1:]
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
plan = ["--games=maze", "--architectures=relu", "--seeds=1"]
assert main(["sweep", *plan, "--out", out, *flags]) == 0
assert main(["train", "--init", f"{out}/maze/relu/seed0", "--out", f"{out}/run", *flags]) == 0
assert main(["eval", f"{out}/run", f"--maze={out}.txt", "--levels=1", f"--gif={out}.gif"]) == 0
assert main(["train", "--out", out, "--envs=1", "--rollout=1"]) == 1
"""
    (tmp_path / "Läufe.txt").write_bytes(b"MC")
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "Läufe", *as_flags(SHORT | {"steps": 1})],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr
    assert "γ" in result.stdout
    assert "Läufe/curves.png" in result.stdout
    assert "envs × rollout is 1" in result.stderr


def test_bench_measures_saves_and_draws(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cases, "PLAIN", [NAIVE])
    saved, chart = tmp_path / "results.json", tmp_path / "chart.png"
    shape = ["--batch", "2", "--channels", "2", "4", "--size", "9", "--stride", "2"]
    assert main(["bench", *shape, "--seconds", "0", "--json"]) == 0
    saved.write_text(capsys.readouterr().out)
    assert main(["bench", "--show", str(saved), "--chart", str(chart)]) == 0
    assert (
        "yours: 7×7, 2→4 on 9×9, stride 2, batch 2, forward + backward" in capsys.readouterr().out
    )
    assert chart.read_bytes().startswith(b"\x89PNG")

    assert main(["bench", "--show", str(chart)]) == 1
    assert "does not hold bconv bench's results" in capsys.readouterr().err
    assert main(["bench", "nothing"]) == 1
    assert "unknown case 'nothing'" in capsys.readouterr().err
