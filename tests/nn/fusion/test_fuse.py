"""A fused model is the user's model in all but speed."""

import copy
import gc
import io
import pickle
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch import nn
from torch.distributions import Categorical
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import bconv
from tests.nn.fusion.support import (
    CALLS,
    assert_same,
    block,
    fuse,
    images,
    passes_of,
    results,
    taken_over,
)
from tests.nn.user_models import MODELS, MaskedConv2d, Pair, ResidualPair
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("cpu_kernels")

PASSES = {
    "bimpala": {"conv", "pool", "residual pair"},
    "biased bimpala": {"conv", "pool"},
    "tdooms": set(),
    "nafnet": {"conv"},
    "starnet": {"conv"},
    "pixelcnn": {"conv"},
    "llama": set(),
}


@pytest.mark.parametrize("name", MODELS)
def test_users_models(name):
    model, inputs = MODELS[name]()
    for module in model.modules():
        # Before a BatchNorm in training, a bias's gradient is nothing but rounding.
        module.train(not isinstance(module, nn.BatchNorm2d))
    fused = fuse(model)
    for (path, ours), theirs in zip(fused.named_modules(), model.modules(), strict=True):
        assert type(ours) is type(theirs) and ours is not theirs, path
        hooks = [key for key in vars(theirs) if key.endswith("hooks")]
        assert all(vars(ours)[key] == vars(theirs)[key] for key in hooks)
    assert repr(fused) == repr(model)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert set(passes_of(fused, *inputs)) == PASSES[name]
    assert not passes_of(model, *inputs)
    assert_same(fused, model, *inputs)


def test_default_routing(monkeypatch):
    monkeypatch.delenv("BCONV_BACKEND")
    assert passes_of(fuse(ResidualPair(32)), torch.randn(8, 32, 16, 16)) == ["residual pair"]
    tiny, x = ResidualPair(4, 3), images()
    assert all(map(torch.equal, results(fuse(tiny), x), results(tiny, x)))


def test_a_bad_backend_is_reported(monkeypatch):
    monkeypatch.setenv("BCONV_BACKEND", "fast")
    with pytest.raises(ValueError, match="BCONV_BACKEND must be one of"):
        fuse(nn.Conv2d(4, 4, 3))(images())


def test_listing(capsys):
    class OwnArithmetic(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return F.conv2d(x, weight.sign(), bias)

    layers = {
        "pair": Pair(4, 7),
        "masked": MaskedConv2d(4, 4, 3, True),
        "own": OwnArithmetic(4, 4, 1),
        "pool": nn.MaxPool2d(2),
        "ceil": nn.MaxPool2d(2, ceil_mode=True),
        "wide": nn.MaxPool2d((1, 2)),
        "up": nn.ConvTranspose2d(4, 4, 2),
        "head": nn.Linear(2, 2),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    assert_same(bconv.fuse(model), model, torch.randn(2, 4, 8, 8))
    assert capsys.readouterr().out.splitlines() == [
        "On bconv's kernels, at the sizes where they are faster:",
        "  products of two equal convolutions, if any, in: pair",
        "  7×7 convolutions: pair.a, pair.b",
        "  convolutions with their own forward, where it calls torch's: masked",
        "  2×2 max-pools: pool",
        "Left to PyTorch:",
        "  _conv_forward is their own: own",
        "  the kernels have no return_indices, ceil_mode or dilation: ceil",
        "  the kernels take square windows of up to 16 pixels: wide",
        "  the kernels are for Conv2d only: up",
        "  dense layers are as fast there: head",
    ]
    bconv.fuse(nn.Linear(2, 2))
    assert capsys.readouterr().out.startswith("Nothing is sped up")
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module; got dict"):
        bconv.fuse({})


def test_python_state_counts():
    def forward(self, x):
        y = self.a(x) * self.b(x) * self.config.scale * self.gains[0] * self.GAIN
        y = y if self._skip else y + x
        y = y * (2 if self.training is True else 3) * (5 if self.a.training else 7)
        outer["y"] = y
        return y

    model, outer = block(forward), {}
    model.config, model.gains, model._skip = types.SimpleNamespace(scale=1.0), [1.0], False
    type(model).GAIN = 1.0
    fused = fuse(model)
    changes = [
        lambda m: setattr(m.config, "scale", 0.5),
        lambda m: m.gains.insert(0, 3.0),
        lambda m: setattr(m, "_skip", True),
        lambda m: setattr(type(m), "GAIN", -1.0),
        lambda m: m.a.eval(),
        lambda m: m.eval(),
        lambda m: [vars(c).update(stride=(2, 2)) for c in (m.a, m.b)],
        lambda m: setattr(m.a, "padding_mode", "reflect"),
    ]
    for change in changes:
        change(model), change(fused)
        assert_same(fused, model, images())
    assert fused(images()) is outer["y"]


def test_asserts_distributions_and_other_readers():
    def forward(self, x):
        assert x.dim() == 4 and x.abs().max() < 100
        return [Categorical(logits=(self.a(x) * self.b(x)).flatten(1))]

    class Parent(nn.Module):
        def forward(self, x):
            return *self.child(x), self.child.a(x) * self.child.a.weight.sum()

    model = Parent()
    model.child = block(forward)
    fused = fuse(model)
    assert sorted(passes_of(fused, images())) == ["conv", "pair"]
    assert_same(fused, model, images())
    with pytest.raises(AssertionError):
        fused(images() + 200)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: torch.mul(*s.a(x).chunk(2, 1)),
        lambda s, x: (s.a(x) + s.p[0]) * (s.b(x) + s.p[1]),
        lambda s, x: s.same(s.a(x)) * s.b(x),
        lambda s, x: s.norm(s.a(x)) * s.b(x),
    ],
)
def test_other_products_run_on_the_kernels(forward):
    model = block(forward)
    model.p, model.same = nn.Parameter(torch.randn(2, 4, 1, 1)), nn.Identity()
    model.norm = nn.BatchNorm2d(4).eval()
    fused = fuse(model)
    assert passes_of(fused, images())
    assert_same(fused, model, images())


def saved_bytes(model, x):
    """Of what the graph holds once the call is over."""
    with torch.profiler.profile(profile_memory=True) as profile:
        y = model(x)
    return sum(event.self_cpu_memory_usage for event in profile.key_averages()) - y.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_checkpointing(reentrant, whole):
    class Checkpointed(nn.Module):
        def forward(self, x):
            product = self.pair if whole else lambda t: self.pair.a(t) * self.pair.b(t)
            return checkpoint(product, x, use_reentrant=reentrant)

    def inner(self, x):
        return checkpoint(Pair.forward, self, x, use_reentrant=reentrant)

    outer = Checkpointed()
    outer.pair = Pair(4, 3)
    for model in outer, block(inner):
        fused, x = fuse(model), torch.randn(2, 4, 32, 32, requires_grad=True)
        for _ in range(CALLS):
            model(x).square().sum().backward()
            fused(x).square().sum().backward()
        for ours, theirs in zip(fused.parameters(), model.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad, 1e-5)
        assert saved_bytes(fused, x) < x.nbytes / 2
    assert saved_bytes(fuse(Pair(4, 3)), x) >= 2 * x.nbytes


@pytest.mark.parametrize("way", ["closure", "default", "method"])
def test_a_forward_replaced_on_the_instance(way):
    model = Pair(4, 3)
    a, original = model.a, model.a.forward
    a.forward = {
        "closure": lambda x: original(x).tanh(),
        "default": lambda x, layer=a: F.conv2d(x, -layer.weight, layer.bias, padding=1),
        "method": types.MethodType(lambda self, x: nn.Conv2d.forward(self, -x), a),
    }[way]
    assert_same(fuse(model), model, images())


def test_a_hook_that_is_closed_over_the_model():
    model, outer = block(lambda s, x: s.a(x) * s.b(x) + s.kept), []
    model.a.register_forward_hook(lambda m, x, y: outer.append(setattr(model, "kept", y)))
    model(images())
    assert_same(fuse(model), model, images())
    assert len(outer) == 1 + 2 * CALLS


@pytest.mark.parametrize("way", ["decorated", "keyword", "list"])
def test_other_closures_follow_the_copy(way):
    model = block(lambda s, x: s.steps[0](s.a(x)))
    model.steps = [(lambda y: model.b(y)) if way == "list" else torch.neg]
    hooks = {
        "decorated": torch.enable_grad()(lambda m, x, y: model.b(y)),
        "keyword": lambda m, x, y, *, b=model.b: b(y),
    }
    if way in hooks:
        model.a.register_forward_hook(hooks[way])
    assert_same(fuse(model), model, images())


def test_a_forward_of_no_module():
    model = block(eval("lambda s, x: s.a(x) * s.b(x)", {}))  # as `exec` of a model's file gives
    assert passes_of(fuse(model), images()) == ["pair"]


def test_parameters_keep_their_attributes_and_gradient_hooks():
    model, x = Pair(4, 3), images()
    model.register_buffer("mask", torch.rand(4, 4, 3, 3) < 0.5)
    model.a.weight.register_hook(lambda grad: grad * model.mask)
    model.b.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", -p.grad))
    model.b.bias.groups, model.b.bias.lock = ["no decay"], threading.Lock()
    fused = fuse(model)
    assert vars(fused.b.bias) == vars(model.b.bias)
    assert fused.b.bias.groups is not model.b.bias.groups
    for each in (model, fused):
        each(x).square().sum().backward()
        each.mask.zero_()
    for ours, theirs in zip(fused.parameters(), model.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parts_that_cannot_be_copied_or_sped_up():
    model = block(lambda s, x: s.scripted(s.a(x) * s.b(x)))
    model.scripted = torch.jit.script(nn.Conv2d(4, 4, 1))
    model.tools = {"lock": threading.Lock(), "library": torch, "log": []}
    fused = fuse(model)
    assert fused.tools == model.tools and fused.tools["log"] is not model.tools["log"]
    assert passes_of(fused, images()) == ["conv"] * 2
    assert_same(fused, model, images())


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def _pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def _old_weight_norm(layer):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(layer)


CHANGES = {
    "standardised": lambda layer: setattr(layer, "__class__", Standardised),
    "spectral norm": parametrizations.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "old weight norm": _old_weight_norm,
    "pruned": _pruned,
    "hook": lambda layer: layer.register_forward_hook(lambda m, x, y: y.mul_(2)),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda m, x: x[0].cos()),
    "backward hook": lambda layer: layer.register_full_backward_hook(lambda m, x, y: (-x[0],)),
    "keeping hook": lambda layer: layer.register_forward_hook(
        lambda m, x, y: vars(m).update(y=[y])
    ),
}


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("branch", "ab")
@pytest.mark.parametrize("name", CHANGES)
def test_hooks_and_parametrisations(name, branch, later):
    def change(model):
        torch.manual_seed(2)
        CHANGES[name](model.get_submodule(branch))

    model, x = ResidualPair(4, 3), images()
    if later:
        fused = fuse(model)
        fused(x)
        change(model), change(fused)
    else:
        change(model)
        model(x)  # leaves computed tensors on the layer, which deepcopy refuses
        fused = fuse(model)
    assert_same(fused, model, x)


def test_masked_layers_see_their_masks_after_a_step():
    model, x = Pair(4, 3), images()
    model.a, model.b = (MaskedConv2d(4, 4, 3, True) for _ in range(2))
    fused = fuse(model)
    for _ in range(CALLS):
        for each in (fused, model):
            each.b.weight.data += 1
        assert_close(fused(x), model(x))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Conv2d(4, 2, 3, padding=1), nn.Conv2d(2, 4, 1)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_adapters_attached_afterwards(names):
    class Branches(nn.Module):
        def forward(self, x):
            return self.layers["a"](x) * self.layers["b"](x)

    model = Branches()
    model.layers = nn.ModuleDict(Pair(4, 3).named_children())
    fused = fuse(model)
    assert passes_of(fused, images()) == ["pair"]
    for each in (model, fused):
        torch.manual_seed(2)
        each.layers.update({name: Lora(each.layers[name]) for name in names})
    assert_same(fused, model, images())


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        _saved_and_loaded,
        fuse,
        lambda model: model.double().to(torch.float32),
    ],
)
def test_copies_are_fused(duplicate):
    model = nn.Sequential(ResidualPair(4, 3), nn.MaxPool2d(3, 2))
    fused = fuse(model)
    fused(images())
    fused = duplicate(duplicate(fused))
    assert passes_of(fused, images()) == ["pool", "residual pair"]
    assert_same(fused, model, images())


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_follows_its_own_attributes(duplicate):
    model, x = block(lambda s, x: s.a(x) * s.b(x) * s.scale), images()
    model.scale = 1
    fused = fuse(model)
    twin, pool = duplicate(fused), duplicate(fuse(nn.MaxPool2d(3)))
    twin.scale, pool.stride = 2, 1
    assert_close(twin(x), 2 * model(x))
    assert torch.equal(pool(x), F.max_pool2d(x, 3, 1))
    assert torch.equal(duplicate(pool).forward(x), pool(x))


@pytest.mark.parametrize("way", ["shared", "copied"])
@pytest.mark.parametrize("first_use", ["call", "deepcopy", "fuse", "load"])
@pytest.mark.parametrize("keeps_old", [False, True])
def test_a_module_that_takes_over_a_fused_ones_attributes(way, first_use, keeps_old):
    model, x = nn.Sequential(Pair(4, 3), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2, 1)), images()
    fused = fuse(model)
    before = fused(x)
    old = nn.Sequential(*fused) if keeps_old else None
    model, fused = (nn.Sequential(*(taken_over(m, way) for m in each)) for each in (model, fused))
    if first_use == "load":
        fused.load_state_dict(model.state_dict())
    fused = {"deepcopy": copy.deepcopy, "fuse": fuse}.get(first_use, lambda m: m)(fused)
    assert_close(fused(x), model(x))
    if keeps_old and way == "copied":
        assert_close(old(x), before)
        assert passes_of(old, x)


def test_a_module_may_borrow_a_fused_ones_forward():
    fused, borrower, x = fuse(nn.Sequential(nn.MaxPool2d(2))), nn.Identity(), images()
    borrower.forward = fused[0].forward
    for _ in range(2):
        assert torch.equal(borrower(x), nn.MaxPool2d(2)(x))


@pytest.mark.parametrize("way", ["shared", "copied"])
@pytest.mark.parametrize("keeps_old", [False, True])
def test_pickling_modules_that_took_over_is_refused_once(way, keeps_old):
    model, x = nn.Sequential(Pair(4, 3), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2, 1)), images()
    fused = fuse(model)
    old = fused if keeps_old else None
    model, fused = (nn.Sequential(*(taken_over(m, way) for m in each)) for each in (model, fused))
    with pytest.raises(RuntimeError, match="took over its __dict__"):
        pickle.dumps(fused)
    assert_close(_saved_and_loaded(fused)(x), model(x))
    if keeps_old and way == "copied":
        assert sorted(passes_of(_saved_and_loaded(old), x)) == ["conv", "pair", "pool"]


@pytest.mark.parametrize("way", ["shared", "copied"])
@pytest.mark.parametrize("is_called_first", [False, True])
def test_the_forward_of_a_pool_that_took_over_is_not_the_old_ones(way, is_called_first):
    pool, x = taken_over(fuse(nn.MaxPool2d(2, 1)), way), images()
    forward = pool.forward
    if is_called_first:
        pool(x)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="took over its __dict__"):
            forward(x)
    assert torch.equal(pool.forward(x), -F.max_pool2d(x, 2))


def test_heirs_are_not_searched_for_without_cause(monkeypatch):
    fused, x = fuse(nn.Sequential(Pair(4, 3), nn.MaxPool2d(2))), images()
    monkeypatch.delattr(gc, "get_objects")
    assert_close(_saved_and_loaded(fused)(x), fused[1].forward(fused[0](x)))


def test_float64_is_torchs_own():
    model, x = ResidualPair(4, 3).double(), images()
    assert all(map(torch.equal, results(fuse(model), x), results(model, x)))


@pytest.mark.parametrize(
    "x", [images(3), images().long(), torch.ones(4), torch.ones(1, 4, 1, 1), None]
)
def test_bad_input_raises_torchs_errors(x):
    for model in Pair(4, 3, padding=0), nn.MaxPool2d(7):
        fused = fuse(model)
        fused(torch.ones(1, 4, 8, 8))
        with pytest.raises((RuntimeError, TypeError, IndexError)) as expected:
            model(x)
        with pytest.raises(expected.type) as found:
            fused(x)
        assert str(found.value) == str(expected.value)


@given(
    st.lists(st.sampled_from([1, 3]), min_size=4, max_size=4),
    st.permutations(range(4)),
    st.sampled_from([(1, 1), (3, 1), (3, 3)]),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_outputs_are_laid_out_as_torchs(shape, order, size_and_groups, layout):
    x = torch.randn([shape[axis] for axis in order]).movedim((0, 1, 2, 3), order)
    size, groups = size_and_groups
    conv = nn.Conv2d(shape[1], 6, size, padding=size // 2, groups=min(groups, shape[1]))
    for model in conv.to(memory_format=layout), nn.MaxPool2d(3, 1, 1):
        ours, theirs = fuse(model)(x), model(x)
        torch.testing.assert_close(ours, theirs)
        assert ours.is_contiguous() == theirs.is_contiguous()


def test_attention_keeps_its_own_path():
    class Mixed(Pair):
        def forward(self, x):
            tokens = super().forward(x).flatten(2).mT
            return self.encoder(tokens, src_key_padding_mask=torch.arange(36).expand(2, 36) > 20)

    model = Mixed(4, 3)
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    x = images()
    with torch.no_grad():
        assert_close(fuse(model.eval())(x), model(x), 1e-5)


def test_state_dicts_go_both_ways():
    for source, target in ((Pair(4, 3), fuse(Pair(4, 3))), (fuse(Pair(4, 3)), Pair(4, 3))):
        x = images()
        target(x)
        target.load_state_dict(source.state_dict())
        assert_close(target(x), source(x))


class StoredBlock(nn.Module):
    """It had `left_conv_right`, twice: with the residual, and without."""

    def __init__(self):
        super().__init__()
        self.left_conv = nn.Conv2d(2, 2, 3, padding=1)
        self.right = nn.Conv2d(2, 2, 3, padding=1, bias=False)

    def forward(self, x):
        x = x + self.left_conv(x) * self.right(x)
        return self.left_conv(x) * self.right(x)


class Stored(nn.Module):
    """It had `heads_1_heads_0` beside `heads`, and `b_a` beside an `a` that is also used alone."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(StoredBlock(), nn.BatchNorm2d(2), StoredBlock())
        self.heads = nn.ModuleList(nn.Linear(32, 3) for _ in range(2))
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        x = self.blocks(x).flatten(1)
        x = self.heads[1](x) * self.heads[0](x)
        return self.a(self.b(x) * self.a(x))


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_state_dicts_of_older_releases(release):
    stored = torch.load(Path(__file__).with_name(f"fused-{release}.pt"))
    old, fused, plain = stored["state_dict"], fuse(Stored()), Stored()
    fused.load_state_dict(old)
    assert "blocks.0.left_conv_right_.weight_u" in old
    plain.load_state_dict(fused.state_dict())
    for model in fused, plain:
        assert_close(model(stored["x"]), stored["y"], 1e-5)

    part = fuse(StoredBlock())
    part.load_state_dict({k[9:]: v for k, v in old.items() if k.startswith("blocks.2.")})
    assert torch.equal(part.right.weight, plain.blocks[2].right.weight)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"b_c\.weight_u"'):
        fused.load_state_dict(old | {"b_c.weight_u": torch.ones(3, 3)})
