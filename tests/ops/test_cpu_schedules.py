"""However the C++ convolution cuts up its work, the result is the same."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.grad import conv2d_weight

from bconv import _cpu, bconv2d
from bconv.ops import cache, recompute, relu_conv2d
from bconv.ops.cpu import conv, cost, direct, native, schedule, shapes, spectral
from tests.oracle import (
    TOLERANCE,
    assert_accurate_by_region,
    assert_close,
    assert_matches,
    both,
    channels_last,
    conv_relu,
    output_and_gradients,
    two_convs,
)

SAME = {"padding": 2, "residual": True}


def inputs(batch, channels, height, width):
    weights = torch.randn(2, channels, channels, 5, 5)
    return [torch.randn(batch, channels, height, width), *weights, *torch.randn(2, channels)]


def force_plan(monkeypatch, sizes, direct=False, chunk=(0, 0), **fields):
    def cut(shape, size):
        if not direct:
            return shapes.cut_axis(shape, size)
        step = (size - shape.extent()) // shape.stride + 1
        return shapes.Axis(size, step, *shape[2:]), shapes.ceil_div(shape.outputs(), step)

    def forced(task):
        (rows, down), (columns, across) = map(cut, (task.shape.rows, task.shape.columns), sizes)
        return shapes.Schedule(direct, rows, columns, (down, across), chunk=chunk, **fields)

    monkeypatch.setattr(conv, "choose_schedule", forced)


@pytest.mark.parametrize("sizes", [*((n, n) for n in _cpu.TRANSFORM_SIZES), (9, 12), (12, 9)])
def test_every_transform_size(instruction_set, monkeypatch, sizes):
    force_plan(monkeypatch, sizes, block=3, teams=1)
    weights = torch.randn(2, 3, 2, 3, 3)
    assert_matches(bconv2d, two_convs, [torch.randn(1, 2, 53, 50), *weights], padding=1)


@pytest.mark.parametrize(("threads", "teams"), [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (5, 2)])
@pytest.mark.parametrize("block", [1, 6, 16])
@pytest.mark.parametrize("direct", [False, True])
def test_teams_and_blocks(cpu_kernels, monkeypatch, set_threads, threads, teams, block, direct):
    set_threads(threads)
    # Tiles of 6 yield two outputs each, so each input lies in three of them.
    force_plan(monkeypatch, (6, 10), direct, block=block, teams=teams)
    assert_matches(bconv2d, two_convs, inputs(3, 35, 9, 14), **SAME)


@pytest.mark.parametrize(("threads", "teams", "block"), [(2, 2, 1), (3, 3, 5), (4, 2, 3)])
@pytest.mark.parametrize("direct", [False, True])
def test_bands(cpu_kernels, monkeypatch, set_threads, threads, teams, block, direct):
    set_threads(threads)
    force_plan(monkeypatch, (6, 10), direct, block=block, teams=teams, banded=True)
    assert_matches(bconv2d, two_convs, inputs(1, 19, 27, 14), **SAME)


@pytest.mark.parametrize(
    ("threads", "block", "chunk"), [(1, 2, (1, 1)), (2, 1, (2, 3)), (3, 2, (40, 2))]
)
@pytest.mark.parametrize("transforms", [(12, 16), (8, 10)])
def test_chunks(instruction_set, monkeypatch, set_threads, transforms, chunk, threads, block):
    set_threads(threads)
    force_plan(monkeypatch, transforms, chunk=chunk, block=block, teams=1)
    assert_matches(bconv2d, two_convs, inputs(2, 37, 9, 14), **SAME)


@pytest.mark.parametrize("chunk", [(0, 0), (1, 2)])
@pytest.mark.parametrize("transforms", [(12, 16), (8, 10)])
def test_an_outlier_in_one_group_of_channels(instruction_set, monkeypatch, transforms, chunk):
    force_plan(monkeypatch, transforms, chunk=chunk, block=2, teams=1)
    grad = torch.randn(2, 70, 9, 14)
    grad[1, 40, 0, 0] = 1e8
    pairs = both(bconv2d, two_convs, inputs(2, 70, 9, 14), grad, **SAME)
    for actual, expected in pairs:
        assert_close(actual, expected)
    for actual, expected in pairs[1:4]:
        assert_close(actual[0], expected[0])
    assert_close(pairs[1][0][1, :, 4:], pairs[1][1][1, :, 4:])


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("width", [5, 7, 16])
def test_blank_and_dim_columns_at_a_stride(instruction_set, monkeypatch, width, stride):
    force_plan(monkeypatch, (12, stride * width), block=1, teams=1)
    x, u, v, *_ = inputs(1, 5, 8, 44)
    x[..., 12:24] *= 1e-5
    x[..., 30:] = 0
    assert_accurate_by_region(bconv2d, two_convs, [x, u, v], padding=2, stride=(1, stride))


@pytest.mark.parametrize("chunk", [(0, 0), (1, 2)])
@pytest.mark.parametrize(("stride", "dilation"), [((2, 2), 1), ((3, 1), 2), ((4, 5), 1)])
def test_phases(instruction_set, monkeypatch, set_threads, stride, dilation, chunk):
    set_threads(2)
    force_plan(monkeypatch, (5 * stride[0], 9 * stride[1]), chunk=chunk, block=3, teams=1)
    tensors = inputs(2, 35, 19, 23)
    tensors[0][0, 20, 7, 8] = 1e6
    tensors[0][1, :, 9:] = 0
    options = {"stride": stride, "dilation": dilation, "padding": (2, 3)}
    assert_accurate_by_region(bconv2d, two_convs, tensors, **options)


@pytest.mark.parametrize("wanted", range(5))
@pytest.mark.parametrize("way", [{}, {"chunk": (1, 1)}, {"direct": True}])
def test_one_gradient_alone(cpu_kernels, monkeypatch, way, wanted):
    force_plan(monkeypatch, (8, 10), block=3, teams=1, **way)
    tensors = inputs(2, 19, 9, 14)
    doubles = [tensor.double() for tensor in tensors]
    for function, arguments in ((bconv2d, tensors), (two_convs, doubles)):
        arguments[wanted].requires_grad_()
        function(*arguments, **SAME).square().sum().backward()
    assert_close(tensors[wanted].grad, doubles[wanted].grad)


@pytest.mark.parametrize("outputs", [1, 2, 3, 4, 5, 8, 9, 16, 24, 25, 36, 40])
def test_branches_share_a_half_empty_plane(instruction_set, monkeypatch, set_threads, outputs):
    set_threads(3)
    force_plan(monkeypatch, (8, 10), direct=True, block=2, teams=1)
    weights, biases = torch.randn(2, outputs, 5, 3, 3), torch.randn(2, outputs)
    tensors = [torch.randn(2, 5, 9, 11), *weights, *biases]
    assert_accurate_by_region(bconv2d, two_convs, tensors, padding=1, gate="silu")


@pytest.mark.parametrize("channels", [1, 3, 16, 21])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("step", [0, 2])
def test_direct_kernels_read_views(instruction_set, monkeypatch, channels, layout, axis, step):
    """Every other element along an axis, with NaNs between them, or one element throughout."""
    force_plan(monkeypatch, (8, 24), direct=True, block=2, teams=1)
    shape = [2, channels, 7, 19]
    x = layout(torch.randn([n * (2 if i == axis else 1) for i, n in enumerate(shape)]))
    x.movedim(axis, 0)[1::2] = torch.nan
    x = x.as_strided(shape, [s * (step if i == axis else 1) for i, s in enumerate(x.stride())])
    tensors = [x.requires_grad_(), *torch.randn(2, 6, channels, 3, 3).requires_grad_()]
    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    results = []
    for function, arguments in ((bconv2d, tensors), (two_convs, doubles)):
        y = function(*arguments, padding=1)
        results.append([y, *torch.autograd.grad(y.square().sum(), arguments)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("way", ["torch", "direct", "spectral"])
def test_a_gradient_that_nobody_needs_is_not_priced(way):
    x, u, v, *_ = inputs(8, 32, 20, 20)
    call = conv.ConvCall(x, u, v, None, None, (1, 1), (2, 2), (1, 1), 1, False)
    full, *parts = (
        conv.tasks_of(call, needs)[1]
        for needs in ([True, True, True], [False, True, True], [True, False, False])
    )
    chosen = {"direct": direct, "spectral": spectral}.get(way)
    chosen = chosen and next(chosen.schedules(full))
    assert all(cost.cost(part, chosen) < 0.9 * cost.cost(full, chosen) for part in parts)


@given(st.data())
def test_any_geometry_under_any_candidate_plan(instruction_set, set_threads, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    def some_plan(task):
        plans = list(schedule.candidate_schedules(task))
        direct = data.draw(st.sampled_from(sorted({p.direct for p in plans})))
        return data.draw(st.sampled_from([p for p in plans if p.direct == direct]))

    torch.manual_seed(draw(0, 99))
    set_threads(draw(1, 3))
    groups, taps = draw(1, 2), (draw(1, 5), draw(1, 7))
    inputs, outputs = draw(8 if groups > 1 else 1, 40), draw(1, 70 // groups)
    x = torch.randn(draw(1, 3), groups * inputs, draw(9, 20), draw(7, 60))
    if data.draw(st.booleans()):
        x[0, -1, 3, 3] = 1e4  # the rest of its tile is computed again
    layouts = st.sampled_from([torch.contiguous_format, torch.channels_last])
    weights = [
        torch.randn(groups * outputs, inputs, *taps).contiguous(memory_format=data.draw(layouts))
        for _ in range(2)
    ]
    options = {
        "stride": (draw(1, 3), draw(1, 3)),
        "padding": (draw(0, 6), draw(0, 3)),
        "dilation": (draw(1, 2), 1),
        "groups": groups,
    }
    biases = torch.randn(2, groups * outputs)
    u, v = (torch.conv2d(x, *branch, **options) for branch in zip(weights, biases, strict=True))
    grad = torch.randn_like(u)
    cache.clear()
    with mock.patch.object(conv, "choose_schedule", some_plan):
        pairs = both(bconv2d, two_convs, [x, *weights, *biases], grad, **options)
    squares = [(grad * other).square() for other in (v, u)]
    terms = [conv2d_weight(x.square(), weights[0].shape, each, **options) for each in squares]
    for (actual, expected), summed in zip(pairs, [None, None, *terms, *squares], strict=True):
        if summed is None or expected.numel() >= 5 * groups:
            assert_close(actual, expected)
        else:  # so few gradients can all cancel, so their error is held against the terms summed
            scale = max(expected.norm(), summed.sum().sqrt())
            assert (actual - expected).norm() <= TOLERANCE * scale


def spoil(images, draw):
    """Adds spikes, dim and blank patches, sparse channels and unequal scales."""

    def patch():
        starts = [draw(0, side - 1) for side in images.shape[2:]]
        return ..., *(slice(start, start + draw(1, 20)) for start in starts)

    for _ in range(draw(0, 3)):
        channels = images[:, draw(0, images.shape[1] - 1) :][:, : draw(1, 2) ** 6]
        kind = draw(0, 5)
        if kind == 0:
            channels[patch()][..., 0, 0] = 10.0 ** draw(1, 8)
        elif kind == 1:
            images[patch()] *= 10 ** (draw(-16, 8) / 2)
        elif kind == 2:
            channels[patch()] = 0
        elif kind == 3:
            channels *= torch.rand_like(channels) < 10.0 ** draw(-3, -1)
        elif kind == 4:
            images *= 10 ** (torch.randn(images.shape[1], 1, 1) * draw(1, 2) / 2)
        else:
            images.abs_()
    return images


@given(st.integers(0, 10**6))
def test_any_values_are_accurate_in_every_region(instruction_set, set_threads, seed):
    random = Random(seed)
    draw = random.randint

    def spectral_plan(task):
        return random.choice([p for p in schedule.candidate_schedules(task) if not p.direct])

    torch.manual_seed(seed)
    set_threads(draw(1, 3))
    inputs, outputs, taps = draw(1, 36), draw(1, 36), (draw(2, 7), draw(2, 7))
    x = spoil(torch.randn(draw(1, 3), inputs, draw(13, 34), draw(13, 60)), draw)
    weights = [spoil(torch.randn(outputs, inputs, *taps), draw) for _ in range(draw(1, 2))]
    biases = [torch.randn(outputs) * 10.0 ** draw(-6, 0) for _ in weights] if draw(0, 1) else []
    options = {
        "stride": tuple(min(each, random.choice([1, 1, 2, 3])) for each in taps),
        "padding": (draw(0, 7), draw(0, 3)),
    }
    options["dilation"] = (1 if options["stride"][0] == 2 else random.choice([1, 1, 2]), 1)
    functions = (bconv2d, two_convs) if len(weights) == 2 else (relu_conv2d, conv_relu)
    grad = spoil(torch.randn_like(torch.conv2d(x, weights[0], **options)), draw)
    cache.clear()
    with mock.patch.object(conv, "choose_schedule", spectral_plan):
        assert_accurate_by_region(*functions, [x, *weights, *biases], grad, **options)


@pytest.mark.parametrize("backend", ["reference", "cpu", None])
@pytest.mark.parametrize("channels", [3, 13])
def test_strided_pointwise_layers_avoid_torchs_crash(monkeypatch, backend, channels):
    """With the channels last, oneDNN overruns a buffer in these weights' gradients."""
    if backend:
        monkeypatch.setenv("BCONV_BACKEND", backend)
    x, weights = torch.randn(12, channels, 86, 86), torch.randn(2, 7, channels, 1, 1)
    for _ in range(3):
        assert_matches(bconv2d, two_convs, [channels_last(x), *weights], stride=2)


def test_dilated_strided_bfloat16_reaches_torch_channels_first(monkeypatch):
    """With channels-last weights, oneDNN crashes on some such layers."""
    monkeypatch.setenv("BCONV_BACKEND", "reference")
    x, u = (channels_last(torch.randn(n, 6, k, k).bfloat16()) for n, k in ((2, 9), (4, 3)))
    with mock.patch.object(torch, "conv2d", wraps=torch.conv2d) as convolve:
        y = bconv2d(x, u, u, stride=2, dilation=2)
    assert [call.args[1].is_contiguous() for call in convolve.call_args_list] == [True, True]
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)], ids=str)
def test_large_layers_recompute_their_branches(cpu_kernels, monkeypatch, order):
    monkeypatch.setattr(recompute, "SAVE_LIMIT_BYTES", 1000)
    monkeypatch.setattr(recompute, "PART_BYTES", 6000)
    tensors = [*inputs(5, 3, 9, 11)]
    tensors[0] = torch.empty_permuted(tensors[0].shape, order).copy_(tensors[0])
    y = bconv2d(tensors[0].requires_grad_(), *tensors[1:])
    assert y.grad_fn.saved_tensors[-1] is None
    assert_matches(bconv2d, two_convs, tensors, **SAME)


def test_recomputed_parts_add_up_in_float32(cpu_kernels, monkeypatch):
    monkeypatch.setattr(recompute, "SAVE_LIMIT_BYTES", 1)
    monkeypatch.setattr(recompute, "PART_BYTES", 4)
    x = torch.ones(512, 1, 1, 1, dtype=torch.bfloat16)
    u, v = (torch.ones_like(x[:1], requires_grad=True) for _ in range(2))
    bconv2d(x, u, v).sum().backward()
    assert u.grad.item() == 512  # bfloat16 stops counting at 256


def test_repeats_bit_for_bit_also_from_several_threads(cpu_kernels):
    tensors, grad = inputs(40, 8, 12, 60), torch.randn(40, 8, 12, 60)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(
            lambda _: output_and_gradients(bconv2d, tensors, grad, **SAME)[0], range(10)
        )
    for other in others:
        assert all(map(torch.equal, first, other))


def test_every_thread_flushes_denormals_if_the_caller_does(cpu_kernels, set_threads):
    set_threads(2)
    x, weight = torch.randn(8, 16, 32, 32) * 1e-39, torch.randn(16, 16, 3, 3)
    assert relu_conv2d(x, weight).any()
    torch.set_flush_denormal(True)
    try:
        y = relu_conv2d(x, weight)
    finally:
        torch.set_flush_denormal(False)
    assert not y.any()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker(cpu_kernels, set_threads):
    tensors = inputs(4, 8, 12, 12)
    set_threads(1)  # as in a worker
    expected = bconv2d(*tensors)
    set_threads(2)
    bconv2d(*tensors)
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: bconv2d(*tensors),
        num_workers=1,
        timeout=60,
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    assert torch.equal(next(iter(loader)), expected)


def test_extension_refuses_arrays_that_do_not_fit():
    a, b = torch.ones(3, 4), torch.ones(4, 5)
    with pytest.raises(ValueError, match="bad out"):
        native.bind(_cpu.matmul)(a, b, None, torch.empty(3, 4))
    with pytest.raises(TypeError):
        native.bind(_cpu.matmul)(a, b, None, torch.empty(3, 5, dtype=torch.float64))


def test_kept_spectra_follow_the_weights(instruction_set, monkeypatch):
    force_plan(monkeypatch, (12, 12), block=1, teams=1, reuses_filters=True)
    x, u, v, *_ = inputs(1, 8, 12, 12)
    for change in (lambda: None, lambda: None, v.data[-1, -1, -1, -1].neg_, u.data.zero_):
        change()
        assert_close(bconv2d(x, u, v), two_convs(x.double(), u.double(), v.double()))
    # The same bytes, read another way.
    for dilation, weight in ((1, v), (1, v.mT), (2, v)):
        expected = two_convs(x.double(), weight.double(), weight.double(), dilation=dilation)
        assert_close(bconv2d(x, weight, weight, dilation=dilation), expected)


@given(
    st.integers(1, 4096), st.integers(1, 2048), st.integers(1, 2048), st.integers(1, 512), st.data()
)
def test_plans_fit_the_memory_budget(batch, inputs, outputs, side, data):
    taps, threads = data.draw(st.integers(1, 15)), data.draw(st.sampled_from([1, 2, 7, 64]))
    axis = shapes.AxisShape(side, taps, taps // 2, 1)
    shape = shapes.ConvShape(batch, inputs, outputs, 2, axis, axis)
    task = shapes.Task(shape, data.draw(st.booleans()), 16, threads)
    chosen = schedule.choose_schedule(task)
    assert (direct if chosen.direct else spectral).workspace_bytes(task, chosen) <= 224 << 20


@pytest.mark.parametrize(("batch", "on_kernels"), [(4, False), (8, True)])
def test_a_near_tie_goes_to_the_kernels_if_torch_would_fault_pages_in(
    monkeypatch, batch, on_kernels
):
    monkeypatch.setattr(conv, "expected_gain", lambda *_: 1)
    x = torch.empty(batch, 32, 128, 128, memory_format=torch.channels_last)
    call = conv.ConvCall(
        x, torch.empty(64, 32, 1, 1), *[None] * 3, (1, 1), (0, 0), (1, 1), 1, False
    )
    assert (conv.prepare(call, [True] * 5, forced=False) is not None) == on_kernels
