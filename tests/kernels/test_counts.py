"""The work that the launchers start, for Bimpala's layers."""

import inspect
import math

import bconv_kernels as kernels
import pytest
import torch
import triton.language as tl
from bconv_kernels.launch import record
from bconv_kernels.precision import INTERPRETED
from triton.runtime.interpreter import interpreter_builder

from bench.gpu_counts import count, products_of
from bench.gpu_workloads import PRECISIONS, bimpala_workloads
from tests.kernels.support import CHANNELS_LAST, blank, normal, random_layer


def workloads(precision, algorithm, batch=2048):
    found = [w for w in bimpala_workloads(precision, batch) if w.candidate.startswith(algorithm)]
    assert found
    return found


@pytest.mark.parametrize("batch", [64, 2048])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_direct_pass_wastes_under_a_tenth_on_padding(precision, batch):
    for workload in workloads(precision, "direct", batch):
        jobs = [job for launch in workload.launches for job in launch.jobs]
        products = [*filter(None, map(products_of, jobs))]
        assert len(products) == 3
        for each in products:
            assert 1 <= each.multiply_adds / (workload.multiply_adds / 3) < 1.1, workload.layer


@pytest.mark.parametrize("precision", PRECISIONS)
def test_spectral_does_under_a_third_of_the_arithmetic_on_32x32(precision):
    large = [w for w in workloads(precision, "spectral") if w.layer == "block 32×32"]
    large = [w for w in large if w.candidate != "spectral-paired"]
    assert len(large) == 2
    for workload in large:
        one_pass = workload.multiply_adds / 3
        assert count(workload.forward).multiply_adds < one_pass / 3
        assert count(workload.backward).multiply_adds < 2 * one_pass / 3


def test_paired_points_move_a_fifth_less_on_32x32():
    sliding, paired = (
        workloads("bfloat16", f"spectral-{name}")[0] for name in ("sliding", "paired")
    )
    assert count(paired.launches).bytes_moved < 0.8 * count(sliding.launches).bytes_moved


def test_a_direct_forward_pass_moves_each_map_once():
    workload = workloads("bfloat16", "direct")[0]
    # x, the output and two branches; then the weights: read, packed and read again.
    maps, weights = 4 * 2048 * 32 * 32 * 32, 3 * 2 * 32 * 32 * 49
    assert count(workload.forward).bytes_moved == 2 * (maps + weights)


def test_the_stem_never_holds_its_full_size_map():
    (stem,) = workloads("bfloat16", "triton")
    largest = max(tensor.numel() for launch in stem.launches for tensor in launch.tensors)
    assert largest == 2048 * 32 * 32 * 32


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("algorithm", "launches"), [("direct", 5), ("spectral", 12)])
def test_launches_of_both_passes(algorithm, launches, precision):
    assert {len(each.launches) for each in workloads(precision, algorithm)} == {launches}


def test_a_batch_of_65536_stays_within_the_grid_and_takes_64_bit_offsets():
    for workload in bimpala_workloads("bfloat16", batch=65536):
        assert all(launch.programs < 2**31 for launch in workload.launches)
        for job in (job for launch in workload.launches for job in launch.jobs):
            if job.kernel and any(tensor.numel() >= 2**31 for tensor in job.tensors):
                assert job.arguments["INDEX"] == tl.int64, job.name


@pytest.mark.parametrize(("capability", "transposes"), [(80, 0), (86, 0), (90, 1), (120, 0)])
def test_only_wgmma_has_tf32_operands_transposed(capability, transposes):
    found = bimpala_workloads("tf32", capability=capability)
    jobs = [job for workload in found for launch in workload.launches for job in launch.jobs]
    assert {job.arguments.get("TRANSPOSES") for job in jobs} == {None, transposes}


def test_no_count_is_cut_to_32_bits(monkeypatch):
    monkeypatch.setattr("bconv_kernels.spectral.WORKSPACE_BYTES", 2**60)
    wide = {
        (launch.name, name): inspect.signature(launch.kernel.fn).parameters[name].annotation
        for workload in bimpala_workloads("tf32", batch=2**24)
        for launch in workload.launches
        for name, value in launch.arguments.items()
        if type(value) is int and value >= 2**31
    }
    assert ("convolve", "pixels_0") in wide
    assert int not in wide.values(), wide


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's products")
def test_recorded_arithmetic_is_what_the_kernels_do(monkeypatch):
    done, create_dot = [], interpreter_builder.create_dot

    def counting_dot(a, b, *rest):
        done.append(math.prod(a.data.shape) * b.data.shape[1])
        return create_dot(a, b, *rest)

    monkeypatch.setattr(interpreter_builder, "create_dot", counting_dot)
    layer = random_layer((2, 7, 3, 5), 8, (3, 5), padding=(1, 0), tf32=True)
    frames = torch.zeros(1, 11, 5, 3, dtype=torch.uint8)
    weight, out = normal(2, 3, 3, 3), blank((1, 2, 6, 3), torch.float32, CHANNELS_LAST)
    argmax = blank(out.shape, torch.uint8, CHANNELS_LAST)
    with record() as launches:
        for name in ("direct-64", "spectral-sliding"):
            layer.run(name)
        kernels.stem_forward(frames, weight, None, 3, 2, 1, out, argmax)
        kernels.stem_backward(out, frames, argmax, 3, 2, 1, weight, None)
    assert sum(done) == count(launches).multiply_adds
