import json
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bconv import load
from bconv.agents import Checkpoint, Stage, export
from bconv.envs.games import Levels
from bconv.train import ppo
from bconv.train.folder import RunFolder
from bconv.train.forward import DivergedError
from bconv.train.run import open_run, train
from tests.train.support import SHORT, outcome, weights

CPU = {**SHORT, "device": "cpu"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_seeds_and_folder(tmp_path):
    state = torch.get_rng_state()
    first, again, other = (
        weights(train(tmp_path / str(number), **CPU, seed=seed))
        for number, seed in enumerate([1, 1, 2])
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again)
    assert outcome(tmp_path / "0") == outcome(tmp_path / "1")
    assert not torch.equal(first, other)
    assert torch.equal(weights(load(tmp_path / "0")), first)
    rows = [json.loads(line) for line in (tmp_path / "0/metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == [64, 128, 192, 256]
    assert all(rows[0][f"{part}_seconds"] > 0 for part in ("environment", "inference", "learning"))
    assert json.loads((tmp_path / "2/config.json").read_text())["settings"]["seed"] == 2


@pytest.mark.parametrize("architecture", ["bimpala-bias", "relu", "swiglu"])
def test_other_games_and_architectures(tmp_path, architecture):
    settings = {"game": "heist", "mode": "hard", "first_level": 5, "levels": 9, "steps": 1}
    train(tmp_path, **CPU | settings, architecture=architecture)
    saved = Checkpoint.load(tmp_path)
    assert (saved.agent.architecture, saved.agent.width) == (architecture, 4)
    assert saved.history == [Stage("ppo", Levels("heist", 5, 9, "hard"), 64, "procgen")]


def test_tensorboard_shows_each_update_once_after_a_resume(tmp_path):
    with open_run(tmp_path, SHORT, device="cpu") as run:
        updates = run.updates()
        next(updates), next(updates)
    train(tmp_path, resume=True, device="cpu")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rows = RunFolder(tmp_path).read_metrics()
    for name in ("entropy", "unexplained_variance", "steps_per_second"):
        assert [event.step for event in events.Scalars(name)] == [64, 128, 192, 256]
        logged = [event.value for event in events.Scalars(name)]
        assert logged == pytest.approx([getattr(row, name) for row in rows])


def test_training_goes_on_without_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.warns(UserWarning, match="pip install tensorboard"):
        train(tmp_path, **CPU | {"steps": 1})
    assert len(RunFolder(tmp_path).read_metrics()) == 1


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.jsonl", "checkpoint.safetensors", "state.safetensors"]
)
def test_existing_run_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(FileExistsError, match="already holds a run"):
        train(tmp_path, **CPU)
    with pytest.raises(
        (FileNotFoundError, ValueError), match=r"no run in|does not hold a run's settings"
    ):
        train(tmp_path, resume=True)
    assert contents(tmp_path) == {tmp_path / name: b"precious"}


def test_a_folder_takes_one_process_at_a_time(tmp_path):
    with open_run(tmp_path, SHORT), pytest.raises(BlockingIOError, match="another process"):
        train(tmp_path, resume=True)


def test_non_finite_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    real, factors = ppo.clipped_losses, iter([1, 1, torch.nan, 1])
    monkeypatch.setattr(ppo, "clipped_losses", lambda x, *rest: real(x * next(factors), *rest))
    with open_run(tmp_path, SHORT, device="cpu") as run:
        updates = run.updates(save_seconds=0)
        next(updates)
        saved = contents(tmp_path)
        with pytest.raises(DivergedError, match=r"update 2: the loss .* after 64 steps"):
            next(updates)
        assert contents(tmp_path) == saved


def test_weights_that_overflow_are_never_saved(tmp_path):
    with pytest.raises(DivergedError, match="output is not finite"):
        train(tmp_path, **CPU | {"steps": 1, "minibatches": 1, "learning_rate": 10.0})
    assert load(tmp_path)(torch.ones(1, 64, 64, 3, dtype=torch.uint8))[0].isfinite().all()


def test_ppo_takes_over_an_imitators_policy_and_values(tmp_path):
    imitator = train(tmp_path / "first", **CPU, method="imitate")
    settings = {"init": tmp_path / "first", "steps": 1, "envs": 16, "rollout": 4}
    with open_run(tmp_path / "second", settings, device="cpu") as run:
        frames, unit = run.trainer.collector.frames[-1], run.trainer.value_unit
        (logits, values), (old_logits, old_values) = run.agent(frames), imitator(frames)
        assert torch.equal(logits, old_logits)
        assert 0.1 < unit < 5
        torch.testing.assert_close(values * unit, old_values * 10)
        list(run.updates())
    train(tmp_path / "second", resume=True, steps=128, device="cpu")
    history = Checkpoint.load(tmp_path / "second").history
    assert [(stage.method, stage.steps) for stage in history] == [("imitate", 256), ("ppo", 128)]


def test_init_from_published_weights(tmp_path):
    agent = train(tmp_path / "first", **CPU | {"steps": 1})
    export(agent, tmp_path / "model.pt")
    with open_run(tmp_path / "second", {"init": tmp_path / "model.pt"}, device="cpu") as run:
        assert torch.equal(weights(run.agent), weights(agent))
    with pytest.raises(ValueError, match="has width 4, not 8"):
        train(tmp_path / "third", init=tmp_path / "model.pt", width=8)
    assert not (tmp_path / "third").exists()
