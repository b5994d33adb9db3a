"""Spectra and edits stay accurate however unequal a layer's weights and biases are."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bconv import (
    BConv2D,
    FCBilinear,
    Spectrum,
    b_sym,
    decompose,
    eigenvalue_similarity,
    form_similarity,
    keep_filters,
    remove_filters,
)
from tests.oracle import assert_close
from tests.spectra.support import along, both_kinds, forms, output, some_directions, some_input

LAYERS = {
    "conv": lambda: BConv2D(16, 16, 3, padding=1, bias=True),
    "depthwise": lambda: BConv2D(6, 6, 3, groups=6, bias=True),
    "dense": lambda: FCBilinear(60, 20, bias=True),
    "full rank": lambda: FCBilinear(30, 40, bias=True),
}
KINDS = ["weights", "U against V", "U's weights", "one bias", "some inputs"]


def unequal(name, kind, ratio):
    """A layer in which some weights are divided by `ratio`, and an input that makes up for it."""
    layer = LAYERS[name]().requires_grad_(False)
    x = some_input(layer)
    if kind == "some inputs":
        for weight in (layer.weight_u, layer.weight_v):
            (weight[:3] if name == "depthwise" else weight[:, :3]).div_(ratio)
        x[:, :3] *= ratio
        return layer, x
    layer.weight_u /= ratio
    if kind != "U's weights":
        layer.weight_v /= ratio
    if kind == "one bias":
        layer.bias_u = None
    if kind == "U against V":
        for parameter, factor in zip(layer.parameters(), [1e9, 1e-9] * 2, strict=True):
            parameter *= factor
    return layer, x * ratio


def assert_whole(layer, x, directions):
    """Checks against the layer's own output in float64, which no decomposition enters."""
    spectrum, y = decompose(layer, directions), output(layer, x)
    assert spectrum.eigenvalues.dtype == spectrum.vectors.dtype == x.dtype
    assert spectrum.reconstruct(x).dtype == x.dtype
    assert_close(spectrum.reconstruct(x), along(directions, y), 1e-5)
    shares = spectrum.to(torch.float64).contributions(x.double())
    assert_close(shares.sum(2), along(directions, y), 1e-5)
    assert_close(spectrum.contributions(x), shares, 1e-5)
    inverse = None if directions is None else torch.linalg.pinv(directions.double())
    for k in (1, 2, 3, 99):
        top, rest = (along(inverse, part.sum(2)) for part in (shares[:, :, :k], shares[:, :, k:]))
        for edit, taken in ((keep_filters, rest), (remove_filters, top)):
            error = edit(layer, k, spectrum)(x) - (y - taken)
            assert error.norm() <= 1e-5 * max(y.norm(), taken.norm())
    return spectrum


@both_kinds
def test_sixteen_bit_images(count):
    layer, _ = unequal("conv", "weights", 65535)
    x = torch.randint(65536, (4, 16, 32, 32)).float()
    spectrum = assert_whole(layer, x, some_directions(layer, count and 8))
    assert_close(keep_filters(layer, 2)(x), output(layer, x), 1e-5)
    assert_close(spectrum.contributions(x).sum(2), spectrum.reconstruct(x), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LAYERS)
@both_kinds
def test_any_ratio(count, name, kind):
    for ratio in (1e-8, 1e-3, 0.2, 5, 30, 1e4, 1e8):
        layer, x = unequal(name, kind, ratio)
        assert_whole(layer, x, some_directions(layer, count))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ratio", [1e-17, 1e17])
@pytest.mark.parametrize("name", LAYERS)
@both_kinds
def test_ratios_beyond_float64s_digits(count, name, ratio, dtype):
    layer, x = unequal(name, "weights", ratio)
    layer.to(dtype)
    assert_whole(layer, x.to(dtype), some_directions(layer, count))


@pytest.mark.parametrize("ratio", [1e-6, 4, 1e6])
def test_on_every_backend(ratio, backend):
    """A ratio of 4 is still solved in float32, which Triton does by Jacobi."""
    layer = BConv2D(8, 2, 5, bias=True).requires_grad_(False)
    layer.weight_u /= ratio
    layer.weight_v /= ratio
    x, directions = ratio * torch.randn(1, 8, 8, 8), torch.tensor([[1.0, -1.0]])
    spectrum, y = decompose(layer, directions), output(layer, x)
    assert (spectrum.precise is None) == (ratio == 4)
    assert_close(spectrum.reconstruct(x), along(directions, y), 1e-5)
    halves = (edit(layer, 2, spectrum)(x) for edit in (keep_filters, remove_filters))
    assert_close(along(directions, sum(halves)), along(directions, y), 1e-5)


@both_kinds
def test_ordinary_layers_stay_in_float32(count):
    for layer in (BConv2D(32, 32, 7, bias=True), FCBilinear(512, 64, bias=True)):
        directions = some_directions(layer, count)
        layer.weight_u.data[:, 0] = layer.weight_v.data[:, 0] = 0
        for parameter, factor in zip(layer.parameters(), [1e20, 1e-20] * 2, strict=True):
            parameter.data *= factor
        assert decompose(layer, directions).precise is None


@both_kinds
def test_forms_and_similarities(count):
    (a, _), (b, _) = (unequal("dense", "U against V", 1e6) for _ in "ab")
    directions = some_directions(a, count)
    expected = forms(a, directions)
    for part in (slice(-1), -1):
        assert_close(b_sym(a, directions)[:, part, :-1], expected[:, part, :-1], 1e-5)
    first, second = decompose(a, directions), decompose(b, directions)
    cosines = torch.cosine_similarity(expected.flatten(1), forms(b, directions).flatten(1))
    assert_close(form_similarity(first, second), cosines, 1e-5)
    assert_close(eigenvalue_similarity(first, second), cosines.clamp_min(0), 1e-5)


@both_kinds
def test_gradients(count):
    layer = unequal("dense", "weights", 1e4)[0].requires_grad_()
    directions, parameters = some_directions(layer, count), list(layer.parameters())
    losses = decompose(layer, directions).eigenvalues, b_sym(layer, directions)
    grads = (torch.autograd.grad(loss.square().sum(), parameters) for loss in losses)
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected, 1e-5)


@both_kinds
def test_the_precision_survives_selecting_converting_and_saving(count, tmp_path):
    layer, x = unequal("conv", "one bias", 1e6)
    directions = some_directions(layer, count)
    expected = along(directions, output(layer, x))
    for source in (layer, copy.deepcopy(layer).double()):
        decompose(source, directions).save(tmp_path / "file")
        s = Spectrum.load(tmp_path / "file").to(torch.float32).to("cpu").detach()
        s = s[1:].top(99).take(range(s.eigenvalues.shape[1])[::-1])
        assert_close(s.reconstruct(x), expected[:, 1:], 1e-5)


def test_changed_eigenvalues_count():
    layer, x = unequal("dense", "weights", 1e6)
    s = decompose(layer, some_directions(layer, 2))
    doubled = dataclasses.replace(s, eigenvalues=2 * s.eigenvalues)
    assert_close(doubled.reconstruct(x), 2 * s.reconstruct(x), 1e-5)
    cut = dataclasses.replace(s, eigenvalues=s.eigenvalues[:, :1], vectors=s.vectors[:, :1])
    assert_close(cut.reconstruct(x), s.top(1).reconstruct(x), 1e-5)


@both_kinds
def test_a_spectrum_of_other_small_weights_is_refused(count):
    layer, _ = unequal("dense", "weights", 1e6)
    spectrum = decompose(layer, some_directions(layer, count))
    layer.weight_u *= 1.01
    with pytest.raises(ValueError, match="not the whole spectrum of this layer"):
        keep_filters(layer, 1, spectrum)


def test_a_file_of_version_1_opens_whole_and_gives_accurate_edits():
    """Release 0.2.0 wrote it, of this layer. Its small eigenvalues are rounding errors."""
    layer = BConv2D(2, 2, (1, 2), (2, 1), 1, bias=True, padding_mode="reflect")
    layer.weight_u.data = torch.arange(8.0).sin().view(2, 2, 1, 2) / 65535
    layer.weight_v.data = torch.arange(8.0).square().cos().view(2, 2, 1, 2) / 65535
    layer.bias_u.data, layer.bias_v.data = torch.tensor([[0.5, -1], [1, 0.25]])
    file = Path(__file__).with_name("spectrum-v1.safetensors")
    old, new = Spectrum.load(file), decompose(layer, [[1, 2], [-1, 1]])
    assert (old.patches, old.residual) == (new.patches, False)
    for name, stored in load_file(file).items():
        assert torch.equal(getattr(old, name), stored)
    x = some_input(layer)
    assert_close(old.reconstruct(x), new.reconstruct(x), 1e-2)
    x = x * 65535
    assert_close(keep_filters(layer, 3, old)(x), keep_filters(layer, 3, new)(x), 1e-5)
