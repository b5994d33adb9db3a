"""The two kernels behind b_sym and decompose, alone and through the public functions."""

import functools

import pytest
import torch
from bconv_kernels.forms import symmetric_forms
from bconv_kernels.jacobi import jacobi_eigh
from bconv_kernels.launch import record

from bconv import BConv2D, FCBilinear, b_sym, decompose
from bconv.benchmark.plain import BCONV
from bconv.benchmark.spectra_cases import EigensolverCase
from tests.kernels.support import TOLERANCE, blank, exact, normal, relative_error
from tests.spectra.support import forms

FLOAT32 = TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("channels", "size", "directions"), [(2, 131, None), (1, 1, None), (19, 70, 2), (1, 64, 1)]
)
def test_symmetric_forms(channels, size, directions, dtype):
    u, v = normal(channels, size), normal(size, channels).T
    mix = None if directions is None else normal(directions, channels)
    out = blank((directions or channels, size, size), dtype)
    symmetric_forms(u, v, mix, out)
    weights = torch.eye(channels) if mix is None else mix
    half = torch.einsum("mc,ci,cj->mij", exact(weights), exact(u), exact(v)) / 2
    assert relative_error(out, half + half.mT) <= TOLERANCE[dtype]
    assert torch.equal(out, out.mT)


def symmetric(count, size):
    half = normal(count, size, size)
    return half + half.mT


def jacobi(matrices, **options):
    values, vectors = blank(matrices.shape[:2], torch.float32), blank(matrices.shape, torch.float32)
    converged = torch.zeros(len(matrices), dtype=torch.bool)
    jacobi_eigh(matrices, values, vectors, converged, **options)
    return exact(values), exact(vectors), converged.tolist()


def assert_solved(matrices):
    values, vectors, converged = jacobi(matrices)
    assert all(converged)
    identity = torch.eye(matrices.shape[1], dtype=torch.float64)
    for matrix, found, rows in zip(exact(matrices), values, vectors, strict=True):
        limit = FLOAT32 * matrix.norm()
        assert (found.sort().values - torch.linalg.eigvalsh(matrix)).norm() <= limit
        assert (rows.T * found @ rows - matrix).norm() <= limit
        assert relative_error(rows @ rows.T, identity) <= FLOAT32
    return values.sort(descending=True).values


@pytest.mark.parametrize(("count", "size"), [(2, 1), (3, 2), (2, 7), (1, 20), (1, 64)])
def test_random_matrices(count, size):
    assert_solved(symmetric(count, size))


def test_zero_all_ones_and_identity():
    identity = torch.eye(64)
    batch = torch.stack([torch.zeros(64, 64), torch.ones(64, 64), identity])
    zero, ones, unit = assert_solved(batch)
    assert not zero.any()
    assert relative_error(ones, exact(64 * identity[0])) <= FLOAT32
    assert (unit == 1).all()


def test_scales_clusters_and_low_rank():
    rotation = torch.linalg.qr(torch.randn(8, 8, dtype=torch.float64)).Q
    spectra = torch.tensor([[1.0] * 4 + [-1.0] * 4, [3, -2] + [0] * 6, [9.0**-i for i in range(8)]])
    shaped = rotation * spectra[:, None, :] @ rotation.T
    scaled = symmetric(2, 8) * torch.tensor([1e30, 1e-30])[:, None, None]
    assert_solved(torch.cat([(shaped + shaped.mT).float(), scaled]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_convergence_is_tested_for_each_matrix():
    matrices = symmetric(4, 8)
    matrices[1] = torch.eye(8)
    matrices[2, 0, 0], matrices[3, 0, 0] = torch.nan, torch.inf
    assert jacobi(matrices, max_sweeps=1)[2] == [False, True, False, False]


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_the_public_functions_follow_the_backend(backend, monkeypatch):
    monkeypatch.setenv("BCONV_BACKEND", backend)
    layer, directions = BConv2D(4, 4, (2, 3), groups=2, bias=True), torch.randn(2, 4)
    by_channel, by_direction = forms(layer), forms(layer, directions)
    with record() as launches:
        assert relative_error(b_sym(layer), by_channel) <= FLOAT32
        assert relative_error(b_sym(layer, directions), by_direction) <= FLOAT32
        s = decompose(layer, directions)
    rebuilt = s.vectors.mT @ (s.eigenvalues[:, :, None] * s.vectors)
    assert relative_error(rebuilt, by_direction) <= FLOAT32
    names = {launch.name for launch in launches}
    assert names == ({"symmetric_forms", "jacobi"} if backend == "triton" else set())


def test_torch_solves_what_the_kernel_does_not(monkeypatch):
    monkeypatch.setenv("BCONV_BACKEND", "triton")
    hurried = functools.partial(jacobi_eigh, max_sweeps=1)
    monkeypatch.setattr("bconv_kernels.jacobi.jacobi_eigh", hurried)
    for layer in (FCBilinear(8, 4), FCBilinear(70, 33), FCBilinear(8, 4, dtype=torch.float64)):
        directions = torch.randn(2, layer.out_features)
        expected = forms(layer, directions)
        s = decompose(layer, directions)
        rebuilt = s.vectors.mT @ (s.eigenvalues[:, :, None] * s.vectors)
        assert relative_error(rebuilt, expected) <= FLOAT32


def test_the_benchmark_case():
    assert (
        EigensolverCase("", 2, 4, str(torch.get_default_device())).job(BCONV).check()["output"]
        <= FLOAT32
    )
