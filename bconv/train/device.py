"""Where the agent runs, at what precision, and how a GPU is fed without waiting for it."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], tuple[Tensor, Tensor]]
_WARM_UP_CALLS = 3
_MOST_GAME_THREADS = 16


def choose_device(name: str) -> torch.device:
    """Under torchrun, "auto" and "cuda" give each process on a machine its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {name!r}")
    if number and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise ValueError(f"every process needs its own GPU; use device cuda instead of {name}")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ValueError(
            f"there is no cuda:{index}: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs; use device cpu"
        )
    return torch.device("cuda", index)


def game_threads(device: torch.device, games: int) -> int:
    """Beside a GPU the games would be the slowest part, and the processor is idle."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(cores, games, _MOST_GAME_THREADS) if device.type == "cuda" else 0


def device_of(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def at_precision(agent: nn.Module, precision: str) -> Forward:
    """The weights, the outputs and so the losses stay float32."""
    if precision == "fp32":
        return agent

    def forward(frames: Tensor) -> tuple[Tensor, Tensor]:
        # A CUDA graph must cast the weights afresh in every replay.
        with torch.autocast(frames.device.type, torch.bfloat16, cache_enabled=False):
            logits, values = agent(frames)
        return logits.float(), values.float()

    return forward


def in_passes(forward: Forward, size: int) -> Forward:
    """For inference. On the CPU, parts that stay in the cache are faster than the whole."""

    def in_parts(frames: Tensor) -> tuple[Tensor, Tensor]:
        if len(frames) <= size:
            return forward(frames)
        logits, values = zip(*map(forward, frames.split(size)), strict=True)
        return torch.cat(logits), torch.cat(values)

    return in_parts


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor in memory from which `device` can fetch it while the host goes on.

    torch recycles pinned blocks, and only once their copies are done.
    """
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


class Graphed:
    """Replays a function's launches as one CUDA graph. Each call overwrites the last one's results.

    Shapes must stay the same, and weights may change only in place.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        graph = self.graph or self._capture(inputs)
        for fixed, given in zip(self.inputs, inputs, strict=True):
            fixed.copy_(given)
        graph.replay()
        return self.outputs

    def _capture(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        self.inputs = [tensor.clone() for tensor in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Kernels are compiled and chosen in their first calls, which a capture cannot hold.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                self.function(*self.inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = self.function(*self.inputs)
        self.graph = graph
        return graph
