"""Eigenfilters without the D×D matrix: each form lives in the span of U's and V's rows."""

from typing import Any

import torch
from torch import Tensor

from bconv.spectra.arguments import Directions, as_directions
from bconv.spectra.backend import matmul, no_autocast
from bconv.spectra.channels import channel_eigenpairs
from bconv.spectra.dense import dense_forms
from bconv.spectra.eigensolver import eigenpairs
from bconv.spectra.memory import check_fits
from bconv.spectra.patches import Layer, Patches, branch_rows, count_non_finite, has_residual
from bconv.spectra.scales import coordinate_sizes, is_graded
from bconv.spectra.spectrum import Spectrum

# Entries this close to a filter's largest count as tied, so that rounding does not pick the sign.
TIE = 1e-3


def decompose(layer: Layer, directions: Directions | None = None) -> Spectrum:
    """The exact spectrum of the layer's product along each row of `directions` [m, C_out].

    None stands for the output channels themselves. Eigenvalues fall in magnitude, the positive
    one first on a tie. A filter's largest entry is positive; on a tie, the first of them.
    The eigenvalues are differentiable in the weights and the directions; the filters are not.
    Directions may be linearly dependent. A layer whose biases, or whose weights on some inputs,
    are far larger or smaller than the rest is decomposed in float64, and the result is rounded.

        s = decompose(BConv2D(8, 16, 3), torch.randn(4, 16))
        s.eigenvalues.shape, s.filters.shape  # [4, 32] and [4, 32, 8, 3, 3]
    """
    rows, patches = torch.stack(branch_rows(layer)), Patches.of(layer)
    mix, dtype = None if directions is None else as_directions(directions, rows[0]), rows.dtype
    _check_memory(rows, mix)
    with no_autocast(rows.device):
        if graded := is_graded(rows, mix, patches):
            rows = rows.double()
            _check_memory(rows, mix)
        if mix is None:
            values, vectors = channel_eigenpairs(rows)
        else:
            values, vectors = _along(rows, mix.to(rows), graded)
    _check_range(rounded := values.to(dtype))
    _fix_signs(vectors.flatten(0, 1))
    mix = None if mix is None else mix.detach().clone()
    precise = (values.detach(), vectors) if graded else None
    return Spectrum(rounded, vectors.to(dtype), mix, patches, has_residual(layer), precise)


def _along(branches: Tensor, mix: Tensor, graded: bool) -> tuple[Tensor, Tensor]:
    rows = branches.flatten(0, 1)
    rank, size = min(rows.shape), rows.shape[1]
    # Householder's basis is orthonormal whatever the rank. An eigenvalue's gradient lies in its
    # span, so the basis can be a constant, and QR's own gradient, NaN at U = V, is not needed.
    basis, triangle = _graded_qr(branches.detach()) if graded else torch.linalg.qr(rows.detach().T)
    in_u, in_v = _Coordinates.apply(rows, basis, triangle).chunk(2)
    cores = dense_forms(in_u, in_v, mix, rows.dtype)
    _check_range(cores)
    values, vectors = eigenpairs(cores, graded)
    return values, matmul(vectors.detach().flatten(0, 1), basis.T).view(len(mix), rank, size)


def _graded_qr(branches: Tensor) -> tuple[Tensor, Tensor]:
    """[U; V]ᵀ = basis · coordinates, such that large weights leave no rounding in small ones.

    Elimination, largest inputs first, confines those to the first few vectors of the basis.
    """
    rows, order = branches.flatten(0, 1), coordinate_sizes(branches).argsort(descending=True)
    largest = rows.abs().amax(1, keepdim=True)
    pivots, lower, upper = torch.linalg.lu((rows / largest.where(largest > 0, 1))[:, order])
    basis, triangle = torch.linalg.qr(upper.T)
    return basis[order.argsort()], triangle @ (largest * pivots @ lower).T


class _Coordinates(torch.autograd.Function):
    """rows · basis, which QR has already given as the transposed triangle."""

    @staticmethod
    def forward(rows: Tensor, basis: Tensor, triangle: Tensor) -> Tensor:
        return triangle.T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.saved_tensors[0].T, None, None


def _fix_signs(vectors: Tensor) -> None:
    highest, lowest = vectors.amax(1), vectors.amin(1)
    leading, largest = highest + lowest, torch.maximum(highest, -lowest)
    # Searching is slow, so only rows whose extremes tie are searched.
    (tied,) = (leading.abs() <= TIE * largest).nonzero(as_tuple=True)
    if len(tied):
        rows = vectors.index_select(0, tied)
        first = (rows.abs() >= (1 - TIE) * largest[tied, None]).max(1, keepdim=True).indices
        leading[tied] = rows.gather(1, first)[:, 0]
    vectors *= leading.sign()[:, None]


def _check_memory(rows: Tensor, mix: Tensor | None) -> None:
    if mix is not None:
        _, channels, size = rows.shape
        shape = (len(mix), min(2 * channels, size), size)
        check_fits("the filters", shape, rows, "Pass fewer directions at a time")


def _check_range(tensor: Tensor) -> None:
    if count_non_finite(tensor):
        raise OverflowError(
            f"the eigenvalues are too large for {tensor.dtype}; scale the weights or the "
            "directions down, or use layer.double()"
        )
