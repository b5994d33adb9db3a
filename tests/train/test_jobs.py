import multiprocessing
import time
from unittest import mock

import pytest
import torch

from bconv.train import jobs, run
from bconv.train.config import TrainConfig
from bconv.train.workers import run_all
from tests.train.support import SHORT


def test_an_error_stops_every_worker():
    before = set(multiprocessing.active_children())
    with pytest.raises(ValueError, match="must be non-negative"):
        list(run_all(time.sleep, [120, -1, 120], jobs=2))
    assert set(multiprocessing.active_children()) == before


@pytest.mark.parametrize(
    ("device", "wanted", "cores", "free_gib", "expected"),
    [
        ("cpu", None, 64, 80, 1),
        ("cpu", 3, 2, 80, 3),
        ("cuda", None, 64, 80, 4),
        ("cuda", None, 8, 80, 2),
        ("cuda", None, 2, 80, 1),
        ("cuda", None, 64, 23, 2),
        ("cuda", 100, 2, 1, 6),
    ],
)
def test_the_number_of_jobs(monkeypatch, device, wanted, cores, free_gib, expected):
    monkeypatch.setattr(jobs, "device_cores", lambda: cores)
    monkeypatch.setattr(jobs, "dry_run", dry_run := mock.Mock())
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: 7 << 30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib << 30, 80 << 30))
    configs = [TrainConfig(architecture=a, seed=s) for s in range(3) for a in ("bimpala", "relu")]
    assert jobs.choose_jobs(configs, torch.device(device), wanted) == expected
    assert dry_run.call_count == (2 if device == "cuda" and expected > 1 else 0)


def test_a_rehearsal_learns_once_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = torch.get_rng_state()
    with mock.patch.object(run.PPO, "update", autospec=True, side_effect=run.PPO.update) as update:
        run.dry_run(TrainConfig(**SHORT), torch.device("cpu"))
    assert update.call_args.args[0].updates == 1
    assert not list(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), state)
