"""`bconv bench` on the Triton backend, and the stages around it."""

import json
import sys

import numpy as np
import pytest
import torch

from bconv.benchmark import timer
from bconv.benchmark.gpu_catalogue import gpu_cases
from bconv.benchmark.results import CaseResult, Measurement, Results
from bconv.benchmark.setting import Setting
from bconv.cli import main
from bench import gpu_check
from bench.gpu_stages import BENCHMARKS, Stage, all_stages
from bench.gpu_sweep import joint_rate
from bench.gpu_targets import target_lines


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_a_column_for_each_candidate(triton, monkeypatch, tmp_path, capsys):
    def broken(*arguments):
        raise RuntimeError("no cuDNN")

    monkeypatch.setattr("bconv_kernels.stacked.Stacked._product", broken)
    monkeypatch.setattr(timer, "interleaved_seconds", lambda runs, _: {n: [1, 2] for n in runs})
    assert main(["bench", "conv8", "--precision=bfloat16", "--json"]) == 0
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
    gpu_check.run_stages(stages, tmp_path, 60)
    assert gpu_check.run_stages({"later": python("")}, tmp_path, 60) == {"later": "passed"}
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert {name: entry["outcome"] for name, entry in summary.items()} == {
        "bad": "failed: see bad.log",
        "absent": "skipped: it needs a tool",
        "good": "passed",
        "later": "passed",
    }
    saved = [(tmp_path / name).read_text() for name in ("bad.json", "bad.log", "good.log")]
    assert saved == ["[1]\n", "broken\n", "done\n"]


HANGS = "import signal; print('[', flush=True); signal.pause()"


def test_the_budget_ends_a_stage_and_starts_no_other(tmp_path):
    (tmp_path / "late.json").write_text("[]")
    stages = {
        "warm": python(HANGS, group="a", warms_up=True),
        "slow": python(HANGS, group="a", prints_json=True),
        "late": python("print([])", prints_json=True),
    }
    outcomes = gpu_check.run_stages(stages, tmp_path, 0.2)
    assert [each.split(":")[0] for each in outcomes.values()] == ["stopped", *["unfinished"] * 2]
    assert [path.name for path in tmp_path.glob("*.json")] == ["summary.json"]
    assert not (tmp_path / "late.log").exists()


def test_a_stage_that_hangs_leaves_later_ones_their_time(tmp_path):
    stages = {"slow": python(HANGS, seconds=0.1), "next": python("", seconds=60)}
    outcomes = gpu_check.run_stages(stages, tmp_path, 60)
    assert outcomes == {"slow": gpu_check.OUT_OF_TIME, "next": "passed"}


def test_a_group_runs_side_by_side_with_caches_of_its_own(tmp_path):
    def meet(mine, other):
        return python(
            "import os; print(os.environ['BCONV_CACHE_DIR'])\n"
            f"open({str(tmp_path / mine)!r}, 'w')\n"
            f"while not os.path.exists({str(tmp_path / other)!r}): pass",
            group="pair",
        )

    outcomes = gpu_check.run_stages({"a": meet("a", "b"), "b": meet("b", "a")}, tmp_path, 60)
    assert outcomes == {"a": "passed", "b": "passed"}
    assert (tmp_path / "a.log").read_text() != (tmp_path / "b.log").read_text()


def test_timed_stages_run_alone_on_cases_and_forms_that_exist(tmp_path):
    stages = gpu_check.choose_stages(all_stages(tmp_path, rehearsal=False), [])
    timed = gpu_check.choose_stages(stages, [*BENCHMARKS, "sweep"])
    assert len(timed) == 12 and not any(stage.group for stage in timed.values())
    assert all("--graph" in timed[name].command for name in timed if "sweep" not in name)
    cases = gpu_cases(Setting("meta", "bfloat16"))
    for names, forms in BENCHMARKS.values():
        for name in names:
            assert set(forms) <= {each.name for each in cases[name].implementations}
    with pytest.raises(ValueError, match="unknown stage 'block'"):
        gpu_check.choose_stages(stages, ["block"])


def test_a_sweep_counts_only_while_all_runs_train():
    early = np.array([[0, 100], [1, 200], [3, 300], [5, 400]])
    late = np.array([[2, 100], [6, 200], [7, 300]])
    assert joint_rate([early, late]) == (50 + 25, 3)
    with pytest.raises(RuntimeError, match="no joint rate"):
        joint_rate([early[:2], late])


def test_targets(tmp_path):
    def case(name, ours, plain):
        times = {"bconv": ours, "naive": plain}
        found = [Measurement(who, who != "bconv", [t / 1e3] * 2, 0, {}) for who, t in times.items()]
        return CaseResult(name, "", found)

    blocks = Results({}, [case("conv32", 1, 4), case("conv16", 2, 3), case("conv16-graph", 1, 3)])
    for precision in ("bfloat16", "tf32"):
        (tmp_path / f"blocks-{precision}.json").write_text(blocks.to_json())
    (tmp_path / "sweep-bfloat16.json").write_text('{"steps_per_second": 61000}')
    assert [line.strip() for line in target_lines(tmp_path) if "not measured" not in line] == [
        "In bfloat16:",
        "conv32: 4.00× in 1.00 ms, which meets 3×",
        "conv16: 1.50× in 2.00 ms, which misses 2×; under a CUDA graph, 3.00× in 1.00 ms",
        "sweep: 61,000 steps a second, which meets 60,000",
        "In tf32:",
        "conv32: 4.00× in 1.00 ms",
        "conv16: 1.50× in 2.00 ms; under a CUDA graph, 3.00× in 1.00 ms",
    ]
