"""Decides how many of a sweep's runs train at once on one device."""

import gc
from collections.abc import Sequence

import torch

from bconv.train.config import TrainConfig
from bconv.train.device import device_cores
from bconv.train.run import dry_run

_MOST_BY_DEFAULT = 4
# One core launches a run's kernels, and the others step its games.
_CORES_EACH = 4
# A process's CUDA context and compiled kernels, which torch's statistics leave out.
_CONTEXT_BYTES = 1 << 30


def choose_jobs(configs: Sequence[TrainConfig], device: torch.device, wanted: int | None) -> int:
    """The number of jobs. By default it is 1 on the CPU, and on a GPU as many as fit."""
    on_gpu = device.type == "cuda"
    by_cores = min(_MOST_BY_DEFAULT, device_cores() // _CORES_EACH) if on_gpu else 1
    jobs = min(wanted or by_cores, len(configs))
    if on_gpu and jobs > 1:
        # Also for a given number: kernels are chosen by their times, which other runs would spoil.
        room = _room(configs, device)
        jobs = jobs if wanted else min(jobs, room)
    return max(1, jobs)


def _room(configs: Sequence[TrainConfig], device: torch.device) -> int:
    """How many runs fit in the GPU's memory, by a dry run of each architecture."""
    torch.cuda.reset_peak_memory_stats(device)
    for config in {config.architecture: config for config in configs}.values():
        dry_run(config, device)
        gc.collect()
        torch.cuda.empty_cache()
    each = torch.cuda.max_memory_reserved(device) + _CONTEXT_BYTES
    return torch.cuda.mem_get_info(device)[0] // each
