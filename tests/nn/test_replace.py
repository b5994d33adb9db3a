import contextlib
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bconv
from bconv import BConv2D, find_bilinear, keep_filters
from tests.nn import user_models as users
from tests.nn.formulas import PRODUCTS, Formula, images
from tests.oracle import assert_close


def edit_of(layer):
    return keep_filters(layer, 1, torch.randn(1, len(layer.weight_u)))


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_gradients_are_the_edited_layers(name):
    model, x = Formula(PRODUCTS[name]), images(3, 5).requires_grad_()
    found, before = find_bilinear(model, images(2)), model(x)
    ((key, layer),) = found.items()
    edited = edit_of(layer)
    with found.replace({key: edited}):
        y = model(x)
    wanted = [x, *edited.parameters()]
    assert_close(y, edited(x), 1e-12)
    for pair in zip(*(torch.autograd.grad(z.sum(), wanted) for z in (y, edited(x))), strict=True):
        assert_close(*pair, 1e-12)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_users_agent_equals_one_with_the_edit_written_in(fused, cpu_kernels):
    model, frames = users.BiasedBimpala(5, (8, 8, 8), 16, side=16), users.frames(3)
    twin, model = copy.deepcopy(model), bconv.fuse(model, verbose=False) if fused else model
    found, name = find_bilinear(model, frames[:1]), "conv_seqs.1.res_block0.conv0*conv1"
    edited = keep_filters(found[name], 1)
    twin.conv_seqs[1].res_block0.forward = lambda x: x + edited(x)
    with found.replace({name: edited}), torch.inference_mode():
        for values in (model(frames)[1], model.forward(frames)[1]):
            assert_close(values, twin(frames)[1], 1e-5)
    assert not torch.allclose(model(frames)[1], twin(frames)[1])


def test_the_rest_of_a_fused_model_stays_on_the_kernels(cpu_kernels, monkeypatch):
    model = bconv.fuse(nn.Sequential(users.Pair(), users.Pair()), verbose=False)
    x, conv2d, plain = torch.randn(2, 16, 8, 8), F.conv2d, []
    expected = model[1](2 * model[0](x))
    found = find_bilinear(model, x)
    monkeypatch.setattr(F, "conv2d", lambda *a: plain.append(a[1]) or conv2d(*a))
    with found.replace({"0.a*b": lambda x: 2 * found["0.a*b"](x)}), ThreadPoolExecutor(1) as pool:
        assert_close(model(x), expected, 1e-5)
        assert [*map(id, plain)] == [id(model[0].a.weight), id(model[0].b.weight)]
        assert_close(pool.submit(model, x).result(), expected, 1e-5)


def test_each_factor_computes_the_input_anew():
    model, x = Formula(lambda m, x: m.a(m.stem(x)) * m.b(m.stem(x))), images(2)
    with doubling(model, x):
        y = model(x)
    assert_close(y, 2 * model(x), 1e-12)


def test_one_of_two_products_that_share_a_gate_module():
    model, x = users.NAFBlock(4), torch.randn(2, 4, 6, 6)
    found, twin = find_bilinear(model, x), copy.deepcopy(model)
    twin.conv4.register_forward_hook(lambda module, inputs, output: 3 * output)
    with found.replace({"conv4": lambda x: 9 * found["conv4"](x)}):
        assert_close(model(x), twin(x))


def test_our_own_layers_keep_their_residual(cpu_kernels):
    model = nn.Sequential(*(BConv2D(8, 8, 5, padding=2, residual=True) for _ in range(2)))
    found = find_bilinear(model, x := torch.randn(2, 8, 9, 9))
    with found.replace({"0": keep_filters(found["0"], 1)}):
        y = model(x)
    assert_close(y, model[1](keep_filters(model[0], 1)(x)))
    with pytest.raises(ValueError, match="residual=True"), found.replace({"0": model[0]}):
        pass


def test_products_of_one_name_in_loops_and_nested_contexts():
    def formula(m, x):
        p, q, r, s = m.wide(x).chunk(4, 1)
        return [r * s for _ in x], p * q

    model, x = Formula(formula), images(3)
    found, (first, second) = find_bilinear(model, x[:1]), model(x)
    with found.replace({"wide": lambda x: 2 * found["wide"](x)}):
        assert_close(model(x)[1], second)
        with found.replace({"wide#2": lambda x: 3 * found["wide#2"](x)}):
            looped, last = model(x)
    assert_close(torch.stack(looped), 2 * torch.stack(first))
    assert_close(last, 3 * second)


def test_a_product_that_is_cropped_after_causal_padding():
    def formula(m, x):
        u, v = F.conv2d(x, m.wide.weight, padding=2)[:, :, :-2, :-2].chunk(2, 1)
        return u * v

    model, x = Formula(formula), images(2)
    found = find_bilinear(model, x)
    edited = edit_of(found["wide"])
    with found.replace({"wide": edited}):
        assert_close(model(x), edited(x)[:, :, :-2, :-2], 1e-12)


def doubling(model, x):
    found = find_bilinear(model, x)
    return found.replace({name: lambda x, f=layer: 2 * f(x) for name, layer in found.items()})


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = users.Pair(4, 3).double(), images(2).requires_grad_()
    (expected,) = torch.autograd.grad(2 * model(x).sum(), x)
    with doubling(model, x):
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, expected, 1e-12)


class OwnCheckpoint(torch.autograd.Function):
    """It shares no name with torch's."""

    @staticmethod
    def forward(node, function, x):
        node.again, node.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(node, grad):
        with torch.enable_grad():
            y = node.again(x := node.x.detach().requires_grad_())
        torch.autograd.backward(y, grad)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "a library's own": lambda f, *args: OwnCheckpoint.apply(partial(f, *args[:-1]), args[-1]),
}


def functional(m, x):
    return (F.conv2d(x, m.a.weight * m.mask, padding=1) * F.conv2d(x, m.b.weight, padding=1)).sin()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("within", [False, True], ids=["after the block", "within it"])
@pytest.mark.parametrize("style", ["module", "function", "functional", "nested"])
def test_checkpoints_give_the_edited_gradients(style, within, kind):
    def run(wrap):
        formula = PRODUCTS["pair"] if style == "function" else functional
        inner.formula = formula if style == "module" else lambda m, x: wrap(formula, m, x)
        x, block = inputs.clone().requires_grad_(), contextlib.ExitStack()
        edit.zero_grad()
        with block:
            block.enter_context(found.replace({name: edit}))
            y = wrap(model, x) if style in ("module", "nested") else model(x)
            if not within:
                block.close()
            y.square().sum().backward()
        assert not any(map(bconv.internals.has_forward_hooks, model.modules()))
        return x.grad, edit.weight.grad

    inner, inputs = Formula(PRODUCTS["pair"] if style == "function" else functional), images(2)
    model, edit = nn.Sequential(inner), nn.Conv2d(4, 4, 1).double()
    (name,) = found = find_bilinear(model, inputs)
    expected = run(lambda function, *arguments: function(*arguments))
    for pair in zip(run(CHECKPOINTS[kind]), expected, strict=True):
        assert_close(*pair, 1e-12)


def test_a_checkpoints_graph_is_freed_without_the_collector():
    model, x = users.Pair(4, 3).double(), images(2).requires_grad_()
    with doubling(model, x):
        y = OwnCheckpoint.apply(model, x)
    gc.collect(0)
    node = weakref.ref(y.grad_fn)
    del y
    assert node() is None


def test_gradients_that_would_be_the_unedited_ones_are_refused():
    class WrittenOut(OwnCheckpoint):
        @staticmethod
        def backward(node, grad):
            return None, grad

    class WithoutContext(torch.autograd.Function):
        forward = staticmethod(lambda function, x: function(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    model, x = users.Pair(4, 3).double(), images(2).requires_grad_()
    expected, hooks = 2 * model(x), torch.autograd.graph.saved_tensors_hooks(id, torch.tensor)
    with doubling(model, x):
        y = WrittenOut.apply(model, x)
        with torch.inference_mode(), hooks:
            assert_close(WithoutContext.apply(model, x), expected, 1e-12)
    with pytest.raises(RuntimeError, match="does not compute it again"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="has a setup_context"), doubling(model, x):
        WithoutContext.apply(model, x)
    with pytest.raises(RuntimeError, match="saved-tensor hooks"), doubling(model, x), hooks:
        model(x)


def test_activations_may_be_saved_on_the_cpu():
    model, x = users.Pair(4, 3).double(), images(2).requires_grad_()
    (expected,) = torch.autograd.grad(2 * model(x).sum(), x)
    with doubling(model, x), torch.autograd.graph.save_on_cpu():
        y = model(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected, 1e-12)


SPLIT = {
    "the product alone": lambda m, x, wrap: wrap(lambda u, v: (u * v).sin(), m.a(x), m.b(x)),
    "the layers alone": lambda m, x, wrap: torch.mul(*wrap(lambda x: (m.a(x), m.b(x)), x)),
    "weights as arguments": lambda m, x, wrap: wrap(
        lambda x, u, v: F.conv2d(x, u) * F.conv2d(x, v), x, m.a.weight, m.b.weight
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", SPLIT)
def test_a_checkpoint_of_a_part_of_the_product_is_refused_only_for_gradients(name):
    wrap, x = partial(checkpoint, use_reentrant=True), images(2).requires_grad_()
    model = Formula(lambda m, x: SPLIT[name](m, x, wrap))
    with torch.no_grad(), doubling(model, x):
        model(x)
    with pytest.raises(RuntimeError, match="cannot replace"), doubling(model, x):
        model(x).sum().backward()


def test_threads_compiled_models_casts_and_autocast():
    model, x = users.Pair(4, 3), torch.randn(2, 4, 6, 6)
    compiled, expected = torch.compile(model, backend="eager"), 2 * model(x)
    compiled(x)
    with doubling(compiled, x), ThreadPoolExecutor(1) as pool:
        assert_close(compiled(x), expected)
        assert_close(pool.submit(model, x).result(), expected)
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(model(x), expected, 2**-6)
        twin = copy.deepcopy(model)
    assert_close(2 * twin(x), expected)


def test_a_product_that_has_changed_is_an_error():
    model, x = Formula(PRODUCTS["batch norm"]), images(2)
    with pytest.raises(RuntimeError, match="since now the first factor"), doubling(model, x):
        model.train()(x)
    with pytest.raises(RuntimeError, match="weights have changed"), doubling(model.eval(), x):
        nn.init.normal_(model.b.weight)
        model(x)
    assert not any(map(bconv.internals.has_forward_hooks, model.modules()))


def test_an_edit_that_is_passed_over_is_an_error():
    model, x = nn.Sequential(users.Pair(4, 3), users.Pair(4, 3)), torch.randn(2, 4, 6, 6)
    found, fast = find_bilinear(model, x), bconv.fuse(model, verbose=False)
    with found.replace(found):
        model[0](x)  # the other is not reached
    with pytest.raises(RuntimeError, match=r"'0.a\*b' was not replaced"), found.replace(found):
        fast(x)
    model[1].a, model[1].b = nn.Sequential(model[1].a), nn.Sequential(model[1].b)
    with pytest.raises(RuntimeError, match=r"'1.a\*b' was not replaced"), found.replace(found):
        model(x)


def test_bad_input():
    model, x = users.Pair(4, 3), torch.randn(2, 4, 6, 6)
    found = find_bilinear(model, x)
    for layers, error, message in [
        (found["a*b"], TypeError, "layers must be a dict"),
        ({"a": found["a*b"]}, KeyError, r"Those found: \['a\*b'\]"),
        ({"a*b": x}, TypeError, "must be a module or a function"),
        ({"a*b": BConv2D(4, 4, 3)}, ValueError, r"shape \[2, 4, 6, 6\]; got \[2, 4, 4, 4\]"),
    ]:
        with pytest.raises(error, match=message), found.replace(layers):
            model(x)
