import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.dlpack import from_dlpack

from bconv import spectra
from bconv.benchmark import health, spectra_cases
from bconv.benchmark.choices import bimpala_choices
from bconv.benchmark.plain import BCONV
from bconv.benchmark.setting import CPU, Setting
from bconv.cli import main
from bconv.nn import BConv2D, FCBilinear, MaxPool, Stem
from bconv.ops.gpu import selection
from bconv.ops.gpu.trials import Times

in_the_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(health, "obstacle", lambda device: "it is away")


def test_every_layer_has_a_backend_and_a_reason(monkeypatch):
    choices = bimpala_choices(CPU)
    assert len({(choice.layer, choice.work) for choice in choices}) == 2 * 7
    assert {c.backend for c in choices if c.layer.startswith("block")} == {"cpu"}
    monkeypatch.setenv("BCONV_BACKEND", "reference")
    found = {(choice.backend, choice.reason) for choice in bimpala_choices(CPU)}
    assert found == {("reference", "BCONV_BACKEND is reference")}


@in_the_interpreter
def test_the_trials_findings_are_shown(triton, monkeypatch, capsys):
    def decide(work, *arguments):
        best, times = next(iter(work.candidates)), Times(2e-3, 1e-3, 1e-3)
        found = {"times": {best: times}, "dropped": {"stacked": "wrong"}}
        return selection.Decision((best, "direct-64"), "quickest", **found)

    monkeypatch.setenv("BCONV_GPU_CANDIDATE", "fastest")
    monkeypatch.setattr(selection, "_choose", decide)
    assert main(["doctor", "--only", "choices"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    why = "quickest; direct-64 in a CUDA graph (spectral-128 2.000 ms, not stacked: wrong)"
    assert f"| block 32×32 | 256 | training | triton spectral-128 | {why} |" in rows


@in_the_interpreter
def test_every_available_backend_is_checked(triton, monkeypatch, capsys):
    monkeypatch.delenv("BCONV_BACKEND")
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["hardware"]["device"] == "cpu"
    assert report["unavailable"] == {}
    backends = {check["backend"] for check in report["checks"]}
    assert backends >= {"reference", "cpu baseline", "triton", "triton spectral-128"}
    assert max(check["error"] for check in report["checks"]) < 2e-6


@in_the_interpreter
def test_the_check_of_decompose_reaches_the_eigensolvers_kernel(triton, monkeypatch):
    def wrong(cores, values, vectors, converged):
        values.fill_(1), vectors.fill_(1), converged.fill_(True)

    monkeypatch.setattr("bconv_kernels.jacobi.jacobi_eigh", wrong)
    with pytest.raises(ArithmeticError, match="relative error"):
        health._cases(health.SMALL_BLOCK, CPU)["decompose"].job(BCONV).check()


def test_a_wrong_kernel_fails_the_command(without_triton, monkeypatch, capsys):
    monkeypatch.setattr(
        "bconv._cpu.pool_backward", lambda *arguments: from_dlpack(arguments[-1]).zero_()
    )
    assert main(["doctor", "--device", "cpu", "--only", "checks"]) == 1
    printed = capsys.readouterr()
    assert "No triton backend here: it is away." in printed.out
    assert "cpu baseline, pool: ArithmeticError" in printed.out
    assert "reference, " not in printed.out
    assert "checks failed" in printed.err


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_check_passes_and_can_fail(without_triton, monkeypatch, precision):
    monkeypatch.setattr(health, "cpu_obstacle", lambda: "not built")
    monkeypatch.setattr(health, "BLOCK", health.SMALL_BLOCK)
    setting = Setting("cpu", precision)
    assert [check.failure for check in health.run_checks(setting)] == [None] * 7

    def too_large(function):
        return lambda *arguments: function(*arguments) * 1.05

    def decompose(*arguments):
        right = spectra.decompose(*arguments)
        return SimpleNamespace(eigenvalues=right.eigenvalues * 1.05, vectors=right.vectors)

    for layer in (BConv2D, FCBilinear, MaxPool, Stem):
        monkeypatch.setattr(layer, "forward", too_large(layer.forward))
    monkeypatch.setattr(spectra_cases, "b_sym", too_large(spectra.b_sym))
    monkeypatch.setattr(spectra_cases, "decompose", decompose)
    assert all("ArithmeticError" in check.failure for check in health.run_checks(setting))


@pytest.mark.parametrize("command", ["doctor", "bench"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--device", "tpu"], "device must be"),
        (["--device", "cpu", "--precision", "tf32"], "tf32 needs a GPU"),
    ],
)
def test_bad_flags(command, flags, message, capsys):
    assert main([command, *flags]) == 1
    assert message in capsys.readouterr().err
