"""Float64 PyTorch, written apart from the library's own reference, and comparisons with it."""

import functools

import pytest
import torch
import torch.nn.functional as F

from bconv.benchmark.accuracy import relative_rms_error

TOLERANCE = 2e-6
# The narrow types round the branches, their product and its gradient: three half-steps or so.
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: TOLERANCE,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


def sigmoid(u):
    """The slope of torch's own cancels to zero above 37, even in float64."""
    return F.logsigmoid(u).exp()


def gelu(u):
    """torch's own cancels to zero below −8, even in float64."""
    return u * torch.erfc(-u / 2**0.5) / 2


GATES = {
    None: lambda u: u,
    "relu": F.relu,
    "sigmoid": sigmoid,
    "silu": lambda u: u * u.sigmoid(),
    "gelu": gelu,
}


def two_convs(x, u, v, bias_u=None, bias_v=None, *, residual=False, gate=None, **geometry):
    y = GATES[gate](F.conv2d(x, u, bias_u, **geometry)) * F.conv2d(x, v, bias_v, **geometry)
    return x + y if residual else y


def one_conv(x, weight, bias=None, *, residual=False, gate=None, **geometry):
    y = GATES[gate](F.conv2d(x, weight, bias, **geometry))
    return x + y if residual else y


conv_relu = functools.partial(one_conv, gate="relu")


def two_linears(x, weight_u, weight_v, bias_u=None, bias_v=None, gate=None):
    return GATES[gate](F.linear(x, weight_u, bias_u)) * F.linear(x, weight_v, bias_v)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def plain_stem(frames, weight, bias, **window):
    images = frames.permute(0, 3, 1, 2).to(weight.dtype) / 255
    convolved = F.conv2d(images, weight, bias, padding=[side // 2 for side in weight.shape[2:]])
    return F.max_pool2d(convolved, *window.values())


def marked(cases, large):
    """All the cases once, with a mark on those that take Triton's interpreter long."""
    small = [case for case in cases if case not in large]
    return [*small, *(pytest.param(case, marks=pytest.mark.large) for case in large)]


def output_and_gradients(function, tensors, grad=None, dtype=None, **options):
    """Also returns the output's gradient, which is random unless it is given."""
    leaves = [
        t.detach().to(dtype or t.dtype).requires_grad_() if _is_float(t) else t for t in tensors
    ]
    y = function(*leaves, **options)
    grad = torch.randn_like(y) if grad is None else grad
    gradients = torch.autograd.grad(y, [t for t in leaves if _is_float(t)], grad.to(y.dtype))
    return [y.detach(), *gradients], grad


def both(function, plain, tensors, grad=None, **options):
    """Pairs of ours and float64's: the output, then each gradient."""
    actual, grad = output_and_gradients(function, tensors, grad, **options)
    expected, _ = output_and_gradients(plain, tensors, grad, torch.float64, **options)
    return list(zip(actual, expected, strict=True))


def assert_close(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    error = relative_rms_error(actual, expected)
    assert error <= tolerance, f"relative error {error:.1e} in a result of shape {actual.shape}"


def assert_matches(function, plain, tensors, grad=None, **options):
    for actual, expected in both(function, plain, tensors, grad, **options):
        assert_close(actual, expected)


def region_errors(actual, expected):
    """The relative RMS error of every 4×4 region, over its channels. 0 where both are zero."""
    expected = expected.cpu()
    scale = expected.abs().max().clamp(min=1e-300)
    window = [min(4, side) for side in expected.shape[2:]]
    error, size = (
        F.avg_pool2d((t / scale).square().sum(1), window, 1)
        for t in (actual.cpu().double() - expected, expected)
    )
    return torch.where(error == 0, 0, error / size).sqrt()


def assert_accurate_by_region(function, plain, tensors, grad=None, **options):
    """What docs/layers.md promises of float32, for the output and each gradient."""
    ours, grad = output_and_gradients(function, tensors, grad, **options)
    theirs = both(plain, plain, tensors, grad, **options)
    limits = [1e-4, 1e-3] if _is_float(tensors[0]) else [1e-4]
    for number, (actual, (rival, expected)) in enumerate(zip(ours, theirs, strict=True)):
        zeros = (expected == 0) & (rival == 0)
        assert not actual[zeros].any(), f"noise in place of zeros, in result {number}"
        if number < len(limits):
            errors, excuse = region_errors(actual, expected), region_errors(rival, expected)
            failed = ~(errors <= limits[number]) & (excuse <= limits[number])
            assert not failed.any(), f"a region of result {number} is off by {errors[failed].max()}"
        else:
            assert_close(actual, expected, max(1e-4, 2 * relative_rms_error(rival, expected)))


def _is_float(tensor):
    return tensor is not None and tensor.is_floating_point()
