"""Whatever works with two nn.Conv2d works with the layer, in the kernels and outside them."""

import copy

import pytest
import torch
from torch import distributed, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bconv import BConv2D, FCBilinear
from bconv.benchmark.plain import NAIVE
from tests.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(params=["cpu", ""], ids=["kernels", "default"], autouse=True)
def _both_paths(request, monkeypatch):
    monkeypatch.setenv("BCONV_BACKEND", request.param)


def network():
    return nn.Sequential(
        BConv2D(3, 8, 3, stride=2, padding=1, bias=True),
        BConv2D(8, 8, 5, padding="same", residual=True),
        nn.Flatten(),
        FCBilinear(8 * 8 * 8, 5),
    )


def weights_first(model):
    """The same order for a model and for its plain form."""
    return sorted(model.parameters(), key=lambda parameter: parameter.dim() == 1)


def results(model, run, x):
    y = run(x)
    gradients = torch.autograd.grad(y.square().sum(), weights_first(model))
    return y, torch.cat([gradient.flatten() for gradient in gradients])


def assert_like_plain(model, run, batch=4):
    x, plain = torch.randn(batch, 3, 16, 16), NAIVE.model(model).double()
    for pair in zip(results(model, run, x), results(plain, plain, x.double()), strict=True):
        assert_close(*pair)


def on_cpu(model):
    def run(x):
        with torch.autograd.graph.save_on_cpu():
            return model(x)

    return run


WRAPPERS = {
    "eager": lambda model: model,
    "symbolic-trace": fx.symbolic_trace,
    "jit-trace": lambda model: torch.jit.trace(model, torch.randn(2, 3, 16, 16)),
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "saved-tensor-hooks": on_cpu,
    "functional-call": lambda m: (
        lambda x: torch.func.functional_call(m, dict(m.named_parameters()), x)
    ),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped(wrapper):
    model = network()
    assert_like_plain(model, WRAPPERS[wrapper](model))


def test_one_compiled_graph_serves_every_batch_size():
    torch.compiler.reset()
    model = network()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_like_plain(model, compiled, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_plain(model, compiled, 37)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_saves_and_loads(tmp_path, strict):
    model, x = network(), torch.randn(5, 3, 16, 16)
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (x[:2],), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def test_batched_gradients():
    model, x = network()[:1], torch.randn(2, 3, 16, 16, requires_grad=True)
    y, grads = model(x), torch.randn(3, 2, 8, 8, 8)
    (batched,) = torch.autograd.grad(y, x, grads, is_grads_batched=True, retain_graph=True)
    assert_close(batched[2], torch.autograd.grad(y, x, grads[2])[0])


def test_second_derivatives_in_float64():
    layer = BConv2D(1, 1, 3, padding=1, residual=True).double()
    x = torch.randn(1, 1, 12, 11, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True, fast_mode=True)


def test_autocast_with_backward_outside_it():
    model, x = network(), torch.randn(4, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        y, residual = model(x), model[1](torch.randn(4, 8, 8, 8))
    y.sum().backward()
    assert (y.dtype, residual.dtype) == (torch.bfloat16, torch.float32)
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())
    # Three gated layers each round two inputs and their product to eight bits.
    assert_close(y, model(x), tolerance=9 * 2**-8)


def test_hooks_parametrisations_and_pruning():
    layer, x, seen = network()[1], torch.randn(4, 8, 8, 8, requires_grad=True), []
    twin = copy.deepcopy(layer)
    layer.register_forward_hook(lambda module, inputs, output: output * 2)
    layer.register_full_backward_hook(lambda module, grad_inputs, _: seen.extend(grad_inputs))
    parametrizations.weight_norm(layer, "weight_u")
    prune.l1_unstructured(layer, "weight_v", 0.5)
    twin.weight_v.data *= layer.weight_v_mask
    layer(x).sum().backward()
    assert_close(seen[0], torch.autograd.grad(2 * twin(x).sum(), x)[0])
    assert layer.parametrizations.weight_u.original0.grad.any()


def ddp_rank(rank, store, model, x):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    expected = results(model, model, x)[1]
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    (2 * wrapped(x.chunk(2)[rank]).square().sum()).backward()
    assert_close(torch.cat([p.grad.flatten() for p in weights_first(wrapped)]), expected)
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    arguments = (tmp_path / "store", network(), torch.randn(8, 3, 16, 16))
    torch.multiprocessing.start_processes(ddp_rank, arguments, 2, start_method="spawn")


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),))[1],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_of_an_exported_program(transform):
    layer, x = BConv2D(8, 8, 5, padding=2), torch.randn(2, 8, 9, 9)
    exported, apply = torch.export.export(layer, (x,)).module(), TRANSFORMS[transform]
    assert_close(apply(exported, x), apply(NAIVE.model(layer).double(), x.double()))


def test_functionalize():
    layer, x = BConv2D(8, 8, 5), torch.randn(2, 8, 9, 9)
    assert_close(torch.func.functionalize(layer)(x), NAIVE.model(layer).double()(x.double()))


def test_flops_are_those_of_two_convolutions():
    with FlopCounterMode(display=False) as counter:
        BConv2D(8, 6, 5)(torch.randn(2, 8, 9, 9))
    assert counter.get_total_flops() == 2 * 2 * (2 * 6 * 5 * 5) * (8 * 5 * 5)


def test_tracing_a_large_layer_that_torch_computes():
    layer, x = BConv2D(2, 64, 1).double(), torch.randn(2, 2, 64, 64).double()
    assert_close(make_fx(layer)(x)(2 * x), layer(2 * x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "groups", "dilation"), [(32, 8, 2), (16, 4, 12), (32, 32, 2)])
def test_grouped_and_dilated_in_bfloat16(channels, groups, dilation, layout):
    layer = BConv2D(channels, channels, 3, 1, dilation, dilation, groups).bfloat16()
    x, grad = torch.randn(2, 1, channels, 64, 64).bfloat16()
    exact = copy.deepcopy(layer).double()
    layer(x.contiguous(memory_format=layout)).backward(grad.contiguous(memory_format=layout))
    exact(x.double()).backward(grad.double())
    error = (layer.weight_u.grad - exact.weight_u.grad).norm() / exact.weight_u.grad.norm()
    assert error < torch.finfo(torch.bfloat16).eps
