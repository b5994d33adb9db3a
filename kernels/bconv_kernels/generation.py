"""Describes a GPU's generation, so that launchers can choose their tiles and pipeline stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from .launch import MAX_REGISTERS


@dataclass(frozen=True)
class Generation:
    """An NVIDIA architecture, given by its compute capability: 90 for sm_90."""

    capability: int

    @property
    def reads_shared_operands(self) -> bool:
        """Whether a product reads shared memory itself, as sm_90's wgmma and sm_100's do.

        It then takes TF32 operands only with the summed axis innermost. Other generations, sm_120
        too, load every operand into registers for mma.sync.
        """
        return 90 <= self.capability < 120

    @property
    def shared_bytes(self) -> int:
        """The most that one program may ask for, which is about all that a multiprocessor has."""
        if self.reads_shared_operands:
            return 227 * 1024
        return (163 if self.capability in (80, 87) else 99) * 1024

    @property
    def max_registers(self) -> int | None:
        """A `maxnreg` that keeps ptxas from spilling, for kernels that were tuned without one."""
        return None if self.reads_shared_operands else MAX_REGISTERS

    def fits_twice(self, shared_bytes: int) -> bool:
        """Whether a second program can run while the first waits for memory."""
        return 2 * shared_bytes <= self.shared_bytes


HOPPER = Generation(90)
_assumed: ContextVar[Generation] = ContextVar("assumed", default=HOPPER)


def generation_of(device: torch.device) -> Generation:
    """Tensors that are not on a GPU count as on the assumed generation."""
    if device.type != "cuda":
        return _assumed.get()
    major, minor = torch.cuda.get_device_capability(device)
    return Generation(10 * major + minor)


@contextmanager
def assuming(generation: Generation) -> Iterator[None]:
    """Choose the launches on meta tensors inside the block for this generation."""
    token = _assumed.set(generation)
    try:
        yield
    finally:
        _assumed.reset(token)
