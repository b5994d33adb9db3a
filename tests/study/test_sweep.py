import json
from dataclasses import fields, replace

import pytest

from bconv.cli import main
from bconv.report.learning_curves import plot_learning_curves
from bconv.study.curves import Curve, Curves
from bconv.study.sweep import run_sweep
from bconv.study.sweep_plan import SweepPlan
from bconv.train.config import TrainConfig
from bconv.train.metrics import Metrics
from bconv.train.run import train
from tests.train.support import SHORT, flags, needs_gpu, outcome

SETTINGS = SHORT | {"steps": 32, "rollout": 4}
BLANK = Metrics(*[0] * len(fields(Metrics)))
COMMAND = ["sweep", *flags(SETTINGS), "--games=maze", "--seeds=2", "--device=cpu"]


def test_the_default_is_the_papers_comparison():
    runs = {(c.game, c.architecture, c.seed) for c in SweepPlan().configs()}
    assert len(runs) == 4 * 2 * 5
    assert {game for game, _, _ in runs} == {"maze", "heist", "plunder", "dodgeball"}


def test_an_interrupted_sweep_goes_on_where_it_stopped(tmp_path, capsys):
    def stop_in_the_third_run(run):
        for _ in run.updates(save_seconds=0):
            if run.config.seed == 1:
                raise KeyboardInterrupt

    out = tmp_path / "sweep"
    with pytest.raises(KeyboardInterrupt):
        run_sweep(
            SweepPlan(["maze"], seeds=2, settings=SETTINGS), out, "cpu", stop_in_the_third_run
        )
    done = out / "maze/relu/seed0/checkpoint.safetensors"
    written = done.stat().st_mtime_ns
    assert main([*COMMAND, f"--out={out}", "--draw-only"]) == 0
    assert capsys.readouterr().out.count("1 of 2") == 2

    assert main([*COMMAND, f"--out={out}", "--json"]) == 0
    assert done.stat().st_mtime_ns == written
    train(tmp_path / "alone", **SETTINGS, seed=1, device="cpu")
    assert outcome(out / "maze/bimpala/seed1") == outcome(tmp_path / "alone")
    results = Curves.load(out / "curves.json")
    assert json.loads(capsys.readouterr().out) == json.loads(results.to_json())
    assert [(c.architecture, c.finished_seeds) for c in results.curves] == [
        ("bimpala", 2),
        ("relu", 2),
    ]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    line = plot_learning_curves(results).axes[1].lines[1]
    assert list(line.get_ydata()) == [point.value for point in results.curves[1].points["entropy"]]

    assert main([*COMMAND, f"--out={out}", "--epochs=2"]) == 1
    assert "has epochs 1, not 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.triton])]
)
def test_runs_at_once_equal_runs_in_turn(tmp_path, set_threads, monkeypatch, capfd, device):
    set_threads(1)
    # Timed choices of kernels could differ between the processes.
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "direct")
    for jobs in (1, 2):
        assert (
            main([*COMMAND, f"--device={device}", f"--jobs={jobs}", f"--out={tmp_path}/{jobs}"])
            == 0
        )
        assert capfd.readouterr().err.count("32 of 32 steps") == 4
    for run in ("bimpala/seed0", "relu/seed1"):
        in_turn, at_once = (outcome(tmp_path / f"{jobs}/maze/{run}") for jobs in (1, 2))
        if device == "cpu":
            assert at_once == in_turn
        assert at_once["metrics"][0] == pytest.approx(in_turn["metrics"][0], rel=1e-3, abs=1e-5)


def test_a_diverged_run_does_not_stop_the_others(tmp_path):
    def spoil_bimpala(run):
        for _ in run.updates():
            if run.config.architecture == "bimpala":
                run.agent.conv.bias.data.fill_(float("nan"))

    plan = SweepPlan(["maze"], seeds=1, settings=SETTINGS)
    with pytest.warns(UserWarning, match="goes on without .*bimpala"):
        results = run_sweep(plan, tmp_path, "cpu", spoil_bimpala)
    assert [curve.finished_seeds for curve in results.curves] == [0, 1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--games", "maze", "pong"], "unknown game 'pong'"),
        (["--architectures", "relu", "vit"], "unknown architecture 'vit'"),
        (["--games", "maze", "maze"], "each once"),
        (["--architectures=bimpala", "--agent=paper:Bimpala"], "share its label and folder"),
        (["--agent", "a:Net", "b:Net"], "share its label and folder with 'a:Net'"),
        (["--architectures=relu", "--agent=tests.train.own:Nothing"], "as module:name"),
        (["--architectures=relu", "--agent=torch.nn:Identity"], "the agent must map"),
        (["--seeds=0"], "seeds must be"),
        (["--seeds=100000000"], "seeds must be a whole number from 1 to 1,000,000"),
        (["--seeds=600000"], "games × architectures × seeds must be"),
        (["--width=1000000"], "width must be"),
        (["--jobs=0"], "jobs must be a whole number from 1 to 1,024"),
        (["--draw-only"], "there is no sweep"),
    ],
)
def test_bad_plans_train_nothing(tmp_path, capsys, more, message):
    assert main([*COMMAND, f"--out={tmp_path}", *more]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["curves.json", "curves.png"])
def test_other_curves_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert main([*COMMAND, f"--out={tmp_path}"]) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_points_weigh_episodes_alike_and_then_seeds():
    def run(*rows):
        return [
            replace(BLANK, update=update, episodes=episodes, mean_return=score)
            for update, (episodes, score) in enumerate(rows, 1)
        ]

    # Of 80 updates, two make a point. The third run never completed one.
    runs = [run((1, 8), (3, 0), (0, None), (0, None)), run((0, None), (5, 4)), run((9, 9))]
    curve = Curve.across(TrainConfig(steps=80 * 8, envs=4, rollout=2), runs)
    first, second = curve.points["mean_return"][:2]
    assert (curve.steps[0], curve.finished_seeds, second) == (16, 0, None)
    assert (first.value, first.count) == (3, 2)
    assert first.high == pytest.approx(3 + 12.706, abs=1e-3)


def test_returns_wait_for_the_slow_episodes():
    rows = [(3, 1, 10), (2, 1, 10), (0, 2, 0), (0, 1, 10)]
    run = [
        replace(BLANK, update=update, first_episodes=first, episodes=episodes, mean_return=score)
        for update, (first, episodes, score) in enumerate(rows, 1)
    ]
    points = Curve.across(TrainConfig(steps=4 * 8, envs=4, rollout=2), [run]).points
    assert [point and point.value for point in points["mean_return"]] == [None, None, 5, 10]
    assert all(points["entropy"])
