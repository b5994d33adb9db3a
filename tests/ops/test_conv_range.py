"""Values that a transform would spread or drown: users must get what two convolutions give."""

import pytest
import torch

from bconv import bconv2d
from bconv.ops import conv_pool_stem, relu_conv2d
from tests.oracle import (
    assert_accurate_by_region,
    assert_close,
    assert_matches,
    both,
    conv_relu,
    marked,
    plain_stem,
    two_convs,
)

SIZES = pytest.mark.parametrize(
    "size", marked([(16, 16)], large=[(20, 70)]), ids=["one-tile", "tiled"]
)


def inputs(size, batch=3, channels=4):
    weights = [torch.randn(channels, channels, 5, 5) for _ in range(2)]
    return [torch.randn(batch, channels, *size), *weights], torch.randn(batch, channels, *size)


@SIZES
@pytest.mark.parametrize("where", ["x", "grad"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
def test_non_finite_value_stays_local(backend, size, where, value):
    tensors, grad = inputs(size)
    (tensors[0] if where == "x" else grad)[1, 2, 7, 9] = value
    for actual, expected in both(bconv2d, two_convs, tensors, grad, padding=2, residual=True):
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        assert_close(actual[finite], expected[finite])


@SIZES
@pytest.mark.parametrize("where", ["x", "grad"])
@pytest.mark.parametrize("columns", [slice(3, 4), slice(0, 7)], ids=["pixel", "patch"])
def test_outlier_leaves_other_outputs_accurate(backend, size, where, columns):
    tensors, grad = inputs(size)
    (tensors[0] if where == "x" else grad)[1, :, columns, columns] *= 1e8
    tensors += torch.randn(2, 4)
    pairs = both(bconv2d, two_convs, tensors, grad, padding=2)
    for actual, expected in pairs:
        assert_close(actual, expected)
    for actual, expected in pairs[:2]:
        assert_close(actual[1, :, 11:], expected[1, :, 11:])


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_uniform_scale_does_not_matter(backend, scale):
    (x, u, v), grad = inputs((9, 9))
    assert_matches(bconv2d, two_convs, [x * scale, u / scale, v / scale], grad, padding=2)


def test_unequal_branches(backend):
    (x, u, v), grad = inputs((16, 16))
    v[1] = 0
    pairs = both(bconv2d, two_convs, [x, u * 1e3, v * 1e-3], grad, padding=2)
    for actual, expected in pairs:
        assert_close(actual, expected)
    assert not pairs[0][0][:, 1].any()
    assert not pairs[2][0][1].any()


@pytest.mark.large
def test_blank_background_gives_exact_zeros(backend):
    (x, u, v), grad = inputs((28, 28))
    x[:, :, 9:] = grad[:, :, 9:] = 0
    (y, _), (grad_x, _), *_ = both(bconv2d, two_convs, [x, u, v], grad, padding=2)
    assert not y[:, :, 11:].any()
    assert not grad_x[:, :, 11:].any()
    # Noise above zero would let the gradient through the ReLU.
    assert_matches(relu_conv2d, conv_relu, [x, u], padding=2)


@pytest.mark.parametrize(
    "shape", marked([(1, 4, 2, 3)], large=[(16, 32, 16, 16)]), ids=["small", "large"]
)
def test_a_window_of_padding_alone_keeps_a_relu_shut(backend, shape):
    channels = shape[1]
    tensors = [torch.randn(shape), torch.randn(channels, channels, 3, 7), torch.zeros(channels)]
    assert not relu_conv2d(*tensors, padding=(1, 7))[..., [0, -1]].any()
    assert_matches(relu_conv2d, conv_relu, tensors, padding=(1, 7))


def spike_in_an_empty_channel(x, u, v, grad, size=1e7):
    x.relu_()[:, 0] = 0
    x[:, 0, 2, 3] = size


def larger_spike_in_an_empty_channel(*tensors):
    spike_in_an_empty_channel(*tensors, size=1e8)


def spike_beside_a_rescaled_channel(x, u, v, grad):
    x[:, 0] *= 1e6
    u[:, 0] *= 1e-6
    v[:, 0] *= 1e-6
    x[:, 1, 2, 3] = 1e7


def dim_rows_of_the_gradient(x, u, v, grad):
    grad[:, :, 19 * grad.shape[2] // 32 - 3 :] *= 1e-4


def spike_in_an_empty_channel_of_the_gradient(x, u, v, grad):
    grad[:, 0] = 0
    grad[:, 0, 2, 3] = 1e8


def blank_corner(x, u, v, grad):
    x[:, :, :4, :4] = 0


def spike_that_the_loss_leaves_out(x, u, v, grad):
    x[:, :, 1, 1] = 1e9
    grad[:, :, :5, :5] = 0


def causal_filters_before_the_first_value(x, u, v, grad):
    u[:, :, 3:] = v[:, :, 3:] = x[:, :, :8] = 0


def channels_kept_apart_and_one_half_blank(x, u, v, grad):
    for weight in (u, v):
        weight *= torch.eye(len(u))[..., None, None]
    x[:, 0, :8] = grad[:, 1, :, :8] = 0


def gradient_far_from_the_input(x, u, v, grad):
    x[:, 0, 4:] = grad[:, 1, :6] = 0


def equal_positive_filters_beside_a_dim_patch(x, u, v, grad):
    u.fill_(0.3), v.fill_(0.7), x.fill_(0.9)
    x[:, :, 7:] *= torch.rand_like(x[:, :, 7:]) * 3e-3


def one_branch_of_zeros_beside_a_spike(x, u, v, grad):
    u.zero_()
    spike_that_the_loss_leaves_out(x, u, v, grad)


@pytest.mark.parametrize("gate", ["product", "relu"])
@pytest.mark.parametrize(
    "shape", marked([(1, 4, 14, 12)], large=[(4, 32, 32, 32)]), ids=["small", "large"]
)
@pytest.mark.parametrize(
    "spoil",
    [
        spike_in_an_empty_channel,
        larger_spike_in_an_empty_channel,
        spike_beside_a_rescaled_channel,
        dim_rows_of_the_gradient,
        spike_in_an_empty_channel_of_the_gradient,
        blank_corner,
        spike_that_the_loss_leaves_out,
        causal_filters_before_the_first_value,
        channels_kept_apart_and_one_half_blank,
        gradient_far_from_the_input,
        equal_positive_filters_beside_a_dim_patch,
        one_branch_of_zeros_beside_a_spike,
    ],
)
def test_every_region_is_accurate(backend, spoil, shape, gate):
    x, grad = torch.randn(2, *shape)
    u, v = torch.randn(2, shape[1], shape[1], 7, 7)
    spoil(x, u, v, grad)
    if gate == "relu":
        assert_accurate_by_region(relu_conv2d, conv_relu, [x, v], grad, padding=3)
    else:
        assert_accurate_by_region(bconv2d, two_convs, [x, u, v], grad, padding=3)


@pytest.mark.parametrize("dimming", [1e-4, 1e-5, 1e-6])
def test_the_gradient_of_one_dim_channel_among_bright_ones(backend, dimming):
    (x, u, v), grad = inputs((14, 12), batch=1)
    x[:, :, 7:] *= dimming
    biases = 30 * torch.randn(2, 4)
    biases[:, 0] = grad[:, 1:] = 0
    assert_accurate_by_region(bconv2d, two_convs, [x, u, v, *biases], grad, padding=2)


@pytest.mark.parametrize("scale", [1e-25, 1e22])
def test_values_whose_squares_are_out_of_range(backend, scale):
    (x, u, _), grad = inputs((14, 12), batch=1)
    x[:, :, 7:] *= 1e-5
    grad[..., 6:] *= 1e-6
    assert_accurate_by_region(relu_conv2d, conv_relu, [x * scale, u], grad / scale, padding=2)
    assert_accurate_by_region(relu_conv2d, conv_relu, [x / scale, u * scale], grad, padding=2)


def test_taps_that_meet_only_padding_stay_where_they_are(backend):
    x, weights = torch.randn(2, 4, 3, 3), torch.randn(2, 4, 4, 7, 7)
    u, v = (weight.clone().requires_grad_() for weight in weights)
    optimiser = torch.optim.Adam([u, v])
    for _ in range(2):
        bconv2d(x, u, v, padding=3).sum().backward()
        optimiser.step()
    moved = torch.stack([u, v]) != weights
    assert moved[..., 1:6, 1:6].all()
    assert moved.sum() == moved[..., 1:6, 1:6].sum()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("gate", ["product", "relu"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_non_finite_weight_reaches_only_what_it_must(backend, gate, value):
    (x, u, v), grad = inputs((12, 12), batch=1)
    # In the centre, since torch's own convolutions differ on what padding times infinity gives.
    u[1, 2, 2, 2] = value
    functions = (
        (relu_conv2d, conv_relu, [x, u]) if gate == "relu" else (bconv2d, two_convs, [x, u, v])
    )
    for actual, expected in both(*functions, grad, padding=2):
        finite = expected.isfinite()
        assert_close(actual[finite], expected[finite])
    y, expected = both(*functions, grad, padding=2)[0]
    assert torch.equal(y.isnan(), expected.isnan())
    assert torch.equal(y.isinf(), expected.isinf())


@pytest.mark.parametrize("bias", [0, 1e-4, 1])
def test_the_stem_on_black_and_dim_frames(backend, bias):
    frames = torch.zeros(2, 28, 24, 3, dtype=torch.uint8)
    frames[0, :5] = torch.randint(200, 256, (5, 24, 3))
    frames[0, 20, 9, 1] = frames[1, 1, 1, 0] = 1
    tensors = [frames, torch.randn(5, 3, 7, 7), bias * torch.randn(5)]
    window = {"pool_size": 3, "pool_stride": 2, "pool_padding": 1}
    grad = torch.randn(2, 5, 14, 12)
    assert_accurate_by_region(conv_pool_stem, plain_stem, tensors, grad, **window)
    grad[0, :, :6] = 0
    assert_accurate_by_region(conv_pool_stem, plain_stem, tensors, grad, **window)
