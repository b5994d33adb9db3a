import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from bconv.ops import conv_pool_stem, max_pool2d
from tests.oracle import assert_matches, both, channels_last, marked, plain_stem

WINDOWS = [(7, 2, 3), (7, 2, 0), (3, 2, 1), (2, 3, 0), (16, 5, 8), (1, 1, 0)]


def assert_same_pooling(x, window):
    # Whole numbers add up exactly, in any order.
    grad = torch.randint_like(F.max_pool2d(x, *window), -1000, 1000)
    for actual, expected in both(
        lambda x: max_pool2d(x, *window), lambda x: F.max_pool2d(x, *window), [x], grad
    ):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("window", marked(WINDOWS, large=[(16, 5, 8)]))
def test_pool(backend, window, layout):
    assert_same_pooling(layout(torch.randn(2, 19, 21, 38)), window)


@pytest.mark.parametrize("window", WINDOWS[:3])
def test_pool_breaks_ties_and_carries_nan_as_torch_does(backend, window):
    x = torch.randint(3, (2, 5, 20, 20)).float()
    x[0, 1, 5, 5] = x[0, 1, 6, 4] = x[1, 2, 19, 19] = torch.nan
    x[1, 3] = -torch.inf
    assert_same_pooling(x, window)


@given(st.data())
def test_pool_on_drawn_shapes(instruction_set, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    size = data.draw(st.sampled_from([7, 7, 2, 5, 9, 16]))
    padding = draw(0, size // 2)
    least = max(1, size - 2 * padding)
    x = torch.randn(draw(1, 2), draw(1, 20), draw(least, 40), draw(least, 120))
    assert_same_pooling(x, (size, draw(1, 3), padding))


@pytest.mark.parametrize(
    ("frames", "filters", "window"),
    [
        pytest.param((2, 64, 64, 3), (32, 7, 7), (7, 2, 3), marks=pytest.mark.large),
        ((19, 9, 13, 3), (5, 3, 5), (3, 2, 1)),
        ((1, 5, 6, 3), (35, 3, 3), (2, 2, 0)),
        ((2, 1, 1, 3), (19, 1, 1), (1, 1, 0)),
        ((2, 12, 12, 4), (8, 3, 3), (3, 2, 1)),
    ],
)
def test_stem(backend, frames, filters, window):
    weight = torch.randn(filters[0], frames[3], *filters[1:])
    tensors = [torch.randint(256, frames, dtype=torch.uint8), weight, torch.randn(filters[0])]
    options = dict(zip(["pool_size", "pool_stride", "pool_padding"], window, strict=True))
    assert_matches(conv_pool_stem, plain_stem, tensors, **options)


def test_stem_with_more_tiles_than_lanes(instruction_set):
    frames = torch.randint(256, (1, 90, 140, 3), dtype=torch.uint8)
    tensors = [frames, torch.randn(3, 3, 7, 7), torch.randn(3)]
    assert_matches(conv_pool_stem, plain_stem, tensors, pool_size=2, pool_stride=2, pool_padding=0)


def test_stem_on_flat_and_strided_frames(backend):
    frames = torch.full((2, 3, 20, 40), 200, dtype=torch.uint8).permute(0, 2, 3, 1)[:, :, ::2]
    tensors = [frames, torch.randn(8, 3, 7, 7), torch.randn(8)]
    assert_matches(conv_pool_stem, plain_stem, tensors, pool_size=7, pool_stride=2, pool_padding=3)


def test_stem_passes_on_a_nan_weight(backend):
    weight = torch.randn(4, 3, 3, 3)
    weight[2, 0, 1, 1] = torch.nan
    y = conv_pool_stem(torch.ones(1, 9, 9, 3, dtype=torch.uint8), weight, torch.zeros(4), 7, 2, 3)
    assert y[:, 2].isnan().all()
    assert y[:, [0, 1, 3]].isfinite().all()
