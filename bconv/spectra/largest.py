"""Finds a layer's k eigenpairs of largest magnitude, from products with its forms' factors.

Whatever a search returns is checked against the weights. A direction that fails goes to the next
method, then to float64, and in the end to the whole decomposition.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.spectra.backend import full_matmul, matmul
from bconv.spectra.eigensolver import FIRST_DERIVATIVE_ONLY
from bconv.spectra.exact import all_pairs, check_all_fit
from bconv.spectra.forms import Forms
from bconv.spectra.lanczos import basis_size, largest_pairs
from bconv.spectra.memory import check_fits
from bconv.spectra.scales import coordinate_sizes

# Of |Qf − λf| against the largest |λ|, which bounds the error in λ, and of the filters' angles.
LIMITS = {torch.float32: 1e-5, torch.float64: 1e-12}
# Of a contribution's error against the whole output of a graded form, on inputs that are as large
# as their weights are small.
GRADED_LIMIT = 1e-8
# Rows longer than this, or shorter than its inverse, are scaled first.
SAFE_LENGTH = 1e4
# In a graded form, eigenvalues this far below the largest are searched for again.
RESOLVED = 1e-2
# Up to this rank, finding all the pairs is as quick.
SMALL_RANK = 128
# The vectors that a search multiplies, roughly.
PRODUCTS = 100


def check_top_fit(forms: Forms, k: int) -> None:
    if _uses_search(forms, k):
        shape = (len(forms.mix), 2 * basis_size(k, 2), forms.window.size)
        check_fits("a workspace", shape, forms.rows, "Pass fewer directions, or a lower top")
    elif k:
        check_all_fit(forms)


def _uses_search(forms: Forms, k: int) -> bool:
    return k * len(forms.mix) > 0 and forms.rank > max(SMALL_RANK, basis_size(k, k) + k)


def top_pairs(forms: Forms, k: int, graded: bool) -> tuple[Tensor, Tensor]:
    """Differentiable values [m, k] by falling magnitude, and vectors [m, k, D]. k ≤ the rank."""
    fixed = forms._replace(rows=forms.rows.detach(), mix=forms.mix.detach())
    pairs = (_by_search if _uses_search(forms, k) else _from_all_pairs)(fixed, k, graded)
    values, vectors = _Differentiable.apply(*pairs, forms.rows, forms.mix, fixed)
    return values, vectors.detach().clone()  # the caller changes signs in place


def _from_all_pairs(forms: Forms, k: int, graded: bool) -> tuple[Tensor, Tensor]:
    if not k:
        empty = forms.rows.new_empty(len(forms.mix), 0, forms.window.size)
        return empty.sum(2), empty
    values, vectors = all_pairs(forms, graded)
    return values[:, :k], vectors[:, :k].contiguous()


def _by_search(forms: Forms, k: int, graded: bool) -> tuple[Tensor, Tensor]:
    values = forms.rows.new_empty(len(forms.mix), k)
    vectors = values.new_empty(*values.shape, forms.window.size)
    left = torch.arange(len(values), device=values.device)
    scaled, units = _normalised(forms)
    for search in [_in_span] * _gains_from_span(forms) + [_in_window] + [_by_scale] * graded:
        part = scaled._replace(mix=scaled.mix[left])
        if result := search(part, k):
            found, filters, converged = result
            values[left], vectors[left] = (found * units[left]).to(values), filters
            left = left[~(converged & _are_eigenpairs(part, found, filters, graded))]
        if not len(left):
            return values, vectors
    rest = forms._replace(rows=forms.rows.double(), mix=forms.mix[left].double())
    try:
        check_all_fit(rest) if values.dtype == torch.float64 else check_top_fit(rest, k)
    except MemoryError as error:
        raise ArithmeticError(
            f"the search for the top {k} eigenvalues did not converge along {len(left)} of the "
            "directions, and memory is too small for a surer method. Try another top"
        ) from error
    found, filters = (_from_all_pairs if values.dtype == torch.float64 else _by_search)(
        rest, k, graded
    )
    values[left], vectors[left] = found.to(values), filters.to(values)
    return values, vectors


def _normalised(forms: Forms) -> tuple[Forms, Tensor]:
    """Forms of about size 1, whose factors' products cannot overflow, and each one's unit."""
    rows, lengths = forms.rows, forms.rows.norm(dim=2).double()
    sizes = lengths.prod(0)
    scales = torch.ones_like(sizes)
    if not ((lengths > 1 / SAFE_LENGTH) & (lengths < SAFE_LENGTH)).all():
        largest = rows.abs().amax(2)
        rows = rows / largest.where(largest > 0, 1)[:, :, None]
        sizes = scales = largest.double().prod(0)
    mix = forms.mix.movedim(1, -1)
    units = (mix * sizes).flatten(1).abs().amax(1, keepdim=True)
    scaled = ((mix * scales).flatten(1) / units.where(units > 0, 1)).view(mix.shape)
    return forms._replace(rows=rows, mix=scaled.movedim(-1, 1).contiguous().to(rows)), units


def _gains_from_span(forms: Forms) -> bool:
    is_narrow = not forms.is_spatial and 2 * forms.row_count <= forms.window.size
    return is_narrow and forms.row_count <= 4 * PRODUCTS * len(forms.mix)


def _in_span(forms: Forms, k: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """Searches in the rows' span, with a basis from Cholesky: QR would take longer than the rest.

    That squares the rows' condition number, which seldom reaches the largest eigenvalues.
    """
    rows, channels = forms.rows.flatten(0, 1), forms.rows.shape[1]
    gram = matmul(rows, rows.T)
    gram.diagonal().masked_fill_(gram.diagonal() == 0, 1)  # no direction weighs a row of zeros
    lower, failed = torch.linalg.cholesky_ex(gram)
    if failed:
        return None
    # U's coordinates end halfway, which saves a quarter of each product.
    u, v = lower[:channels, :channels].contiguous(), lower[channels:].contiguous()
    halves = forms.mix[:, None] / 2

    def multiply(vectors: Tensor, which: Tensor) -> Tensor:
        weights, flat = halves[which], vectors.flatten(0, 1)

        def through(first: Tensor, second: Tensor) -> Tensor:
            shares = full_matmul(flat[:, : first.shape[1]], first.T).view(len(which), -1, channels)
            return full_matmul(shares.mul_(weights), second)

        images = through(u, v)
        images[:, :, :channels] += through(v, u)
        return images

    values, inner, converged = largest_pairs(multiply, rows.new_empty(len(halves), len(rows)), k)
    shares = torch.linalg.solve_triangular(lower, inner.flatten(0, 1), upper=False, left=False)
    return values, matmul(shares, rows).view(len(values), k, -1), converged


def _in_window(forms: Forms, k: int) -> tuple[Tensor, Tensor, Tensor]:
    def multiply(vectors: Tensor, which: Tensor) -> Tensor:
        return forms._replace(mix=forms.mix[which]).times(vectors)

    like = forms.rows.new_empty(len(forms.mix), forms.window.size)
    values, vectors, converged = largest_pairs(multiply, like, k)
    # An input that neither branch reads stays exactly out of the filters, however large it is.
    counts = values.abs() > math.sqrt(LIMITS[values.dtype]) * values[:, :1].abs()
    unread = _window_sizes(forms) == 0
    return values, vectors.masked_fill_(counts[:, :, None] & unread, 0), converged


def _by_scale(forms: Forms, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """For eigenvalues that rounding in the larger ones swamps: searches again without those."""
    results = [_deflated_search(forms._replace(mix=mix), None, k) for mix in forms.mix.split(1)]
    values, vectors, converged = (torch.cat(each) for each in zip(*results, strict=True))
    return values, vectors, converged


def _deflated_search(form: Forms, known: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The next k pairs of one form, after those with the vectors `known`, [1, n, D]."""
    known = form.rows.new_empty(1, 0, form.window.size) if known is None else known

    def outside(vectors: Tensor) -> Tensor:
        return vectors - vectors @ known.mT @ known

    def multiply(vectors: Tensor, _: object = None) -> Tensor:
        return outside(outside(form.times(outside(vectors))))

    values, vectors, converged = largest_pairs(multiply, known.sum(1), k)
    count = int((values.abs() >= RESOLVED * values[:, :1].abs()).sum())
    values, vectors = values[:, :count], vectors[:, :count]
    # One more product gives a vector's tiny entries their own precision.
    vectors = F.normalize(multiply(vectors) / values[:, :, None], dim=2)
    if count == k:
        return values, vectors, converged
    more = _deflated_search(form, torch.cat([known, vectors], 1), k - count)
    return torch.cat([values, more[0]], 1), torch.cat([vectors, more[1]], 1), converged & more[2]


def _are_eigenpairs(forms: Forms, values: Tensor, vectors: Tensor, graded: bool) -> Tensor:
    """[m]: whether these are orthonormal eigenpairs."""
    limit = LIMITS[values.dtype]
    residuals = forms.times(vectors).addcmul_(values[:, :, None], vectors, value=-1)
    exact = vectors.double()  # a long sum of squares in float32 is itself off by the limit
    angles = exact @ exact.mT - torch.eye(values.shape[1]).to(exact)
    good = (residuals.norm(dim=2) <= limit * values[:, :1].abs()) & (angles.abs() <= limit).all(2)
    if graded:
        sizes, own = (s.where(s > 0, 1) for s in (_window_sizes(forms), _sizes(forms)))
        errors, lengths = ((each / sizes).norm(dim=2) for each in (residuals, vectors))
        products = (forms.rows / own).norm(dim=2).prod(0)
        outputs = (forms.mix.movedim(1, -1) * products).flatten(1).norm(dim=1, keepdim=True)
        good &= errors * lengths <= GRADED_LIMIT * outputs
    return good.all(1)


def _sizes(forms: Forms) -> Tensor:
    """[D]: the largest weight on each entry of a patch. Across places, on each input channel."""
    sizes = coordinate_sizes(forms.rows)
    if forms.is_spatial:
        weights = forms.patches.weights(sizes)
        weights[:] = weights.amax((1, 2), keepdim=True)
    return sizes


def _window_sizes(forms: Forms) -> Tensor:
    sizes = _sizes(forms)
    if not forms.is_spatial:
        return sizes
    weights = forms.patches.weights(sizes)[:, :1, :1].expand(forms.window.shape)
    return torch.cat([weights.flatten(), sizes[-1:][: forms.patches.biased]])


class _Differentiable(torch.autograd.Function):
    """Gives the values the derivative of fᵀQf, with the vectors held fixed."""

    @staticmethod
    def forward(values: Tensor, vectors: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return values.clone(), vectors.view_as(vectors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1], *inputs[2:4])
        ctx.geometry = inputs[4][2:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_vectors: Tensor | None) -> tuple[Any, ...]:
        if grad_vectors is not None:
            raise RuntimeError(FIRST_DERIVATIVE_ONLY)
        if grad is None:
            return (None,) * 5
        vectors, rows, mix = ctx.saved_tensors

        def quotients(rows: Tensor, mix: Tensor) -> Tensor:
            return Forms(rows, mix, *ctx.geometry).quotients(vectors)

        return None, None, *torch.func.vjp(quotients, rows, mix)[1](grad), None
