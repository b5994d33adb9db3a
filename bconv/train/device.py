"""Chooses the device, and moves tensors to and from it without waiting."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_GAME_THREADS = 16


def choose_device(name: str) -> torch.device:
    """Parses a device's name. Under torchrun, "auto" and "cuda" give each process its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise ValueError(f"torch {torch.__version__} sees no mps device; use device cpu")
        return torch.device("mps")
    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"device must be auto, cpu, mps, cuda or cuda:N; got {name!r}")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ValueError(f"every process needs its own GPU; use device cuda instead of {name}")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"there is no cuda:{index}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs; use device cpu"
        )
    return torch.device("cuda", index)


def device_cores() -> int:
    """The machine's cores, divided among the processes that torchrun started on it."""
    return (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def game_threads(device: torch.device, games: int, jobs: int = 1) -> int:
    """The threads that step the games. Beside a GPU the processor would otherwise be idle."""
    return min(device_cores() // jobs, games, _MOST_GAME_THREADS) if device.type == "cuda" else 0


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor in memory from which `device` can fetch it while the host goes on.

    torch recycles pinned blocks, and only once their copies are done.
    """
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor, into: Tensor) -> Callable[[], None]:
    """Starts a copy into `pinned` memory. The result waits for it, and for no later work."""
    into.copy_(tensor, non_blocking=tensor.is_cuda)
    if not tensor.is_cuda:
        return lambda: None
    return torch.cuda.current_stream(tensor.device).record_event().synchronize
