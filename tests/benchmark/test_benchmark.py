import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from bconv import BConv2D, Bimpala
from bconv.benchmark import cases, hardware
from bconv.benchmark.cases import ModelCase
from bconv.benchmark.layer_shape import GATES, LayerShape, draw_shapes
from bconv.benchmark.memory import peak_bytes
from bconv.benchmark.plain import BCONV, NAIVE, PLAIN, PlainBilinear
from bconv.benchmark.ppo_case import PPOCase
from bconv.benchmark.results import CaseResult, Measurement, Results
from bconv.benchmark.setting import Setting
from bconv.benchmark.timer import interleaved_seconds, measure
from bconv.train.config import TrainConfig
from bconv.train.cuda_graphs import Graphed
from bconv.train.games import GROUPS
from tests.train.test_device import Tape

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


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("implementation", EAGER[1:], ids=lambda each: each.name)
def test_plain_forms_apply_the_gate_and_keep_the_groups(implementation, groups, gate):
    layer, x = BConv2D(4, 8, 3, 2, groups=groups, bias=True, gate=gate), torch.randn(2, 4, 7, 7)
    torch.testing.assert_close(implementation.model(layer)(x), layer(x))
    assert max(ModelCase("", lambda: (layer, x)).job(implementation).check().values()) < 2e-6


def test_rounding_at_a_relus_kink_fails_no_check():
    shape = LayerShape(8, 8, 8, 16, 16, kernel=3, gate="relu")
    errors = cases.layer_case(shape, Setting("cpu", "bfloat16")).job(BCONV).check()
    assert errors["input gradient"] < 0.01


def test_random_layers_are_valid_and_of_every_kind():
    shapes = draw_shapes(200, seed=0)
    assert {shape.gate for shape in shapes} == {None, *GATES}
    assert {shape.stride for shape in shapes} == {1, 2}
    assert {(s.groups > 1) + (s.groups == s.in_channels) for s in shapes} == {0, 1, 2}
    assert not any(s.in_channels % s.groups or s.out_channels % s.groups for s in shapes)


@pytest.mark.parametrize("implementation", [BCONV, EAGER[-1]], ids=lambda each: each.name)
def test_a_graphed_case_checks_replays_and_runs_no_python(monkeypatch, implementation):
    for name in ("Stream", "stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", lambda tape, **options: tape)
    start = Graphed.__init__
    monkeypatch.setattr(Graphed, "__init__", lambda g, run, _: start(g, run, torch.device("cuda")))
    job = cases.with_graphs({"small": layer_case()})["small-graph"].job(implementation)
    job.check()
    for layer in (BConv2D, PlainBilinear):
        monkeypatch.setattr(layer, "forward", None)
    assert max(job.check().values()) < 2e-6


@pytest.mark.parametrize("implementation", EAGER, ids=lambda each: each.name)
def test_every_form_plays_in_groups_on_weights_that_are_cast_once(monkeypatch, implementation):
    monkeypatch.setitem(GROUPS, "cpu", 2)
    config = TrainConfig(envs=2, rollout=2, minibatches=1, kernel_size=3, width=4, hidden=8)
    case = replace(PPOCase("", config, plays=True), setting=Setting("cpu", "bfloat16"))
    trainer = case._trainer(implementation)
    assert len(trainer.collector.groups) == 2
    with trainer.collector.actor.prepared():
        assert {parameter.dtype for parameter in trainer.agent.parameters()} == {torch.bfloat16}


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
    assert "".join(order) == "ab" * 5  # a warm-up, a trial and three rounds
    assert [len(times[name]) for name in "ab"] == [3, 3]


def test_without_proc_the_peak_is_unknown_and_the_processor_has_a_name(monkeypatch):
    monkeypatch.setattr(Path, "exists", lambda path: not path.is_relative_to("/proc"))
    assert peak_bytes(lambda: None) is None
    assert hardware.describe()["processor"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux measures it")
def test_peak_memory_sees_a_temporary():
    assert 190 < peak_bytes(lambda: torch.ones(50 << 20).sum()) / 2**20 < 230


def test_speedup_pairs_the_rounds_and_survives_json(tmp_path):
    times = {"bconv": [1, 2, 4], "slow": [20, 20, 20], "fast": [3, 8, 20]}
    case = CaseResult("c", "", [Measurement(k, k != "bconv", v, 0, {}) for k, v in times.items()])
    assert case.speedup(case.fastest_plain()).median == 4
    results = Results({"processor": "any"}, [case])
    (tmp_path / "results.json").write_text(results.to_json())
    assert Results.load(tmp_path / "results.json") == results
