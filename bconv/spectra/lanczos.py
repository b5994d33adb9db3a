"""Finds symmetric operators' largest eigenpairs, by block Lanczos with thick restarts.

Every new block is made orthogonal to the whole basis. A block of b random vectors finds at most b
copies of a repeated eigenvalue, and no residual shows that one is missing. So the search starts
with two vectors, and is run again with k wherever two eigenvalues come out alike.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bconv.spectra.backend import full_matmul
from bconv.spectra.eigensolver import eigenpairs

# (vectors [n, b, size], the indices [n] of their operators) -> their images [n, b, size]
Multiply = Callable[[Tensor, Tensor], Tensor]

# A residual must be under the first share of its own eigenvalue plus the second of the largest.
TOLERANCES = {torch.float32: (2e-6, 5e-7), torch.float64: (1e-13, 2e-15)}
# Eigenvalues this close, relative to their size, may stand for a cluster of more.
CLUSTER_GAP = 1e-3
MOST_RESTARTS = 300


def basis_size(k: int, block: int) -> int:
    return block * -(-(_kept(k, block) + max(3 * k, 28, 8 * block)) // block)


def largest_pairs(multiply: Multiply, like: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values [m, k], vectors [m, k, size], and which of the m searches converged.

    `like` is any tensor [m, size]. The size must exceed `basis_size(k, k) + k`.
    """
    count, size = like.shape
    values, vectors = like.new_zeros(count, k), like.new_zeros(count, k, size)
    found = torch.zeros(count, dtype=torch.bool, device=like.device)
    results = values, vectors, found
    _search(multiply, torch.arange(count, device=like.device), min(2, k), *results)
    if k > 2 and len(again := (found & _may_hide_copies(values)).nonzero()[:, 0]):
        found[again] = False
        _search(multiply, again, k, *results)
    return results


def _kept(k: int, block: int) -> int:
    """The Ritz vectors that a restart keeps."""
    return block * -(-(k + max(8, k // 2)) // block)


def _search(
    multiply: Multiply, active: Tensor, block: int, values: Tensor, vectors: Tensor, found: Tensor
) -> None:
    """Fills the rows `active` of the results, as each converges."""
    _, k, size = vectors.shape
    length, kept, start = basis_size(k, block), _kept(k, block), 0
    generator = torch.Generator(vectors.device).manual_seed(0)
    basis = vectors.new_empty(len(active), length, size)
    projection = vectors.new_zeros(len(active), length, length)
    new = _orthonormal(vectors.new_empty(1, block, size).normal_(generator=generator))[0]
    for _ in range(MOST_RESTARTS):
        for first in range(start, length, block):
            end = first + block
            basis[:, first:end] = new
            rest = multiply(basis[:, first:end], active)
            # Only the last two blocks have large shares, but for the step after a restart.
            near = 0 if first == start else first - block
            projection[:, first:end, near:end] = _project_out(rest, basis[:, near:end])
            new, shares = _next_block(rest, basis[:, :end], generator)
            projection[:, first:end, :end] += shares
        ritz, mixes = eigenpairs(projection.tril() + projection.tril(-1).mT)
        coupling = full_matmul(rest, new.mT)
        done = _converged(ritz, full_matmul(mixes[:, :, -block:], coupling).norm(dim=2), k)
        restart = full_matmul(mixes[:, :kept], basis)
        if done.any():
            rows = active[done]
            values[rows], vectors[rows], found[rows] = ritz[done, :k], restart[done, :k], True
            if done.all():
                return
            active, ritz, restart, new = (each[~done] for each in (active, ritz, restart, new))
            basis, projection = basis[: len(active)], projection[: len(active)]
        basis[:, :kept], start = restart, kept
        projection.zero_().diagonal(dim1=1, dim2=2)[:, :kept] = ritz[:, :kept]


def _project_out(rows: Tensor, basis: Tensor) -> Tensor:
    """Projects the basis out of the rows, in place, and returns their shares of it."""
    shares = full_matmul(rows, basis.mT)
    rows -= full_matmul(shares, basis)
    return shares


def _orthonormal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows made orthonormal, and each one's distance from the span of those before it."""
    columns, triangle = torch.linalg.qr(rows.mT)
    return columns.mT, triangle.diagonal(dim1=1, dim2=2).abs()


def _next_block(rest: Tensor, basis: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Orthonormal rows that span `rest` outside the basis, and its shares of the basis."""
    lengths = rest.norm(dim=2)
    shares = _project_out(rest, basis)
    new, distances = _orthonormal(rest)
    if (distances <= lengths / 4).any():
        # Where only rounding is left, the operator maps the basis into itself. Any row will do.
        is_noise = distances <= 10 * torch.finfo(rest.dtype).eps * lengths
        noise = torch.empty_like(new).normal_(generator=generator)
        new = torch.where(is_noise[:, :, None], noise, new)
        for _ in range(2):
            _project_out(new, basis)
            new = _orthonormal(new)[0]
    return new, shares


def _converged(ritz: Tensor, residuals: Tensor, k: int) -> Tensor:
    """The first k are accurate, and the next of either sign cannot overtake them."""
    own, shared = TOLERANCES[ritz.dtype]
    limits = own * ritz[:, :k].abs() + shared * ritz[:, :1].abs()
    rivals = torch.stack([ritz[:, k:].argmax(1), ritz[:, k:].argmin(1)], 1) + k
    reach = (ritz.abs() + residuals).gather(1, rivals).amax(1)
    return (residuals[:, :k] <= limits).all(1) & (reach <= ritz[:, k - 1].abs() + limits[:, -1])


def _may_hide_copies(values: Tensor) -> Tensor:
    """[m]: whether two eigenvalues are nearly equal. Zeros do not count: nothing is smaller."""
    sizes = values.abs()
    floor = 4 * TOLERANCES[values.dtype][1] * sizes[:, :1]
    gaps = (values[:, :, None] - values[:, None]).abs()
    has_twin = (gaps <= (CLUSTER_GAP * sizes + 10 * floor)[:, :, None]).sum(2) > 1
    return (has_twin & (sizes > floor)).any(1)
