"""Puts a `Setting` and a choice of kernels into effect, for one call at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from bconv.benchmark.plain import Implementation
from bconv.benchmark.setting import Setting
from bconv.internals import fp32_precision, set_fp32_precision
from bconv.ops.backends import uses_triton
from bconv.ops.gpu.settings import VARIABLE
from bconv.train.device import choose_device

Result = TypeVar("Result")
# torch's `fp32_precision` flags by their inner names, since oneDNN's has no setter of its own.
_PARENTS = ("generic", "all"), ("cuda", "all"), ("mkldnn", "all")
_PRODUCTS = ("cuda", "matmul"), ("mkldnn", "matmul")


def choose_setting(device_name: str, precision: str | None) -> Setting:
    """Checks a command's flags, and makes the GPU the current one, which the timer waits for."""
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        return Setting(str(device), precision or "tf32")
    # The interpreter takes it, to rehearse a GPU's commands.
    if precision == "tf32" and not uses_triton(device):
        raise ValueError("precision tf32 needs a GPU; use float32 or bfloat16, or --device cuda")
    return Setting("cpu", precision or "float32")


def runs_triton(setting: Setting) -> bool:
    return uses_triton(torch.device(setting.device))


def to_setting(tensor: Tensor, setting: Setting) -> Tensor:
    """On the setting's device, and of the type in which the layer before would hand it over."""
    narrow = setting.precision == "bfloat16" and tensor.is_floating_point()
    return tensor.to(setting.device, torch.bfloat16 if narrow else tensor.dtype)


def epsilon(setting: Setting, dtype: torch.dtype = torch.float32) -> float:
    """The gap between 1 and the next number, for the operands of a `dtype` model's products."""
    if setting.precision == "bfloat16":
        dtype = torch.bfloat16
    elif setting.precision == "tf32" and dtype == torch.float32:
        dtype = torch.float16  # which has TF32's mantissa
    return torch.finfo(dtype).eps


def under_setting(
    run: Callable[[], Result], setting: Setting, implementation: Implementation
) -> Callable[[], Result]:
    if not (setting.on_gpu or implementation.candidate):
        return run
    variables = {VARIABLE: implementation.candidate} if implementation.candidate else {}

    def run_with_flags() -> Result:
        with torch_flags(setting), environment(**variables):
            return run()

    return run_with_flags


@contextmanager
def torch_flags(setting: Setting) -> Iterator[None]:
    """Sets a GPU's precision and cuDNN's benchmark mode, and puts back exactly what was there.

    A flag that was never set inherits, and reading it does not tell. cuDNN's convolutions cannot
    even be returned to that state, so they are steered through their parent wherever they follow.
    """
    if not setting.on_gpu:
        yield
        return
    read, write = fp32_precision, set_fp32_precision
    tf32, cudnn = setting.precision == "tf32", torch.backends.cudnn
    wanted, own, benchmark = "tf32" if tf32 else "ieee", {}, cudnn.benchmark
    # Under parents that say nothing, each flag shows its own value.
    for flag in (*_PARENTS, *_PRODUCTS):
        own[flag] = read(*flag)
        write(*flag, "none" if flag in _PARENTS else "ieee")
    # The older flag can be read now that no newer one contradicts it.
    older = torch.get_float32_matmul_precision()
    try:
        write("cuda", "all", wanted)
        if read("cuda", "conv") != wanted:
            own["cuda", "conv"] = read("cuda", "conv")
            write("cuda", "conv", wanted)
        # This sets both APIs, since parts of torch.compile refuse to read a mix of them.
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        cudnn.benchmark = True
        yield
    finally:
        cudnn.benchmark = benchmark
        torch.set_float32_matmul_precision(older)
        for flag, value in own.items():
            write(*flag, value)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Variables, unlike a thread's own state, also reach the threads of a GPU's backward pass."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
