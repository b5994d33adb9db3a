"""Which candidate serves a call: the fastest whose values agree with plain PyTorch's.

Unless the user names one, no candidate sees a user's tensors before it has passed a check at their
shapes, in this process.
"""

import logging
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bconv import internals
from bconv.ops.cache import recall, remember, signature
from bconv.ops.gpu import frozen, store
from bconv.ops.gpu.device import is_capturing
from bconv.ops.gpu.trials import DeviceFaultError, Times, Trials
from bconv.ops.gpu.work import PLAIN, TRITON, Work, work_of
from bconv.ops.reference.call import Plan, split

VARIABLE = "BCONV_GPU_CANDIDATE"
FASTEST = "fastest"
STACKED = "stacked"
# A name without its suffix stands for the best guess of its family.
SETTINGS = (
    *(FASTEST, TRITON, PLAIN, STACKED, "unfused", "depthwise"),
    *("direct", "direct-64", "direct-128", "direct-256"),
    *("spectral", "spectral-128", "spectral-256", "spectral-sliding", "spectral-paired"),
)
QUIET_SECONDS = 2.0
# Sizes this many doublings apart have the same few contenders.
NEAR = 2

_RAW_VARIABLE = os.environ.encodekey(VARIABLE)


@dataclass(frozen=True)
class Decision:
    # For ordinary calls, and for those in a CUDA graph, where only the device's time counts.
    candidates: tuple[str, str]
    reason: str
    plans: tuple[Plan | None, ...] = (None, None)
    times: dict[str, Times] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)


def settings(x: Tensor) -> tuple[Any, ...]:
    """What a choice depends on beside the call. The last says whether a graph will replay it."""
    return (
        internals.raw_variable(_RAW_VARIABLE),
        internals.fp32_precision("cuda", "conv"),
        internals.fp32_precision("cuda", "matmul"),
        internals.is_deterministic() or internals.is_cudnn_deterministic(),
        frozen.current.get() is not None
        or (x.is_cuda and torch.cuda.is_current_stream_capturing()),
    )


def prepare(call: Any, needs: Sequence[bool]) -> Plan | None:
    return decide(call, needs).plans[settings(call.x)[-1]]


def decide(call: Any, needs: Sequence[bool]) -> Decision:
    """Looks at the tensors' shapes, strides and types, and never at their values."""
    (tensors, options), eager = split(call), any(needs) and torch.is_grad_enabled()
    *mode, deterministic, _ = settings(call.x)
    forced = os.environ.get("BCONV_BACKEND") == "triton"
    setting = os.environ.get(VARIABLE) or (TRITON if forced else FASTEST)
    if setting not in SETTINGS:
        raise ValueError(f"{VARIABLE} must be one of {', '.join(SETTINGS)}; got {setting!r}")
    key = (
        Decision,
        type(call),
        signature(tensors),
        options,
        tuple(needs),
        eager,
        setting,
        *mode,
        deterministic,
    )
    if found := recall(key):
        return found
    work = work_of(call, needs)
    if setting != FASTEST or not work.candidates:
        return _named(work, setting)
    if is_capturing(call.x.device):
        return Decision(
            (PLAIN, PLAIN), "a graph is being captured, and no call before it had this shape"
        )
    notice = threading.Timer(QUIET_SECONDS, _announce, (work, call))
    thawed = frozen.current.set(None)
    try:
        notice.start()
        with torch.no_grad(), internals.no_autocast():
            decision = _try(work, call, needs, eager, deterministic)
    finally:
        notice.cancel()
        frozen.current.reset(thawed)
    remember(key, decision)
    return decision


def _announce(work: Work, call: Any) -> None:
    logging.getLogger("bconv").warning(
        f"bconv is compiling, checking and timing its {work.name} kernels for an input of shape "
        f"{list(call.x.shape)}. Later calls and later runs reuse the result."
    )


def _family(name: str) -> str:
    return name.partition("-")[0]


def _named(work: Work, setting: str) -> Decision:
    names = [*work.candidates, PLAIN]
    name, reason = next((n for n in names if setting in (n, _family(n))), None), "it was asked for"
    if name is None:
        name = next(name for name in names if name != STACKED)
        reason = "this is the best guess" if work.candidates else "no kernel takes this call"
    return Decision((name, name), reason, (None if name == PLAIN else work.candidates[name](),) * 2)


def _try(
    work: Work, call: Any, needs: Sequence[bool], eager: bool, deterministic: bool
) -> Decision:
    device, faults_key = call.x.device, f"{work.name} faults"
    try:
        trials = Trials(work, call, needs, eager)
        for name in store.recall(device, faults_key).keys() & work.candidates.keys():
            trials.faults[name] = "it faulted on this GPU in an earlier run"
        if deterministic:
            first = next(filter(trials.passes, [*work.candidates, PLAIN]))
            names, times = (first, first), dict[str, Times]()
            reason = "deterministic mode takes the first that agrees, in a fixed order"
        else:
            times, reason = _measure(trials)
            names = _winners(times)
        # cuDNN tries its own algorithms in a first call, which a capture would forbid.
        trials.step(names[1])()
        return Decision(names, reason, tuple(map(trials.plan, names)), times, trials.dropped())
    except torch.OutOfMemoryError:
        return Decision((PLAIN, PLAIN), "there was no memory to try the others")
    except DeviceFaultError as error:
        store.remember(device, faults_key, {error.candidate: {}})
        raise


def _winners(times: Mapping[str, Times]) -> tuple[str, str]:
    return (
        min(times, key=lambda name: times[name].wall),
        min(times, key=lambda name: times[name].forward + times[name].backward),
    )


def _measure(trials: Trials) -> tuple[dict[str, Times], str]:
    """Times as few candidates as earlier trials of this layer, at any size, allow."""
    offered, (key, size) = [*trials.work.candidates, PLAIN], _stored_keys(trials)
    earlier = {
        sides: {n: Times(*t) for n, t in times.items() if {*n.split("+")} <= {*offered}}
        for sides, times in store.recall(trials.device, key).items()
    }
    names = offered
    if distances := {sides: _distance(sides, size) for sides, times in earlier.items() if times}:
        nearest = min(distances, key=lambda sides: (sides != size, distances[sides]))
        known = earlier[nearest]
        winners = [name for name in _winners(known) if known[name].wall < math.inf]
        # One that was out at the time may work by now: a missing compiler gets installed.
        mended = [name for name in known if known[name].wall == math.inf and trials.passes(name)]
        sound = len(winners) == 2 and all(map(trials.passes, winners))
        if sound and nearest == size and not mended:
            timed = {name: times for name, times in known.items() if times.wall < math.inf}
            return timed, "it was the fastest of those that agreed, in an earlier trial"
        if sound:
            firsts = {_family(name): name for name in reversed(offered)}.values()
            others = [*firsts] if distances[nearest] > NEAR else [PLAIN]
            names = [*dict.fromkeys([*"+".join(winners).split("+"), *mended, *others])]
    trials.work.compile(name for name in names if name != PLAIN)
    times = {name: trials.times(name) for name in names if trials.passes(name)}
    if any(trials.needs) and (kernels := [name for name in times if name != PLAIN]):
        pair = [min(kernels, key=lambda name: times[name][i]) for i in (1, 2)]
        if pair[0] != pair[1]:
            times["+".join(pair)] = trials.times("+".join(pair))
    rows = dict.fromkeys(trials.dropped(), [math.inf] * 3) | {n: [*t] for n, t in times.items()}
    store.remember(trials.device, key, {size: rows})
    return times, "it is the fastest of those that agree"


def _stored_keys(trials: Trials) -> tuple[str, str]:
    """Of the layer, and of its input's size, with each side rounded up to a power of two."""
    (x, *parameters), options = split(trials.call)
    order = sorted(range(x.dim()), key=x.stride)
    layer = [t if t is None else (*t.shape, t.dtype) for t in parameters] or x.shape[1]
    mode = f"{trials.eager} tf32={trials.work.tf32} benchmark={torch.backends.cudnn.benchmark}"
    key = f"{trials.work.name} {x.dtype} {order} {layer} {options} {[*trials.needs]} {mode}"
    return key, " ".join(str((side - 1).bit_length()) for side in x.shape)


def _distance(first: str, second: str) -> float:
    """In doublings of the number of values."""
    doublings = [sum(map(int, filter(str.isdecimal, size.split()))) for size in (first, second)]
    return abs(doublings[0] - doublings[1])
