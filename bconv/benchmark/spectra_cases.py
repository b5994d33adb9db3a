"""Decompositions, timed against the dense way to the same result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bconv.benchmark.accuracy import checked_errors
from bconv.benchmark.cases import Case, Job
from bconv.benchmark.plain import BCONV, NAIVE, Implementation
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra import b_sym, decompose
from bconv.spectra.eigensolver import solve_with_triton
from bconv.spectra.patches import Layer, branch_rows

ERROR_LIMIT = 1e-5
# torch's float32 eigh reaches 2e-5 on a GPU, and is still the rival to time.
PLAIN_ERROR_LIMIT = 1e-4
PROBES = 16


@dataclass(frozen=True)
class _LayerCase:
    description: str
    make: Callable[[], Layer]
    directions: int | None = None
    device: str = "cpu"
    implementations: Sequence[Implementation] = (BCONV, NAIVE)

    @functools.cached_property
    def _inputs(self) -> tuple[Layer, Tensor | None]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layer = self.make().to(self.device)
            if self.directions is None:
                return layer, None
            return layer, torch.randn(self.directions, len(layer.weight_u)).to(self.device)

    def _errors(self, who: str, evaluate: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """`evaluate` takes patches [D, n] to the forms' values on them, [m, n]."""
        layer, directions = self._inputs
        u, v = (rows.double() for rows in branch_rows(layer))
        patches = _normal(u.shape[1], PROBES).to(u)
        product = (u @ patches) * (v @ patches)
        expected = product if directions is None else directions.double() @ product
        return _checked(who, evaluate(patches.float()), expected)


class DecompositionCase(_LayerCase):
    """Eigenvalues and filters. The naive way is `eigh` on D×D matrices that were built before."""

    def job(self, implementation: Implementation) -> Job:
        layer, directions = self._inputs

        def factored() -> tuple[Tensor, Tensor]:
            spectrum = decompose(layer, directions)
            return spectrum.eigenvalues, spectrum.vectors

        run: Callable[[], tuple[Tensor, Tensor]] = factored
        if implementation.plain:
            run = functools.partial(_torch_eigh, b_sym(layer, directions).detach())
        return Job(run, lambda: self._errors(implementation.name, lambda x: _evaluate(*run(), x)))


class DenseCase(_LayerCase):
    """`b_sym`. The naive way only allocates an array of its size and fills it with ones."""

    def job(self, implementation: Implementation) -> Job:
        layer, _ = self._inputs
        run = functools.partial(b_sym, layer)
        if not implementation.plain:
            return Job(run, lambda: self._errors("bconv", lambda x: (x * (run() @ x)).sum(1)))
        count, size = branch_rows(layer)[0].shape

        def fill() -> Tensor:
            return torch.empty(count, size, size, device=self.device).fill_(1)

        return Job(fill, lambda: _checked("naive", torch.stack(fill().aminmax()), torch.ones(2)))


@dataclass(frozen=True)
class EigensolverCase:
    """The Triton eigensolver against `torch.linalg.eigh`, on a GPU."""

    description: str
    count: int
    size: int
    device: str = "cuda"
    implementations: Sequence[Implementation] = (BCONV, NAIVE)

    def job(self, implementation: Implementation) -> Job:
        half = _normal(self.count, self.size, self.size).to(self.device)
        cores = half + half.mT
        run = functools.partial(_torch_eigh if implementation.plain else solve_with_triton, cores)

        def check() -> dict[str, float]:
            x = _normal(self.size, PROBES).to(self.device, torch.float64)
            values, vectors = run()
            actual = _evaluate(values.double(), vectors.double(), x)
            return _checked(implementation.name, actual, (x * (cores.double() @ x)).sum(1))

        return Job(run, check)


def _torch_eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    values, columns = torch.linalg.eigh(matrices)
    return values, columns.mT


def _evaluate(values: Tensor, vectors: Tensor, patches: Tensor) -> Tensor:
    return (values[:, :, None] * (vectors @ patches).square()).sum(1)


def _checked(who: str, actual: Tensor, expected: Tensor) -> dict[str, float]:
    limit = ERROR_LIMIT if who == BCONV.name else PLAIN_ERROR_LIMIT
    return checked_errors(who, {"output": actual}, {"output": expected}, {"output": limit})


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), device="cpu")


def spectra_cases(device: str) -> dict[str, Case]:
    block = functools.partial(BConv2D, 32, 32, 7, padding=3)
    hidden = functools.partial(FCBilinear, 2048, 256)
    cases: dict[str, Case] = {
        "directions": DecompositionCase("16 spectra of a 7×7, 32→32 layer", block, 16, device),
        "channels": DecompositionCase("32 channels of a 7×7, 32→32 layer", block, None, device),
        "actions": DecompositionCase("15 spectra of a 2048→256 layer", hidden, 15, device),
        "b_sym": DenseCase("dense b_sym of a 7×7, 32→32 layer", block, None, device),
    }
    if device != "cpu":
        cases["jacobi"] = EigensolverCase("512 eigenproblems of 64×64", 512, 64, device)
    return cases
