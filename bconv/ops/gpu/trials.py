"""Candidates run on random inputs of their own, checked against plain PyTorch and timed."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bconv.ops.gpu.device import wait
from bconv.ops.gpu.work import PLAIN, Inputs, Outs, Run, Work

# They tell a wrong result from rounding, cuDNN's included. Tests hold the accuracy.
LIMITS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A round queues this much work before it waits, so that launches overlap it as they do in use.
ROUND_SECONDS = 2e-3
ROUNDS = 5
SECONDS_PER_CANDIDATE = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class MaximaWork(Work):
    """Its results are maxima of computed values, and their positions.

    Rounding may give a near tie to either side, so a position is judged by the value found there.
    """

    # From inputs and positions. NaN where a position lies outside its window.
    values_at: Callable[[Inputs, Tensor], Tensor]


class DeviceFaultError(RuntimeError):
    """A candidate left the device unusable for the rest of the process."""

    def __init__(self, work: str, candidate: str) -> None:
        super().__init__(
            f"bconv's {candidate} kernel for {work} faulted on this GPU, which CUDA cannot recover "
            "from. Run the program again, and that kernel will be left out. "
            "BCONV_BACKEND=reference leaves them all out"
        )
        self.candidate = candidate


class Trials:
    """Writes to none of the caller's tensors, and draws from none of torch's generators."""

    def __init__(self, work: Work, runs: Mapping[str, Run], inputs: Inputs, outs: Outs) -> None:
        self.work, self.runs, self.device = work, runs, inputs[0].device
        # Why each candidate that was checked is out, or None.
        self.faults: dict[str, str | None] = {PLAIN: None}
        self.inputs = work.sample(inputs, torch.Generator(self.device).manual_seed(0))
        dtypes = [out.dtype for out in outs if out is not None and out.is_floating_point()]
        # TF32 has float16's mantissa.
        self.limit = LIMITS[torch.float16 if work.uses_tf32(inputs) else dtypes[0]]
        expected = [*map(_widened, _empty_like(outs))]
        work.plain([*map(_widened, self.inputs)], expected)
        self.expected = work.comparable(expected)
        self.outs = _empty_like(outs)
        # An earlier fault must surface here, not in some candidate's turn.
        wait(self.device)

    def passes(self, name: str) -> bool:
        if name not in self.faults:
            self.faults[name] = self._fault(name)
        return self.faults[name] is None

    def seconds(self, name: str) -> float:
        return _best_seconds(lambda: self.runs[name](self.inputs, self.outs), self.device)

    def dropped(self) -> dict[str, str]:
        return {name: fault for name, fault in self.faults.items() if fault is not None}

    def _fault(self, name: str) -> str | None:
        from triton.runtime.errors import OutOfResources

        try:
            fault = self._disagreement(name)
        except (torch.OutOfMemoryError, OutOfResources):
            return "it needs more memory than this GPU has to spare"
        except Exception as error:  # compilers, launchers and drivers each have their own
            try:
                wait(self.device)
            except RuntimeError:
                raise DeviceFaultError(self.work.name, name) from error
            last_line = (str(error).strip().splitlines() or [""])[-1]
            fault = f"it failed with {type(error).__name__}: {last_line}"
        if fault is not None:
            message = f"bconv does without its {name} kernel for {self.work.name}: {fault}"
            warnings.warn(message, stacklevel=1)
        return fault

    def _disagreement(self, name: str) -> str | None:
        for out in self.outs:
            if out is not None:
                out.fill_(torch.nan if out.is_floating_point() else 255)
        self.runs[name](self.inputs, self.outs)
        for actual, expected in zip(self.work.comparable(self.outs), self.expected, strict=True):
            if actual is None or expected is None:
                continue
            if actual.is_floating_point():
                what, error = "values", _relative_error(actual, expected)
            elif isinstance(self.work, MaximaWork) and (maxima := self.expected[0]) is not None:
                found = self.work.values_at([*map(_widened, self.inputs)], actual)
                what, error = "chosen maxima", _relative_error(found, maxima)
            elif torch.equal(actual, expected):
                continue
            else:
                return "its positions differ from PyTorch's"
            if not error <= self.limit:
                return f"its {what} differ from PyTorch's by {error:.1e}, over {self.limit:.0e}"
        return None


def _best_seconds(run: Callable[[], None], device: torch.device) -> float:
    """The time of a call in the best round, Python's share included."""
    run()  # cuDNN tries its own algorithms in a first call, which can outlast the deadline
    best, repeats, deadline = math.inf, 1, time.perf_counter() + SECONDS_PER_CANDIDATE
    for _ in range(ROUNDS):
        wait(device)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait(device)
        end = time.perf_counter()
        best = min(best, (end - start) / repeats)
        repeats = math.ceil(ROUND_SECONDS / best)
        if end > deadline:
            break
    return best


def _empty_like(outs: Outs) -> Outs:
    return [None if out is None else torch.empty_like(out) for out in outs]


def _widened(value: Any) -> Any:
    """The judge computes in float32, so that its own rounding hides nothing."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the RMS, or in the largest element, which shows a few wrong ones among millions."""
    error, norm = actual - expected, torch.linalg.vector_norm
    ratios = [norm(error, p) / norm(expected, p).clamp_min(1e-30) for p in (2, math.inf)]
    return torch.maximum(*ratios).item()
