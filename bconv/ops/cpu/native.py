"""Calls into the compiled extension."""

import os
from collections.abc import Callable, Sequence
from typing import Any

# torch comes first, so that the extension shares its OpenMP runtime.
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from bconv import _cpu
from bconv.ops.cpu.shapes import Axis

_FASTEST = next(iter(_cpu.LANES))
# Asking whether these are tensors would be slow.
_PLAIN = frozenset([type(None), bool, tuple, bytearray, Axis])


def instruction_set(channels: int = 1 << 30) -> str:
    """The set that BCONV_CPU_ISA names, or the fastest here for a layer this many channels wide."""
    name = os.environ.get("BCONV_CPU_ISA")
    if not name:
        return "avx2" if _FASTEST == "avx512" and channels <= _cpu.LANES["avx2"] else _FASTEST
    if name not in _cpu.LANES:
        raise ValueError(
            f"BCONV_CPU_ISA must be one of {', '.join(_cpu.LANES)} on this processor; got {name!r}"
        )
    return name


def lanes() -> int:
    return _cpu.LANES[instruction_set()]


def outruns_blas() -> bool:
    """On AMD's processors, PyTorch's BLAS leaves AVX-512 unused."""
    return _cpu.IS_AMD and lanes() == 16


def launch(kernel: Callable[..., None], *arguments: Any, isa: str | None = None) -> None:
    # The thread count is read on every call: a forked worker survives only with one thread.
    kernel(isa or instruction_set(), torch.get_num_threads(), *_exported(arguments))


def _exported(arguments: Sequence[Any]) -> list[Any]:
    return [argument if type(argument) in _PLAIN else _export(argument) for argument in arguments]


def _export(argument: Any) -> Any:
    if type(argument) is list:
        return _exported(argument)
    if not isinstance(argument, Tensor):
        return argument
    # DLPack knows nothing of the lazy negation in views such as `z.conj().imag`.
    return to_dlpack(argument.resolve_neg() if argument.is_neg() else argument)
