import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import bconv
from tests.circuits.models import assert_close, blocks, example, first, per_sample
from tests.nn import user_models
from tests.nn.formulas import PRODUCTS, Formula, images


@pytest.fixture
def case():
    model, (x, baseline) = blocks().double(), torch.randn(2, 3, 4, 8, 8, dtype=torch.float64)
    return model, x, baseline, bconv.attribute(model, x, baseline, first)


def test_a_filters_share_is_its_eigenvalue_times_the_sum_and_the_difference(case):
    model, x, baseline, a = case
    spectrum = bconv.decompose(model[0]).detach()
    now, before = spectrum.activations(x), spectrum.activations(baseline)
    terms = spectrum.eigenvalues[..., None, None] * (now + before) * (now - before)
    shares = a.filters("0", spectrum, by_place=True)
    assert_close(shares, terms * a.multipliers["0"][:, :, None])
    assert_close(shares.sum(2), a.products["0"])
    assert_close(a.filters("0", spectrum.top(1)), shares[:, :, :1].sum((3, 4)))


@pytest.mark.parametrize("count", [4, 7])
def test_any_directions_that_span_the_channels_add_up_to_the_product(case, count):
    model, _, _, a = case
    shares = a.filters("1", bconv.decompose(model[1], torch.randn(count, 4)), by_place=True)
    assert_close(shares.sum((1, 2)), a.products["1"].sum(1))


def test_a_direction_may_cover_the_whole_map_but_not_a_window(case):
    model, x, baseline, a = case
    spectrum = bconv.decompose(model[0], a.multipliers["0"][:1], top=4)
    change = (spectrum.contributions(x) - spectrum.contributions(baseline))[0, 0, :, 0, 0]
    assert_close(a.filters("0", spectrum)[0, 0], change.detach())
    with pytest.raises(ValueError, match="cover the whole map"):
        a.filters("0", bconv.decompose(model[0], torch.randn(1, 4, 2, 2)))


def test_a_logit_difference_goes_through_those_two_logits_filters(case):
    model, x, baseline, _ = case
    a = bconv.attribute(model, x, baseline, lambda y: y[:, 0] - y[:, 2])
    head = model[5].weight
    shares = a.filters("4", bconv.decompose(model[4], head - head.mean(0)))
    assert_close(per_sample(shares), a.total)
    assert shares[:, 1].abs().max() < 1e-12


@pytest.mark.parametrize("later", ["1", "4"])
def test_edges_add_up_to_the_shares_at_both_ends(case, later):
    model, x, baseline, a = case
    early, late = bconv.decompose(model[0]), bconv.decompose(model[int(later)])
    edges = a.edges("0", early, later, late)
    assert edges.shape == (3, 4, 2, len(late), 2)
    if later == "4":  # which has no skip path
        assert_close(edges.sum((3, 4)), a.filters("0", early))
        return
    # A later filter's share, less what it gets from the first block's skip path.
    with torch.no_grad():
        y, other = model[0](x), model[0](baseline)
    moved = late.activations(y - x) - late.activations(other - baseline)
    sums = late.eigenvalues[..., None, None] * (late.activations(y) + late.activations(other))
    assert_close(edges.sum((1, 2)), (sums * moved * a.multipliers["1"][:, :, None]).sum((3, 4)))


def test_the_pixels_behind_each_filter_add_up_at_both_ends(case):
    model, _, _, a = case
    spectrum = bconv.decompose(model[4])
    assert_close(a.input_through("4", spectrum), a.input)
    where = torch.rand(6, 2) < 0.5
    pixels = a.input_through("4", spectrum, where)
    assert_close(per_sample(pixels), per_sample(a.filters("4", spectrum) * where))


def test_the_kernels_give_float64s_edges(case, cpu_kernels):
    def edges(model, a):
        return a.edges("0", bconv.decompose(model[0]), "1", bconv.decompose(model[1])[:2])

    model, x, baseline, a = case
    exact = edges(model, a)
    assert_close(
        edges(model.float(), bconv.attribute(model, x.float(), baseline.float(), first)), exact
    )


@pytest.mark.parametrize("name", ["bimpala", "biased bimpala", "tdooms", "nafnet", "styles"])
def test_products_in_a_users_code_have_filters(name):
    model, x, baseline = example(name)
    a, layers = bconv.attribute(model, x, baseline, first), bconv.find_bilinear(model, x)
    assert layers and set(layers) <= set(a.products)
    for product, layer in layers.items():
        assert_close(
            per_sample(a.filters(product, bconv.decompose(layer))), per_sample(a.products[product])
        )


def test_a_spectrum_of_another_layer_is_refused(case):
    model, _, _, a = case
    early, late = bconv.decompose(model[0]), bconv.decompose(model[1])
    with pytest.raises(ValueError, match="do not add up to the product '0'"):
        a.filters("0", late)
    with pytest.raises(ValueError, match="not the spectrum of the product '4'"):
        a.filters("4", late)
    with pytest.raises(TypeError, match="must be a Spectrum"):
        a.filters("0", model[0])
    with pytest.raises(KeyError, match="no product named '2'"):
        a.filters("2", early)
    with pytest.raises(ValueError, match="computed after '1'"):
        a.edges("1", late, "0", early)


def two_alike(kind):
    if kind == "ours":
        return blocks(), torch.randn(2, 3, 4, 8, 8), ["0", "1"]
    if kind == "plain":
        model = nn.Sequential(user_models.Pair(4, 3), user_models.Pair(4, 3))
        return model, torch.randn(2, 3, 4, 8, 8), ["0.a*b", "1.a*b"]
    # Its rows span every filter.
    model = nn.Sequential(bconv.FCBilinear(4, 9), nn.Linear(9, 4), bconv.FCBilinear(4, 9))
    return model, torch.randn(2, 3, 4), ["0", "2"]


@pytest.mark.parametrize("kind", ["ours", "plain", "wide"])
@pytest.mark.parametrize("along", [False, True], ids=["channels", "directions"])
def test_a_part_of_another_layers_spectrum_is_refused(kind, along):
    model, (x, baseline), names = two_alike(kind)
    found, a = bconv.find_bilinear(model, x), bconv.attribute(model, x, baseline, first)
    directions = torch.randn(2, len(found[names[0]].weight_u)) if along else None
    own, other = (bconv.decompose(found[name], directions, top=1) for name in names)
    for use in (
        lambda spectrum: a.filters(names[0], spectrum),
        lambda spectrum: a.input_through(names[0], spectrum),
        lambda spectrum: a.edges(names[0], spectrum, names[1], other),
        lambda spectrum: bconv.patch(model, x, bconv.Part(names[0], filters=spectrum)),
    ):
        use(own)
        with pytest.raises(ValueError, match="filters are not those of the product"):
            use(other)
    if along:
        a.filters(names[0], replace(own, directions=torch.randn_like(directions)))


def test_a_part_from_earlier_weights_or_over_another_layers_whole_map_is_refused(case):
    model, x, baseline, a = case
    with pytest.raises(ValueError, match="filters are not those"):
        a.filters("0", bconv.decompose(model[1], a.multipliers["0"][:1], top=2))
    stale = bconv.decompose(model[0], torch.randn(2, 4), top=2)
    model[0].reset_parameters()
    with pytest.raises(ValueError, match="filters are not those"):
        bconv.attribute(model, x, baseline, first).filters("0", stale)


@pytest.mark.parametrize("kind", ["ours", "plain", "wide"])
@pytest.mark.parametrize("along", [False, True], ids=["channels", "directions"])
@pytest.mark.parametrize("top", [1, None])
def test_a_nearby_checkpoints_spectrum_is_refused(kind, along, top, tmp_path):
    model, (x, _), (name, _) = two_alike(kind)
    layer = bconv.find_bilinear(model, x)[name]
    spectrum = bconv.decompose(layer, torch.randn(2, len(layer.weight_u)) if along else None)
    (spectrum if top is None else spectrum.top(top)).save(tmp_path / "old")
    part = bconv.Part(name, filters=bconv.Spectrum.load(tmp_path / "old"))
    for dtype in (torch.float32, torch.float64):
        same = bconv.Part(name, filters=part.filters.to(dtype))
        bconv.patch(copy.deepcopy(model).to(dtype), x.to(dtype), same)
    bconv.patch(copy.deepcopy(model).bfloat16(), x.bfloat16(), part)
    rounded = part.filters.to(torch.bfloat16).to(x.dtype)
    bconv.patch(model, x, bconv.Part(name, filters=rounded))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + 0.01 * torch.randn_like(parameter)
    with pytest.raises(ValueError, match="with its present weights"):
        bconv.patch(model, x, part)


def test_a_hand_made_spectrum_stays_one(case, tmp_path):
    model, _, _, a = case
    own = bconv.decompose(model[0], torch.randn(2, 4), top=2)
    replace(own, directions=own.directions.flip(0))[:1].detach().save(tmp_path / "control")
    control = bconv.Spectrum.load(tmp_path / "control")
    assert control.is_hand_made and not own[0].top(1).to(torch.float32).is_hand_made
    assert a.filters("0", control).shape == (3, 1, 2)


def test_a_gated_or_permuted_product_has_no_filters():
    x, baseline = images(2, 4), images(2, 4)
    part = bconv.decompose(bconv.find_bilinear(Formula(PRODUCTS["pair"]), x)["a*b"]).top(1)
    for formula in (lambda m, x: m.a(x).tanh() * m.b(x), lambda m, x: m.a(x).mT * m.b(x).mT):
        with pytest.raises(ValueError, match="has no eigenfilters"):
            bconv.attribute(Formula(formula), x, baseline, first).filters("a*b", part)


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_that_is_found_has_its_name_and_its_filters(name):
    model, x = Formula(PRODUCTS[name]), images(2)
    ((key, layer),) = bconv.find_bilinear(model, x).items()
    a, spectrum = bconv.attribute(model, x, images(2), first), bconv.decompose(layer)
    assert list(a.products) == [key]
    if name not in ("channels last", "tokens"):
        assert_close(per_sample(a.filters(key, spectrum)), per_sample(a.products[key]))
        assert_close(a.filters(key, spectrum.top(1)), a.filters(key, spectrum)[..., :1])


NORMS = {
    "written out": lambda u: u * torch.rsqrt(u.pow(2).mean(-1, keepdim=True) + 1e-6),
    "as a quotient": lambda u: u / (u * u).sum(1, keepdim=True).sqrt(),
    "by head": lambda u: (v := u.view(2, 2, -1).float()) * v.square().mean(2, True).rsqrt(),
    "torch's": lambda u: torch.rms_norm(u, [6]),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norms_square_is_no_product(name):
    def formula(m, x):
        energy = m.b(x).square()
        return (
            NORMS[name](m.a(x)).sum()
            + NORMS[name](x).sum()
            + energy / energy.sum((2, 3), keepdim=True)
        )

    model, x = Formula(formula), images(2)
    found, a = bconv.find_bilinear(model, x), bconv.attribute(model, x, images(2), first)
    assert list(found) == list(a.products) == ["b**2"] and not found.near_misses


def test_a_replaced_product_keeps_its_name():
    model = nn.Sequential(user_models.Pair(4, 3), user_models.Pair(4, 3)).double()
    x, baseline, name = images(2), images(2), "0.a*b"
    found = bconv.find_bilinear(model, x)
    edited = bconv.keep_filters(found[name], 1)
    expected = bconv.attribute(nn.Sequential(edited, model[1]), x, baseline, first)
    with found.replace({name: edited}):
        a = bconv.attribute(model, x, baseline, first)
        patched = bconv.patch(model, x, bconv.Part(name, product=True))(baseline)
    assert list(a.products) == list(found)
    assert_close(a.products[name], expected.products["0"])
    assert_close(patched, model[1](edited(x)))
