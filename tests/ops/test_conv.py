"""The convolution's values and gradients, on every backend."""

import pytest
import torch
from hypothesis import given, strategies as st

from bconv import bconv2d
from bconv.benchmark.accuracy import relative_rms_error
from bconv.ops import relu_conv2d
from tests.oracle import (
    TOLERANCES,
    assert_close,
    assert_matches,
    both,
    channels_last,
    conv_relu,
    marked,
    output_and_gradients,
    two_convs,
)


def tensors(batch, inputs, outputs, size, kernel, bias=True, groups=1):
    weights = [torch.randn(outputs, inputs // groups, *kernel) for _ in range(2)]
    biases = [torch.randn(outputs) if bias else None for _ in range(2)]
    return [torch.randn(batch, inputs, *size), *weights, *biases]


CASES = {
    "bimpala-32": ((2, 32, 32, (32, 32), (7, 7), False), {"padding": 3, "residual": True}),
    "bimpala-16": ((2, 32, 32, (16, 16), (7, 7), False), {"padding": 3, "residual": True}),
    "bimpala-8": ((3, 32, 32, (8, 8), (7, 7), False), {"padding": 3, "residual": True}),
    "ragged": ((3, 5, 19, (13, 9), (5, 3)), {"padding": (2, 0)}),
    "more-inputs": ((2, 37, 3, (7, 10), (3, 3)), {"padding": 1}),
    "more-outputs": ((2, 3, 37, (7, 10), (3, 3)), {}),
    "tiled": ((1, 3, 3, (61, 103), (7, 5)), {"padding": (3, 2), "residual": True}),
    "even-kernel": ((2, 4, 4, (9, 8), (4, 2)), {"padding": "same", "residual": True}),
    "valid": ((2, 4, 6, (9, 8), (4, 5)), {"padding": "valid"}),
    "wide-padding": ((2, 3, 4, (5, 4), (3, 3)), {"padding": (30, 6)}),
    "dilated": ((2, 4, 6, (15, 17), (3, 4)), {"padding": 2, "dilation": (3, 2)}),
    "pointwise": ((2, 9, 7, (5, 6), (1, 1)), {}),
    "strided": ((2, 4, 6, (11, 12), (3, 3)), {"stride": (2, 3), "padding": 1}),
    "grouped": ((2, 6, 9, (8, 8), (3, 3), True, 3), {"groups": 3, "padding": 1}),
    "huge-kernel": ((1, 2, 2, (52, 9), (50, 3)), {}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    "case", marked(CASES, large=["bimpala-32", "bimpala-16", "bimpala-8", "tiled"])
)
def test_gate(backend, case, layout):
    shape, options = CASES[case]
    x, *parameters = tensors(*shape)
    assert_matches(bconv2d, two_convs, [layout(x), *parameters], **options)


@pytest.mark.parametrize("case", marked(["ragged", "more-outputs"], large=["bimpala-8", "tiled"]))
def test_relu(backend, case):
    shape, options = CASES[case]
    x, weight, _, bias, _ = tensors(*shape)
    assert_matches(relu_conv2d, conv_relu, [x, weight, bias], **options)


@given(st.data())
def test_drawn_shapes(instruction_set, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    kernel, dilation = (draw(1, 9), draw(1, 9)), (draw(1, 2), draw(1, 2))
    padding = (draw(0, 6), draw(0, 6))
    size = [d * (k - 1) + draw(4, 50) for k, d in zip(kernel, dilation, strict=True)]
    torch.manual_seed(draw(0, 100))
    x, *parameters = tensors(draw(1, 3), draw(1, 36), draw(4, 36), size, kernel, bias=False)
    x = channels_last(x) if draw(0, 1) else x
    assert_matches(bconv2d, two_convs, [x, *parameters], padding=padding, dilation=dilation)


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(backend, wanted):
    inputs = tensors(2, 5, 5, (8, 9), (3, 3))
    expected, grad = output_and_gradients(two_convs, inputs, dtype=torch.float64)
    inputs[wanted].requires_grad_()
    bconv2d(*inputs).backward(grad.float())
    assert_close(inputs[wanted].grad, expected[1 + wanted])


def test_one_bias_alone(backend):
    x, u, v, _, bias = tensors(2, 5, 5, (8, 9), (3, 3))
    assert_matches(bconv2d, two_convs, [x, u, v, None, bias])


def test_known_values(backend):
    unit = torch.ones(1, 1, 1, 1)
    centre = torch.zeros(16, 1, 3, 3)
    centre[:, :, 1, 1] = 1
    torch.testing.assert_close(bconv2d(torch.ones(16, 1, 1, 1), unit, unit, padding=1), centre)

    box = torch.ones(1, 1, 3, 3)
    y = bconv2d(torch.ones(1, 1, 7, 9), box, box, padding=1)[0, 0]
    torch.testing.assert_close(y[[3, 0, 0], [4, 4, 0]], torch.tensor([81.0, 36.0, 16.0]))


def test_odd_strides(backend):
    x = torch.randn(1, 6, 1, 9).expand(3, 6, 8, 9)
    u = torch.randn(6, 5, 3, 3).permute(1, 0, 3, 2)
    v = torch.randn(10, 7, 3, 6)[::2, 1:, :, ::2]
    bias = torch.randn(10)[::2]
    for grad in torch.ones(()).expand(3, 5, 6, 7), torch.randn(3, 5, 7, 6).mT:
        assert_matches(bconv2d, two_convs, [x, u, v, bias, bias], grad)


@pytest.mark.parametrize("x_layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("weight_layout", [torch.Tensor.contiguous, channels_last])
def test_output_has_conv2ds_strides(backend, x_layout, weight_layout):
    x, u, v, *_ = tensors(2, 4, 6, (8, 9), (3, 3))
    inputs = x_layout(x), weight_layout(u), weight_layout(v)
    assert bconv2d(*inputs).stride() == two_convs(*inputs).stride()


def test_lazily_negated_input(backend):
    x, *parameters = tensors(2, 4, 6, (8, 9), (3, 3))
    assert_matches(bconv2d, two_convs, [torch.complex(x, x).conj().imag, *parameters])


def test_results_large_enough_to_bypass_the_caches(instruction_set):
    x, *parameters = tensors(9, 32, 32, (44, 44), (3, 3))
    assert_matches(bconv2d, two_convs, [channels_last(x), *parameters], padding=1, residual=True)


def test_unbatched_and_empty(backend):
    x, *parameters = tensors(1, 4, 6, (8, 9), (3, 3))
    assert_matches(bconv2d, two_convs, [x[0], *parameters])
    (y, _, *gradients), _ = output_and_gradients(bconv2d, [x[:0], *parameters])
    assert y.shape == (0, 6, 6, 7)
    assert not any(gradient.any() for gradient in gradients)


def test_options_may_be_tensors_that_change():
    inputs, padding = tensors(1, 2, 2, (5, 5), (3, 3)), torch.tensor(2)
    for side in (7, 5):
        assert bconv2d(*inputs, padding=(padding, padding)).shape[2:] == (side, side)
        padding -= 1


def test_backward_twice(backend):
    inputs = [t.requires_grad_() for t in tensors(2, 4, 4, (8, 9), (3, 3))]
    loss = bconv2d(*inputs, padding=1, residual=True).sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, inputs)))


def test_output_may_be_changed_in_place(backend):
    inputs = tensors(2, 4, 4, (8, 9), (3, 3))
    assert_matches(lambda *t: bconv2d(*t).mul_(2), lambda *t: two_convs(*t) * 2, inputs)


@given(st.data())
def test_drawn_arguments_layouts_and_dtypes(monkeypatch, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    monkeypatch.setenv("BCONV_BACKEND", draw("cpu", ""))
    dtype, groups = draw(torch.float32, torch.bfloat16, torch.float64), draw(1, 1, 1, 3)
    options = {"stride": draw(1, 1, (2, 1)), "padding": draw(0, (1, 4)), "groups": groups}
    if dtype == torch.bfloat16:  # torch's own rounds its partial sums on some processors
        monkeypatch.setenv("BCONV_BACKEND", "cpu")
        options["stride"] = options["groups"] = groups = 1
    sizes = (draw(1, 4), groups * draw(1, 5, 16), groups * draw(2, 17), (draw(8, 21), draw(9, 60)))
    layouts = torch.Tensor.contiguous, channels_last, lambda t: t.mT.contiguous().mT
    torch.manual_seed(draw(0, 1, 2))
    inputs = tensors(*sizes, (draw(1, 3, 6), draw(2, 7)), False, groups)[:3]
    inputs = [draw(*layouts)(tensor.to(dtype)) for tensor in inputs]
    for actual, expected in both(bconv2d, two_convs, inputs, **options):
        assert actual.dtype == dtype
        assert_close(actual, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("case", ["bimpala-8", "ragged", "tiled"])
def test_bfloat16(instruction_set, case, layout):
    shape, options = CASES[case]
    x, *parameters = (t if t is None else t.bfloat16() for t in tensors(*shape))
    for actual, expected in both(bconv2d, two_convs, [layout(x), *parameters], **options):
        assert actual.dtype == torch.bfloat16
        assert_close(actual, expected, TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", ["ragged", "strided", "grouped", "pointwise"])
def test_narrow_types_are_as_accurate_as_two_convolutions(case, dtype):
    shape, options = CASES[case]
    inputs = [t.to(dtype) for t in tensors(*shape)]
    ours, grad = output_and_gradients(bconv2d, inputs, **options)
    theirs = both(two_convs, two_convs, inputs, grad, **options)
    for actual, (plain, expected) in zip(ours, theirs, strict=True):
        assert_close(actual, expected, 2 * relative_rms_error(plain, expected))


def test_batch_of_65536(cpu_kernels):
    inputs = tensors(65_536, 1, 2, (3, 3), (3, 3))
    assert_matches(bconv2d, two_convs, inputs, padding=1)


def test_offsets_past_32_bits(cpu_kernels):
    x, *parameters = tensors(3, 2, 2, (8, 8), (3, 3))
    # Only the pages under the three images are ever touched.
    far_apart = torch.empty_strided(x.shape, (2**30 + 64, 64, 8, 1)).copy_(x)
    assert_matches(bconv2d, two_convs, [far_apart, *parameters], padding=1, residual=True)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("biased", [False, True])
def test_a_pointwise_layer_as_one_product(layout, biased):
    x, parameters = layout(torch.randn(3, 12, 9, 31)), torch.randn(2, 12, 12, 1, 1)
    inputs = [x, *parameters, *(torch.randn(2, 12) if biased else ())]
    pairs = both(bconv2d, two_convs, inputs, residual=True)
    for actual, expected in pairs:
        assert_close(actual, expected)
    assert pairs[0][0].stride() == x.stride()
