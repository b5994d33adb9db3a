"""Chooses the candidate that serves a call: the fastest whose values agree with PyTorch's.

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

from bconv import internals
from bconv.ops.cache import insert, lookup, signature
from bconv.ops.gpu import frozen, store
from bconv.ops.gpu.device import is_capturing
from bconv.ops.gpu.settings import VARIABLE, settings
from bconv.ops.gpu.trials import DeviceFaultError, Times, Trials
from bconv.ops.gpu.work import PLAIN, TRITON, Work, work_of
from bconv.ops.reference.call import Plan, split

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


@dataclass(frozen=True)
class Decision:
    """The candidates chosen for a call, their plans, and what the trials found."""

    # For ordinary calls, and for those in a CUDA graph, where only the device's time counts.
    candidates: tuple[str, str]
    reason: str
    plans: tuple[Plan | None, ...] = (None, None)
    times: dict[str, Times] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)


def prepare(call: Any, needs: Sequence[bool]) -> Plan | None:
    return decide(call, needs).plans[settings(call.x)[-1]]


def decide(call: Any, needs: Sequence[bool]) -> Decision:
    """Chooses for a call from its tensors' shapes, strides and types, never their values."""
    (tensors, options), eager = split(call), any(needs) and torch.is_grad_enabled()
    *mode, deterministic, _ = settings(call.x)
    forced = os.environ.get("BCONV_BACKEND") == "triton"
    setting = os.environ.get(VARIABLE) or (TRITON if forced else FASTEST)
    if setting not in SETTINGS:
        raise ValueError(f"{VARIABLE} must be one of {', '.join(SETTINGS)}; got {setting!r}")
    mode += [eager, setting, deterministic]
    key = (Decision, type(call), signature(tensors), options, tuple(needs), *mode)
    if found := lookup(key):
        return found
    work = work_of(call, needs)
    if setting != FASTEST or not work.candidates:
        return _named(work, setting)
    if is_capturing(call.x.device):
        return Decision(
            (PLAIN, PLAIN), "a graph is being captured, and no call before it had this shape"
        )
    # Its thread may outlive this call, so it gets none of the caller's tensors.
    notice = threading.Timer(QUIET_SECONDS, _announce, (work.name, list(call.x.shape)))
    token = frozen.current.set(None)
    try:
        notice.start()
        with torch.no_grad(), internals.no_autocast():
            decision = _choose(work, call, needs, eager, deterministic)
    finally:
        notice.cancel()
        frozen.current.reset(token)
    insert(key, decision)
    return decision


def _announce(name: str, shape: list[int]) -> None:
    logging.getLogger("bconv").warning(
        f"bconv is compiling, checking and timing its {name} kernels for an input of shape "
        f"{shape}. Later calls and later runs reuse the result."
    )


def _family(name: str) -> str:
    return name.partition("-")[0]


def _named(work: Work, setting: str) -> Decision:
    """The candidate or family that the user named, or else the best guess, unchecked."""
    names = [*work.candidates, PLAIN]
    name, reason = next((n for n in names if setting in (n, _family(n))), None), "it was asked for"
    if name is None:
        name = next(name for name in names if name != STACKED)
        reason = "this is the best guess" if work.candidates else "no kernel takes this call"
    return Decision((name, name), reason, (None if name == PLAIN else work.candidates[name](),) * 2)


def _choose(
    work: Work, call: Any, needs: Sequence[bool], eager: bool, deterministic: bool
) -> Decision:
    """Runs the trials."""
    device, faults_key = call.x.device, f"{work.name} faults"
    try:
        trials = Trials(work, call, needs, eager)
        for name in store.load(device, faults_key).keys() & work.candidates.keys():
            trials.failures[name] = "it faulted on this GPU in an earlier run"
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
        store.save(device, faults_key, {error.candidate: {}})
        raise


def _winners(times: Mapping[str, Times]) -> tuple[str, str]:
    """The fastest as the caller waits for it, and the fastest by the device's time alone."""
    return (
        min(times, key=lambda name: times[name].wall),
        min(times, key=lambda name: times[name].forward + times[name].backward),
    )


def _measure(trials: Trials) -> tuple[dict[str, Times], str]:
    """Times as few candidates as earlier trials of this layer, at any size, allow."""
    offered, (key, size) = [*trials.work.candidates, PLAIN], _stored_keys(trials)
    earlier = {
        sides: {n: Times(*t) for n, t in times.items() if {*n.split("+")} <= {*offered}}
        for sides, times in store.load(trials.device, key).items()
    }
    names = offered
    if distances := {sides: _distance(sides, size) for sides, times in earlier.items() if times}:
        nearest = min(distances, key=lambda sides: (sides != size, distances[sides]))
        known = earlier[nearest]
        winners = [name for name in _winners(known) if known[name].wall < math.inf]
        # One that was out at the time may work by now: a missing compiler gets installed.
        recovered = [name for name in known if known[name].wall == math.inf and trials.passes(name)]
        still_valid = len(winners) == 2 and all(map(trials.passes, winners))
        if still_valid and nearest == size and not recovered:
            timed = {name: times for name, times in known.items() if times.wall < math.inf}
            return timed, "it was the fastest of those that agreed, in an earlier trial"
        if still_valid:
            family_guesses = {_family(name): name for name in reversed(offered)}.values()
            others = [*family_guesses] if distances[nearest] > NEAR else [PLAIN]
            names = [*dict.fromkeys([*"+".join(winners).split("+"), *recovered, *others])]
    trials.work.compile(name for name in names if name != PLAIN)
    times = {name: trials.times(name) for name in names if trials.passes(name)}
    if any(trials.needs) and (kernels := [name for name in times if name != PLAIN]):
        pair = [min(kernels, key=lambda name: times[name][i]) for i in (1, 2)]
        if pair[0] != pair[1]:
            times["+".join(pair)] = trials.times("+".join(pair))
    rows = dict.fromkeys(trials.dropped(), [math.inf] * 3) | {n: [*t] for n, t in times.items()}
    store.save(trials.device, key, {size: rows})
    return times, "it is the fastest of those that agree"


def _stored_keys(trials: Trials) -> tuple[str, str]:
    """The store's keys for the layer and for its input's size, rounded up to powers of two."""
    (x, *parameters), options = split(trials.call)
    order = sorted(range(x.dim()), key=x.stride)
    layer = [t if t is None else (*t.shape, t.dtype) for t in parameters] or x.shape[1]
    mode = f"{trials.eager} tf32={trials.work.tf32} benchmark={torch.backends.cudnn.benchmark}"
    key = f"{trials.work.name} {x.dtype} {order} {layer} {options} {[*trials.needs]} {mode}"
    return key, " ".join(str((side - 1).bit_length()) for side in x.shape)


def _distance(first: str, second: str) -> float:
    """How many doublings of the number of values lie between two stored sizes."""
    doublings = [sum(map(int, filter(str.isdecimal, size.split()))) for size in (first, second)]
    return abs(doublings[0] - doublings[1])
