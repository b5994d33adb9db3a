"""Runs candidates on random inputs, checks them against plain PyTorch and times them."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv.internals import has_saved_tensor_hooks, keep_gpu_busy
from bconv.ops.gpu.device import synchronize
from bconv.ops.gpu.work import PLAIN, Work, random_like
from bconv.ops.plain import plain_function, plain_plan
from bconv.ops.prepared import Prepared
from bconv.ops.reference.call import Plan, rebuilder, split

# These relative errors only tell a wrong result from rounding. The tests are stricter.
LIMITS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A round queues this much work before it waits, so that launches overlap it as they do in use.
ROUND_SECONDS = 2e-3
ROUNDS = 5
SECONDS_PER_CANDIDATE = 0.05
# Keeps a float16 gradient of the weights finite, summed over a billion pixels.
_GRADIENT_SCALE = 1 / 16
_CYCLES_PER_SECOND = 3e9


class Times(NamedTuple):
    """A candidate's times, in seconds."""

    wall: float  # of a call and its backward pass, as the caller waits for them
    forward: float  # of the device alone. Plain PyTorch's includes its backward pass
    backward: float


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
    """The checks and timings of one call's candidates.

    They write to none of the caller's tensors, and draw from none of torch's generators.
    The name "a+b" stands for a's forward pass and b's backward pass.
    """

    def __init__(self, work: Work, call: Any, needs: Sequence[bool], eager: bool) -> None:
        """An `eager` call goes through autograd; any other is made by the operator."""
        self.work, self.needs, self.eager, self.device = work, needs, eager, call.x.device
        # Why each candidate that was checked is out, or None.
        self.failures: dict[str, str | None] = {PLAIN: None}
        generator = torch.Generator(self.device).manual_seed(0)
        self.call = work.sample(call, generator)
        self.tensors = split(self.call)[0]
        self.grad = random_like(call.empty_output(), generator, _GRADIENT_SCALE)
        # TF32 has float16's mantissa.
        self.limit = LIMITS[torch.float16 if work.tf32 else self.grad.dtype]
        # The reference computes in float32, so that its own rounding hides nothing.
        self.float32_call = wide = rebuilder(call)([*map(_as_float32, self.tensors)])
        results = wide.output_and_saved() if any(needs) else [wide.reference()]
        self.expected = [*work.comparable(wide, results)]
        if any(needs):
            self.saved = call.empty_saved().copy_(results[1])
            self.expected += wide.gradients(self.grad.float(), _as_float32(self.saved), needs)
        # An earlier fault must surface here, not in some candidate's turn.
        synchronize(self.device)

    def plan(self, name: str) -> Plan | None:
        if name == PLAIN:
            return None
        plans = [self.work.candidates[part]() for part in name.split("+")]
        return Plan(plans[0].forward, plans[-1].backward)

    def passes(self, name: str) -> bool:
        """Whether the candidate runs and agrees with PyTorch. Each is checked once."""
        for part in name.split("+"):
            if part not in self.failures:
                self.failures[part] = self._failure(part)
        return all(self.failures[part] is None for part in name.split("+"))

    def dropped(self) -> dict[str, str]:
        return {name: failure for name, failure in self.failures.items() if failure is not None}

    def times(self, name: str) -> Times:
        step, plan = self.step(name), self.plan(name)
        wall = _best_seconds(step, self.device)
        if plan is None or not any(self.needs):
            return Times(wall, _device_seconds(step, wall, self.device), 0.0)
        prepared = Prepared(self.call, plan, self.needs)
        passes = (
            functools.partial(prepared.forward, self.tensors),
            functools.partial(prepared.backward, self.tensors, self.grad, self.saved),
        )
        return Times(wall, *(_device_seconds(each, wall, self.device) for each in passes))

    def step(self, name: str) -> Callable[[], object]:
        """Both passes, the way that the user's call would run them."""
        plan, training = self.plan(name), any(self.needs)
        if training and not self.eager:
            both = Prepared(self.call, plan or plain_plan(self.call), self.needs)
            return lambda: both.backward(self.tensors, self.grad, both.forward(self.tensors)[1])
        pairs = list(zip(self.tensors, self.needs, strict=True))
        tensors = [t.detach().requires_grad_() if needed else t for t, needed in pairs]
        leaves = [t for t, needed in zip(tensors, self.needs, strict=True) if needed]
        call = rebuilder(self.call)(tensors)
        run = plain_function(call) if plan is None else Prepared(call, plan, self.needs)
        hooked = has_saved_tensor_hooks()

        def train() -> object:
            # A checkpoint around the user's call must not count what this saves.
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
            with torch.enable_grad(), hooks if hooked else nullcontext():
                return torch.autograd.grad(run(*tensors), leaves, self.grad)

        return train if training else functools.partial(run, *tensors)

    def _failure(self, name: str) -> str | None:
        from triton.runtime.errors import OutOfResources

        try:
            failure = self._disagreement(name)
        except (torch.OutOfMemoryError, OutOfResources):
            return "it needs more memory than this GPU has to spare"
        except Exception as error:  # compilers, launchers and drivers each have their own
            try:
                synchronize(self.device)
            except RuntimeError:
                raise DeviceFaultError(self.work.name, name) from error
            last_line = (str(error).strip().splitlines() or [""])[-1]
            failure = f"it failed with {type(error).__name__}: {last_line}"
        if failure is not None:
            message = f"bconv does without its {name} kernel for {self.work.name}: {failure}"
            warnings.warn(message, stacklevel=1)
        return failure

    def _disagreement(self, name: str) -> str | None:
        plan: Any = self.plan(name)
        out = _poisoned(self.call.empty_output())
        saved = _poisoned(self.call.empty_saved()) if any(self.needs) else None
        plan.forward(self.tensors, out, saved)
        written = [out] if saved is None else [out, saved]
        results = [*self.work.comparable(self.float32_call, written)]
        if saved is not None:
            pairs = zip(self.tensors, self.needs, strict=True)
            outs: list[Any] = [_poisoned(torch.empty_like(t)) if n else None for t, n in pairs]
            plan.backward(self.tensors, self.grad, self.saved, outs)
            results += outs
        for actual, expected in zip(results, self.expected, strict=True):
            if actual is None or actual.numel() == 0:  # a plain convolution saves no channels
                continue
            if not actual.is_floating_point():
                if not torch.equal(actual, expected):
                    return "its positions differ from PyTorch's"
            elif not (error := _relative_error(actual, expected)) <= self.limit:
                return f"its values differ from PyTorch's by {error:.1e}, over {self.limit:.0e}"
        return None


def _best_seconds(run: Callable[[], object], device: torch.device) -> float:
    """The time of a call in the best round, Python's share included."""
    run()  # cuDNN tries its own algorithms in a first call, which can outlast the deadline
    best, repeats, deadline = math.inf, 1, time.perf_counter() + SECONDS_PER_CANDIDATE
    for _ in range(ROUNDS):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        synchronize(device)
        end = time.perf_counter()
        best = min(best, (end - start) / repeats)
        repeats = math.ceil(ROUND_SECONDS / best)
        if end > deadline:
            break
    return best


def _device_seconds(run: Callable[[], object], wall: float, device: torch.device) -> float:
    """Without Python's share, as in a CUDA graph: the device starts only once all is queued."""
    if device.type != "cuda":
        return _best_seconds(run, device)
    rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(3)]
    with torch.cuda.device(device):
        for start, end in rounds:
            keep_gpu_busy(int(min(wall, ROUND_SECONDS) * _CYCLES_PER_SECOND))
            start.record()
            run()
            end.record()
            synchronize(device)
    return min(start.elapsed_time(end) for start, end in rounds) / 1e3


def _poisoned(tensor: Tensor) -> Tensor:
    """Fills it with NaN or 255, so that what a kernel leaves unwritten cannot pass."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 255)


def _as_float32(value: Any) -> Any:
    return value.float() if value is not None and value.is_floating_point() else value


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the RMS, or in the largest element, which shows a few wrong ones among millions."""
    error, norm = actual - expected, torch.linalg.vector_norm
    ratios = [norm(error, p) / norm(expected, p).clamp_min(1e-30) for p in (2, math.inf)]
    return torch.maximum(*ratios).item()
