"""Runs of every stored version, and runs of another game engine."""

import shutil
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bconv import load
from bconv.agents import Checkpoint
from bconv.envs import vector
from bconv.study.curves import Curves
from bconv.study.sweep import read_curves, run_sweep
from bconv.study.sweep_plan import SweepPlan
from bconv.train.folder import RunFolder
from bconv.train.run import open_run, train
from bconv.train.snapshot import Snapshot
from tests.train.own import Agent, Lamps
from tests.train.support import SHORT

# Never remake these: run-v1 is the first release's, sweep-v1 that of 0.2.0.
STORED = Path(__file__).parent
SWEPT = {"kernel_size": 1, "width": 1, "hidden": 1, "steps": 256, "envs": 1, "rollout": 128}
SWEPT |= {"epochs": 1, "minibatches": 1}


def copied(name, folder):
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    return folder


def sweep_plan(seeds=1, **settings):
    return SweepPlan(["plunder"], ["relu"], seeds, SWEPT | settings)


@pytest.fixture
def envpool(monkeypatch):
    """Installs a stand-in, which is ProcGen under the other name. Lists the games that it made."""
    made = []

    def make(*arguments):
        made.append(vector.ProcgenEnvironments(*arguments))
        return made[-1]

    spec = ModuleSpec("envpool", None)
    monkeypatch.setitem(sys.modules, "envpool", SimpleNamespace(__spec__=spec))
    monkeypatch.setitem(vector._ENGINE_CLASSES, "envpool", make)
    return made


def test_a_run_of_version_1_keeps_its_discount(tmp_path):
    frames = (torch.arange(64 * 64 * 3) % 251).byte().view(1, 64, 64, 3)
    assert load(STORED / "run-v1")(frames)[1].item() == pytest.approx(0.306661, rel=1e-4)
    with open_run(copied("run-v1", tmp_path), {"steps": 48}, resume=True, device="cpu") as run:
        assert run.trainer.episode_statistics.running.tolist() == [[0, 16], [0, 16]]
        assert run.trainer.normalise.discount == 0.999
        list(run.updates())
        assert run.trainer.learner.optimiser.state()["conv.weight.step"] == 3
    assert [row.steps for row in RunFolder(tmp_path).read_metrics()] == [16, 32, 48]
    (stage,) = Checkpoint.load(tmp_path).history
    assert (stage.steps, stage.engine) == (48, "procgen")
    with pytest.raises(ValueError, match=r"has reward_discount 0.999, not 0.99;"):
        train(tmp_path, resume=True, reward_discount=0.99)


def test_a_run_of_version_2(tmp_path):
    with open_run(copied("run-v2", tmp_path), {"steps": 24}, resume=True, device="cpu") as run:
        assert (run.trainer.normalise.discount, run.config.engine) == (0.9, "procgen")
        assert [metrics.update for metrics in run.updates()] == [3]


def test_a_run_of_version_3_replays_its_episodes(tmp_path):
    settings = {"agent": Agent, "env": Lamps, "steps": 24}
    with open_run(copied("run-v3", tmp_path), settings, resume=True, device="cpu") as run:
        assert run.trainer.episode_statistics.running[:, 1].tolist() == [3, 3]
        assert [metrics.update for metrics in run.updates()] == [3]


def test_a_sweep_of_version_1_grows_with_its_own_discount(tmp_path):
    stored = Curves.load(copied("sweep-v1", tmp_path) / "curves.json")
    assert read_curves(sweep_plan(), tmp_path).curves == stored.curves
    with pytest.raises(ValueError, match=r"has reward_discount 0.999, not 0.99;"):
        run_sweep(sweep_plan(reward_discount=0.99), tmp_path, "cpu")
    curves = run_sweep(sweep_plan(2, steps=384), tmp_path, "cpu")
    assert curves.curves[0].finished_seeds == 2
    assert (curves.settings["reward_discount"], curves.settings["engine"]) == (0.999, "procgen")
    assert RunFolder(tmp_path / "plunder/relu/seed1").read_config().reward_discount == 0.999


def test_version_1_tells_its_engine_by_its_state(tmp_path):
    copied("sweep-v1", tmp_path)
    folder = RunFolder(copied("sweep-v1/plunder/relu/seed0", tmp_path / "plunder/relu/seed1"))
    folder.config.write_bytes(folder.config.read_bytes().replace(b'"seed": 0', b'"seed": 1'))
    state, checkpoint = Snapshot.load(folder.state), Checkpoint.load(folder.checkpoint)
    replace(state, checkpoint=checkpoint, games=[]).save(folder.state)
    assert folder.read_config().engine == "envpool"
    with pytest.warns(UserWarning, match="mix runs whose engine differs"):
        assert read_curves(sweep_plan(2), tmp_path).settings["engine"] == ["envpool", "procgen"]
    folder.state.unlink()
    with pytest.warns(UserWarning, match="does not record its engine; procgen is assumed"):
        folder.read_config()


def test_a_run_stays_on_its_engine(tmp_path, monkeypatch, envpool):
    run = tmp_path / "maze/bimpala/seed0"
    train(run, **SHORT | {"steps": 64}, engine="envpool")
    train(run, resume=True, steps=128)
    assert len(envpool) == 2

    monkeypatch.setitem(sys.modules, "envpool", None)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    plan = SweepPlan(["maze"], seeds=1, settings=SHORT | {"steps": 128})
    for go_on in (lambda: train(run, resume=True, steps=192), lambda: run_sweep(plan, tmp_path)):
        with pytest.raises(RuntimeError, match="played by envpool, which is not installed"):
            go_on()
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before

    train(tmp_path / "moved", **SHORT | {"steps": 64}, init=run)
    history = Checkpoint.load(tmp_path / "moved").history
    assert [stage.engine for stage in history] == ["envpool", "procgen"]
