"""The max-pool against torch's, alone and inside the stem."""

import bconv_kernels as kernels
import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import (
    CHANNELS_LAST,
    TOLERANCE,
    assert_close,
    blank,
    exact,
    normal,
)


def codes(indices, width):
    return ((indices // width & 15) << 4 | indices % width & 15).to(torch.uint8)


def check_pool(x, pool, memory_format=CHANNELS_LAST):
    x = x.contiguous(memory_format=memory_format)
    source = exact(x).contiguous().requires_grad_()
    expected, indices = F.max_pool2d(source, *pool, return_indices=True)
    grad = normal(*expected.shape, dtype=x.dtype).contiguous(memory_format=memory_format)
    expected.backward(exact(grad))

    out, grad_x = (blank(t.shape, x.dtype, memory_format) for t in (expected, x))
    argmax = blank(out.shape, torch.uint8, CHANNELS_LAST)
    kernels.max_pool_forward(x, *pool, out, argmax)
    kernels.max_pool_backward(grad, argmax, *pool, grad_x)
    torch.testing.assert_close(exact(out), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(argmax, codes(indices, x.shape[3]))
    assert_close({"x": grad_x}, {"x": source.grad}, TOLERANCE[x.dtype])


@pytest.mark.parametrize(
    ("shape", "pool", "memory_format"),
    [
        ((1, 33, 4, 37), (3, 2, 1), torch.contiguous_format),
        ((1, 2, 5, 4), (3, 1, 1), torch.contiguous_format),
        ((1, 2, 18, 35), (16, 9, 8), CHANNELS_LAST),
    ],
)
def test_pool(shape, pool, memory_format):
    check_pool(normal(*shape), pool, memory_format)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_pool_breaks_ties_and_keeps_nans_as_torch_does(dtype):
    x = normal(1, 4, 7, 8, dtype=dtype).round()
    x[0, 1] = float("-inf")
    x[0, 2, 2:4, 3:5] = float("nan")
    x[0, 3, 1::4, ::3] = float("inf")
    check_pool(x, (5, 2, 2))


def test_pool_refuses_a_window_that_its_codes_cannot_name():
    x = normal(1, 1, 17, 17)
    with pytest.raises(ValueError, match=r"kernel is 17.*at most 16"):
        kernels.max_pool_forward(x, 17, 1, 0, blank((1, 1, 1, 1), x.dtype), None)


@pytest.mark.parametrize(
    ("frames", "channels", "taps", "pool", "dtype"),
    [
        ((1, 9, 12, 3), 32, 7, (7, 2, 3), torch.float32),
        ((2, 2, 70, 1), 3, 3, (3, 2, 1), torch.float32),
        ((1, 3, 64, 2), 33, 1, (2, 3, 0), torch.float32),
        ((1, 2, 5, 8), 2, 5, (2, 1, 0), torch.float32),
        ((1, 4, 6, 3), 4, 3, (3, 2, 1), torch.float16),
        ((1, 4, 6, 3), 4, 3, (3, 2, 1), torch.bfloat16),
    ],
    ids=["bimpala", "two strips", "two channel blocks", "long patch", "float16", "bfloat16"],
)
def test_stem(frames, channels, taps, pool, dtype):
    frames = torch.randint(256, frames, dtype=torch.uint8)
    weight = normal(channels, frames.shape[3], taps, taps, dtype=dtype)
    bias = normal(channels, dtype=dtype)
    parameters = [exact(weight).requires_grad_(), exact(bias).requires_grad_()]
    full = F.conv2d(exact(frames).permute(0, 3, 1, 2) / 255, *parameters, padding=taps // 2)
    pooled, indices = F.max_pool2d(full, *pool, return_indices=True)
    grad = normal(*pooled.shape, dtype=dtype)
    pooled.backward(exact(grad))
    expected = {"out": pooled.detach(), "weight": parameters[0].grad, "bias": parameters[1].grad}

    actual = {key: blank(value.shape, dtype) for key, value in expected.items()}
    actual["out"] = blank(pooled.shape, dtype, CHANNELS_LAST)
    argmax = blank(pooled.shape, torch.uint8, CHANNELS_LAST)
    kernels.stem_forward(frames, weight, bias, *pool, actual["out"], argmax)
    kernels.stem_backward(grad, frames, argmax, *pool, actual["weight"], actual["bias"])
    assert torch.equal(argmax, codes(indices, frames.shape[2]))
    assert_close(actual, expected, TOLERANCE[dtype])


def test_stem_without_bias_or_argmax():
    frames = torch.randint(256, (1, 2, 4, 3), dtype=torch.uint8)
    weight, out = normal(2, 3, 1, 1), blank((1, 2, 1, 2), torch.float32, CHANNELS_LAST)
    kernels.stem_forward(frames, weight, None, 2, 2, 0, out, None)
    expected = F.max_pool2d(F.conv2d(exact(frames).permute(0, 3, 1, 2) / 255, exact(weight)), 2)
    assert_close({"out": out}, {"out": expected}, TOLERANCE[torch.float32])


@pytest.mark.parametrize(
    ("frames", "shape", "pool", "dtype", "tf32"),
    [
        ((2, 9, 12, 3), (32, 7, 7), (7, 2, 3), torch.float32, False),
        ((2, 9, 12, 3), (32, 7, 7), (7, 2, 3), torch.float32, True),
        ((3, 2, 46, 1), (3, 1, 5), (2, 1, 0), torch.float32, False),
        ((3, 2, 46, 1), (3, 1, 5), (2, 1, 0), torch.float32, True),
        ((1, 4, 6, 4), (5, 5, 3), (3, 2, 1), torch.float16, False),
        ((1, 4, 2, 3), (4, 3, 3), (2, 2, 0), torch.bfloat16, False),
    ],
    ids=["bimpala", "bimpala in tf32", "two blocks", "two blocks in tf32", "float16", "bfloat16"],
)
def test_unfused_stem(frames, shape, pool, dtype, tf32):
    frames = torch.randint(256, frames, dtype=torch.uint8)
    weight = normal(shape[0], *shape[1:], frames.shape[3], dtype=dtype).permute(0, 3, 1, 2)
    bias = normal(shape[0], dtype=dtype)
    parameters = [exact(weight).requires_grad_(), exact(bias).requires_grad_()]
    full = F.conv2d(exact(frames).permute(0, 3, 1, 2) / 255, *parameters, padding="same")
    pooled, indices = F.max_pool2d(full, *pool, return_indices=True)
    grad = normal(*pooled.shape, dtype=dtype)
    pooled.backward(exact(grad))
    expected = {"out": pooled.detach(), "weight": parameters[0].grad, "bias": parameters[1].grad}

    actual = {key: blank(value.shape, dtype) for key, value in expected.items()}
    argmax = blank(pooled.shape, torch.uint8, CHANNELS_LAST)
    kernels.unfused_stem_forward(frames, weight, bias, *pool, actual["out"], argmax, tf32)
    winners = codes(indices, frames.shape[2]).contiguous(memory_format=CHANNELS_LAST)
    gradients = actual["weight"], actual["bias"]
    kernels.unfused_stem_backward(grad, frames, winners, *pool, *gradients, tf32)
    assert_close(actual, expected, TOLERANCE[torch.float16 if tf32 else dtype])
    if dtype == torch.float32 and not tf32:
        assert torch.equal(argmax, winners)
