"""Compile the spectra's kernels for GPUs that need not be here. Run without TRITON_INTERPRET."""

import re

import pytest
import torch
from bconv_kernels.forms import symmetric_forms
from bconv_kernels.generation import Generation
from bconv_kernels.jacobi import jacobi_eigh
from bconv_kernels.launch import record

from tests.kernels.compile.support import compile_launch

pytestmark = pytest.mark.parametrize("capability", [80, 90])


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_fits(launches, capability):
    (launch,) = launches
    binary = compile_launch(launch, capability)
    assert binary.shared_bytes <= Generation(capability).shared_bytes
    assert binary.spilled_bytes == 0
    # Tensor cores would round to TF32, and atomics would not repeat.
    assert not re.search(r"mma|\batom\.|\bred\.", binary.ptx)


@pytest.mark.parametrize("size", [1, 12, 32, 64])
def test_jacobi(size, capability):
    with record() as launches:
        matrices = meta(512, size, size)
        jacobi_eigh(matrices, meta(512, size), matrices, meta(512, dtype=torch.bool))
    assert_fits(launches, capability)


@pytest.mark.parametrize(
    ("channels", "size", "directions", "dtype"),
    [
        (32, 1568, None, torch.float32),
        (32, 1569, 16, torch.float32),
        (1024, 2049, None, torch.bfloat16),
        (1, 1, 1, torch.float16),
    ],
    ids=["channels", "directions with biases", "64-bit offsets", "all ones"],
)
def test_symmetric_forms(channels, size, directions, dtype, capability):
    rows, mix = meta(channels, size), directions and meta(directions, channels)
    with record() as launches:
        symmetric_forms(rows, rows, mix, meta(directions or channels, size, size, dtype=dtype))
    assert_fits(launches, capability)
