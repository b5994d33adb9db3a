"""Diagonalises a batch of small symmetric matrices by Jacobi's method.

    A = Σ_i values[i] · vectors[i]ᵀ vectors[i]

Matrices and vectors are [M, n, n] and values [M, n], all contiguous float32. One program holds one
matrix, padded to a power of two N, from start to end. Round s of a sweep pairs each index i with
i XOR s, so N/2 rotations run at once and N − 1 rounds meet every pair. A round only mixes each row
and column with its partner, which takes N² work where a product with the rotation would take N³.

The diagonal is held apart from the rest, whose norm can then fall far below the diagonal's
rounding. Sweeps end when it is under half an ulp of the matrix's norm. Padding is never rotated.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .launch import block_for, cdiv, launch

LARGEST_MATRIX = 64
# A random 64×64 matrix takes about a third of this; tight clusters of eigenvalues take over half.
MAX_SWEEPS = 24
_TOLERANCE = tl.constexpr(2.0**-24)
# Smaller entries of a matrix scaled to 1 stay where they are: their squares would underflow.
_NEGLIGIBLE = tl.constexpr(2.0**-40)


@triton.jit
def _rotate(
    matrix: tl.tensor, partner: tl.tensor, sine: tl.tensor, half: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """cos · own − sin · partner's. 1 − cos is sin · tan(θ/2), which small angles do not lose."""
    partners = tl.broadcast_to(tl.expand_dims(partner, 1 - AXIS), matrix.shape)
    change = tl.gather(matrix, partners, AXIS) + tl.expand_dims(half, 1 - AXIS) * matrix
    return matrix - tl.expand_dims(sine, 1 - AXIS) * change


@triton.jit(do_not_specialize=["max_sweeps"])
def _jacobi_kernel(
    matrices: tl.tensor,
    values: tl.tensor,
    vectors: tl.tensor,
    converged: tl.tensor,
    max_sweeps: int,
    N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program, index = tl.program_id(0).to(INDEX), tl.arange(0, N)
    row, column = index[:, None], index[None, :]
    offsets = (program * N + row) * N + column
    rest = tl.load(matrices + offsets)

    # A power of two near the largest entry, so that scaling rounds nothing.
    exponent = tl.max(tl.abs(rest)).to(tl.int32, bitcast=True) & 0x7F800000
    scale = tl.maximum(exponent, 0x00800000).to(tl.float32, bitcast=True)
    rest = tl.div_rn(rest, scale)
    enough = tl.sum(rest * rest) * (_TOLERANCE * _TOLERANCE)
    diagonal = tl.sum(tl.where(row == column, rest, 0), 1)
    rest = tl.where(row == column, 0, rest)
    basis = (row == column).to(tl.float32)

    remaining, sweeps = tl.sum(rest * rest), 0
    while (remaining > enough) & (sweeps < max_sweeps):
        for step in range(1, N):
            partner = index ^ step
            pivot = tl.reshape(tl.gather(rest, partner[:, None], 1), (N,))
            # Rounding lets the two triangles drift apart, and both partners need one angle.
            pivot = tl.gather(pivot, tl.minimum(index, partner), 0)
            gap = (tl.gather(diagonal, partner, 0) - diagonal) * 0.5
            rotates = tl.abs(pivot) > _NEGLIGIBLE
            reach = tl.abs(gap) + tl.sqrt_rn(gap * gap + pivot * pivot)
            tangent = tl.div_rn(tl.where(rotates, pivot, 0), tl.where(rotates, reach, 1))
            forwards = (gap > 0) | ((gap == 0) & (index < partner))
            tangent = tl.where(forwards, tangent, -tangent)
            secant = tl.sqrt_rn(1 + tangent * tangent)
            sine, half = tl.div_rn(tangent, secant), tl.div_rn(tangent, 1 + secant)

            diagonal -= tangent * pivot
            rest = _rotate(_rotate(rest, partner, sine, half, 0), partner, sine, half, 1)
            rest = tl.where((row == column) | ((row ^ step) == column), 0, rest)
            basis = _rotate(basis, partner, sine, half, 0)
        remaining = tl.sum(rest * rest)
        sweeps += 1

    tl.store(values + program * N + index, diagonal * scale)
    tl.store(vectors + offsets, basis)
    tl.store(converged + program, (remaining <= enough) & (enough < float("inf")))


def jacobi_eigh(
    matrices: Tensor,
    values: Tensor,
    vectors: Tensor,
    converged: Tensor,
    max_sweeps: int = MAX_SWEEPS,
) -> None:
    """Overwrite `values`, in no order, and `vectors`, as rows, with the matrices' eigenpairs.

    `converged` [M] is False for a matrix that ran out of sweeps, or that is not finite.
    """
    count, size = values.shape
    padded = block_for(size, smallest=2)
    if padded != size:
        # With masked loads the compiler lays the matrix out so that a round has twice the code.
        whole = F.pad(matrices, (0, padded - size) * 2)
        all_values, all_vectors = values.new_empty(count, padded), torch.empty_like(whole)
        jacobi_eigh(whole, all_values, all_vectors, converged, max_sweeps)
        values.copy_(all_values[:, :size])
        vectors.copy_(all_vectors[:, :size, :size])
        return
    launch(
        _jacobi_kernel,
        count,
        matrices=matrices,
        values=values,
        vectors=vectors,
        converged=converged,
        max_sweeps=max_sweeps,
        N=size,
        num_warps=min(16, cdiv(size**2, 128)),
    )
