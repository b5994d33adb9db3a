"""Runs tasks in worker processes, which exit when their caller does."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


def run_all(
    work: Callable[[Task], Result], tasks: Iterable[Task], jobs: int
) -> Generator[Result, None, None]:
    """The results as they come, from `jobs` processes that share this one's threads evenly.

    With one job, this process does the work. The first error stops all workers at once.
    """
    if jobs == 1:
        yield from map(work, tasks)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    lifeline, held = context.Pipe(duplex=False)
    start = (lifeline, max(1, torch.get_num_threads() // jobs))
    with lifeline, held, ProcessPoolExecutor(jobs, context, _start, start) as pool:
        try:
            for future in as_completed([pool.submit(work, task) for task in tasks]):
                yield future.result()
        except BaseException:
            held.close()
            raise


def _start(lifeline: Connection, threads: int) -> None:
    def exit_with_caller() -> None:
        # The pipe also closes when the caller is killed.
        with suppress(EOFError):
            lifeline.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller handles Ctrl-C
    threading.Thread(target=exit_with_caller, daemon=True).start()
    torch.set_num_threads(threads)
