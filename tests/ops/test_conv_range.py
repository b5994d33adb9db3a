"""Values that a transform would spread or drown: users must get what two convolutions give."""

import pytest
import torch

from bconv import bconv2d
from bconv.ops import relu_conv2d
from tests.oracle import (
    assert_close,
    assert_matches,
    both,
    conv_relu,
    marked,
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
