"""Replays a function as a CUDA graph, which saves Python the time to launch its kernels."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv.internals import tree_map_only

_WARM_UP_CALLS = 3


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]


class Graphed:
    """On a GPU, replays a function as a CUDA graph. Each call overwrites the last one's results.

    Each set of shapes and other arguments gets a graph, and they share their memory. Weights may
    change only in place.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], device: torch.device) -> None:
        self.function, self.enabled = function, device.type == "cuda"
        self.graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        if not self.enabled:
            return self.function(*inputs)
        key = tuple(each.shape if isinstance(each, Tensor) else each for each in inputs)
        if key not in self.graphs:
            self.graphs[key] = self._capture(tree_map_only(Tensor, Tensor.clone, inputs))
        graph = self.graphs[key]
        for fixed, given in zip(graph.inputs, inputs, strict=True):
            if isinstance(fixed, Tensor):
                fixed.copy_(given)
        graph.replay()
        return graph.outputs

    def _capture(self, inputs: Sequence[Any]) -> _Graph:
        # An abandoned graph that the collector freed during the capture would wreck it.
        gc.collect()
        if not self.graphs:
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        stream = self._stream
        stream.wait_stream(torch.cuda.current_stream())
        # Kernels are compiled and chosen in their first calls, which a capture cannot hold.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                self.function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread calls CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"
        ):
            outputs = self.function(*inputs)
        return _Graph(graph.replay, inputs, outputs)
