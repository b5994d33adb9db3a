"""The depthwise candidate against float64."""

import itertools

import pytest
import torch
from bconv_kernels.activation import GATES

from tests.kernels.support import CHANNELS_LAST, TOLERANCE, assert_close, normal, random_layer

NAME = "depthwise"
FLOAT32 = TOLERANCE[torch.float32]
CASES = {
    "residual": ((2, 5, 4, 5), 5, (3, 3), {"groups": 5, "padding": (1, 1), "residual": True}),
    "multiplier": ((1, 3, 4, 4), 6, (2, 5), {"groups": 3, "padding": (2, 2), "biased": (True,)}),
    "groups": ((2, 14, 3, 4), 6, (1, 2), {"groups": 2, "biased": (False, True)}),
    "strided": ((2, 4, 8, 9), 6, (3, 2), {"groups": 2, "stride": (2, 3), "dilation": (1, 2)}),
    "several blocks and splits": ((2, 67, 5, 7), 67, (1, 1), {"groups": 67}),
    "tf32 is not used": ((1, 2, 3, 3), 2, (1, 2), {"groups": 2, "tf32": True}),
}


def small_layer(**options):
    return random_layer((2, 4, 3, 4), 4, (2, 1), groups=2, padding=(1, 0), **options)


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    *arguments, options = CASES[case]
    memory_format = (CHANNELS_LAST, torch.contiguous_format)[list(CASES).index(case) % 2]
    layer = random_layer(*arguments, memory_format=memory_format, **options)
    assert next(iter(layer.candidates())) == NAME
    assert_close(layer.run(NAME, memory_format), layer.reference(), FLOAT32)


@pytest.mark.large
@pytest.mark.parametrize(("gate", "branches"), [*itertools.product(GATES, [1, 2])])
def test_gates(gate, branches):
    layer = small_layer(gate=gate, biased=(True,) * branches)
    assert_close(layer.run(NAME), layer.reference(), FLOAT32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype):
    layer = small_layer(dtype=dtype, gate="silu")
    assert_close(layer.run(NAME), layer.reference(), TOLERANCE[dtype])


def test_each_result_alone_with_any_strides():
    layer = small_layer()
    layer.x = normal(1, 4, 4, 6)[..., ::2].transpose(2, 3).expand(2, -1, -1, -1)
    layer.weights[0] = normal(1, 2, 2, 8).permute(3, 2, 1, 0)[::2]
    for wanted in ("x", "weights", "biases"):
        assert_close(layer.run(NAME, wanted=(wanted,)), layer.reference(), FLOAT32)


def test_bits_repeat_even_with_64_bit_offsets(monkeypatch):
    layer = small_layer()
    first = layer.run(NAME)
    monkeypatch.setattr("bconv_kernels.launch.INT32_ELEMENTS", 0)
    for key, value in layer.run(NAME).items():
        assert torch.equal(value, first[key]), key


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
def test_an_infinite_weight_reaches_only_the_inputs_that_it_saw():
    layer = random_layer((1, 2, 1, 5), 2, (1, 2), groups=2, biased=(False,), gate="none")
    layer.weights[0][0, 0, 0, 0] = torch.inf
    finite = layer.run(NAME)["x"].isfinite()
    assert finite.flatten().tolist() == [False] * 4 + [True] * 6
