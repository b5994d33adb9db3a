"""Each of the benchmark's checks accepts right values and refuses planted wrong ones."""

import os

import pytest
import torch

from bconv import BConv2D, Bimpala
from bconv.benchmark import timer
from bconv.benchmark.accuracy import checked_error
from bconv.benchmark.cases import ModelCase, layer_case
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.plain import BCONV, NAIVE, PlainBilinear, candidate
from bconv.benchmark.ppo_case import PPOCase
from bconv.benchmark.setting import Setting
from bconv.benchmark.ties import ClearWinnersPool
from bconv.cli import main
from bconv.nn import MaxPool, Stem
from bconv.train.config import TrainConfig
from bconv.train.learner import Learner

SMALL = {"kernel_size": 3, "width": 8, "hidden": 16}
SHAPE = LayerShape(2, 4, 4, 9, 9, kernel=3)
# A wrong factor that each precision must notice.
FACTORS = {"float32": 1.001, "bfloat16": 1.15}


def network(precision, seed=0):
    def make():
        torch.manual_seed(seed)
        return Bimpala(**SMALL), torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)

    return ModelCase("", make, setting=Setting("cpu", precision))


def ppo(precision, plays=False):
    config = TrainConfig(envs=2, rollout=2, epochs=1, minibatches=1, **SMALL)
    return PPOCase("", config, plays, setting=Setting("cpu", precision))


def plant(monkeypatch, layer, change):
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x: change(forward(self, x)))


def gradient_times(factor):
    return lambda y: y.detach() + (y - y.detach()) * factor


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-5), ("bfloat16", 0.06)])
def test_right_pooled_gradients_pass(precision, limit, seed):
    assert network(precision, seed).job(BCONV).check()["weight gradient"] < limit


def test_a_near_tie_may_go_either_way():
    def make():
        model = torch.nn.Sequential(MaxPool(Bimpala(3).conv.pool))
        return model, torch.randn(1, 2, 8, 8).round() + 1e-6 * torch.randn(1, 2, 8, 8)

    case = ModelCase("", make)
    case.job(BCONV).check()
    with pytest.MonkeyPatch.context() as patch:
        forward = MaxPool.forward
        patch.setattr(MaxPool, "forward", lambda m, x: forward(m, x + 1e-6 * torch.randn_like(x)))
        assert case.job(BCONV).check()["input gradient"] < 1e-6


def test_clear_winners():
    pool = ClearWinnersPool(torch.nn.MaxPool2d(2, 2, 0), epsilon=2**-23)
    pool(torch.tensor([[[[1, 0, 1, 1, 1, 0], [0, 0.99, 0, 0, 0, 1 - 1e-6]]]]))
    assert pool.clear[0].flatten().tolist() == [True, False, False]


@pytest.mark.parametrize("layer", [Stem, MaxPool, BConv2D])
@pytest.mark.parametrize("make_case", [network, ppo])
@pytest.mark.parametrize("precision", FACTORS)
def test_a_wrong_gradient_in_any_layer_is_refused(monkeypatch, precision, make_case, layer):
    job = make_case(precision).job(BCONV)
    plant(monkeypatch, layer, gradient_times(FACTORS[precision]))
    with pytest.raises(ArithmeticError, match=r"bconv: .* of the weight gradient of conv"):
        job.check()


@pytest.mark.parametrize("precision", FACTORS)
def test_a_pool_that_sends_gradients_to_losers_is_refused(monkeypatch, precision):
    def forward(self, x):
        pool = torch.nn.functional.max_pool2d
        losers = -pool(-x, *self.window)
        return pool(x, *self.window).detach() + (losers - losers.detach())

    monkeypatch.setattr(MaxPool, "forward", forward)
    with pytest.raises(ArithmeticError, match="weight gradient"):
        network(precision).job(BCONV).check()


@pytest.mark.parametrize("plays", [True, False])
@pytest.mark.parametrize("implementation", [BCONV, NAIVE], ids=lambda each: each.name)
def test_ppo_checks_the_learners_own_gradients(monkeypatch, implementation, plays):
    case = ppo("float32", plays)
    assert 0 < case.job(implementation).check()["weight gradient"] < 1e-5
    gradients = Learner._gradients
    monkeypatch.setattr(Learner, "_gradients", lambda *given: [2 * g for g in gradients(*given)])
    with pytest.raises(ArithmeticError, match="weight gradient"):
        case.job(implementation).check()


def test_wrong_logits_do_not_hide_behind_the_values(monkeypatch):
    job = network("bfloat16").job(BCONV)
    forward = Bimpala.forward
    job.check()
    monkeypatch.setattr(Bimpala, "forward", lambda m, x: (forward(m, x)[0] * 1.2, forward(m, x)[1]))
    with pytest.raises(ArithmeticError, match="logits"):
        job.check()


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        ("float32", lambda y: y * (1 + 5e-5)),
        ("float32", lambda y: y * torch.nan),
        ("float32", gradient_times(1 + 5e-5)),
        ("bfloat16", lambda y: y * 1.04),
        ("float64", lambda y: y.float().double()),
    ],
)
def test_a_layer_is_held_to_its_own_precision(monkeypatch, dtype, change):
    job = layer_case(LayerShape(**vars(SHAPE) | {"dtype": dtype})).job(BCONV)
    job.check()
    plant(monkeypatch, BConv2D, change)
    with pytest.raises(ArithmeticError, match="bconv: the relative error"):
        job.check()


def test_the_yardstick_is_checked_too(monkeypatch):
    case = layer_case(SHAPE)
    plant(monkeypatch, PlainBilinear, lambda y: y if y.dtype == torch.float64 else y * 1.01)
    plant(monkeypatch, BConv2D, lambda y: y * 1.01)
    for implementation in (NAIVE, BCONV):
        with pytest.raises(ArithmeticError, match="relative error of the output"):
            case.job(implementation).check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y.index_fill(0, torch.tensor(5), 0), "an element"),
        (lambda y: y.index_fill(0, torch.tensor(5), torch.inf), "relative error"),
        (lambda y: y[:1], "shape"),
    ],
)
def test_faults_that_an_rms_would_miss(change, message):
    expected = torch.ones(100_000)
    with pytest.raises(ArithmeticError, match=message):
        checked_error("bconv", "output", change(expected), expected, 0.01, 0.01)


def test_right_values_are_not_inherited_with_reused_memory(monkeypatch):
    job, results = layer_case(LayerShape(**vars(SHAPE) | {"backward": False})).job(BCONV), []
    plant(monkeypatch, BConv2D, lambda y: results.append(y) or results[0])
    job.check()
    with pytest.raises(ArithmeticError, match="nan"):
        job.check()


def test_a_kernel_that_is_right_only_at_first_is_never_timed(monkeypatch):
    case, factors = layer_case(SHAPE), iter([1, 2])
    case.job(NAIVE)
    plant(monkeypatch, BConv2D, lambda y: y * next(factors))
    with pytest.raises(ArithmeticError, match="bconv: the relative error"):
        timer.measure("", case, seconds=0)


def test_a_wrong_candidate_fails_the_command_after_the_others_are_shown(monkeypatch, capsys):
    case = ModelCase("", layer_case(SHAPE).make, implementations=[BCONV, candidate("x"), NAIVE])
    monkeypatch.setattr("bconv.cli.bench._named_cases", lambda setting: {"small": case})
    monkeypatch.setattr(timer, "interleaved_seconds", lambda runs, _: {n: [1, 2] for n in runs})
    plant(monkeypatch, BConv2D, lambda y: y * (1 + ("BCONV_GPU_CANDIDATE" in os.environ)))
    assert main(["bench", "small"]) == 1
    printed = capsys.readouterr()
    assert "Geometric mean" in printed.out
    assert "error: in small, bconv x: the relative error" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 100000000000000000000000", "batch must be a whole number from 1 to 1,048,576"),
        ("--size 100000", "height × width must be a whole number from 1 to 536,870,912"),
        ("--channels 100000 --size 1 --batch 1", "weights in a branch must be"),
        ("--kernel 255", "multiplications in a branch must be"),
        ("--dilation 1000000000", "dilation must be a whole number from 1 to 255"),
        ("--stride 0", "stride must be a whole number from 1"),
        ("--random 1000000000", "from 0 to 1,000"),
        ("--random -1", "from 0 to 1,000"),
        ("--seconds inf", "from 0 to 3,600"),
        ("--seconds nan", "from 0 to 3,600"),
        ("--channels 1 --batch 1 --size 4096 --kernel 255", "GiB free"),
    ],
)
def test_absurd_sizes_are_refused(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err
