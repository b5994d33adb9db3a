"""Products are fused where that is safe, and are the plain model's wherever they stand."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import Tensor, nn

from bconv.nn.fusion import matcher
from bconv.nn.fusion.methods import BACKOFF_CALLS
from tests.nn.fusion.support import CALLS, assert_same, block, fuse, images, passes_of, results
from tests.nn.user_models import Pair, ResidualPair, TanhSigmoid
from tests.oracle import assert_close, channels_last

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def named(self, x):
    u = self.a(x)
    v = self.b(x)
    y = torch.mul(v, u)
    return y.add(x)


def in_place(self, x):
    y = self.a(x) * self.b(x)
    y += x
    return y


@pytest.mark.parametrize(
    ("forward", "options", "passes"),
    [
        (Pair.forward, {}, ["pair"]),
        (ResidualPair.forward, {}, ["residual pair"]),
        (ResidualPair.forward, {"padding": "same", "bias": False}, ["residual pair"]),
        (ResidualPair.forward, {"groups": 4}, ["residual pair"]),
        (Pair.forward, {"stride": 2, "dilation": 2}, ["pair"]),
        (named, {}, ["residual pair"]),
        (in_place, {}, ["pair"]),
        (lambda s, x: named(s, named(s, x)), {}, ["residual pair"] * 2),
        (lambda s, x: torch.add(x, s.a(x) * s.b(x), alpha=2), {}, ["pair"]),
        (lambda s, x: s.a(x) * s.b(x) + x, {"padding": 0, "stride": 4}, ["pair"]),
        (lambda s, x: s.a(x) * s.a(x), {}, ["pair"]),
        (lambda s, x: s.a(x) * s.b(x.exp()), {}, ["conv"] * 2),
        (lambda s, x: s.a(x).tanh() * s.b(x), {}, ["conv"] * 2),
        (lambda s, x: s.a(x[0]) * s.b(x[0]), {}, ["conv"] * 2),
        (ResidualPair.forward, {"padding_mode": "circular"}, ["conv"] * 2),
        (ResidualPair.forward, {"size": 4, "padding": "same"}, ["conv"] * 2),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_ways_to_write_it(forward, options, passes):
    model, x = block(forward, **options), images()
    fused = fuse(model)
    assert [passes_of(fused, x) for _ in range(CALLS)] == [passes] * CALLS
    assert_same(fused, model, x)


@pytest.mark.parametrize("grad", [True, False])
def test_every_backend(backend, grad):
    model, x = ResidualPair(4, 3), images()
    with torch.set_grad_enabled(grad):
        assert_same(fuse(model), model, x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout", [Tensor.contiguous, channels_last])
def test_calls_repeat_bit_for_bit(mode, layout):
    model, x = ResidualPair(), layout(torch.randn(2, 16, 12, 12))
    fused = fuse(model)
    with mode():
        first, second = results(fused, x), results(fused, x)
        assert all(map(torch.equal, first, second))
        assert first[0].stride() == model(x).stride()
        assert_close(first[0], model.double()(x.double()))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def hook(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda grad: -3 * grad)


def _scaled(tensor):
    tensor.data.mul_(0.5)


def _set(module, name, value):
    setattr(module, name, value)


# What the user's code might do to the newest tensor t, at any point of the pattern.
MEDDLING = {
    "nothing": lambda s, x, t, kept: None,
    "keep": lambda s, x, t, kept: kept.append(t),
    "use": lambda s, x, t, kept: kept.append(torch.cat([t.sin()])),
    "view": lambda s, x, t, kept: kept.append(t.view(len(t), -1)),
    "keyword": lambda s, x, t, kept: kept.append(torch.flatten(input=t)),
    "function": lambda s, x, t, kept: kept.append(Doubled.apply(t)),
    "hook": lambda s, x, t, kept: hook(t),
    "edit": lambda s, x, t, kept: t.mul_(2),
    "edit data": lambda s, x, t, kept: _scaled(t),
    "edit numpy": lambda s, x, t, kept: t.detach().numpy().fill(1),
    "edit x": lambda s, x, t, kept: torch.is_grad_enabled() or x.relu_(),
    "edit x's data": lambda s, x, t, kept: torch.is_grad_enabled() or _scaled(x),
    "edit b": lambda s, x, t, kept: torch.is_grad_enabled() or _scaled(s.b.weight),
    "new bias": lambda s, x, t, kept: _set(s.b, "bias", s.a.bias),
    "new geometry": lambda s, x, t, kept: vars(s.b).update(dilation=(2, 2), padding=(2, 2)),
    "call a": lambda s, x, t, kept: kept.append(s.a(t)),
    "no grad": lambda s, x, t, kept: torch.set_grad_enabled(False),
}


def meddled(self, x):
    """`self.steps` names what happens after each step, and then to the factors."""
    kept, steps = [], [MEDDLING[name] for name in self.steps]
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        u = self.a(x)
        steps[0](self, x, u, kept)
        v = self.b(x)
        steps[1](self, x, v, kept)
        y = u * v
        steps[2](self, x, y, kept)
        z = x + y
        steps[3](self, x, u, kept)
        steps[4](self, x, y, kept)
    return [z, *kept]


def check_meddling(steps, mode):
    model, x = block(meddled), images()
    model.steps = ["nothing"] * 5
    fused = fuse(model)
    assert passes_of(fused, x) == ["residual pair"]
    model.steps = fused.steps = steps
    with mode():
        assert_same(fused, model, x)


def _is_allowed(name, place, mode):
    """Autograd forbids editing a factor after the product, or sees no edit through `.data`."""
    return not (name.startswith("edit") and place == 3 and mode is torch.enable_grad)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", MEDDLING)
def test_the_code_changes_its_mind(name, mode):
    for place in range(5):
        if _is_allowed(name, place, mode):
            check_meddling([name if i == place else "nothing" for i in range(5)], mode)


@given(
    st.lists(st.sampled_from(["nothing"] * 10 + list(MEDDLING)), min_size=5, max_size=5),
    st.sampled_from([torch.enable_grad, torch.no_grad]),
)
def test_any_meddling(steps, mode):
    if mode is torch.enable_grad:
        steps = ["use" if n.startswith("edit") or n == "no grad" else n for n in steps]
    check_meddling(steps, mode)


def test_edits_by_scripted_code_count():
    halve = torch.jit.CompilationUnit("def f(x):\n    return x.mul_(0.5)\n").f

    def forward(self, x):
        u = self.a(x)
        if self.edits:
            halve(x), halve(u)
        return u * self.b(x)

    model, x = block(forward), images()
    model.edits = False
    fused = fuse(model)
    fused(x)
    model.edits = fused.edits = True
    with torch.no_grad():
        assert_same(fused, model, x)


def halves(self, x):
    u, v = self.a(x).chunk(2, 1)
    self.kept = (u, v) if self.keeps else None
    return u * v


def branches(self, x):
    u, v = self.a(x), self.b(x)
    self.kept = (u, v) if self.keeps else None
    return x + u * v


@pytest.fixture
def any_cut(monkeypatch):
    monkeypatch.setattr(matcher, "_SMALLEST_SPLIT_BYTES", 0)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(("forward", "groups"), [(branches, 1), (branches, 4), (halves, 1)])
def test_derivatives_of_every_kind(any_cut, forward, groups, keeps):
    def derivatives(model, x):
        x = x.clone().requires_grad_()
        y = model(x)
        leaves, grad = [x, model.a.weight, *(model.kept or ())], y.detach().cos()
        usual = torch.autograd.grad(y, leaves, grad, retain_graph=True)
        batch = torch.stack([grad, -grad])
        batched = torch.autograd.grad(y, leaves, batch, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, leaves, grad, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
        tangent = torch.func.jvp(model, (x.detach(),), (x.detach(),))[1]
        return *usual, *batched, *first, *second, tangent

    model, x = block(forward, groups=groups), images()
    model.keeps = keeps
    fused, expected = fuse(model), derivatives(model.double(), x.double())
    for _ in range(CALLS):
        assert "Fused" in fused(x).grad_fn.name()
        for ours, theirs in zip(derivatives(fused, x), expected, strict=True):
            assert_close(ours, theirs, 1e-5)


def test_a_second_derivative_within_forward():
    def forward(self, x):
        u = self.a(x)
        energy = (x + u * self.b(x)).square().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return torch.autograd.grad(force.square().sum() + u.sum(), u, create_graph=True)

    model = block(forward)
    assert_same(fuse(model), model, images())


@pytest.mark.parametrize(
    ("cut", "is_fused"),
    [
        (lambda y: y.chunk(2, dim=1), True),
        (lambda y: torch.split(y, 3, -1), True),
        (lambda y: y.split([1, 1]), True),
        (lambda y: y.split([1, 3], 1), False),
        (lambda y: y.chunk(4, 1)[:2], False),
    ],
)
def test_halves(any_cut, cut, is_fused):
    model = block(lambda s, x: s.chunk and torch.mul(*cut(s.a(x))))
    model.chunk = True
    fused = fuse(model)
    assert ("Fused" in fused(images()).grad_fn.name()) == is_fused
    assert_same(fused, model, channels_last(images()))


@pytest.mark.parametrize("frozen", ["a", "b", "a.bias", "b.weight"])
def test_frozen_parameters(frozen):
    model = ResidualPair(4, 3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_same(fuse(model), model, images())


def test_a_pair_too_large_to_save_its_branches(monkeypatch):
    monkeypatch.setattr("bconv.ops.recompute.SAVE_LIMIT_BYTES", 1)
    model, x = ResidualPair(4, 3), images()
    fused = fuse(model)
    assert set(passes_of(fused, x)) == {"residual pair"}
    assert_same(fused, model, x)


@pytest.mark.parametrize("inner", [False, True])
def test_autocast(inner):
    def forward(self, x):
        u = self.a(x)
        with torch.autocast("cpu", enabled=not self.exact):
            return x + u * self.b(x)

    model, x = block(forward), images()
    model.exact = False
    fused = fuse(model)
    for _ in range(CALLS):
        with torch.autocast("cpu"):
            pairs = zip(results(fused, x), results(model, x), strict=True)
        for ours, theirs in pairs:
            assert ours.dtype == theirs.dtype
            assert_close(ours, theirs, 2**-6)
        model.exact = fused.exact = inner


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_nothing_outlives_a_call(monkeypatch, mode, fails):
    def forward(self, x):
        u = self.a(x)
        storages.append(weakref.ref(x.untyped_storage())) if self.fails else None
        if self.fails is None:
            raise KeyboardInterrupt
        return x + u * self.b(x)

    def noting(empty):
        storages.append(weakref.ref(empty.untyped_storage()))
        return empty

    storages, model = [], block(forward)
    model.fails = False
    monkeypatch.setattr("bconv.nn.fusion.products.recycled", noting)
    fused = fuse(model)
    gc.disable()
    try:
        for number in range(CALLS):
            x = noting(images())
            fused.fails = None if fails and number else False
            with mode(), pytest.raises(KeyboardInterrupt) if fused.fails is None else mode():
                noting(fused(x))
            del x
            assert not any(storage() is not None for storage in storages)
        assert len(storages) > CALLS and not torch.overrides.has_torch_function([images()])
        weight = weakref.ref(fused.a.weight)
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_a_kept_branch_holds_its_own_memory():
    model = block(branches)
    model.keeps = True
    fused = fuse(model)
    for _ in range(CALLS):
        fused(images())
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in fused.kept)


def test_threads():
    barrier = threading.Barrier(2, timeout=60)

    def forward(self, x):
        u = self.a(x)
        self.meet()
        v = self.b(x)
        self.meet()
        return x + u * v

    model, inputs = block(forward), [images() for _ in range(8)]
    model.meet = lambda: None
    fused = fuse(model)
    fused.meet = barrier.wait
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: results(fused, x), inputs))
    for x, ours in zip(inputs, found, strict=True):
        for pair in zip(ours, results(model.double(), x), strict=True):
            assert_close(*pair, 1e-5)


def test_a_module_that_fused_nothing_tries_again():
    fused, x = fuse(Pair(4, 3)), images()
    with fused.a.register_forward_hook(lambda module, inputs, y: 2 * y):
        assert passes_of(fused, x) == ["conv"] * 2
    assert passes_of(fused, x[:1]) == ["pair"]
    for _ in range(BACKOFF_CALLS):
        fused(x)
    assert passes_of(fused, x) == ["pair"]


def test_watched_modules_within_each_other():
    class Outer(Pair):
        def __init__(self):
            super().__init__(4, 3)
            self.inner, self.pool, self.gate = Pair(4, 3), nn.MaxPool2d(3, 1, 1), TanhSigmoid(4, 3)

        def forward(self, x):
            u, v = self.a(x), self.b(x)
            return self.gate(self.inner(u * v)) + self.pool(u) + F.relu(v)

    model = Outer()
    assert_same(fuse(model), model, images())
