"""The spectral path against float64, region by region, on inputs that a transform would spoil."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from bconv_kernels import spectral
from bconv_kernels.activation import GATES
from bconv_kernels.launch import record

from tests.kernels.support import exact, normal, random_layer, relative_error

# NumPy's, in Triton's interpreter.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow", "ignore:All-NaN")

# The layer's options, and the documented bounds for an output and for the input's gradient.
PRECISIONS = {
    "float32": ({}, 1e-4, 1e-3),
    "tf32": ({"tf32": True}, 0.02, 0.05),
    "float16": ({"dtype": torch.float16}, 0.02, 0.05),
    "bfloat16": ({"dtype": torch.bfloat16}, 0.1, 0.3),
}
SOME = pytest.mark.parametrize("precision", ["float32", "bfloat16"])


def wide_layer(precision="float32", batch=1, channels=8, height=4, width=12, **options):
    """Its rows are long enough for a 4×4 region to miss a pixel's windows."""
    options = {"biased": (False, False), "padding": (1, 2)} | PRECISIONS[precision][0] | options
    return random_layer((batch, channels, height, width), channels, (3, 5), **options)


def run(layer, **options):
    name = next(name for name in layer.candidates() if name.startswith("spectral"))
    return layer.run(name, **options)


def worst_region(actual, expected):
    """The largest relative RMS error of a 4×4 region; infinite if a zero one is not zero."""
    error, size = (
        F.avg_pool2d(values.square().sum(1), 4, stride=1)
        for values in (exact(actual) - expected, expected)
    )
    return torch.where(error == 0, 0, error / size).max().sqrt().item()


def gradients_given(layer, branches):
    """Those that the saved branches imply, with their rounding and their ReLUs' signs."""
    p, grad = layer.problem, exact(layer.grad)
    saved = exact(branches).requires_grad_().chunk(p.branches, 1)
    gated = torch.autograd.grad(layer.activate(saved), saved, grad)
    x, *weights = (exact(tensor).requires_grad_() for tensor in (layer.x, *layer.weights))
    sums = [F.conv2d(x, weight, padding=p.padding, groups=p.groups) for weight in weights]
    torch.autograd.backward(sums, gated)
    grad_x = x.grad + grad if p.residual else x.grad
    return {"x": grad_x, "weights": torch.cat([weight.grad for weight in weights])}


def assert_within_bounds(layer, precision):
    actual, expected = run(layer), layer.reference()
    if precision != "float32" and "branches" in actual:
        expected |= gradients_given(layer, actual["branches"])
    _, output, gradient = PRECISIONS[precision]
    assert worst_region(actual["out"], expected["out"]) <= output
    assert worst_region(actual["x"], expected["x"]) <= gradient
    assert relative_error(actual["weights"], expected["weights"]) <= output
    return actual, expected


def disturb(sample, kind, factor):
    channel, row, column = (torch.randint(size, ()).item() for size in sample.shape)
    if kind == "spike":
        sample[channel, row, column] *= factor
    elif kind == "dim patch":
        sample[..., column % 5 : column % 5 + 8] /= factor
    elif kind == "sparse channel":
        sample[channel] = 0
        sample[channel, row, column] = factor
    elif kind == "slope":
        sample *= factor ** torch.linspace(-1, 0, sample.shape[2])


KINDS = ["spike", "dim patch", "sparse channel", "slope"]


def disturbed_layer(precision, seed, gate=None):
    """Each kind of disturbance in one sample's input, and in another's gradient."""
    torch.manual_seed(seed)
    biased = [(False, False), (True,), (False, True)][seed % 3]
    layer = wide_layer(
        precision, 2 * len(KINDS), 4, biased=biased, residual=seed % 4 == 3, gate=gate
    )
    decades = {"float16": 2, "float32": 8}.get(precision, 5)
    for sample, kind in zip([*layer.x[:4], *layer.grad[4:]], 2 * KINDS, strict=True):
        disturb(sample, kind, 10 ** (decades * torch.rand(()).item()))
    if seed % 2 and precision != "float16":
        inward, outward = 10 ** (2 * normal(2, 4, 1, 1)).to(layer.x.dtype)
        layer.x *= inward
        layer.grad /= outward
        layer.weights = [weight / inward for weight in layer.weights]
        layer.weights[0] *= outward[:, None]
    return layer


@pytest.mark.parametrize(
    ("precision", "seed"),
    [
        pytest.param(precision, seed, marks=[pytest.mark.large] * (seed != number))
        for number, precision in enumerate(PRECISIONS)
        for seed in range(12)
    ],
)
def test_every_region_is_within_its_bound(precision, seed):
    assert_within_bounds(disturbed_layer(precision, seed), precision)


@pytest.mark.large
@SOME
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gate", GATES)
def test_every_region_behind_a_gate(gate, seed, precision):
    layer = disturbed_layer(precision, seed, gate)
    actual, expected = run(layer, wanted=()), layer.reference()
    assert worst_region(actual["out"], expected["out"]) <= PRECISIONS[precision][1]


@pytest.mark.parametrize(
    ("gate", "precision", "branches"),
    [
        pytest.param(*case, marks=[pytest.mark.large] * (case != ("silu", "bfloat16", 2)))
        for case in itertools.product(GATES, ["float32", "bfloat16"], [1, 2])
    ],
)
def test_a_gate_hides_no_noise(gate, precision, branches):
    """A spike's noise, in u alone, is enough to shut or saturate the gate along its rows."""
    layer = wide_layer(precision, 3, 4, biased=(False,) * branches, gate=gate)
    layer.x[:, 0, 1, 0] = torch.tensor([1e2, 1e4, 1e9])
    layer.weights[-1][:, 0] *= branches == 1
    assert_within_bounds(layer, precision)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.large) for i in range(1, 8))]
)
def test_paired_points_keep_the_bounds(seed, monkeypatch):
    monkeypatch.setattr(spectral, "BLOCK_LINES", 1)
    layer = disturbed_layer("bfloat16", seed)
    paired = {"spectral": layer.candidates()["spectral-paired"]}
    monkeypatch.setattr(layer, "candidates", lambda: paired)
    assert_within_bounds(layer, "bfloat16")


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_squares_beyond_float32(scale):
    layer = wide_layer(channels=2)
    layer.x[..., 1:] *= 1e-6
    layer.grad[..., 1:] *= 1e-6
    layer.x *= scale
    layer.grad *= scale
    layer.weights = [weight / scale for weight in layer.weights]
    actual, expected = run(layer, wanted=("x",)), layer.reference()
    assert worst_region(actual["out"], expected["out"]) <= 1e-4
    assert worst_region(actual["x"], expected["x"]) <= 1e-3


def test_a_gradient_that_singles_out_a_small_channel():
    layer = wide_layer(channels=2)
    layer.x[0, 0, :, 0] = 1e5
    for weight in layer.weights:
        weight[0, 1] = weight[1, 0] = 0
        weight[1] *= 1e8
    layer.grad[:, 1] = 0
    assert_within_bounds(layer, "float32")


def assert_zeros_kept(actual, expected, *keys):
    for key in keys:
        zero = expected[key] == 0
        assert zero.any(), key
        assert not actual[key][zero].any(), key


@SOME
@pytest.mark.parametrize("biased", [(False, False), (False,)], ids=["gate", "relu"])
def test_blank_windows_are_zero(precision, biased):
    layer = wide_layer(precision, biased=biased, padding=(1, 6))
    layer.x[..., :2, :6] = layer.grad[..., 2:, 10:] = 0
    actual = run(layer, wanted=("x",))
    expected = layer.reference() | gradients_given(layer, actual["branches"])
    assert_zeros_kept(actual, expected, "branches", "out", "x")


@SOME
@pytest.mark.parametrize("groups", [1, 2], ids=["block-diagonal", "groups"])
def test_filters_that_see_only_blank_channels_give_zero(precision, groups):
    layer = wide_layer(precision, height=1, groups=groups)
    if groups == 1:
        for weight in layer.weights:
            weight[:2, 2:] = weight[2:, :2] = 0
    layer.x[:, :4, :, :5] = layer.grad[:, :4, :, 7:] = 0
    assert_zeros_kept(run(layer, wanted=("x",)), layer.reference(), "branches", "out", "x")


@SOME
def test_taps_that_meet_only_padding_or_zeros_get_no_gradient(precision):
    layer = random_layer((2, 4, 2, 3), 8, (5, 7), padding=(2, 3), **PRECISIONS[precision][0])
    layer.x[:, 1, :, 1:] = 0
    if precision == "float32":
        layer.grad[:, 2, :, :2] = 0
    assert_zeros_kept(run(layer, wanted=("weights",)), layer.reference(), "weights")


def test_a_weight_keeps_its_zero_when_samples_almost_cancel():
    layer = wide_layer(batch=2, channels=2, height=1, biased=(False,))
    layer.x[:] = layer.x[0].abs()
    layer.weights[0].abs_()
    layer.grad[:, 0] = 0
    layer.grad[:, 0, 0, 0] = torch.tensor([1, -0.999])
    actual, expected = run(layer, wanted=("weights",)), layer.reference()
    assert_zeros_kept(actual, expected, "weights")


@SOME
def test_a_spike_that_meets_no_gradient_leaves_the_weights_gradient_alone(precision):
    layer = wide_layer(precision, height=2)
    layer.x[0, 3, 1, 0] = 1e8
    layer.grad[..., :3] = 0
    actual, expected = run(layer, wanted=("weights",)), layer.reference()
    assert relative_error(actual["weights"], expected["weights"]) <= PRECISIONS[precision][1] / 5


@pytest.mark.parametrize("name", ["spectral-128", "direct-64"])
@pytest.mark.parametrize("where", ["x", "grad", "weight"])
def test_non_finite_values_stay_where_the_definition_puts_them(where, name):
    layer = wide_layer(channels=2, width=8, biased=(False,))
    layer.x.abs_()
    target = {"x": layer.x, "grad": layer.grad, "weight": layer.weights[0].abs_()}[where]
    target[0, 1, 0, 0] = torch.nan if where == "x" else torch.inf
    actual, expected = layer.run(name), layer.reference()
    assert not all(expected[key].isfinite().all() for key in actual)
    for key, value in actual.items():
        finite = expected[key].isfinite()
        torch.testing.assert_close(exact(value)[finite], expected[key][finite], rtol=0, atol=1e-4)


def test_segments_groups_and_chunks(monkeypatch):
    monkeypatch.setattr("bconv_kernels.fourier.LONGEST_PERIOD", 9)
    monkeypatch.setattr(spectral, "WORKSPACE_BYTES", 1)
    layer = wide_layer(batch=2, channels=4, groups=2, biased=(True, True))
    layer.x[0, 3, 1, 5] = layer.grad[1, 0, 2, 4] = 1e7
    actual, expected = assert_within_bounds(layer, "float32")
    assert relative_error(actual["biases"], expected["biases"]) <= 1e-5


def flags_of(layer):
    """Of the output's rows, of the taps, and of the gradient's rows."""
    with record() as launches:
        run(layer)
    jobs = [job for launch in launches for job in launch.jobs if job.name.startswith("recompute")]
    return [job.arguments["flags"] for job in jobs]


@SOME
def test_ordinary_data_is_not_flagged_whatever_its_scale_or_a_shared_mask(precision):
    layer = wide_layer(precision, channels=16, height=2)
    layer.x *= 1e3
    layer.grad *= 1e-12
    for weight in layer.weights:
        weight[:, :, 2] = weight[:, :, 1, 3:] = weight[5] = 0
    assert [flags.sum().item() for flags in flags_of(layer)] == [0, 0, 0]


def test_a_spike_flags_only_the_rows_that_see_it():
    layer = wide_layer(batch=2, biased=(False,))
    layer.x[1, 0, 0, 0] = 1e7
    rows = flags_of(layer)[0]
    assert rows.flatten(1).T.tolist() == [[0, 0, 0, 0], [1, 1, 0, 0]]
