"""Times implementations in turn, round after round, so that drift affects all alike."""

import time
from collections.abc import Callable, Collection, Mapping

import torch

from bconv.benchmark.cases import Case, Job
from bconv.benchmark.memory import peak_bytes, peak_gpu_bytes
from bconv.benchmark.plain import BCONV, NAIVE, Implementation
from bconv.benchmark.results import CaseResult, Measurement
from bconv.internals import recompile_limit

LEAST_ROUNDS = 3
# A turn repeats a short job for this long, after a call that warms the caches.
TURN_SECONDS = 0.1


def interleaved_seconds(
    runs: Mapping[str, Callable[[], object]], seconds: float, turn_seconds: float = TURN_SECONDS
) -> dict[str, list[float]]:
    """Each run's time in each round. Rounds go on for about `seconds`."""
    # A first call makes plans. Judged by it, a run would get short turns, with cold caches.
    for run in runs.values():
        run()
    repeats = {name: int(turn_seconds / _time(run, 1)) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name, run in runs.items():
            if repeats[name]:
                run()
            times[name].append(_time(run, max(1, repeats[name])))
        rounds += 1
    return times


def measure(
    name: str, case: Case, seconds: float, on_gpu: bool = False, forms: Collection[str] = ()
) -> CaseResult:
    """Checks every implementation's values, then measures its time and memory.

    If `forms` names any implementations, only those run beside bconv and the naive form.
    """
    # Past a few recompilations of one function, torch.compile would quietly run it eagerly.
    torch.compiler.reset()
    with recompile_limit(64):
        jobs, errors, failures, peaks = {}, {}, {}, {}
        for each in case.implementations:
            if forms and each.name not in (BCONV.name, NAIVE.name, *forms):
                continue
            job = case.job(each)
            try:
                errors[each], jobs[each.name] = _checked(job, each), job
            except Exception as error:  # one candidate's failure must not cost the others' times
                if not each.candidate:
                    raise
                failures[each.candidate] = f"{type(error).__name__}: {error}"
        times = interleaved_seconds({who: job.run for who, job in jobs.items()}, seconds)
        for who, job in jobs.items():
            job.release()
            peaks[who] = peak_gpu_bytes(job.run) if on_gpu else peak_bytes(job.run)
    measurements = [
        Measurement(
            each.name, each.plain, times[each.name], peaks[each.name], found, each.candidate
        )
        for each, found in errors.items()
    ]
    return CaseResult(name, case.description, measurements, failures)


def _checked(job: Job, implementation: Implementation) -> dict[str, float]:
    errors = job.check()
    if implementation.compiled:
        job.run()  # the check may have compiled a masked model instead
    # The calls that are timed replay launches and reuse filters, unlike a first call.
    return errors if implementation.plain else job.check()


def _time(run: Callable[[], object], repeats: int) -> float:
    start = _clock()
    for _ in range(repeats):
        run()
    return (_clock() - start) / repeats


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
