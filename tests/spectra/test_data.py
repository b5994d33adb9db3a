"""Ranking by variance, and edits that keep the mean of what they drop."""

import pytest
import torch

from bconv import FCBilinear, decompose, keep_filters, remove_filters
from bconv.spectra import data
from tests.oracle import assert_close
from tests.spectra.support import both_kinds, every_layer, output, some_directions, some_input


@every_layer
@both_kinds
def test_moments_in_parts_and_in_batches(make, count, monkeypatch):
    layer = make()
    x, spectrum = some_input(layer) + 1, decompose(layer, some_directions(layer, count))
    values = spectrum.contributions(x).double().movedim(0, -1).flatten(2)
    monkeypatch.setattr(data, "CHUNK_VALUES", 1)
    for given in (x, (batch for batch in (x[:1], x[:0], x[1:]))):
        means, variances = spectrum.moments(given)
        assert_close(means, values.mean(2))
        assert_close(variances, values.var(2, correction=0))


def test_the_ranking_follows_the_data():
    layer = FCBilinear(3, 3)
    layer.weight_u.data, layer.weight_v.data = torch.eye(3), torch.eye(3)
    x = torch.randn(500, 3) * torch.tensor([0, 1, 10]) + torch.tensor([20, 0, 0])
    ranked = decompose(layer, [[3, 2, -1]]).by_variance(x)
    assert ranked.eigenvalues.tolist() == [[-1, 2, 3]]
    kept = keep_filters(layer, 1, ranked)(x) @ ranked.directions[0]
    assert_close(kept, -x[:, 2].square())


@every_layer
@both_kinds
@pytest.mark.parametrize("edit", [keep_filters, remove_filters])
def test_an_edit_keeps_each_channels_mean(make, count, edit):
    layer = make()
    x, directions = some_input(layer) + 1, some_directions(layer, count)
    plain, shifted = edit(layer, 1, directions), edit(layer, 1, directions, mean_on=x.split(2))
    axes = [0, *range(2, x.dim())]
    shift = (output(layer, x) - plain(x)).mean(axes, keepdim=True)
    assert_close(shifted(x).mean(axes), output(layer, x).mean(axes))
    assert_close(shifted(2 * x), plain(2 * x) + shift)


def test_the_shift_is_the_dropped_filters_mean():
    layer, directions, x = FCBilinear(9, 5), torch.randn(2, 5), torch.randn(50, 9)
    spectrum = decompose(layer, directions)
    expected = spectrum.top(2).reconstruct(x) + spectrum.moments(x)[0][:, 2:].sum(1)
    assert_close(keep_filters(layer, 2, spectrum, mean_on=x)(x) @ directions.T, expected)


def test_errors():
    layer = FCBilinear(3, 2)
    with pytest.raises(ValueError, match="data must hold at least one input"):
        decompose(layer).by_variance(torch.empty(0, 3))
    with pytest.raises(TypeError, match=r"data must be a tensor of inputs.*got tuple"):
        decompose(layer).moments([(torch.ones(1, 3), torch.ones(1))])
    with pytest.raises(ValueError, match=r"mean_on must be the layer's input.*got \[2, 4\]"):
        keep_filters(layer, 1, mean_on=torch.ones(2, 4))
    with pytest.raises(ValueError, match="mean_on must be finite"):
        keep_filters(layer, 1, mean_on=torch.full((2, 3), torch.nan))
