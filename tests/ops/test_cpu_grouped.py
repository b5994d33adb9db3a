"""The C++ kernels for depthwise convolutions and small groups."""

import random

import pytest
import torch
import torch.nn.functional as F

from bconv import _cpu, bconv2d
from bconv.ops import conv2d
from bconv.ops.cpu import conv, grouped
from bconv.ops.cpu.shapes import WORKSPACE_BYTES, AxisShape, ConvShape
from tests.oracle import (
    GATES,
    TOLERANCES,
    assert_accurate_by_region,
    assert_close,
    assert_matches,
    both,
    channels_last,
    one_conv,
    output_and_gradients,
    two_convs,
)

LAYOUTS = [torch.clone, channels_last, lambda t: t.mT.contiguous().mT]


@pytest.fixture
def launches(monkeypatch):
    """Each launch's direction and workspace. Fails a test that never reaches the kernels."""
    used = []
    for backward, name in enumerate(["grouped_forward", "grouped_backward"]):

        def launch(*arguments, backward=backward, kernel=getattr(_cpu, name)):  # noqa: B008
            used.append((backward, kernel(*arguments)))

        monkeypatch.setattr(_cpu, name, launch)
    yield used
    assert used


def draw_layer(rng, ungrouped=False):
    """Our function, float64's, their tensors and their options."""
    groups = rng.choice([2, 3, 5, 8, 16, 19, 37])
    inputs, outputs = rng.choice([(1, 1), (1, 1), (1, 2), (2, 1), (4, 4), (3, 5), (7, 2), (2, 19)])
    groups += 8 * (outputs >= 8)  # or the dense kernels would take them
    if ungrouped:
        groups, (inputs, outputs) = (
            1,
            rng.choice([(1, 1), (1, 37), (3, 3), (3, 18), (8, 5), (45, 2)]),
        )
    taps, dilation = (
        [rng.choice(each) for _ in "hw"] for each in ([1, 2, 3, 3, 5, 7, 9], [1, 1, 2, 3])
    )
    stride, padding = ([rng.choice(each) for _ in "hw"] for each in ([1, 1, 2, 3], [0, 1, 3, 8]))
    residual = inputs == outputs and rng.random() < 0.3
    if residual:
        taps, stride = [side | 1 for side in taps], [1, 1]
        padding = [d * (k // 2) for d, k in zip(dilation, taps, strict=True)]
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + rng.choice([0, 2, 7, 15, 22])
        for d, k, p in zip(dilation, taps, padding, strict=True)
    ]
    branches, layout = rng.choice([1, 2]), rng.choice(LAYOUTS)
    x = rng.choice(LAYOUTS)(torch.randn(rng.randint(1, 4), groups * inputs, *size))
    weights = torch.randn(branches, groups * outputs, inputs, *taps) / (inputs * sum(taps)) ** 0.5
    biases = [rng.choice([None, bias]) for bias in torch.randn(branches, groups * outputs)]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"residual": residual, "gate": rng.choice([*GATES])}
    functions = (bconv2d, two_convs) if branches == 2 else (conv2d, one_conv)
    return *functions, [x, *map(layout, weights), *biases], options


@pytest.mark.parametrize("seed", range(90))
def test_any_layer_on_any_schedule(instruction_set, launches, monkeypatch, seed):
    rng = random.Random(seed)
    ours, plain, tensors, options = draw_layer(rng, ungrouped=seed >= 60)
    if seed >= 60:  # a forced backend would give these to the dense kernels
        monkeypatch.setattr(
            conv, "prepare", lambda call, needs, *_: grouped.prepare(call, any(needs), True)
        )

    estimates, choose = {}, grouped.choose_schedule

    def estimated_schedule(layer, backward):
        schedule = any_schedule(layer) if seed % 4 else choose(layer, backward)
        estimates[backward] = grouped.workspace_bytes(layer, schedule, backward)
        return schedule

    def any_schedule(layer):
        sizes = [rng.choice([1, 2, 5, 16, 40]) for _ in "hw"]
        span = rng.choice([*layer.spans(), layer.spans()[-1]])
        return grouped.Schedule(
            *sizes, span, rng.choice([1, 2, 3, 17]), rng.randint(1, layer.threads)
        )

    monkeypatch.setattr(grouped, "choose_schedule", estimated_schedule)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
    tensors = [t if t is None else t.to(dtype) for t in tensors]
    grad = rng.choice(LAYOUTS)(torch.randn_like(ours(*tensors, **options)))
    for actual, expected in both(ours, plain, tensors, grad, **options):
        assert actual.dtype == dtype
        assert_close(actual, expected, TOLERANCES[dtype])
    assert all(0 < dict(launches)[backward] <= estimates[backward] for backward in (False, True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (1, 8), (6, 1)])
def test_narrow_layers_come_here_by_default(launches, compiled, layout, inputs, outputs):
    torch.compiler.reset()
    function = torch.compile(bconv2d, fullgraph=True, backend="aot_eager", disable=not compiled)
    tensors = [layout(torch.randn(6, inputs, 40, 64)), *torch.randn(2, outputs, inputs, 3, 3)]
    assert_matches(function, two_convs, tensors, padding=1, gate="silu")
    assert {backward for backward, _ in launches} == {False, True}


def test_a_graph_that_saves_the_branches_gets_kernels_that_write_them():
    tensors = [torch.randn(16, 1, 64, 64), *torch.randn(2, 20, 1, 5, 5), None, None]
    call = conv.ConvCall(*tensors, (1, 1), (2, 2), (1, 1), 1, False)
    assert not call.is_cheap_to_recompute()
    plan = conv.prepare(call, [True] * 5, forced=False, must_save=True)
    assert plan is None or plan.saves


@pytest.fixture(params=["columns", "images", "groups"])
def any_lanes(request, monkeypatch):
    """Each thing that a vector's lanes may hold."""
    spans = {"columns": 1, "images": 2}
    monkeypatch.setattr(grouped.Layer, "spans", lambda it: [spans.get(request.param, it.lanes)])


def depthwise_pair(size=(2, 20, 19, 23), inputs=1):
    return [torch.randn(size), *torch.randn(2, size[1], inputs, 3, 3), *torch.randn(2, size[1])]


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(cpu_kernels, any_lanes, launches, wanted):
    tensors, options = depthwise_pair(), {"padding": 1, "groups": 20, "gate": "silu"}
    (_, *expected), grad = output_and_gradients(two_convs, tensors, None, torch.float64, **options)
    leaf = tensors[wanted].requires_grad_()
    (actual,) = torch.autograd.grad(bconv2d(*tensors, **options), leaf, grad.float())
    assert_close(actual, expected[wanted])


def test_a_spike_spoils_no_other_region(instruction_set, any_lanes, launches):
    x, *parameters = depthwise_pair()
    x[:, :, :8], x[0, 3, 12, 12] = 0, 1e8
    assert_accurate_by_region(bconv2d, two_convs, [x, *parameters[:2]], padding=1, groups=20)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("inputs", [1, 4])
@pytest.mark.parametrize(("value", "branches"), [(torch.nan, 2), (torch.inf, 2), (torch.inf, 1)])
def test_what_is_not_finite_stays_local(
    instruction_set, any_lanes, launches, layout, inputs, value, branches
):
    x, *parameters = depthwise_pair(inputs=inputs)
    x[1, 17, 5, 22] = value
    tensors = [layout(x), *parameters[:: 3 - branches]]
    functions = (bconv2d, two_convs) if branches == 2 else (conv2d, one_conv)
    for actual, expected in both(*functions, tensors, padding=1, groups=20 // inputs):
        finite = expected.isfinite()
        assert torch.equal(actual.isfinite(), finite)
        assert_close(actual[finite], expected[finite])


def test_long_sums_are_accurate_and_repeat(cpu_kernels, any_lanes, launches):
    tensors = [t.abs() for t in depthwise_pair((2, 4, 300, 300))]
    grad, options = torch.ones(()).expand(2, 4, 300, 300), {"padding": 1, "groups": 4}
    again, _ = output_and_gradients(bconv2d, tensors, grad, **options)
    pairs = both(bconv2d, two_convs, tensors, grad, **options)
    for (actual, expected), repeated in zip(pairs, again, strict=True):
        assert_close(actual, expected)
        assert torch.equal(actual, repeated)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(("width", "inputs"), [(256, 1), (257, 2)])
def test_maps_that_are_prefetched_and_streamed(cpu_kernels, launches, layout, width, inputs):
    x, weight, _, bias, _ = depthwise_pair((2, 64, 96, width), inputs)
    options = {"padding": 1, "groups": 64 // inputs, "residual": True}
    grad = layout(torch.randn_like(x))
    assert_matches(conv2d, one_conv, [layout(x), weight, bias], grad, **options)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("inputs", [1, 4])
def test_sums_that_go_straight_to_the_result(instruction_set, any_lanes, launches, layout, inputs):
    x, weight = torch.randn(2, 32, 11, 32), torch.randn(32, inputs, 7, 7)
    tensors = [layout(x), weight, torch.randn(32)]
    assert_matches(conv2d, one_conv, tensors, padding=3, groups=32 // inputs)


@pytest.mark.parametrize("stride", [1, 2])
def test_views_with_gaps_and_repeats(instruction_set, any_lanes, launches, stride):
    x, u, v, a, b = depthwise_pair((3, 20, 9, 43), inputs=2)
    tensors = [x[:, :, 1:, ::2], u.mT, v[:1].expand_as(v), a, b[:1].expand_as(b)]
    options = {"stride": stride, "padding": 1, "groups": 10}
    grad = torch.randn(20, 1, 1).expand_as(two_convs(*tensors, **options))
    assert_matches(bconv2d, two_convs, tensors, grad, **options)


def test_an_empty_batch_has_gradients_of_zero(cpu_kernels):
    tensors = depthwise_pair((0, 20, 5, 5))
    (y, *gradients), _ = output_and_gradients(bconv2d, tensors, padding=1, groups=20)
    assert y.shape == (0, 20, 5, 5)
    assert not any(gradient.any() for gradient in gradients)


def test_second_derivatives_need_no_saved_branches(cpu_kernels, launches):
    def penalty(function):
        def run(x, *parameters):
            y = function(x, *parameters, padding=1, groups=20, gate="sigmoid")
            return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]

        return run

    for actual, expected in both(penalty(bconv2d), penalty(two_convs), depthwise_pair()):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_arguments_are_saved(cpu_kernels, launches, compiled):
    torch.compiler.reset()
    function = torch.compile(bconv2d, fullgraph=True, backend="aot_eager", disable=not compiled)
    tensors, sizes = depthwise_pair(), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        ours, grad = output_and_gradients(function, tensors, padding=1, groups=20)
    assert sum(sizes) == sum(t.numel() for t in tensors if t is not None)
    assert [backward for backward, _ in launches] == [False, True]
    plain, _ = output_and_gradients(two_convs, tensors, grad, torch.float64, padding=1, groups=20)
    for actual, expected in zip(ours, plain, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_operator_keeps_the_branches_if_asked(monkeypatch, backend):
    monkeypatch.setenv("BCONV_BACKEND", backend)

    def operator(*tensors, gate, **_):
        geometry = [1, 1], [1, 1], [1, 1], 20
        y, saved = torch.ops.bconv.gated_conv2d.gate(*tensors, *geometry, False, gate, True)
        assert_close(F.gelu(saved[:, :20]) * saved[:, 20:], y)
        return y

    options = {"padding": 1, "groups": 20, "gate": "gelu"}
    for actual, expected in both(operator, two_convs, depthwise_pair(), **options):
        assert_close(actual, expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("threads", [1, 6, 32])
@pytest.mark.parametrize(
    ("side", "taps", "stride"), [(100_000, 7, 1), (5000, 31, 1), (5000, 16, 16)]
)
def test_any_map_fits_the_workspace(channels_last, threads, side, taps, stride):
    axis = AxisShape(side, taps, taps // 2, 1, stride)
    layer = grouped.Layer(ConvShape(1, 1, 2, 2, axis, axis), 192, channels_last, 4, 16, threads)
    for backward in (False, True):
        schedule = grouped.choose_schedule(layer, backward)
        assert grouped.workspace_bytes(layer, schedule, backward) <= WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows", (0, 1, 1, 1)),
        ("rows", (4, 2, 1, 1)),
        ("columns", (4, 1, 1, 0)),
        ("columns", (1 << 40, 1, 1, 1)),
        ("schedule", (3, 0, 4, 1, 1)),
        ("schedule", (4, 9, 4, 1, 1)),
        ("schedule", (4, 0, 0, 1, 1)),
        ("schedule", (4, 0, 3, 1, 1)),
        ("schedule", (4, 0, 8, 1, 1)),
        ("schedule", (4, 0, 4, 1, 2)),
        ("schedule", (4, 0, 4, 0, 1)),
        ("u", torch.ones(4, 2, 3, 3)),
        ("v", torch.ones(4, 1, 3, 2)),
        ("bias_u", torch.ones(3)),
        ("addend", torch.ones(1, 4, 5, 4)),
        ("y", torch.ones(2, 4, 5, 5)),
    ],
)
def test_the_binding_refuses_what_does_not_fit(name, value):
    x, y, weight = torch.randn(1, 4, 5, 5), torch.empty(1, 4, 5, 5), torch.randn(4, 1, 3, 3)
    arguments = dict.fromkeys(["v", "bias_u", "bias_v", "addend"]) | {"x": x, "u": weight, "y": y}
    arguments |= {"rows": (4, 1, 1, 1), "columns": (4, 1, 1, 1), "schedule": (4, 0, 4, 1, 1)}
    _cpu.grouped_forward("baseline", 1, **arguments)
    assert_close(y, F.conv2d(x.double(), weight.double(), padding=1, groups=4))
    with pytest.raises(ValueError, match="bad"):
        _cpu.grouped_forward("baseline", 1, **arguments | {name: value})
