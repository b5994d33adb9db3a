"""The ways through torch's own operations all give the values and layout of two convolutions."""

import weakref

import pytest
import torch

from bconv import bconv2d
from bconv.ops import dispatch
from tests.oracle import assert_close, both, channels_last, two_convs

# x's shape, the weights' shape, and options.
WAYS = {
    "unfolded": ((2, 64, 5, 4), (64, 64, 3, 3), {"padding": (1, 2), "dilation": (1, 2)}),
    "one-channel": ((9, 1, 64, 64), (3, 1, 3, 3), {"padding": 1}),
    "stacked": ((3, 24, 25, 19), (10, 24, 3, 2), {"stride": (2, 1), "gate": "silu"}),
    "pointwise": ((4, 24, 20, 18), (24, 24, 1, 1), {"residual": True}),
    "large-weights": ((1, 64, 12, 12), (160, 64, 3, 3), {"padding": 1}),
    "grouped": ((4, 32, 16, 17), (32, 8, 3, 3), {"padding": 1, "groups": 4}),
}


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "prepare", lambda *_, **__: None)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("relaid", [(), (0,), (1, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("biases", range(3))
def test_values_and_layout(way, dtype, tolerance, relaid, biases):
    x, weight, options = WAYS[way]
    tensors = [torch.randn(s, dtype=dtype) for s in (x, weight, weight, *[weight[:1]] * biases)]
    tensors = [channels_last(t) if i in relaid else t for i, t in enumerate(tensors)]
    for actual, expected in both(bconv2d, two_convs, tensors, **options):
        assert_close(actual, expected, tolerance)
    assert bconv2d(*tensors, **options).stride() == two_convs(*tensors, **options).stride()


@pytest.mark.parametrize("way", WAYS)
def test_the_cached_function_keeps_no_tensor(way):
    x, weight, options = WAYS[way]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in (x, weight, weight)]
    bconv2d(*tensors, **options)
    alive = list(map(weakref.ref, tensors))
    del tensors
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize(
    ("size", "kernel", "stride"), [((4, 1), 3, 2), ((1, 4), 5, 1), ((2, 2), 7, 1)], ids=str
)
@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled", "per-sample"])
def test_tiny_maps_in_bfloat16_have_whole_gradients(size, kernel, stride, mode):
    shapes = (2, 128, *size), *[(8, 128, kernel, kernel)] * 2
    x, u, v = (torch.randn(shape).bfloat16() for shape in shapes)
    options = {"stride": stride, "padding": kernel // 2}
    exact = u.double().requires_grad_()
    two_convs(x.double(), exact, v.double(), **options).sum().backward()
    if mode == "autocast":
        x, u, v = x.float(), u.float(), v.float()

    def loss(u, x):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            y = bconv2d(x, u, v, **options)
        assert y.dtype == torch.bfloat16
        # Freed at once, so that what torch leaves unwritten is unlikely to be zero.
        [torch.full((u.numel() * times,), 1e30) for times in (1, 1, 2, 2, 4)]
        return y.sum()

    torch.compiler.reset()
    loss = torch.compile(loss, backend="aot_eager", disable=mode != "compiled")
    for _ in range(3):
        if mode == "per-sample":
            grad = torch.vmap(torch.func.grad(loss), (None, 0))(u, x[:, None]).sum(0)
        else:
            (grad,) = torch.autograd.grad(loss(u.requires_grad_(), x), u)
        assert_close(grad, exact.grad, 1e-2)
