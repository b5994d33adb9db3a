import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter

from bconv.cli import main
from bconv.envs.vector import EnvpoolEnvironments, ProcgenEnvironments
from bconv.train.folder import RunFolder
from bconv.train.run import open_run, train
from tests.train.support import SHORT, flags, outcome

COMMAND = ["train", *flags(SHORT), "--device=cpu", "--save-every=0"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder, **SHORT, device="cpu")
    return folder


def resumed(folder):
    assert main(["train", "--resume", "--device=cpu", f"--out={folder}"]) == 0
    return outcome(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"envs": 16, "steps": 1024},
        {"game": "plunder", "architecture": "relu", "precision": "bf16"},
        {"method": "imitate", "schedule": "constant", "patience": 5},
        {"optimiser": "muon", "architecture": "bimpala-bias"},
        {"architecture": "swiglu"},
    ],
    ids=["maze", "plunder", "imitation", "muon", "swiglu"],
)
def test_four_updates_equal_two_and_two(tmp_path, cpu_kernels, settings):
    settings = SHORT | settings
    train(tmp_path / "four", **settings, device="cpu")
    train(tmp_path / "two", **settings | {"steps": settings["steps"] // 2}, device="cpu")
    train(tmp_path / "two", resume=True, steps=settings["steps"], device="cpu")
    assert outcome(tmp_path / "two") == outcome(tmp_path / "four")


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left"), 1), (KeyboardInterrupt(), 130)]
)
def test_failure_in_any_write(tmp_path, unbroken, monkeypatch, capsys, failure, status):
    # After the settings come the metrics, the state and the checkpoint of each save.
    for failing_call in (2, 3, 4, 8, 9, 10, 16):
        folder, calls = tmp_path / str(failing_call), itertools.count(1)

        def fsync(descriptor, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise failure

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            assert main([*COMMAND, f"--out={folder}"]) == status
        assert f"bconv train --resume --out {folder}" in capsys.readouterr().err
        with (folder / "metrics.jsonl").open("a") as log:
            log.write('{"update": 3, "ste')
        assert resumed(folder) == outcome(unbroken)


def test_disk_fills_up_under_tensorboard(tmp_path, unbroken, monkeypatch, capsys):
    write, calls = RecordWriter.write, itertools.count()

    def failing_write(self, data):
        if next(calls) > 3:
            raise OSError(errno.ENOSPC, "No space left")
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write", failing_write)
        assert main([*COMMAND, f"--out={tmp_path}"]) == 1
    assert "bconv train: error: [Errno 28] No space left" in capsys.readouterr().err
    assert resumed(tmp_path) == outcome(unbroken)


def test_killed_in_the_middle_of_a_save(tmp_path, unbroken):
    script = f"""
import os, signal, sys, torch
from bconv.cli import main

def fsync(descriptor, calls=[]):
    calls.append(descriptor)
    if len(calls) == 9:
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
torch.set_num_threads({torch.get_num_threads()})
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, *COMMAND, f"--out={tmp_path}"]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert (tmp_path / "state.safetensors.partial").exists()
    assert RunFolder(tmp_path).saved_steps() == 64
    assert resumed(tmp_path) == outcome(unbroken)
    assert not list(tmp_path.glob("*.partial"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


def edit_config(old, new):
    def edit(folder):
        (folder / "config.json").write_text((folder / "config.json").read_text().replace(old, new))

    return edit


@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (lambda folder: None, {"learning_rate": 0.5}, "has learning_rate 0.0001, not 0.5"),
        (lambda folder: None, {"steps": 64}, "has taken 256 steps already"),
        (lambda folder: (folder / "state.safetensors").unlink(), {}, "start a new run with --init"),
        (lambda folder: os.truncate(folder / "state.safetensors", 9000), {}, "cut off"),
        (lambda folder: flip_a_bit(folder / "state.safetensors"), {}, "damaged"),
        (edit_config('"maze"', '"heist"'), {}, "does not belong"),
        (edit_config('"envs": 4', '"envs": 2'), {}, "does not belong"),
        (edit_config('"width": 4', '"width": 8'), {}, "has width 4, not 8"),
        (edit_config('"version": 3', '"version": 4'), {}, "upgrade bconv"),
        (lambda folder: None, {"engine": "envpool"}, "has engine 'procgen', not 'envpool'"),
    ],
)
def test_what_cannot_be_resumed_is_left_alone(tmp_path, unbroken, spoil, settings, message):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    spoil(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(tmp_path, resume=True, **settings)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_without_game_state_episodes_start_afresh(tmp_path, monkeypatch):
    for name in ("states", "restore"):
        monkeypatch.setattr(ProcgenEnvironments, name, getattr(EnvpoolEnvironments, name))
    train(tmp_path, **SHORT)
    with (
        pytest.warns(UserWarning, match="new episodes replace .* envpool does not expose"),
        open_run(tmp_path, {"steps": 320}, resume=True) as run,
    ):
        assert not run.trainer.episode_statistics.running.any()
        assert run.trainer.normalise.moments[0] == pytest.approx(256)
        assert [metrics.steps for metrics in run.updates()] == [320]
    with pytest.raises(RuntimeError, match="needs the games' state"):
        train(tmp_path / "imitation", **SHORT, method="imitate")
    assert not (tmp_path / "imitation").exists()
