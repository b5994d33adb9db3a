import io

import pytest
import torch
from torch import nn

import bconv
from bconv.report.attribution_plot import plot_attribution
from tests.circuits.models import blocks, first


def test_the_figure_shows_the_samples_own_shares():
    model, x = blocks(), torch.randn(2, 4, 8, 8)
    a = bconv.attribute(model, x, 0, first)
    spectra = {name: bconv.decompose(model[int(name)]) for name in a.products}
    figure = plot_attribution(a, spectra, sample=1)
    figure.savefig(io.BytesIO(), dpi=30)
    (_, _, pixels, bars), products, filters = (row.axes for row in figure.subfigs)

    def drawn(axes):
        return torch.from_numpy(axes.images[0].get_array().data).float()

    torch.testing.assert_close(drawn(pixels), a.input[1].sum(0))
    torch.testing.assert_close(drawn(products[1]), a.products["1"][1].sum(0))
    sums = [float(shares[1].sum()) for shares in a.products.values()]
    assert [bar.get_width() for bar in bars.patches] == pytest.approx(sums)
    shares = torch.cat([a.filters(name, each)[1].flatten() for name, each in spectra.items()])
    largest = shares[shares.abs().argsort(descending=True)[:6]]
    torch.testing.assert_close(torch.stack([drawn(axes).sum() for axes in filters]), largest)


def test_a_filter_is_named_by_its_channel_and_not_by_its_row():
    model = blocks()
    a = bconv.attribute(model, torch.randn(1, 4, 8, 8), 0, first)
    figure = plot_attribution(a, {"1": bconv.decompose(model[1])[[3]]})
    assert "\nchannel 3, filter " in figure.subfigs[-1].axes[0].get_title()


@pytest.mark.parametrize("shape", [(3, 6, 5), (6, 5, 3), (1, 6, 5), (6, 5)])
def test_any_layout_of_images_and_no_products(shape):
    a = bconv.attribute(nn.Tanh(), torch.randn(1, *shape), 0, first)
    assert [axes.images[0].get_size() for axes in plot_attribution(a).axes] == [(6, 5)] * 3


def test_bad_arguments_are_refused():
    a = bconv.attribute(nn.Tanh(), torch.randn(2, 5), 0, first)
    with pytest.raises(ValueError, match="must be images"):
        plot_attribution(a)
    with pytest.raises(ValueError, match="sample must be a whole number from 0 to 1"):
        plot_attribution(a, sample=2)
    with pytest.raises(TypeError, match="spectra must be a dict"):
        plot_attribution(a, [])
    with pytest.raises(TypeError, match="must come from attribute"):
        plot_attribution(a.input)
