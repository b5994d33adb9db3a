"""Each measure, on the true operator."""

import math

import pytest
import torch

from bconv.algebra import make_task, measures
from bconv.algebra.tasks import logarithm_order


@pytest.mark.parametrize("p", [7, 12, 97])
def test_addition_has_equal_power_along_the_diagonal(p):
    found, _ = measures.fourier_measures(make_task("add", p).true_interactions())
    assert list(found.values()) == pytest.approx([math.log(p), math.log(p - 1), 1])


def test_a_constant_matrix_has_no_entropy():
    assert set(measures.fourier_measures(torch.ones(2, 4, 4).double())[0].values()) == {0}


@pytest.mark.parametrize("p", [5, 13, 97])
def test_multiplication_is_addition_of_logarithms(p):
    ordered = measures.by_logarithm(make_task("mul", p).true_interactions(), logarithm_order(p))
    assert ordered.equal(make_task("add", p - 1).true_interactions())


def test_only_primes_have_logarithms():
    assert [p for p in range(2, 20) if logarithm_order(p)] == [2, 3, 5, 7, 11, 13, 17, 19]


def test_ranks_of_the_true_operators():
    values = measures.centred_singular_values(make_task("add", 11).true_interactions())
    assert values[3].tolist() == pytest.approx([1] * 10 + [0], abs=1e-12)
    assert set(measures.energy_ranks(values, 0.9).tolist()) == {9}
    assert set(measures.energy_ranks(values, 0.99).tolist()) == {10}

    values = measures.centred_singular_values(make_task("mul", 11).true_interactions())
    assert values[3].tolist() == pytest.approx([1] * 9 + [1 / 11, 0], abs=1e-12)
    assert measures.energy_ranks(values, 0.99).tolist() == [1] + [9] * 10
    assert measures.energy_ranks(torch.zeros(1, 4), 0.9).tolist() == [0]


def test_the_true_cycle_is_sharp_and_right_for_ever():
    transition = measures.transition_matrix(make_task("cycle", 9).true_interactions().log())
    assert not measures.entropy(transition, 0).any()
    assert measures.exact_horizon(measures.power_accuracies(transition)) == measures.HORIZON


def test_a_lazy_cycle_falls_behind():
    """It stays put with chance 0.3, so in k steps it most likely stays ⌊0.3(k + 1)⌋ times."""
    step = make_task("cycle", 50).true_interactions()[:, :, 0]
    transition = 0.7 * step + 0.3 * torch.eye(50)
    entropy = -(0.7 * math.log(0.7) + 0.3 * math.log(0.3))
    assert measures.entropy(transition, 0).tolist() == pytest.approx([entropy] * 50)
    assert measures.exact_horizon(measures.power_accuracies(transition)) == 2


def test_measures_in_parts_follow_their_definitions(monkeypatch):
    monkeypatch.setattr(measures, "_ELEMENTS_IN_CACHE", 80)
    matrices = torch.randn(7, 6, 6).double() + 0.5
    power = torch.fft.fft2(matrices).abs().square()
    shares = power / power.sum((1, 2), keepdim=True)
    found, mean_shares = measures.fourier_measures(matrices)
    assert found["entropy"] == pytest.approx(-(shares * shares.log()).sum().item() / 7)
    torch.testing.assert_close(mean_shares, shares.mean(0))
    centring = torch.eye(6).double() - 1 / 6
    expected = torch.linalg.svdvals(centring @ matrices @ centring)
    torch.testing.assert_close(measures.centred_singular_values(matrices), expected)
