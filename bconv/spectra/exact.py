"""Finds all eigenpairs without the D×D matrix, in the span of U's and V's rows."""

from typing import Any

import torch
from torch import Tensor

from bconv.spectra.backend import matmul
from bconv.spectra.dense import dense_forms
from bconv.spectra.eigensolver import eigenpairs
from bconv.spectra.forms import Forms
from bconv.spectra.memory import check_fits
from bconv.spectra.patches import check_range
from bconv.spectra.scales import coordinate_sizes

# Written-out rows are held about this many times over: as they are built, and as their factors.
ROW_COPIES = 4


def check_all_fit(forms: Forms) -> None:
    size, remedy = forms.window.size, "Pass fewer directions at a time, or a small top=k"
    check_fits("the filters", (len(forms.mix), forms.rank, size), forms.rows, remedy)
    if forms.is_spatial:
        shape = (ROW_COPIES, forms.row_count, size)
        check_fits("a workspace", shape, forms.rows, "Pass smaller directions, or a small top=k")


def all_pairs(forms: Forms, graded: bool) -> tuple[Tensor, Tensor]:
    """Differentiable values [m, r] by falling magnitude, and vectors [m, r, D]."""
    branches, mix = forms.written_out()
    rows = branches.flatten(0, 1)
    # Householder's basis is orthonormal whatever the rank. An eigenvalue's gradient lies in its
    # span, so the basis can be a constant, and QR's own gradient, NaN at U = V, is not needed.
    basis, triangle = _graded_qr(branches.detach()) if graded else torch.linalg.qr(rows.detach().T)
    in_u, in_v = _Coordinates.apply(rows, basis, triangle).chunk(2)
    cores = dense_forms(in_u, in_v, mix, rows.dtype)
    check_range(cores)
    values, vectors = eigenpairs(cores, graded)
    filters = matmul(vectors.detach().flatten(0, 1), basis.T)
    return values, filters.view(len(mix), forms.rank, forms.window.size)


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
