"""Which candidate does a piece of work: the fastest whose values agree with plain PyTorch's.

Unless the user names one, no candidate sees a user's tensors before it has passed a check at their
shapes, in this process.
"""

import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bconv.ops.backends import forced_backend
from bconv.ops.gpu import store
from bconv.ops.gpu.device import is_capturing
from bconv.ops.gpu.trials import DeviceFaultError, Trials
from bconv.ops.gpu.work import PLAIN, TRITON, UNFUSED, Inputs, Outs, Run, Work, signature

VARIABLE = "BCONV_GPU_CANDIDATE"
FASTEST = "fastest"
STACKED = "stacked"
# A name without its suffix stands for the best guess of its family.
SETTINGS = (
    *(FASTEST, TRITON, PLAIN, STACKED, UNFUSED),
    *("direct", "direct-64", "direct-128", "direct-256"),
    *("spectral", "spectral-128", "spectral-256", "spectral-sliding"),
)


@dataclass(frozen=True)
class Decision:
    work: str
    candidate: str
    reason: str
    seconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)


_chosen: dict[Hashable, tuple[Decision, Run]] = {}
_deciding = threading.Lock()
_times_forgotten = 0


def perform(work: Work, inputs: Inputs, outs: Outs) -> None:
    choose(work, inputs, outs)[1](inputs, outs)


def choose(work: Work, inputs: Inputs, outs: Outs) -> tuple[Decision, Run]:
    """Looks at the tensors' shapes, strides and types, and never at their values."""
    key = _key(work, inputs, [out is not None for out in outs])
    if found := _chosen.get(key):
        return found
    if _setting() == FASTEST and is_capturing(inputs[0].device):
        reason = "a graph is being captured, and no call before it had this shape"
        return Decision(work.name, PLAIN, reason), work.plain
    runs = {**work.candidates(inputs), PLAIN: work.plain}
    with _deciding:
        decision = _decide(work, runs, inputs, outs)
    return _chosen.setdefault(key, (decision, runs[decision.candidate]))


def lasting_run(work: Work, inputs: Inputs, outs: Outs) -> Run | None:
    """The run that `choose` has settled on for such arguments, if it has."""
    found = _chosen.get(_key(work, inputs, [out is not None for out in outs]))
    return None if found is None else found[1]


def earlier_decision(work: Work, inputs: Inputs, wanted: Sequence[bool]) -> Decision | None:
    """What `choose` has decided for such inputs, for a caller that has no outputs at hand."""
    found = _chosen.get(_key(work, inputs, wanted))
    return None if found is None else found[0]


def forget() -> None:
    """Makes this process decide afresh, from what the user's cache holds."""
    global _times_forgotten
    _chosen.clear()
    _times_forgotten += 1


def settings() -> tuple[object, ...]:
    """All that a choice depends on, beside BCONV_BACKEND and the arguments' signatures."""
    backends: Any = torch.backends
    precisions = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    return os.environ.get(VARIABLE), _is_deterministic(), precisions, _times_forgotten


def _setting() -> str:
    name = os.environ.get(VARIABLE) or (TRITON if forced_backend() == "triton" else FASTEST)
    if name not in SETTINGS:
        raise ValueError(f"{VARIABLE} must be one of {', '.join(SETTINGS)}; got {name!r}")
    return name


def _is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _key(work: Work, inputs: Inputs, wanted: Sequence[bool]) -> Hashable:
    mode = (inputs[0].device, _setting(), _is_deterministic(), work.uses_tf32(inputs))
    return (work, *mode, *wanted, *map(signature, inputs))


def _stored_key(work: Work, inputs: Inputs, outs: Outs) -> str:
    """Batches that round up to one power of two share their times."""
    parts = [
        (1 << (len(value) - 1).bit_length(), *signature(value)[1:])
        if isinstance(value, Tensor)
        else signature(value)
        for value in inputs
    ]
    mode = f"tf32={work.uses_tf32(inputs)} benchmark={torch.backends.cudnn.benchmark}"
    return f"{work.name} {parts} {[out is not None for out in outs]} {mode}"


def _decide(work: Work, runs: Mapping[str, Run], inputs: Inputs, outs: Outs) -> Decision:
    if (setting := _setting()) != FASTEST:
        return _named(work, [*runs], setting)
    device, faults_key = inputs[0].device, f"{work.name} faults"
    faulted = store.recall(device, faults_key)
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            trials = Trials(work, runs, inputs, outs)
            for name in faulted.keys() & runs.keys() - {PLAIN}:
                trials.faults[name] = "it faulted on this GPU in an earlier run"
            if _is_deterministic():
                name = next(filter(trials.passes, runs))
                reason = "deterministic mode takes the first that agrees, in a fixed order"
                return Decision(work.name, name, reason, dropped=trials.dropped())
            return _fastest(trials, _stored_key(work, inputs, outs))
    except torch.OutOfMemoryError:
        return Decision(work.name, PLAIN, "there was no memory to try the others")
    except DeviceFaultError as error:
        store.remember(device, faults_key, faulted | {error.candidate: 0.0})
        raise


def _named(work: Work, names: Sequence[str], setting: str) -> Decision:
    for name in names:
        if setting in (name, name.partition("-")[0]):
            return Decision(work.name, name, "it was asked for")
    best_guess = next(name for name in names if name != STACKED)
    return Decision(work.name, best_guess, "Triton was asked for, and this is the best guess")


def _fastest(trials: Trials, key: str) -> Decision:
    names = [*trials.runs]
    times = {name: t for name, t in store.recall(trials.device, key).items() if name in names}
    reason = "it was the fastest of those that agreed, in an earlier trial"
    # One that was out at the time may work by now: a missing compiler gets installed.
    if not (
        times
        and trials.passes(min(times, key=times.__getitem__))
        and not any(trials.passes(name) for name in names if name not in times)
    ):
        trials.work.compile(trials.runs.values(), trials.inputs, trials.outs)
        times = {name: trials.seconds(name) for name in names if trials.passes(name)}
        store.remember(trials.device, key, times)
        reason = "it is the fastest of those that agree"
    best = min(times, key=times.__getitem__)
    return Decision(trials.work.name, best, reason, times, trials.dropped())
