"""Refits the weights in bconv/ops/cpu/cost.py to timings of random shapes on this machine.

export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=4000000000
python bench/fit_costs.py [seconds]

With those settings glibc keeps its memory, so PyTorch is priced at its best, with no page faults.
"""

import functools
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from bconv import _cpu
from bconv.benchmark.layer_shape import log_uniform
from bconv.benchmark.timer import interleaved_seconds
from bconv.ops.cpu import conv, cost, grouped, schedule
from bconv.ops.cpu.cost import Algorithm
from bconv.ops.cpu.shapes import Task
from bconv.ops.plain import plain_function
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.gate import NONE

MOST_PRODUCTS, MOST_VALUES = 3e9, 1.2e7
# Of the layers, those with at most 8 inputs or outputs.
NARROW_SHARE = 0.3
# Whether x and the weights get gradients.
NEEDS = [(True, True)] * 3 + [(False, True), (True, False), (False, False)]
# Plans expected to be slower than this, against the best, are not timed.
SLOWEST = 2.5
# Nanoseconds of one core for each plan. None stands for PyTorch.
Contest = tuple[Task, dict[Algorithm, float]]
Row = tuple[dict[str, float], float]


def draw_call(rng: random.Random) -> ConvCall:
    between = functools.partial(log_uniform, rng)

    while True:
        batch, side, taps = (
            between(1, 256),
            between(4, 128),
            rng.choice([1, 1, 3, 3, 3, 3, 5, 7, 7, 9, 11]),
        )
        inputs, stride = (
            rng.choice([between(1, 384), between(8, 128), 2 ** rng.randint(4, 9)]),
            rng.choice([1, 1, 1, 2]),
        )
        outputs, pixels = rng.choice([inputs, between(1, 384), between(4, 256)]), batch * side**2
        if rng.random() < NARROW_SHARE:
            few, other = between(1, 8), between(1, 128)
            inputs, outputs = rng.choice([(few, other), (other, few)])
        products = max(pixels, 64 * taps) * taps * inputs * outputs
        if products < MOST_PRODUCTS and pixels * (inputs + outputs) < MOST_VALUES:
            break
    sizes = [(batch, inputs, side, side), *[(outputs, inputs, taps, taps)] * 2]
    dtype = torch.bfloat16 if _cpu.HAS_BFLOAT16_DOT and rng.random() < 0.4 else torch.float32
    x, u, v = (torch.randn(size).to(dtype) for size in sizes)
    # A gate's input in the hundreds would have its tile computed again.
    u, v = u / u[0].numel() ** 0.5, v / v[0].numel() ** 0.5
    if rng.random() < 0.5:
        x = x.contiguous(memory_format=torch.channels_last)
        if rng.random() < 0.3:
            u, v = (each.contiguous(memory_format=torch.channels_last) for each in (u, v))
    geometry = (stride,) * 2, (taps // 2,) * 2, (1, 1), 1
    gate = rng.choice([NONE, NONE, NONE, "silu"])
    return ConvCall(x, u, rng.choice([v, v, None]), None, None, *geometry, False, gate)


def plans_to_time(task: Task, rng: random.Random) -> list[Algorithm]:
    """The best and one other of each kind: direct, paired, spectral and chunked."""
    costs = {each: cost.cost(task, each) for each in schedule.candidate_schedules(task)}
    kinds = defaultdict(list)
    for each in sorted(costs, key=costs.get):
        if costs[each] <= SLOWEST * min(costs.values()):
            kinds[each.direct, each.paired, each.chunk.rows > 0].append(each)
    return list({p: None for kind in kinds.values() for p in (kind[0], rng.choice(kind[:8]))})


def runner(call: ConvCall, task: Task) -> Callable[[Algorithm], Callable[[], object]]:
    out, saved = call.empty_output().normal_(), call.empty_saved().normal_()
    leaves = [tensor.detach() for tensor in (call.x, *call.weights())]
    needs = task.input_gradient, task.weight_gradients, task.weight_gradients
    wanted = [leaf.requires_grad_() for leaf, needed in zip(leaves, needs, strict=False) if needed]
    outs = [torch.empty_like(leaf) if leaf.requires_grad else None for leaf in leaves]
    outs += [None] * (5 - len(outs))
    plain = plain_function(call)
    y = plain(*leaves, *[None] * (5 - len(leaves))) if task.backward else None

    def bind(chosen: Algorithm) -> Callable[[], object]:
        if chosen is None and task.backward:
            return lambda: torch.autograd.grad(y, wanted, out, retain_graph=True)
        if chosen is None:
            return functools.partial(plain, *call[:5])
        if isinstance(chosen, grouped.Schedule):
            plan = grouped.plan_of(call, chosen, chosen)
            if task.backward:
                return functools.partial(plan.backward, call[:5], out, None, outs)
            return functools.partial(plan.forward, call[:5], out, None)
        if task.backward:
            return functools.partial(conv.backward_pass(call, chosen), call[:5], out, saved, outs)
        branches = None if task.inference else saved
        return functools.partial(conv.forward_pass(call, chosen), call[:5], out, branches)

    return bind


def measure(call: ConvCall, rng: random.Random) -> Iterator[Contest]:
    for_x, for_weights = rng.choice(NEEDS)
    for task in conv.tasks_of(call, (for_x, for_weights, for_weights)):
        bind, plans = runner(call, task), plans_to_time(task, rng)
        if cost.cost(task, None) < SLOWEST * cost.cost(task, plans[0]):
            plans.append(None)
        if narrow := grouped.ungrouped_schedule(task):
            plans.append(narrow)
        times = interleaved_seconds({p: bind(p) for p in plans}, seconds=0, turn_seconds=0.002)
        yield task, {each: min(times[each]) * 1e9 * task.threads for each in plans}


def fit(rows: list[Row]) -> dict[str, float]:
    """Non-negative least squares on the relative error, by multiplicative updates."""
    shares = torch.tensor([[c / t for c in counts.values()] for counts, t in rows]).double()
    weights = 1 / (shares.sum(0) + 1e-30)
    gram, target = shares.T @ shares, shares.sum(0)
    for _ in range(5000):
        weights *= target / (gram @ weights + 1e-300)
    matters = (shares * weights).amax(0) > 0.01
    return {k: float(f"{w:.3g}") for k, w, m in zip(rows[0][0], weights, matters, strict=True) if m}


def refit(contests: list[Contest]) -> None:
    """The machine's speed drifts, so each contest's times are scaled toward the model's."""
    scales = [1.0] * len(contests)
    for _ in range(6):
        rows = defaultdict(list)
        for (task, times), scale in zip(contests, scales, strict=True):
            for chosen, nanoseconds in times.items():
                name, counts = cost.counts(task, chosen)
                rows[name].append((counts, scale * nanoseconds))
        cost.WEIGHTS = {name: fit(rows[name]) for name in rows}
        scales = [
            statistics.geometric_mean(cost.cost(task, p) / t for p, t in times.items()) ** 0.8
            for task, times in contests
        ]
        mean = statistics.geometric_mean(scales)
        scales = [scale / mean for scale in scales]


def regret(contests: list[Contest]) -> float:
    """How much slower the model's choices are than the fastest ones timed."""
    return statistics.geometric_mean(
        times[min(times, key=functools.partial(cost.cost, task))] / min(times.values())
        for task, times in contests
    )


def main(seconds: float) -> None:
    rng, contests, deadline = random.Random(0), [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        contests += measure(draw_call(rng), rng)
    before = regret(contests)
    refit(contests)
    print(f"WEIGHTS = {cost.WEIGHTS}")
    print(f"In {len(contests)} passes, the chosen plan's time over the fastest one's:")
    print(f"{before:.3f} with the old weights, {regret(contests):.3f} with these.")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 300)
