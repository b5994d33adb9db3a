"""Decompositions, timed against the dense way to the same result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.agents import load
from bconv.benchmark.accuracy import checked_error, fill_with_nan
from bconv.benchmark.cases import Case, Job
from bconv.benchmark.plain import BCONV, NAIVE, Implementation
from bconv.nn import BConv2D, FCBilinear
from bconv.spectra import b_sym, decompose
from bconv.spectra.dense import quadratic_forms
from bconv.spectra.eigensolver import solve_with_triton
from bconv.spectra.patches import Layer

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

    def _probes(self) -> tuple[Tensor, Tensor]:
        """Patches X [D, n], and each form's matrix times them, [m, D, n], in float64."""
        layer, directions = self._inputs
        u, v = (rows.double() for rows in _branch_rows(layer))
        x = _normal(u.shape[1], PROBES).to(u)
        images = (u[:, :, None] * (v @ x)[:, None] + v[:, :, None] * (u @ x)[:, None]) / 2
        return x, images if directions is None else torch.tensordot(directions.double(), images, 1)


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
        return Job(run, lambda: _checked_pairs(implementation, *run(), *self._probes()))


class DenseCase(_LayerCase):
    """`b_sym`. The naive way is one batched product, [u v] [v u]ᵀ / 2."""

    def job(self, implementation: Implementation) -> Job:
        layer, _ = self._inputs
        run = functools.partial(_plain_b_sym if implementation.plain else b_sym, layer)

        def check() -> dict[str, float]:
            matrices, (x, expected) = run().detach(), self._probes()
            actual = torch.stack([matrix.double() @ x for matrix in matrices])
            fill_with_nan([matrices])
            return _checked(implementation, actual, expected)

        return Job(run, check)


@dataclass(frozen=True)
class TopCase:
    """`top=k`. The naive way is `eigh` on D×D matrices that were built before.

    `make` gives a layer and its directions. Spatial ones need a layer of stride 1 without biases.
    """

    description: str
    make: Callable[[], tuple[Layer, Tensor]]
    k: int = 8
    device: str = "cpu"
    implementations: Sequence[Implementation] = (BCONV, NAIVE)

    @functools.cached_property
    def _inputs(self) -> tuple[Layer, Tensor]:
        layer, directions = self.make()
        return layer.to(self.device), directions.detach().to(self.device)

    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """U and V with a row for each channel and place, and the directions on those rows."""
        layer, directions = self._inputs
        u, v = _branch_rows(layer)
        if directions.dim() == 4:
            shape = directions.shape[1:]
            impulses = torch.eye(shape.numel(), device=self.device).view(-1, *shape)
            u, v = (
                F.conv_transpose2d(impulses.double(), weight.detach().double()).flatten(1)
                for weight in (layer.weight_u, layer.weight_v)
            )
        return u.double(), v.double(), directions.flatten(1).double()

    @functools.cached_property
    def _magnitudes(self) -> Tensor:
        u, v, mix = self._factors()
        in_u, in_v = torch.linalg.qr(torch.cat([u, v]).T, "r").R.T.chunk(2)
        return torch.linalg.eigvalsh(quadratic_forms(in_u, in_v, mix)).abs().topk(self.k).values

    def job(self, implementation: Implementation) -> Job:
        def searched() -> tuple[Tensor, Tensor]:
            spectrum = decompose(*self._inputs, top=self.k)
            return spectrum.eigenvalues, spectrum.vectors

        run: Callable[[], tuple[Tensor, Tensor]] = searched
        if implementation.plain:
            matrices = quadratic_forms(*(factor.float() for factor in self._factors()))
            run = functools.partial(_torch_eigh, matrices)

        def check() -> dict[str, float]:
            values, vectors = (part.detach() for part in run())
            places = values.abs().topk(self.k).indices
            values = values.gather(1, places).double()
            vectors = vectors.take_along_dim(places[:, :, None], 1).double()
            u, v, mix = self._factors()
            images = (vectors @ u.T * mix[:, None]) @ v + (vectors @ v.T * mix[:, None]) @ u
            _checked(implementation, values[:, :, None] * vectors, images / 2)
            angles = vectors @ vectors.mT
            _checked(implementation, angles, torch.eye(self.k).to(angles).expand_as(angles))
            return _checked(implementation, values.abs(), self._magnitudes)

        return Job(run, check)


def _agents_actions() -> tuple[Layer, Tensor]:
    agent: Any = load("maze")
    return agent.hidden_fc, agent.logits_fc.weight


def _agents_next_filter() -> tuple[Layer, Tensor]:
    agent: Any = load("maze")
    first, second = agent.conv_seqs[0]
    return first, decompose(second, _normal(1, second.out_channels)).filters[:, 0]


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
            return _checked_pairs(implementation, *run(), x, cores.double() @ x)

        return Job(run, check)


def _torch_eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    values, columns = torch.linalg.eigh(matrices)
    return values, columns.mT


def _plain_b_sym(layer: Layer) -> Tensor:
    u, v = _branch_rows(layer)
    return torch.stack([u, v], 2) @ (torch.stack([v, u], 1) / 2)


def _branch_rows(layer: Layer) -> tuple[Tensor, Tensor]:
    """Read from the weights afresh, so that the check shares no code with what it checks."""
    u, v = (
        torch.column_stack([weight.flatten(1), *([] if bias is None else [bias])]).detach()
        for weight, bias in ((layer.weight_u, layer.bias_u), (layer.weight_v, layer.bias_v))
    )
    return u, v


def _checked_pairs(
    implementation: Implementation, values: Tensor, vectors: Tensor, x: Tensor, expected: Tensor
) -> dict[str, float]:
    """Eigenpairs add up to their matrix and are orthonormal. Many other pairs do only the first."""
    mixes, images, recovered = _normal(values.shape[1], PROBES).to(x), [], []
    for scales, rows in zip(values.detach(), vectors.detach(), strict=True):
        rows = rows.double()
        images.append(rows.T @ (scales[:, None] * (rows @ x)))
        recovered.append(rows @ (rows.T @ mixes))
    fill_with_nan([values, vectors])
    errors = _checked(implementation, torch.stack(images), expected)
    angles, limit = torch.stack(recovered), PLAIN_ERROR_LIMIT
    checked_error(implementation.name, "angles", angles, mixes.expand_as(angles), limit, limit)
    return errors


def _checked(implementation: Implementation, actual: Tensor, expected: Tensor) -> dict[str, float]:
    limit = PLAIN_ERROR_LIMIT if implementation.plain else ERROR_LIMIT
    who = implementation.name
    return {"output": checked_error(who, "output", actual, expected, limit, PLAIN_ERROR_LIMIT)}


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), device="cpu")


def spectra_cases(device: str) -> dict[str, Case]:
    block = functools.partial(BConv2D, 32, 32, 7, padding=3)
    hidden = functools.partial(FCBilinear, 2048, 256)
    cases: dict[str, Case] = {
        "directions": DecompositionCase("16 spectra of a 7×7, 32→32 layer", block, 16, device),
        "channels": DecompositionCase("32 channels of a 7×7, 32→32 layer", block, None, device),
        "actions": DecompositionCase("15 spectra of a 2048→256 layer", hidden, 15, device),
        "actions-top": TopCase("top 8 of the Maze agent's 15 actions", _agents_actions, 8, device),
        "spatial-top": TopCase("top 8 along a 7×7 eigenfilter", _agents_next_filter, 8, device),
        "b_sym": DenseCase("dense b_sym of a 7×7, 32→32 layer", block, None, device),
    }
    if device != "cpu":
        cases["jacobi"] = EigensolverCase("512 eigenproblems of 64×64", 512, 64, device)
    return cases
