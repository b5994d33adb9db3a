"""Measures the entropy and rank of interaction matrices [classes, a, b]. Entropies are in nats."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bconv.spectra.threads import map_over_threads

# Powers of the transition matrix are followed this far.
HORIZON = 200
_ELEMENTS_IN_CACHE = 1 << 18


def centre_classes(matrices: Tensor) -> Tensor:
    """Subtracts the mean over the classes. Softmax ignores it, so no measure may depend on it."""
    return matrices - matrices.mean(0)


def fourier_power(matrices: Tensor) -> Tensor:
    coefficients = torch.fft.fft2(matrices)
    return coefficients.real.square().addcmul_(coefficients.imag, coefficients.imag)


def entropy(weights: Tensor, axis: int) -> Tensor:
    """The entropy of the weights' shares along an axis; 0 where all are zero."""
    total = weights.sum(axis, keepdim=True)
    return torch.special.entr(weights / total.where(total > 0, 1)).sum(axis)


def fourier_measures(matrices: Tensor) -> tuple[dict[str, float], Tensor]:
    """The Fourier measures, and each bin's share of the power, as means over the classes.

    The diagonal's share is of the power outside the constant bin.
    """
    sums, shares = matrices.new_zeros(3), torch.zeros_like(matrices[0])
    for part in _parts(matrices):
        power = fourier_power(part)
        varying, diagonal = power.flatten(1)[:, 1:], power.diagonal(0, 1, 2)[:, 1:]
        sides = torch.stack([power[:, 0, 0], varying.sum(1)], 1)
        totals, without_constant = sides.sum(1).clamp_min(1e-300), entropy(varying, 1)
        # The choice between the constant bin and the rest, and then that among the rest.
        whole = entropy(sides, 1) + sides[:, 1] / totals * without_constant
        on_diagonal = diagonal.sum(1) / sides[:, 1].clamp_min(1e-300)
        sums += torch.stack([whole, without_constant, on_diagonal]).sum(1)
        shares += torch.tensordot(1 / totals, power, 1)
    names = ("entropy", "entropy_without_constant", "diagonal_share")
    return dict(zip(names, (sums / len(matrices)).tolist(), strict=True)), shares / len(matrices)


def _parts(matrices: Tensor) -> Sequence[Tensor]:
    return matrices.split(max(1, _ELEMENTS_IN_CACHE // matrices[0].numel()))


def by_logarithm(matrices: Tensor, order: Sequence[int]) -> Tensor:
    """Non-zero classes and inputs in the order g⁰, g¹, ..., where a product is a sum."""
    places = torch.tensor(order)
    return matrices[places[:, None, None], places[:, None], places]


def centred_singular_values(matrices: Tensor) -> Tensor:
    """Singular values [classes, p], after each row's and each column's mean is taken out."""

    def of_part(part: Tensor) -> Tensor:
        centred = part - part.mean(1, keepdim=True)
        return torch.linalg.svdvals(centred.sub_(centred.mean(2, keepdim=True)))

    return torch.cat(
        map_over_threads(lambda some: torch.cat([*map(of_part, _parts(some))]), matrices)
    )


def energy_ranks(singular_values: Tensor, share: float) -> Tensor:
    """For each class, how many singular values hold that share of the energy."""
    energy = singular_values.square().cumsum(1)
    return (energy < (share - 1e-9) * energy[:, -1:]).sum(1) + (energy[:, -1] > 0)


def transition_matrix(matrices: Tensor) -> Tensor:
    """T[t, h]: the chance that a cycle's model sends h to t."""
    return matrices[:, :, 0].softmax(0)


def power_accuracies(transition: Tensor) -> list[float]:
    """For k = 1 to HORIZON, the share of the h for which Tᵏ's likeliest target is h + k."""
    states, power, accuracies = torch.arange(len(transition)), transition, []
    for k in range(1, HORIZON + 1):
        right = power.max(0).indices == (states + k) % len(states)
        accuracies.append(float(right.double().mean()))
        power = transition @ power
    return accuracies


def exact_horizon(accuracies: Sequence[float]) -> int:
    """The largest k up to which every power is always right."""
    return next((k for k, accuracy in enumerate(accuracies) if accuracy < 1), len(accuracies))
