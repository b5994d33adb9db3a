"""Every operator under torch's transforms, against the same transform of plain float64 code."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from bconv import BConv2D, bconv2d
from bconv.ops import bilinear_linear, conv_pool_stem, max_pool2d, relu_conv2d
from tests.oracle import (
    assert_close,
    assert_matches,
    channels_last,
    conv_relu,
    two_convs,
    two_linears,
)

pytestmark = [
    pytest.mark.usefixtures("cpu_kernels"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

FRAMES = (torch.arange(90) * 7919 % 251).to(torch.uint8).view(1, 5, 6, 3)
SAME = {"padding": 1, "residual": True}
# Ours, plain, and the arguments' shapes.
OPERATIONS = {
    "gate": (
        lambda *t: bconv2d(*t, **SAME),
        lambda *t: two_convs(*t, **SAME),
        [(2, 2, 4, 3), (2, 2, 3, 3), (2, 2, 3, 3), (2,), (2,)],
    ),
    "swiglu": (
        lambda *t: bconv2d(*t, gate="silu"),
        lambda *t: two_convs(*t, gate="silu"),
        [(2, 2, 4, 3), (2, 2, 3, 3), (2, 2, 3, 3)],
    ),
    "relu": (relu_conv2d, conv_relu, [(2, 2, 4, 4), (3, 2, 3, 3), (3,)]),
    "linear": (bilinear_linear, two_linears, [(3, 4), (2, 4), (2, 4), (2,), (2,)]),
    "pool": (lambda x: max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), [(2, 2, 5, 4)]),
    "stem": (
        lambda w, b: conv_pool_stem(FRAMES, w, b, 3, 2, 1),
        lambda w, b: F.max_pool2d(F.conv2d(FRAMES.movedim(3, 1).to(w) / 255, w, b, 1, 1), 3, 2, 1),
        [(2, 3, 3, 3), (2,)],
    ),
}


def energy(f):
    return lambda p: f(p).square().sum()


def second_derivative(f, p):
    (first,) = torch.autograd.grad(energy(f)(p.requires_grad_()), p, create_graph=True)
    return torch.autograd.grad(first.square().sum(), p)[0]


def dual_output(f, p):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(p, p.cos()))).tangent


def dual_gradient(f, p):
    return dual_output(lambda q: torch.autograd.grad(energy(f)(q), q)[0], p.requires_grad_())


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def gradient(f, p):
    return torch.autograd.grad(energy(f)(p.requires_grad_()), p)[0]


TRANSFORMS = {
    "grad": lambda f, p: grad(energy(f))(p),
    "jacrev": lambda f, p: jacrev(f)(p),
    "jacrev-no-grad": lambda f, p: torch.no_grad()(jacrev(f))(p),
    "jacobian-batched": lambda f, p: torch.autograd.functional.jacobian(f, p, vectorize=True),
    "jvp": lambda f, p: jvp(f, (p,), (p.cos(),))[1],
    "hessian": lambda f, p: hessian(energy(f))(p),
    "jacfwd-twice": lambda f, p: jacfwd(jacfwd(energy(f)))(p),
    "jacrev-of-jacfwd": lambda f, p: jacrev(jacfwd(energy(f)))(p),
    "vmap": lambda f, p: vmap(f)(torch.stack([p, p.cos()])),
    "vmap-of-grad": lambda f, p: vmap(grad(energy(f)))(torch.stack([p, p.cos()])),
    "second-derivative": second_derivative,
    "dual-output": dual_output,
    "dual-gradient": dual_gradient,
    "make-fx": lambda f, p: make_fx(lambda q: gradient(f, q))(p.sin())(p),
    "checkpoint": lambda f, p: gradient(lambda q: checkpoint(f, q, use_reentrant=False), p),
    "compile": lambda f, p: gradient(compiled(f), p),
    "compile-of-grad": lambda f, p: compiled(grad(energy(f)))(p),
    "compile-of-jvp": lambda f, p: compiled(lambda q: jvp(f, (q,), (q.cos(),))[1])(p),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_transform(operation, transform):
    ours, plain, shapes = OPERATIONS[operation]
    sizes = [torch.Size(shape).numel() for shape in shapes]

    def of_one_vector(f):
        return lambda p: f(*(t.view(s) for t, s in zip(p.split(sizes), shapes, strict=True)))

    point = torch.randn(sum(sizes))
    expected = TRANSFORMS[transform](of_one_vector(plain), point.double())
    assert expected.any()
    assert_close(TRANSFORMS[transform](of_one_vector(ours), point), expected)


def test_vmap_over_the_input_alone_with_backward():
    x, weights = torch.randn(2, 3, 2, 5, 5), torch.randn(2, 4, 2, 3, 3)

    def of_weights(f):
        return lambda w: vmap(lambda each: f(each, *w), in_dims=1)(x.to(w))

    expected = gradient(of_weights(two_convs), weights.double())
    assert_close(gradient(of_weights(bconv2d), weights), expected)


@pytest.mark.parametrize("transform", ["vmap", "vmap-of-grad", "hessian", "compile-of-grad"])
def test_transforms_of_a_strided_pointwise_layer_with_the_channels_last(transform):
    """Plain PyTorch runs such a layer channels-first, and the layout is then restored."""
    x, weights = channels_last(torch.randn(2, 3, 5, 5)), torch.randn(2, 4, 3, 1, 1)

    def of_weights(f):
        return lambda w: f(x.to(w), *w, stride=2)

    expected = TRANSFORMS[transform](of_weights(two_convs), weights.double())
    assert_close(TRANSFORMS[transform](of_weights(bconv2d), weights), expected)


def operator_calls(dtype):
    def leaf(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    ops, same = torch.ops.bconv, ([1, 1], [1, 1], [1, 1], 1, True)
    conv, linear = ops.gated_conv2d.gate, ops.bilinear_linear.gate
    x, u, v = leaf(2, 2, 4, 5), leaf(2, 2, 3, 3), leaf(2, 2, 3, 3)
    return [
        (conv, (x, u, v, leaf(2), None, *same, "none")),
        (conv, (x, u, v, None, None, *same, "silu")),
        (conv, (x, u, None, leaf(2), None, *same, "none")),
        (conv, (x, u, None, leaf(2), None, [2, 1], [0, 1], [1, 2], 1, False, "relu")),
        (linear, (leaf(3, 4), leaf(2, 4), leaf(2, 4), leaf(2), leaf(2), "gelu")),
        (ops.max_pool2d, (x, 3, 2, 1)),
        (ops.conv_pool_stem, (FRAMES, leaf(2, 3, 3, 3), leaf(2), 3, 2, 1)),
    ]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("number", range(7))
def test_opcheck(number, keep):
    op, arguments = operator_calls(torch.float32)[number]
    assert set(torch.library.opcheck(op, (*arguments, keep)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("number", range(7))
def test_gradcheck(number):
    op, arguments = operator_calls(torch.float64)[number]
    assert torch.autograd.gradcheck(lambda *a: op(*a, True)[0], arguments)
    assert torch.autograd.gradgradcheck(lambda *a: op(*a, True)[0], arguments)


def test_the_operators_in_programs_exported_without_gates():
    x, u, v = torch.randn(3, 2, 2, 3, 3)
    ops, rest = torch.ops.bconv, (None, None, [1, 1], [1, 1], [1, 1], 1, True, False)
    assert_matches(
        lambda *t: ops.gated_conv2d.default(*t, *rest)[0], partial(two_convs, **SAME), [x, u, v]
    )
    assert_matches(
        lambda *t: ops.gated_conv2d.default(*t, None, *rest)[0], partial(conv_relu, **SAME), [x, u]
    )
    rows = [each.flatten(1) for each in (x, u, v)]
    assert_matches(
        lambda *t: ops.bilinear_linear.default(*t, None, None, False)[0], two_linears, rows
    )


def test_inductor_keeps_values_and_strides():
    layer, x = BConv2D(4, 4, 3, **SAME), channels_last(torch.randn(2, 4, 8, 8))
    y, expected = torch.compile(layer, fullgraph=True)(x), layer(x)
    assert torch.equal(y, expected)
    assert y.stride() == expected.stride()


def test_export_with_a_dynamic_batch():
    layer = BConv2D(4, 4, 3, **SAME)
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(layer, (torch.randn(2, 4, 8, 8),), dynamic_shapes=shapes)
    x = torch.randn(5, 4, 8, 8)
    assert "bconv.gated_conv2d" in program.graph_module.code
    assert_close(gradient(program.module(), x), gradient(layer, x))


def test_autocast(monkeypatch):
    monkeypatch.setenv("BCONV_BACKEND", "reference")
    layer, x = BConv2D(4, 6, 3), torch.randn(2, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = layer(x), two_convs(x, layer.weight_u, layer.weight_v)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert layer.weight_u.grad.dtype == torch.float32
    assert torch.equal(y, expected)
