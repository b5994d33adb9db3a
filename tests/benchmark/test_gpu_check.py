"""`bconv bench` on the Triton backend, and the stages around it."""

import json
import sys

import pytest
import torch

from bconv.benchmark import timer
from bconv.benchmark.results import CaseResult, Measurement, Results
from bconv.cli import main
from bench import gpu_check
from bench.gpu_stages import Stage, all_stages
from bench.gpu_targets import target_lines


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_a_column_for_each_candidate(triton, monkeypatch, tmp_path, capsys):
    def broken(*arguments):
        raise RuntimeError("no cuDNN")

    monkeypatch.setattr("bconv_kernels.stacked.Stacked._product", broken)
    monkeypatch.setattr(timer, "interleaved_seconds", lambda runs, _: {n: [1, 2] for n in runs})
    command = all_stages(tmp_path, rehearsal=True)["conv8-bfloat16"].command
    assert main(command[command.index("bconv") + 1 :]) == 0
    (tmp_path / "results.json").write_text(capsys.readouterr().out)
    results = Results.load(tmp_path / "results.json")
    assert results.hardware["precision"] == "bfloat16"
    assert 1e-4 < results.cases[0].of("bconv spectral-sliding").errors["output"] < 2e-2

    assert main(["bench", "--show", str(tmp_path / "results.json")]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "| case | direct-64 | spectral-128 | spectral-sliding | stacked |" in rows
    assert f"| conv8 |{' 1,500.000 ms |' * 3} failed |" in rows
    assert "- conv8, stacked: RuntimeError: no cuDNN" in rows


def python(code, **options):
    return Stage([sys.executable, "-S", "-c", code], **options)


def test_every_stage_saves_its_results_whatever_became_of_the_others(tmp_path):
    stages = {
        "bad": python("print('[1]'); raise SystemExit('broken')", prints_json=True),
        "absent": python("", missing="a tool"),
        "good": python("import os; print(os.environ['WORD'])", variables={"WORD": "done"}),
    }
    assert not gpu_check.run_stages(stages, tmp_path)
    assert gpu_check.run_stages({"later": python("")}, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {name: entry["outcome"] for name, entry in summary.items()} == {
        "bad": "failed: see bad.log",
        "absent": "skipped: it needs a tool",
        "good": "passed",
        "later": "passed",
    }
    saved = [(tmp_path / name).read_text() for name in ("bad.json", "bad.log", "good.log")]
    assert saved == ["[1]\n", "broken\n", "done\n"]


def test_a_stage_that_hangs_is_ended_and_leaves_no_older_result(tmp_path):
    (tmp_path / "slow.json").write_text("[]")
    stage = python("import signal; signal.pause()", prints_json=True)
    assert "out of time" in gpu_check.run_stage("slow", stage, tmp_path, limit=0)
    assert not (tmp_path / "slow.json").exists()


def test_targets(tmp_path):
    milliseconds = {"conv32": (1, 8), "conv16": (1, 2), "conv8": (0.2, 0.1), "ppo": (10, 25)}
    for name, pair in milliseconds.items():
        measurements = [
            Measurement(who, who != "bconv", [time / 1e3] * 2, 0, {})
            for who, time in zip(("bconv", "naive"), pair, strict=True)
        ]
        results = Results({}, [CaseResult(name, "", measurements)])
        (tmp_path / f"{name}-tf32.json").write_text(results.to_json())
    first, *others = target_lines(tmp_path)
    assert first.startswith("7×7 blocks, geometric mean, tf32: 2.00×")
    assert others[:2] == [
        "worst case over 0.2 ms (conv16), tf32: 2.00×, which meets 0.95×",
        "PPO, end to end, tf32: 2.50×, which misses 3×",
    ]
    assert all(line.endswith("not measured") for line in others[2:])
