"""The shortcuts for many directions, and for many patches, give what the definitions give."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from bconv import BConv2D, FCBilinear, b_sym, decompose, form_similarity
from bconv.spectra.span import shared_span
from tests.oracle import assert_close


def spectrum_of(layer, count=9):
    return decompose(layer, torch.randn(count, len(layer.weight_u)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_whole_spectra_of_one_layer_share_a_span(dtype):
    whole = spectrum_of(BConv2D(32, 32, 7, dtype=dtype))
    basis, coordinates = shared_span(whole.vectors)
    assert_close(coordinates @ basis, whole.vectors.double())
    assert shared_span(whole.top(63).vectors) is None
    nudged = whole.vectors.clone()
    nudged[3, 5, 7] += 1e-4
    assert shared_span(nudged) is None


@pytest.mark.parametrize("k", [3, 6])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_activations_on_many_patches(k, batched, mode):
    layer = BConv2D(8, 3, 5, padding=2, bias=True, padding_mode=mode)
    s, x = spectrum_of(layer).top(k), torch.randn((2,) * batched + (8, 33, 35), requires_grad=True)
    padded = F.pad(x.double(), (2,) * 4, "constant" if mode == "zeros" else mode)
    expected = F.conv2d(padded, s.filters.flatten(0, 1).double(), s.offsets.flatten().double())
    expected, actual = expected.unflatten(-3, (9, k)), s.activations(x)
    assert_close(actual, expected)
    assert actual.is_contiguous()
    grad = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (actual, expected)))


def test_activations_of_a_dense_layer_on_many_rows():
    s, x = spectrum_of(FCBilinear(20, 3)), torch.randn(7, 9, 20)
    assert_close(s.activations(x), torch.einsum("abd,mrd->abmr", x.double(), s.vectors.double()))


def test_pairwise_similarity_of_many_directions():
    layers = [BConv2D(4, 3, 3), BConv2D(4, 5, 3)]
    a, b = map(spectrum_of, layers, (9, 5))
    first, second = (
        F.normalize(b_sym(layer, s.directions).flatten(1).double())
        for layer, s in zip(layers, (a, b), strict=True)
    )
    assert (form_similarity(a, b, pairwise=True) - first @ second.T).abs().max() < 1e-6


def test_activations_on_many_rows_can_be_traced():
    s, x = spectrum_of(FCBilinear(20, 3)), torch.randn(2, 63, 20)
    assert_close(make_fx(lambda x: s.activations(x))(x[0])(x[1]), s.activations(x[1]).double())


def test_short_vectors_are_judged_by_their_own_length():
    assert shared_span(1e-7 * torch.randn(4, 2, 16)) is None
