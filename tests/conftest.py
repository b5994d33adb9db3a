import dataclasses
import os
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from bconv.ops import cache
from bconv.ops.backends import has_cpu_kernels

HAS_GPU = torch.cuda.is_available()
# `make gpu-check` builds nothing.
INSTRUCTION_SETS = list(import_module("bconv._cpu").LANES) if has_cpu_kernels() else []

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of the modules imported so far, which vary between workers.
providers._get_local_constants = providers.Constants


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="also interpret the large cases, and compile at every size and precision",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "large: slow to interpret or compile, so Triton leaves it out"
    )
    config.addinivalue_line("markers", "triton: runs Triton kernels; set for users of that fixture")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "triton" or "triton" in item.fixturenames:
            item.add_marker("triton")
    if not (HAS_GPU or config.getoption("exhaustive")):
        slow = [i for i in items if all(map(i.get_closest_marker, ["triton", "large"]))]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True)
def _seed_and_default_backend(monkeypatch, tmp_path_factory):
    torch.manual_seed(0)
    cache.clear()
    for variable in ("BCONV_BACKEND", "BCONV_CPU_ISA", "BCONV_GPU_CANDIDATE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("BCONV_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def cpu_kernels(monkeypatch):
    """The C++ kernels, even on shapes too small for them to pay off."""
    monkeypatch.setenv("BCONV_BACKEND", "cpu")


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch, cpu_kernels):
    monkeypatch.setenv("BCONV_CPU_ISA", request.param)


@pytest.fixture
def triton(monkeypatch):
    """The Triton kernels, in float32's full precision. New tensors are on the GPU, if any."""
    interpreter = import_module("triton.runtime.interpreter").interpreter_builder
    # Two thirds of the interpreter's time go into these checks, and only a debug run reads them.
    options = dataclasses.replace(interpreter.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter, "options", options)
    monkeypatch.setenv("BCONV_BACKEND", "triton")
    if HAS_GPU:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        with torch.device("cuda"):
            yield
    else:
        yield


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, "triton"])
def backend(request, monkeypatch):
    """Triton takes the spectral path where a shape has one, and the direct path elsewhere."""
    name = "cpu" if request.param in INSTRUCTION_SETS else request.param
    monkeypatch.setenv("BCONV_BACKEND", name)
    if name == "cpu":
        monkeypatch.setenv("BCONV_CPU_ISA", request.param)
    if name == "triton":
        request.getfixturevalue("triton")
        monkeypatch.setenv("BCONV_GPU_CANDIDATE", "spectral")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
