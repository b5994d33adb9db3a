"""The direct kernels' bfloat16 products, by instruction or, where there is none, by emulation."""

from random import Random

import pytest
import torch
from hypothesis import given, strategies as st

from bconv import _cpu, bconv2d
from bconv.benchmark.accuracy import relative_rms_error
from bconv.ops import cache, conv2d
from bconv.ops.cpu import conv, direct, schedule
from bconv.ops.reference.conv import ConvCall
from tests.oracle import GATES, both, one_conv, output_and_gradients, region_errors, two_convs


@pytest.fixture
def paired(monkeypatch, instruction_set):
    """Every pass takes some schedule of the direct kernels, with pairs."""
    random = Random(0)

    def choose(task):
        return random.choice([*direct.schedules(task)])._replace(paired=True)

    monkeypatch.setattr(conv, "choose_schedule", choose)


@given(st.integers(0, 10**6))
def test_small_integers_are_exact_in_any_geometry(paired, set_threads, seed):
    random = Random(seed)
    draw = random.randint

    def sparse(*shape):
        values = torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.3)
        layout = random.choice([torch.contiguous_format, torch.channels_last])
        return values.bfloat16().contiguous(memory_format=layout)

    torch.manual_seed(seed)
    set_threads(draw(1, 3))
    groups, taps = draw(1, 2), (draw(1, 3), draw(1, 4))
    inputs, outputs = draw(8 if groups > 1 else 1, 70 // groups), groups * draw(1, 70 // groups)
    x = sparse(draw(1, 3), groups * inputs, draw(5, 9), random.choice([4, 5, 8, 51]))
    weights = [sparse(outputs, inputs, *taps) for _ in range(draw(1, 2))]
    biases = [torch.ones(outputs).bfloat16() for _ in weights]
    options = {
        "stride": (draw(1, 2), draw(1, 3)),
        "padding": (draw(0, 2), draw(0, 2)),
        "dilation": (draw(1, 2), 1),
        "groups": groups,
    }
    functions = (bconv2d, two_convs) if len(weights) == 2 else (conv2d, one_conv)
    grad = sparse(*torch.conv2d(x.float().contiguous(), weights[0].float(), **options).shape)
    cache.clear()
    for actual, expected in both(*functions, [x, *weights, *biases], grad, **options):
        assert torch.equal(actual, expected.bfloat16())


@pytest.mark.parametrize("gate", GATES)
def test_the_error_is_within_twice_torchs_in_every_region(paired, gate):
    x, grad = torch.randn(2, 40, 13, 13), torch.randn(2, 36, 13, 13)
    x[..., 6:] *= 1e-3
    grad[:, :, 6:] *= 1e-3
    tensors = [t.bfloat16() for t in (x, *torch.randn(2, 36, 40, 3, 3) / 20, *torch.randn(2, 36))]
    options = {"grad": grad.bfloat16(), "padding": 1, "gate": gate}
    ours, _ = output_and_gradients(bconv2d, tensors, **options)
    theirs = both(two_convs, two_convs, tensors, **options)
    for number, (actual, (rival, expected)) in enumerate(zip(ours, theirs, strict=True)):
        assert relative_rms_error(actual, expected) <= 2 * relative_rms_error(rival, expected)
        if number < 2:
            assert region_errors(actual, expected).max() <= 2 * region_errors(rival, expected).max()


@pytest.mark.parametrize("width", [3, 4, 5])
def test_an_infinity_reaches_no_partner(paired, width):
    for column in range(width):
        x, weight = torch.randn(1, 20, 3, width).bfloat16(), torch.randn(5, 20, 3, 3).bfloat16()
        x[0, 17, 1, column] = torch.inf
        for actual, expected in both(conv2d, one_conv, [x, weight]):
            assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize(("dot", "matrix_unit"), [(False, False), (True, False), (True, True)])
def test_the_cost_model_follows_the_processor(monkeypatch, dot, matrix_unit):
    monkeypatch.setattr(_cpu, "HAS_BFLOAT16_DOT", dot)
    monkeypatch.setattr(_cpu, "HAS_MATRIX_UNIT", matrix_unit)
    monkeypatch.setattr(_cpu, "LANES", dict.fromkeys(_cpu.LANES, 16))
    x, u = torch.empty(32, 64, 28, 28).bfloat16(), torch.empty(64, 64, 3, 3).bfloat16()
    call = ConvCall(x, u, u, None, None, (2, 2), (1, 1), (1, 1), 1, False)
    needs = [True, True, True, False, False]
    assert all(schedule.choose_schedule(task).paired == dot for task in conv.tasks_of(call, needs))
    if matrix_unit:
        assert conv.prepare(call, needs, False) is None
