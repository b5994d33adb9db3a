"""The Triton backend through the public API: on a GPU if there is one, else interpreted."""

import pytest
import torch
from bconv_kernels.launch import record
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bconv import BConv2D, FCBilinear, b_sym, bconv2d, decompose
from bconv.nn import MaxPool, Stem
from bconv.ops import cache, frozen_weights, relu_conv2d
from bconv.ops.gpu import frozen, trials
from bconv.ops.pool import Window
from tests.kernels.support import TOLERANCE
from tests.oracle import (
    assert_close,
    assert_matches,
    both,
    channels_last,
    conv_relu,
    output_and_gradients,
    two_convs,
)

HAS_GPU = torch.cuda.is_available()
SAME = {"padding": "same", "residual": True}

pytestmark = [
    pytest.mark.usefixtures("triton"),
    # A dropped candidate would otherwise go unnoticed, since another gives right values.
    pytest.mark.filterwarnings("error:bconv does without"),
]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


def block():
    """Bimpala's, or as much of one as the interpreter does quickly."""
    shape, kernel = ((67, 32, 32, 32), (7, 7)) if HAS_GPU else ((2, 2, 2, 3), (1, 5))
    weights = torch.randn(2, shape[1], shape[1], *kernel) / (shape[1] * kernel[0] * 5) ** 0.5
    return [channels_last(torch.randn(shape)), *weights]


@pytest.fixture
def selecting(monkeypatch, tmp_path):
    """Chooses as on a GPU by default, but for made-up times by which the spectral path wins."""
    timed = []

    def times(self, name):
        timed.append((self.work.name, name))
        self.step(name)()
        return trials.Times(*[{"spectral-128": 1.0, "torch": 3.0}.get(name, 2.0)] * 3)

    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "fastest")
    monkeypatch.setenv("BCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials.Trials, "times", times)
    return timed


def kernels_run_by(function):
    with record() as launches:
        function()
    return {launch.name for launch in launches}


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("direct", "convolve"), ("spectral", "forward_transform"), ("stacked", "torch")],
)
def test_a_named_candidate_serves_both_passes(monkeypatch, name, kernel):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", name)
    assert kernel in kernels_run_by(lambda: assert_matches(bconv2d, two_convs, block(), **SAME))


def test_the_first_call_while_trials_run(selecting):
    x, u, v = inputs = block()
    expected, upstream = output_and_gradients(two_convs, inputs, dtype=torch.float64, **SAME)
    generator = torch.cuda if HAS_GPU else torch
    state, copies = generator.get_rng_state(), [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.requires_grad_().grad = torch.ones_like(tensor)
    y = bconv2d(x, u, v, **SAME)
    y.backward(upstream.float())
    for actual, wanted in zip([y, *(t.grad - 1 for t in inputs)], expected, strict=True):
        assert_close(actual, wanted)
    assert torch.equal(generator.get_rng_state(), state)
    assert all(map(torch.equal, inputs, copies))
    assert {("conv", n) for n in ("direct-64", "spectral-128", "stacked", "torch")} <= {*selecting}
    selecting.clear()
    assert "forward_transform" in kernels_run_by(lambda: bconv2d(x, u, v, **SAME))
    assert not selecting


def test_a_kernel_that_is_wrong_never_serves(selecting, monkeypatch):
    monkeypatch.setattr("bconv_kernels.spectral.inverse_transform", lambda *arguments: None)
    with pytest.warns(UserWarning, match="does without its spectral.* kernel for conv"):
        assert_matches(bconv2d, two_convs, block(), **SAME)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_other_kernel_passes_its_trial(selecting, dtype):
    window = Window(3, 2, 1)
    model = torch.nn.Sequential(Stem(3, 2, 3, window), MaxPool(window), FCBilinear(2, 3, True))
    model.to(dtype)(torch.randint(256, (1, 3, 6, 3), dtype=torch.uint8)).sum().backward()
    b_sym(model[2])
    decompose(FCBilinear(2, 3).to(dtype), torch.ones(1, 3))
    checked = {work for work, name in selecting if name in ("triton", "direct-64")}
    assert checked == {"stem", "pool", "linear", "dense forms", "eigenpairs"}
    assert (("stem", "unfused") in selecting) == (dtype != torch.float32)


def test_torch_takes_over_from_the_first_call_where_it_is_faster(selecting, monkeypatch):
    def times(self, name):
        self.step(name)()
        return trials.Times(*[1.0 + (name != "torch")] * 3)

    monkeypatch.setattr(trials.Trials, "times", times)
    inputs = block()

    # A checkpoint fails if its second run saves other tensors than its first.
    def checkpointed(*tensors, **options):
        return checkpoint(bconv2d, *tensors, **options, use_reentrant=False)

    assert_matches(checkpointed, two_convs, inputs, padding="same")
    assert not kernels_run_by(lambda: assert_matches(bconv2d, two_convs, inputs, padding="same"))


def test_real_times_choose_among_every_pass(monkeypatch):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "fastest")
    monkeypatch.setattr(trials, "SECONDS_PER_CANDIDATE", 0)
    x, u, v = torch.randn(3, 2, 2, 1, 1)
    assert_matches(bconv2d, two_convs, [x, u, v])
    assert_close(bconv2d(x, u, v), two_convs(x.double(), u.double(), v.double()))


@pytest.mark.parametrize("name", ["direct", "spectral"])
def test_frozen_weights_are_packed_once_until_they_are_refreshed(monkeypatch, name):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", name)
    x, u, v = block()
    other = u.flip(0)

    def launches(weight):
        with record() as found:
            y = bconv2d(x, weight, v, **SAME)
        assert_close(y, two_convs(x.double(), weight.double(), v.double(), **SAME))
        return sum(len(launch.jobs) for launch in found)

    usual = launches(u)
    with frozen_weights() as weights:
        assert launches(u) == launches(other) == usual > launches(u)
        u.neg_()
        weights.refresh()
        assert launches(u) < usual
    u.neg_()
    assert launches(u) == usual


def test_frozen_weights_that_are_made_for_each_call_are_not_held():
    x, u, v = block()
    with frozen_weights() as weights:
        for scale in (1, 2, 3):
            expected = two_convs(x.double(), scale * u.double(), v.double(), **SAME)
            assert_close(bconv2d(x, scale * u, v, **SAME), expected)
        assert not weights._replays


def test_weights_are_not_frozen_by_a_call_that_is_only_captured(monkeypatch):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "direct")
    x, u, v = block()
    with frozen_weights():
        with monkeypatch.context() as patch:
            # As in a capture, no launch runs.
            patch.setattr(frozen, "is_capturing", lambda device: True)
            patch.setattr("bconv_kernels.replay._Launches.__call__", lambda *_: None)
            bconv2d(x, u, v, **SAME)
        expected = two_convs(x.double(), u.double(), v.double(), **SAME)
        assert_close(bconv2d(x, u, v, **SAME), expected)


def test_an_exported_programs_gradient_under_a_dispatch_mode(monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            return operator(*arguments, **keywords or {})

    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "stacked")
    layer, x = BConv2D(2, 2, 3), channels_last(torch.randn(2, 2, 4, 4)).requires_grad_()
    y = torch.export.export(layer, (x,)).module()(x).sum()
    with Watch():
        (actual,) = torch.autograd.grad(y, x)
    weights = layer.weight_u.double(), layer.weight_v.double()
    assert_close(actual, torch.autograd.grad(two_convs(x.double(), *weights).sum(), x)[0].double())


def test_saved_tensors_may_come_back_in_another_layout():
    def relaid(*tensors, **options):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().mT.contiguous(), lambda t: t.mT
        ):
            return bconv2d(*tensors, **options)

    assert_matches(relaid, two_convs, block(), **SAME)


def test_deterministic_mode_repeats_its_bits(selecting, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    inputs = block()
    first, upstream = output_and_gradients(bconv2d, inputs, **SAME)
    for _ in range(9):
        cache.clear()
        assert all(
            map(torch.equal, first, output_and_gradients(bconv2d, inputs, upstream, **SAME)[0])
        )
    assert not selecting


def test_autocast_with_backward_outside_it(selecting):
    (x, u, v), device = block(), "cuda" if HAS_GPU else "cpu"
    rounded = [tensor.bfloat16() for tensor in (x, u, v)]
    with torch.autocast(device, torch.bfloat16):
        y = bconv2d(x, u.requires_grad_(), v, padding="same")
    y.sum().backward()
    assert (y.dtype, u.grad.dtype) == (torch.bfloat16, torch.float32)
    expected, _ = output_and_gradients(
        two_convs, rounded, torch.ones_like(y), torch.float64, padding="same"
    )
    assert_close(y, expected[0], TOLERANCE[torch.bfloat16])
    assert_close(u.grad, expected[2], TOLERANCE[torch.bfloat16])


def test_float64_is_left_to_torch():
    inputs = [tensor.double() for tensor in block()]
    assert not kernels_run_by(lambda: assert_matches(bconv2d, two_convs, inputs, **SAME))


def test_a_blank_background_does_not_open_a_relu(monkeypatch):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "spectral")
    x = torch.randn(1, 2, 2, 12)
    x[..., 4:] = 0
    assert_matches(relu_conv2d, conv_relu, [x, torch.randn(3, 2, 1, 5)])


def second_derivative(f, u):
    (first,) = torch.autograd.grad(f(u.requires_grad_()).square().sum(), u, create_graph=True)
    return torch.autograd.grad(first.square().sum(), u)[0]


TRANSFORMS = {
    "grad": lambda f, u: grad(lambda w: f(w).square().sum())(u),
    "jacrev": lambda f, u: torch.func.jacrev(f)(u),
    "jvp": lambda f, u: jvp(f, (u,), (u.cos(),))[1],
    "hessian": lambda f, u: torch.func.hessian(lambda w: f(w).square().sum())(u),
    "vmap": lambda f, u: vmap(f)(torch.stack([u, u.cos()])),
    "make_fx": lambda f, u: make_fx(f)(u.sin())(u),
    "second derivative": second_derivative,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_with_trials_inside_them(selecting, transform):
    x, u, v = torch.randn(3, 2, 2, 2, 2)

    def of_input(function):
        return lambda each: function(each, u.to(each), v.to(each))

    actual = TRANSFORMS[transform](of_input(bconv2d), x.clone())
    assert_close(actual, TRANSFORMS[transform](of_input(two_convs), x.double()))
    assert selecting


def test_a_compiled_graph_holds_no_choice_and_keeps_the_strides(selecting):
    torch.compiler.reset()
    layer, x = BConv2D(2, 2, 3, **SAME), channels_last(torch.randn(2, 2, 3, 3))
    program = torch.export.export(layer, (x,))
    assert "bconv.gated_conv2d" in program.graph_module.code
    assert not selecting
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    y, expected = compiled(x), layer(x)
    assert torch.equal(y, expected)
    assert y.stride() == expected.stride()
    assert_close(*(torch.autograd.grad(out.sum(), layer.weight_u)[0] for out in (y, expected)))


@pytest.mark.large
def test_batch_of_65536():
    assert_matches(bconv2d, two_convs, [torch.randn(65_536, 2, 1, 1), *torch.randn(2, 2, 2, 1, 1)])


@needs_gpu
@pytest.mark.parametrize("name", ["direct", "spectral", "stacked"])
def test_over_2_to_the_31_elements(monkeypatch, name):
    if torch.cuda.get_device_properties().total_memory < 70e9:
        pytest.skip("needs a GPU with 70 GB")
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", name)
    x = torch.randn(65_600, 32, 32, 32, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    u, v = (weight.bfloat16() for weight in block()[1:])
    assert_close(bconv2d(x, u, v, **SAME)[-64:], bconv2d(x[-64:], u, v, **SAME).double(), 2**-7)


@needs_gpu
@pytest.mark.parametrize("name", ["direct", "spectral-128", "spectral-sliding", "stacked"])
def test_tf32(monkeypatch, name):
    monkeypatch.setenv("BCONV_GPU_CANDIDATE", name)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for actual, expected in both(bconv2d, two_convs, block(), **SAME):
        assert_close(actual, expected, TOLERANCE[torch.float16])


@needs_gpu
@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_captured_graph_follows_its_input(selecting, warmed_up):
    (x, u, v), graph, stream = block(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        (bconv2d if warmed_up else two_convs)(x, u, v, **SAME)
    with torch.cuda.graph(graph, stream=stream):
        y = bconv2d(x, u, v, **SAME)
    x.normal_()
    graph.replay()
    assert_close(y, two_convs(x.double(), u.double(), v.double(), **SAME))
    assert bool(selecting) == warmed_up


@needs_gpu
def test_later_calls_never_wait_for_the_device(selecting):
    inputs = block()
    first, upstream = output_and_gradients(bconv2d, inputs, **SAME)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again, _ = output_and_gradients(bconv2d, inputs, upstream, **SAME)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, again))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(selecting):
    assert_matches(bconv2d, two_convs, [tensor.to("cuda:1") for tensor in block()], **SAME)
