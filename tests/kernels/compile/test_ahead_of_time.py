"""Compile the launchers' real launches for GPUs that need not be here.

Run in a process of its own, with TRITON_INTERPRET=0. Each generation is compiled for, but not at
every size and precision; --exhaustive compiles the whole product.
"""

import itertools
import re

import bconv_kernels as kernels
import pytest
import torch
from bconv_kernels.activation import GATES
from bconv_kernels.generation import Generation, assuming
from bconv_kernels.launch import record

from bench.gpu_counts import FALLBACKS, products_of
from bench.gpu_workloads import PRECISIONS, bimpala_workloads
from tests.kernels.compile.support import compile_launch

TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async", 120: "mma.sync"}
ATOMICS = re.compile(r"\s(atom|red)\.")
LARGEST = ("stem", "pool 32×32", "block 32×32", "linear")
EVERY_LAYER = (*LARGEST, "pool 16×16", "block 16×16", "block 8×8")

# Capability, precision, layer, and whether to include kernels that multiply no matrices.
USUAL = [
    *((90, "bfloat16", layer, True) for layer in EVERY_LAYER),
    *((80, "tf32", layer, True) for layer in LARGEST),
    *((90, "tf32", layer, False) for layer in ("stem", "block 32×32", "linear")),
    *((80, "bfloat16", layer, False) for layer in ("stem", "block 32×32")),
    (86, "bfloat16", "block 32×32", False),
    (86, "tf32", "stem", False),
    (120, "tf32", "block 32×32", False),
]
CASES = USUAL + [
    pytest.param(*case, marks=pytest.mark.large)
    for case in itertools.product(TENSOR_CORES, PRECISIONS, EVERY_LAYER, [True])
    if case not in USUAL
]


def multiplies(launch):
    return any(job.name in FALLBACKS or products_of(job) for job in launch.jobs)


def compile_and_fit(launch, capability):
    binary = compile_launch(launch, capability)
    assert binary.shared_bytes <= Generation(capability).shared_bytes, launch.name
    return binary


@pytest.mark.parametrize(("capability", "precision", "layer", "streaming"), CASES)
def test_bimpala(capability, precision, layer, streaming):
    launches = [
        (f"{workload.candidate}: {launch.name}", launch)
        for workload in bimpala_workloads(precision, capability=capability)
        for launch in workload.launches
        if workload.layer == layer and launch.kernel and (streaming or multiplies(launch))
    ]
    assert launches
    for name, launch in launches:
        binary = compile_and_fit(launch, capability)
        assert not ATOMICS.search(binary.ptx), name
        if precision == "float32":
            assert "mma" not in binary.ptx, name
        else:
            assert binary.spilled_bytes == 0, name
            assert (TENSOR_CORES[capability] in binary.ptx) == multiplies(launch), name


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("capability", "dtype", "shape", "out_channels", "kernel", "branches", "options", "name"),
    [
        (80, torch.float32, (3, 6, 9, 50), 10, 5, 2, {"groups": 2}, "spectral-128"),
        (90, torch.float16, (2**20, 5, 99, 70), 3, 3, 1, {"stride": (2, 3)}, "direct-128"),
        (90, torch.bfloat16, (1, 1, 1, 1), 1, 1, 2, {"residual": True}, "direct-64"),
        (90, torch.bfloat16, (64, 3, 1, 5), 3, 5, 1, {"padding": (2, 2)}, "spectral-paired"),
        pytest.param(
            *(80, torch.float16, (2**20, 6, 99, 70), 10, 1, 1, {"groups": 2}, "depthwise"),
            marks=pytest.mark.large,
        ),
    ],
    ids=["ragged float32", "strided relu with 64-bit offsets", "all ones", "paired relu", "groups"],
)
def test_other_convolutions(
    capability, dtype, shape, out_channels, kernel, branches, options, name
):
    """Contiguous tensors, biases, and the branches of the source that Bimpala does not take."""
    x = meta(*shape, dtype=dtype)
    patch = (shape[1] // options.get("groups", 1), kernel, kernel)
    weights = [meta(out_channels, *patch, dtype=dtype)] * branches
    biases = [meta(out_channels, dtype=dtype)] * branches
    problem = kernels.conv_problem(x, weights, **options)
    (candidate,) = (c for c in kernels.conv_candidates(problem) if c.name == name)
    out = meta(shape[0], out_channels, *problem.out_size, dtype=dtype)
    saved = torch.cat([out] * branches, 1).contiguous(memory_format=torch.channels_last)
    with assuming(Generation(capability)), record() as launches:
        candidate.forward(x, weights, biases, out, saved)
        candidate.backward(out, x, weights, saved, x, weights, biases)
    for launch in filter(lambda launch: launch.kernel, launches):
        compile_and_fit(launch, capability)


def training_launches(capability, dtype, name, branches, taps=7, groups=1, **options):
    """Of a biased layer of 32 channels, channels last."""
    x = meta(256, 32, 32, 32, dtype=dtype).permute(0, 3, 1, 2)
    weights = [meta(32, 32 // groups, taps, taps, dtype=dtype)] * branches
    biases = [meta(32, dtype=dtype)] * branches
    problem = kernels.conv_problem(x, weights, padding=(taps // 2,) * 2, groups=groups, **options)
    (candidate,) = (c for c in kernels.conv_candidates(problem) if c.name == name)
    widths = (32, 0 if problem.activation.is_identity else 32 * branches)
    out, saved = (meta(256, *problem.out_size, c, dtype=dtype).permute(0, 3, 1, 2) for c in widths)
    with assuming(Generation(capability)), record() as launches:
        candidate.forward(x, weights, biases, out, saved)
        candidate.backward(out, x, weights, saved, x, weights, biases)
    return [launch for launch in launches if launch.kernel]


@pytest.mark.parametrize(
    ("gate", "branches", "name"),
    [
        pytest.param(*case, marks=[pytest.mark.large] * (case != ("gelu", 2, "spectral-sliding")))
        for case in itertools.product(GATES, [1, 2], ["direct-128", "spectral-sliding", "stacked"])
    ],
)
def test_gates(gate, branches, name):
    for launch in training_launches(90, torch.bfloat16, name, branches, gate=gate):
        assert compile_and_fit(launch, 90).spilled_bytes == 0, launch.name


USUAL_GROUPS = (90, torch.bfloat16, 32, 7, 1)
EVERY_GROUPS = itertools.product(TENSOR_CORES, kernels.DTYPES, [32, 8], [3, 7], [1, 2])


@pytest.mark.parametrize(
    ("capability", "dtype", "groups", "taps", "stride"),
    [pytest.param(*c, marks=[pytest.mark.large] * (c != USUAL_GROUPS)) for c in EVERY_GROUPS],
    ids=str,
)
def test_depthwise(capability, dtype, groups, taps, stride):
    options = {"stride": (stride, stride), "gate": "silu"}
    for launch in training_launches(capability, dtype, "depthwise", 2, taps, groups, **options):
        binary = compile_and_fit(launch, capability)
        assert binary.spilled_bytes == 0, launch.name
        assert not ATOMICS.search(binary.ptx), launch.name


def test_other_pools_and_stems():
    frames, weight = meta(2, 9, 70, 1, dtype=torch.uint8), meta(5, 1, 3, 3, dtype=torch.float16)
    x, out = meta(2, 5, 9, 70, dtype=torch.float16), meta(2, 5, 3, 23, dtype=torch.float16)
    argmax = meta(2, 3, 23, 5, dtype=torch.uint8).permute(0, 3, 1, 2)
    with record() as launches:
        kernels.max_pool_forward(x, 2, 3, 0, out, None)
        kernels.max_pool_backward(out, argmax, 2, 3, 0, x)
        kernels.stem_forward(frames, weight, None, 2, 3, 0, out, None)
        kernels.stem_backward(out, frames, argmax, 2, 3, 0, weight, None)
    for launch in launches:
        compile_and_fit(launch, 90)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_unfused_stems_of_few_rows(rows, dtype):
    frames, weight = meta(3, 2, 46, 1, dtype=torch.uint8), meta(3, 1, rows, 5, dtype=dtype)
    out, tf32 = meta(3, 3, 1, 45, dtype=dtype), dtype == torch.float32
    argmax = meta(3, 1, 45, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    with record() as launches:
        kernels.unfused_stem_forward(frames, weight, None, 2, 1, 0, out, argmax, tf32)
        kernels.unfused_stem_backward(out, frames, argmax, 2, 1, 0, weight, None, tf32)
    for launch in launches:
        compile_and_fit(launch, 90)
