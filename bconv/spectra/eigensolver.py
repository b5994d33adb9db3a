"""Finds the eigenpairs of a batch of small symmetric matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from bconv.ops.buffers import recycled
from bconv.ops.dispatch import kernels_for
from bconv.ops.gpu.work import TRITON, Work, random_like, work_of
from bconv.ops.reference.call import Plan
from bconv.spectra.threads import map_over_threads

# Below this many elements, handing work to other threads takes longer than doing it.
LEAST_THREADED = 1 << 13
# In a graded matrix, eigenvalues this far below the largest are solved for again.
RESOLVED = 1e-5
FIRST_DERIVATIVE_ONLY = (
    "eigenvalues along directions have a first derivative only; for a second, "
    "differentiate torch.linalg.eigvalsh(b_sym(layer, directions))"
)


def eigenpairs(cores: Tensor, graded: bool = False) -> tuple[Tensor, Tensor]:
    """Values [m, n] by falling magnitude, positive first on a tie, and vectors [m, n, n] as rows.

    The values have a first derivative, which stays finite where they repeat. If `graded`, small
    values are found to their own precision, which takes float64 cores that fall along the diagonal.
    """
    return _Eigenpairs.apply(cores, graded)


def solve(cores: Tensor) -> tuple[Tensor, Tensor]:
    """Values in any order, and vectors as rows."""
    kernels = kernels_for(call := EigenCall(cores))
    return call.parts(kernels(cores)) if kernels else solve_with_torch(cores)


def solve_with_torch(cores: Tensor) -> tuple[Tensor, Tensor]:
    if cores.is_cpu and cores.numel() >= LEAST_THREADED:
        values, vectors = zip(*map_over_threads(_eigh, cores.detach()), strict=True)
        return torch.cat(values), torch.cat(vectors, out=recycled(cores.new_empty(cores.shape)))
    return _eigh(cores)


def solve_graded(cores: Tensor) -> tuple[Tensor, Tensor]:
    """Like `solve`, but solves again in the small eigenvalues' span, which is accurate."""
    values, vectors = solve_with_torch(cores)
    small = values.abs() < RESOLVED * values.abs().amax(1, keepdim=True)
    for index in small.any(1).nonzero()[:, 0].tolist():
        core, is_small = cores[index], small[index]
        large, span = vectors[index, ~is_small], vectors[index, is_small]
        # A Newton step on both sets of vectors gives their tiny entries their own precision.
        span -= span @ large.T @ large
        angles = large @ core @ span.T / values[index, ~is_small, None]
        large, span = large + angles @ span, span - angles.T @ large
        inner = span @ core @ span.T
        inner_values, inner_vectors = solve_graded((inner + inner.T)[None] / 2)
        values[index, is_small] = inner_values[0]
        vectors[index, ~is_small], vectors[index, is_small] = large, inner_vectors[0] @ span
    return values, vectors


def solve_with_triton(cores: Tensor) -> tuple[Tensor, Tensor]:
    from bconv_kernels.jacobi import jacobi_eigh

    values, vectors = cores.new_empty(cores.shape[:2]), cores.new_empty(cores.shape)
    converged = cores.new_empty(len(cores), dtype=torch.bool)
    jacobi_eigh(cores.contiguous(), values, vectors, converged)
    if not converged.all():
        values[~converged], vectors[~converged] = solve_with_torch(cores[~converged])
    return values, vectors


class EigenCall(NamedTuple):
    """Symmetric matrices, as the backends take them. The vectors and the values are one output."""

    x: Tensor

    def empty_output(self) -> Tensor:
        return self.x.new_empty(self.x.numel() + len(self.x) * self.x.shape[1])

    def reference(self) -> Tensor:
        return _joined(*solve_with_torch(self.x))

    def parts(self, out: Tensor) -> tuple[Tensor, Tensor]:
        vectors, values = out[: self.x.numel()], out[self.x.numel() :]
        return values.view(self.x.shape[:2]), vectors.view(self.x.shape)


def _joined(values: Tensor, vectors: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.cat([vectors.flatten(), values.flatten()], out=out)


@work_of.register
def _triton_work(call: EigenCall, needs: Sequence[bool]) -> Work:
    from bconv_kernels.jacobi import LARGEST_MATRIX

    def forward(tensors: Any, out: Tensor, _: None) -> None:
        _joined(*solve_with_triton(tensors[0].detach()), out)

    fits = call.x.dtype == torch.float32 and call.x.shape[1] <= LARGEST_MATRIX
    candidates = {TRITON: lambda: Plan(forward)} if fits else {}
    return Work("eigenpairs", candidates, sample=_symmetric_sample, comparable=_invariants)


def _symmetric_sample(call: EigenCall, generator: Generator) -> EigenCall:
    half = random_like(call.x, generator)
    return EigenCall(half + half.mT)


def _invariants(call: EigenCall, results: Sequence[Tensor]) -> list[Tensor]:
    """The matrix that the pairs add up to, and their angles, which ignore order and signs."""
    values, vectors = call.parts(results[0].double())
    return [vectors.mT @ (values[:, :, None] * vectors), vectors @ vectors.mT]


def _eigh(cores: Tensor) -> tuple[Tensor, Tensor]:
    if cores.is_cuda and cores.dtype == torch.float32:
        # In float32, cuSOLVER's Jacobi method stops at errors of 1e-5 and more.
        values, vectors = _eigh(cores.double())
        return values.float(), vectors.float()
    # LAPACK reduces the upper triangle a few percent faster than the lower.
    values, columns = torch.linalg.eigh(cores, "U")
    return values, columns.mT


class _Eigenpairs(torch.autograd.Function):
    @staticmethod
    def forward(cores: Tensor, graded: bool) -> tuple[Tensor, Tensor]:
        values, vectors = solve_graded(cores) if graded else solve(cores)
        values, by_value = values.sort(descending=True, stable=True)
        by_size = values.abs().argsort(descending=True, stable=True)
        first_rows = torch.arange(len(cores), device=cores.device)[:, None] * cores.shape[1]
        rows = (first_rows + by_value.gather(1, by_size)).flatten()
        ordered = recycled(cores.new_empty(cores.shape))
        torch.index_select(vectors.flatten(0, 1), 0, rows, out=ordered.flatten(0, 1))
        return values.gather(1, by_size), ordered

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_vectors: Tensor | None) -> tuple[Any, None]:
        # The vectors stay in the graph so that a second derivative ends here, not in a silent zero.
        if grad_vectors is not None:
            raise RuntimeError(FIRST_DERIVATIVE_ONLY)
        (vectors,) = ctx.saved_tensors
        return None if grad is None else vectors.mT @ (grad[:, :, None] * vectors), None
