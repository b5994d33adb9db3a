import pytest
import torch

from bconv import BConv2D, Bimpala
from bconv.benchmark.cases import ModelCase
from bconv.benchmark.memory import peak_bytes
from bconv.benchmark.plain import BCONV, NAIVE, PLAIN, PlainBilinear
from bconv.benchmark.ppo_case import PPOCase
from bconv.benchmark.results import CaseResult, Measurement, Results
from bconv.benchmark.timer import interleaved_seconds, measure
from bconv.train.config import TrainConfig

EAGER = [BCONV, *(each for each in PLAIN if not each.compiled)]


def layer_case():
    def make():
        return BConv2D(4, 4, 3, padding=1, bias=True, residual=True), torch.randn(9, 4, 6, 6)

    return ModelCase("a small layer", make, implementations=EAGER)


@pytest.mark.parametrize("implementation", EAGER, ids=lambda each: each.name)
def test_implementations_agree(implementation):
    errors = layer_case().job(implementation).check()
    assert set(errors) == {"output", "weight gradient", "input gradient"}
    assert max(errors.values()) < 2e-6

    case = ModelCase("", lambda: (Bimpala(), torch.randint(256, (1, 64, 64, 3)).byte()))
    assert case.job(implementation).check()["output"] < 2e-6


def test_plain_models_hold_none_of_our_layers():
    homes = {type(module).__module__ for module in NAIVE.model(Bimpala()).modules()}
    assert not any(home.startswith("bconv.nn") for home in homes)


def test_wrong_values_are_never_timed(monkeypatch):
    monkeypatch.setattr(BConv2D, "forward", lambda self, x: PlainBilinear(self, False)(x) * 1.01)
    with pytest.raises(ArithmeticError, match="bconv: the relative error of the output"):
        measure("small", layer_case(), seconds=0)


@pytest.mark.parametrize("plays", [True, False])
def test_ppo_jobs_run(plays):
    job = PPOCase("", TrainConfig(envs=2, rollout=2, epochs=1, minibatches=1), plays).job(BCONV)
    assert job.check()["output"] < 1e-5
    assert job.run() is not None


def test_runs_take_turns():
    order = []
    times = interleaved_seconds({name: lambda name=name: order.append(name) for name in "ab"}, 0, 0)
    assert "".join(order) == "abababab"
    assert [len(times[name]) for name in "ab"] == [3, 3]


def test_peak_memory_sees_a_temporary():
    assert 190 < peak_bytes(lambda: torch.ones(50 << 20).sum()) / 2**20 < 230


def test_speedup_pairs_the_rounds_and_survives_json(tmp_path):
    times = {"bconv": [1, 2, 4], "slow": [20, 20, 20], "fast": [3, 8, 20]}
    case = CaseResult("c", "", [Measurement(k, k != "bconv", v, 0, {}) for k, v in times.items()])
    assert case.speedup(case.fastest_plain()).median == 4
    results = Results({"processor": "any"}, [case])
    (tmp_path / "results.json").write_text(results.to_json())
    assert Results.load(tmp_path / "results.json") == results
