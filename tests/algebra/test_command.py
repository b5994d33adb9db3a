import json

import pytest

from bconv.algebra import AlgebraPlan, AlgebraStudy, Mlp, make_task, run_algebra, train_seeds
from bconv.algebra.plan import LIMITS
from bconv.cli import main

CLEAN = "0,1,2\n1,2,0\n2,0,1\n"


@pytest.mark.parametrize("value", [10**9 + 1, 10**24, 0])
@pytest.mark.parametrize("name", [*LIMITS, "size"])
def test_sizes_past_their_limit_are_refused(name, value, tmp_path, capsys):
    assert main(["algebra", "--task=add", f"--{name}={value}", f"--out={tmp_path / 'out'}"]) == 1
    assert f"to {LIMITS.get(name, 256):,}; got {value}" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_python_calls_have_the_same_limits():
    task = make_task("add", 5)
    with pytest.raises(ValueError, match=r"seeds .* to 10,000; got 100000000"):
        AlgebraPlan(seeds=10**8)
    with pytest.raises(ValueError, match=r"layers in a stack .* to 1,000; got 1001"):
        AlgebraPlan(models=["relu+" * 1000 + "relu"])
    with pytest.raises(ValueError, match=r"hidden .* to 65,536"):
        Mlp(task, ["relu"], hidden=10**12)
    plan = AlgebraPlan(seeds=10_000, depth=1000, hidden=65_536)
    for call in (lambda: run_algebra([task], plan), lambda: train_seeds(task, "relu", plan)):
        with pytest.raises(MemoryError, match=r"10,000 seeds .* GiB free\. Lower seeds"):
            call()


def test_runs_that_fall_short_are_reported(tmp_path, capsys):
    table, out = tmp_path / "<b>.csv", tmp_path / "out"
    table.write_text(CLEAN)
    command = ["algebra", "--task", "mul", "cycle", "--size=7", f"--table={table}", f"--out={out}"]
    assert main([*command, "--seeds=2", "--steps=2", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["model"], row["seed"], row["reached"]) for row in rows[:6]] == [
        (model, seed, False) for model in ("bilinear", "swiglu", "relu") for seed in (0, 1)
    ]
    assert len(AlgebraStudy.load(out / "algebra.json").rows) == len(rows) == 24
    page = (out / "report.html").read_text()
    assert "0 of 2" in page
    assert "too few seeds reached the stop" in page
    assert "Holds" not in page
    assert "&lt;b&gt;" in page
    assert "table <b>" not in page

    assert main(command) == 1
    assert "already holds a study" in capsys.readouterr().err
