import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bconv import (
    BConv2D,
    FCBilinear,
    Spectrum,
    decompose,
    eigenvalue_similarity,
    form_similarity,
)
from tests.oracle import assert_close
from tests.spectra.support import (
    LAYERS,
    along,
    both_kinds,
    every_layer,
    forms,
    output,
    some_directions,
    some_input,
)


def with_eigenvalues(*rows):
    """Squares of the inputs, weighted by the rows."""
    layer = FCBilinear(len(rows[0]), len(rows[0]))
    layer.weight_u.data, layer.weight_v.data = (torch.eye(len(rows[0])) for _ in "uv")
    return decompose(layer, rows)


def test_activations_are_convolutions_with_the_filters():
    layer = LAYERS["grouped"]()
    x, s = some_input(layer), decompose(layer, some_directions(layer, 2))
    geometry = (layer.stride, layer.padding, layer.dilation)
    expected = torch.conv2d(x.double(), s.filters[1].double(), s.offsets[1].double(), *geometry)
    assert_close(s.activations(x)[:, 1], expected)
    assert_close(s.activations(x[0])[1], expected[0])
    assert_close(s.contributions(x)[:, 1], s.eigenvalues[1, :, None, None] * expected**2)


@every_layer
@both_kinds
def test_reconstruction_and_its_input_gradient(make, count):
    layer = make().double()
    x, directions = some_input(layer).requires_grad_(), some_directions(layer, count)
    spectrum, expected = decompose(layer, directions), along(directions, output(layer, x))
    assert_close(spectrum.reconstruct(x[0]), expected[0], 1e-12)
    assert_close(spectrum[[2, 0]].reconstruct(x), expected[:, [2, 0]], 1e-12)
    gradient = torch.func.grad(lambda x: spectrum.reconstruct(x).sum())(x)
    assert_close(gradient, torch.autograd.grad(expected.sum(), x)[0], 1e-12)


def test_a_half_precision_layers_own_input_and_a_list_of_directions():
    layer = LAYERS["biased residual"]().bfloat16()
    x, directions = some_input(layer), some_directions(layer, 2)
    spectrum = decompose(layer, list(directions)).detach()
    assert not spectrum.eigenvalues.requires_grad
    assert_close(spectrum.reconstruct(x), along(directions, output(layer, x)))


@pytest.mark.parametrize("k", [0, 1, 3, 99])
def test_the_top_filters_and_the_residual(k):
    layer = LAYERS["biased residual"]().double()
    x, directions = some_input(layer), some_directions(layer, 2)
    s = decompose(layer, directions)
    expected = s.contributions(x)[:, :, :k].sum(2) + along(directions, x)
    assert_close(s.top(k).reconstruct(x), expected, 1e-12)


def test_choosing_directions_and_filters():
    s = with_eigenvalues([1, -4, 2], [5, 3, -1])
    assert s.take(s.extremes()).eigenvalues.tolist() == [[2, -4], [5, -1]]
    assert s.take([-1]).filters.tolist() == [[[1, 0, 0]], [[0, 0, 1]]]
    assert s[1].eigenvalues.tolist() == s[1:].eigenvalues.tolist() == [[5, 3, -1]]
    assert [len(each) for each in s] == [1, 1]


def test_numpy_arguments_and_two_indices():
    layer, directions = FCBilinear(6, 3), np.arange(6.0).reshape(2, 3)
    spectrum = decompose(layer, directions[::-1])
    assert spectrum.directions.tolist() == [[3, 4, 5], [0, 1, 2]]
    assert torch.equal(spectrum.take(np.arange(6)[::-1]).vectors, spectrum.vectors.flip(1))
    with pytest.raises(TypeError, match="must be real"):
        decompose(layer, 1j * directions)
    with pytest.raises(TypeError, match="by direction alone"):
        spectrum[0, 1]


def test_effective_rank():
    ranks = with_eigenvalues([3, -3, 3], [0, 7, 0], [0, 0, 0], [2, 1, -1]).effective_rank()
    assert_close(ranks, torch.tensor([3, 1, 0, 2**1.5]))


def test_effective_rank_as_a_penalty_with_a_dead_channel():
    layer = FCBilinear(5, 2)
    layer.weight_u.data[0] = 0
    (grad,) = torch.autograd.grad(decompose(layer).effective_rank().sum(), layer.weight_u)
    assert not grad[0].any()
    assert grad[1].isfinite().all() and grad[1].any()


@both_kinds
def test_form_similarity_is_the_cosine_of_the_dense_forms(count):
    a, b = (LAYERS["grouped"]().double() for _ in "ab")
    directions = some_directions(a, count)
    first, second = (torch.nn.functional.normalize(forms(x, directions).flatten(1)) for x in (a, b))
    spectra = decompose(a, directions), decompose(b, directions)
    assert_close(form_similarity(*spectra, pairwise=True), first @ second.T, 1e-12)
    assert_close(form_similarity(*spectra), (first * second).sum(1), 1e-12)
    assert (eigenvalue_similarity(*spectra) >= form_similarity(*spectra)).all()


def test_eigenvalue_similarity_ignores_the_basis_and_the_scale():
    a, b = with_eigenvalues([3, -4, 0], [0, 0, 0]), with_eigenvalues([-8, 6], [-1e-30, 0])
    expected = torch.tensor([[1, 0.8], [0, 0]])
    assert_close(eigenvalue_similarity(a, b, pairwise=True), expected)
    assert_close(eigenvalue_similarity(a, b), expected.diagonal())


@every_layer
@both_kinds
def test_save_and_load(make, count, tmp_path):
    layer = make()
    x, s = some_input(layer), decompose(layer, some_directions(layer, count)).top(3)
    s.save(tmp_path / "file")
    loaded = Spectrum.load(tmp_path / "file")
    assert loaded.patches == s.patches
    assert torch.equal(loaded.reconstruct(x), s.reconstruct(x))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    with_eigenvalues([1]).save(tmp_path / "file")

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        with_eigenvalues([2]).save(tmp_path / "file")
    assert Spectrum.load(tmp_path / "file").eigenvalues.item() == 1


def test_bad_files(tmp_path):
    file = tmp_path / "file"
    with pytest.raises(FileNotFoundError, match="no spectrum"):
        Spectrum.load(file)
    with_eigenvalues([1, 2]).save(file)
    os.truncate(file, file.stat().st_size - 4)
    with pytest.raises(ValueError, match="cut off"):
        Spectrum.load(file)
    layer = '{"patches": {"shape": [3], "biased": false}, "residual": false}'
    for metadata, message in [
        ({"format": "bconv-agent", "version": "1"}, "not a bconv spectrum"),
        ({"format": "bconv-spectrum", "version": "2"}, "upgrade bconv"),
        ({"format": "bconv-spectrum", "version": "1"}, "does not hold a whole spectrum"),
        ({"format": "bconv-spectrum", "version": "1", "layer": layer}, "must have shapes"),
    ]:
        save_file({"eigenvalues": torch.ones(1, 2), "vectors": torch.ones(1, 2, 2)}, file, metadata)
        with pytest.raises(ValueError, match=message):
            Spectrum.load(file)


def test_errors():
    s = decompose(BConv2D(2, 3, 3))
    with pytest.raises(ValueError, match=r"x must be .* \[N, 2, H, W\]; got \[1, 3, 5, 5\]"):
        s.activations(torch.ones(1, 3, 5, 5))
    with pytest.raises(TypeError, match=r"x is torch\.float64 but spectrum is torch\.float32"):
        s.reconstruct(torch.ones(1, 2, 5, 5, dtype=torch.float64))
    with pytest.raises(ValueError, match="k must be 0 or more; got -1"):
        s.top(-1)
    with pytest.raises(ValueError, match=r"indices must have shape \[k\] or \[3, k\]"):
        s.take([[0], [1]])
    with pytest.raises(ValueError, match="pairwise=True"):
        form_similarity(s, s[:2])
    with pytest.raises(ValueError, match="filters of one shape"):
        form_similarity(s, decompose(BConv2D(2, 3, 3, bias=True)))


def test_chosen_channels_keep_their_numbers(tmp_path):
    layer = BConv2D(2, 32, 3)
    decompose(layer)[[24, 16]].top(1).save(tmp_path / "two")
    chosen = Spectrum.load(tmp_path / "two")
    assert chosen.labels == ["channel 24", "channel 16"]
    assert chosen[1].labels == ["channel 16"] and chosen[:0].labels == []
    assert decompose(layer, 2 * torch.eye(32)[3:5]).labels == ["direction 0", "direction 1"]
