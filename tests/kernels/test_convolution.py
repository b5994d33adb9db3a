"""Every convolution candidate against float64."""

import dataclasses
import itertools
from types import SimpleNamespace

import bconv_kernels as kernels
import pytest
import torch
from bconv_kernels import spectral
from bconv_kernels.activation import GATES
from bconv_kernels.generation import Generation, assuming

from tests.kernels.support import (
    CHANNELS_LAST,
    TOLERANCE,
    assert_close,
    blank,
    normal,
    random_layer,
    relative_error,
)

ALGORITHMS = ["direct-64", "spectral-128", "stacked"]
PLANAR = torch.contiguous_format
FLOAT32 = TOLERANCE[torch.float32]


def small_layer(batch=2, **options):
    """Its rows take ten points, which keeps the interpreter quick."""
    return random_layer((batch, 3, 4, 5), 3, (3, 5), padding=(1, 2), residual=True, **options)


CASES = {
    "ragged": (((3, 5, 6, 7), 9, (3, 5)), {"padding": (1, 2)}),
    "even period": (((2, 4, 3, 6), 4, (2, 5)), {"padding": (0, 2), "biased": (False, True)}),
    "relu": (((2, 4, 5, 5), 4, (3, 5)), {"padding": (1, 2), "biased": (True,), "residual": True}),
    "groups": (((2, 6, 3, 5), 4, (1, 5)), {"padding": (0, 1), "groups": 2}),
    "strided columns": (((1, 2, 9, 6), 3, (3, 6)), {"stride": (2, 1), "dilation": (2, 1)}),
    "padding past the taps": (((1, 2, 2, 2), 2, (1, 5)), {"padding": (2, 6)}),
    "taps past the row": (((2, 2, 2, 1), 2, (3, 7)), {"padding": (1, 3)}),
}


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, name):
    arguments, options = CASES[case]
    memory_format = (CHANNELS_LAST, PLANAR)[list(CASES).index(case) % 2]
    layer = random_layer(*arguments, memory_format=memory_format, **options)
    assert_close(layer.run(name, memory_format), layer.reference(), FLOAT32)


@pytest.mark.parametrize("name", ["direct-64", "stacked"])
@pytest.mark.parametrize(
    ("shape", "out_channels", "kernel", "geometry"),
    [
        ((2, 3, 10, 9), 5, (3, 2), {"stride": (2, 3), "padding": (2, 0), "dilation": (1, 2)}),
        ((2, 4, 5, 5), 8, (3, 3), {"groups": 4, "padding": (1, 1)}),
        ((1, 70, 3, 3), 67, (1, 1), {}),
        ((5, 2, 15, 16), 2, (1, 1), {}),
    ],
    ids=["strided and dilated", "depthwise", "several channel blocks", "split sums"],
)
def test_shapes_beyond_the_spectral_path(shape, out_channels, kernel, geometry, name):
    layer = random_layer(shape, out_channels, kernel, **geometry)
    assert not any(other.startswith("spectral") for other in layer.candidates())
    assert_close(layer.run(name), layer.reference(), FLOAT32)


@pytest.mark.parametrize(
    ("gate", "branches", "name"),
    [
        pytest.param(*case, marks=[pytest.mark.large] * (case[1:] != (1, "stacked")))
        for case in itertools.product(GATES, [1, 2], ALGORITHMS)
    ],
)
def test_gates(gate, branches, name):
    options = {"biased": (True,) * branches, "groups": branches, "gate": gate}
    layer = random_layer((2, 4, 2, 5), 6, (1, 5), padding=(0, 2), **options)
    assert_close(layer.run(name), layer.reference(), FLOAT32)


def test_an_unknown_gate_is_refused():
    with pytest.raises(ValueError, match=r"gate must be None or one of none, relu.*got 'tanh'"):
        small_layer(gate="tanh")


def test_every_tile(monkeypatch):
    monkeypatch.setattr("bconv_kernels.direct.PROGRAMS_TO_FILL_GPU", 1)
    layer = random_layer((3, 8, 23, 5), 8, (1, 5), padding=(0, 0))
    for name in ("direct-128", "direct-256", "spectral-256"):
        assert_close(layer.run(name), layer.reference(), FLOAT32)


def test_spectral_at_bimpalas_width():
    layer = random_layer((1, 8, 2, 32), 8, (2, 7), padding=(0, 3))
    assert_close(layer.run("spectral-128"), layer.reference(), FLOAT32)


@pytest.mark.parametrize(("width", "padding"), [(21, 2), (19, 0)])
def test_spectral_cuts_long_rows_into_segments(width, padding, monkeypatch):
    # Shorter segments than those shipped: the same code, with a fifth of the points.
    monkeypatch.setattr("bconv_kernels.fourier.LONGEST_PERIOD", 9)
    layer = random_layer((2, 3, 2, width), 2, (1, 5), padding=(0, padding))
    assert layer.candidates()["spectral-128"].plan.inputs.total > 2
    assert_close(layer.run("spectral-128"), layer.reference(), FLOAT32)


def test_spectral_in_chunks(monkeypatch):
    monkeypatch.setattr(spectral, "WORKSPACE_BYTES", 3000)
    layer = small_layer(batch=3)
    layer.x[2, 0, 0, 0] = 1e4
    assert_close(layer.run("spectral-128"), layer.reference(), FLOAT32)


@pytest.mark.parametrize("name", [*ALGORITHMS, "spectral-sliding"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype, name):
    layer = small_layer(dtype=dtype)
    assert_close(layer.run(name), layer.reference(), TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["direct-64", "spectral-128", "spectral-sliding"])
def test_tf32(name):
    layer = small_layer(tf32=True)
    actual, expected = layer.run(name), layer.reference()
    assert_close(actual, expected, TOLERANCE[torch.float16])
    assert relative_error(actual["out"], expected["out"]) > 10 * FLOAT32


@pytest.mark.parametrize("name", ["direct-256", "spectral-sliding"])
def test_tiles_for_little_shared_memory(name, monkeypatch):
    monkeypatch.setattr("bconv_kernels.direct.PROGRAMS_TO_FILL_GPU", 1)
    layer = random_layer((2, 32, 33, 1), 17, (2, 5), padding=(1, 2), tf32=True)
    with assuming(Generation(86)):
        actual = layer.run(name)
    assert_close(actual, layer.reference(), TOLERANCE[torch.float16])


@pytest.mark.parametrize(
    "case", ["ragged", "even period", "groups", "taps past the row", "segments"]
)
def test_paired_points(case, monkeypatch):
    """In float32, where the candidate is not offered and errors show best."""
    monkeypatch.setattr("bconv_kernels.fourier.LONGEST_PERIOD", 10)
    arguments, options = CASES.get(case, (((1, 2, 2, 15), 2, (1, 5)), {"padding": (0, 2)}))
    layer = random_layer(*arguments, **options)
    tiled = layer.candidates()["spectral-128"]
    paired = dataclasses.replace(tiled, plan=tiled.plan.in_pairs(), sliding=True)
    monkeypatch.setattr(layer, "candidates", lambda: {paired.name: paired})
    assert_close(layer.run("spectral-paired"), layer.reference(), FLOAT32)


def test_tf32_rounds_to_nearest_and_keeps_nan():
    layer = random_layer((3, 1, 1, 1), 1, (1, 1), biased=(False,), tf32=True)
    gpu_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    layer.x[:, 0, 0, 0] = torch.tensor([1 + 0.75 * 2**-10, 1 + 0.25 * 2**-10, 0])
    layer.x[2] = gpu_nan
    layer.weights[0].fill_(1)
    out = layer.run("direct-64", wanted=())["out"].flatten()
    assert out[:2].tolist() == [1 + 2**-10, 1]
    assert out[2].isnan()


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize("matmul", [False, True])
def test_tf32_follows_torchs_flags(monkeypatch, conv, matmul):
    x = torch.empty(1, 1, 1, 1, device="meta")
    # Stand-ins, since the real ones cannot be put back as they were.
    for owner, name, on in (
        (torch.backends.cudnn, "conv", conv),
        (torch.backends.cuda, "matmul", matmul),
    ):
        monkeypatch.setattr(owner, name, SimpleNamespace(fp32_precision="tf32" if on else "ieee"))
    assert kernels.conv_problem(x, [x]).tf32 == conv
    assert kernels.linear_problem(x, [x]).tf32 == matmul
    assert not kernels.conv_problem(x.half(), [x]).tf32
    assert not kernels.conv_problem(torch.empty(1, 1, 1, 1, device="cpu"), [x]).tf32


def test_float16_coefficients_do_not_overflow():
    layer = small_layer(dtype=torch.float16, biased=(False,))
    layer.x.fill_(6e4)
    layer.weights[0].mul_(1e-2)
    actual = layer.run("spectral-128", wanted=())
    assert_close(actual, layer.reference(), TOLERANCE[torch.float16])


@pytest.mark.parametrize("name", ["spectral-128", "stacked"])
def test_any_strides(name):
    layer = small_layer()
    layer.x = normal(1, 3, 5, 8)[..., ::2].transpose(2, 3).expand(2, -1, -1, -1)
    layer.weights = [normal(5, 3, 3, 3).permute(3, 2, 1, 0), normal(6, 3, 3, 7)[::2, ..., 1:6]]
    layer.biases = [normal(6)[::2], None]
    layer.grad = normal(1).expand(layer.grad.shape)
    assert_close(layer.run(name), layer.reference(), FLOAT32)


@pytest.mark.parametrize("name", ["spectral-128", "stacked"])
def test_each_result_alone(name):
    layer = random_layer((1, 2, 2, 5), 2, (1, 5))
    expected = layer.reference()
    for wanted in ("x", "weights", "biases"):
        assert_close(layer.run(name, wanted=(wanted,)), expected, FLOAT32)
    out = blank(layer.grad.shape, torch.float32)
    layer.candidates()[name].forward(layer.x, layer.weights, layer.biases, out, None)
    assert_close({"out": out}, expected, FLOAT32)


@pytest.mark.parametrize("name", ["direct-64", "spectral-128"])
def test_64_bit_offsets_give_the_same_bits(name, monkeypatch):
    layer = small_layer()
    narrow = layer.run(name)
    monkeypatch.setattr("bconv_kernels.launch.INT32_ELEMENTS", 0)
    for key, value in layer.run(name).items():
        assert torch.equal(value, narrow[key]), key


def test_offsets_past_2_to_the_31():
    layer = random_layer((3, 2, 1, 5), 2, (1, 5), dtype=torch.float16)
    # Only the pages of three samples are ever touched.
    storage = torch.empty(2**31 + 1024, dtype=torch.float16)
    layer.x = storage.as_strided(layer.x.shape, (2**30 + 16, 5, 5, 1)).copy_(layer.x)
    for name in ("direct-64", "spectral-128"):
        actual = layer.run(name, wanted=("weights",))
        assert_close(actual, layer.reference(), TOLERANCE[torch.float16])


def test_candidates_are_those_that_support_the_problem():
    block = kernels.Problem(2048, 32, 32, size=(32, 32), kernel=(7, 7), padding=(3, 3))

    def algorithms(**changes):
        names = [c.name for c in kernels.conv_candidates(dataclasses.replace(block, **changes))]
        assert len(set(names)) == len(names)
        return list(dict.fromkeys(name.split("-")[0] for name in names))

    assert algorithms() == ["spectral", "direct", "stacked"]
    assert algorithms(batch=1) == ["direct", "spectral", "stacked"]
    assert algorithms(kernel=(3, 3)) == ["direct", "stacked"]
    assert algorithms(kernel=(23, 23), size=(99, 99)) == ["direct", "stacked"]
    assert algorithms(stride=(2, 2)) == ["stacked", "direct"]
    assert algorithms(groups=32) == algorithms(groups=8) == ["depthwise", *algorithms(groups=4)]
    assert algorithms(dtype=torch.float64) == []
