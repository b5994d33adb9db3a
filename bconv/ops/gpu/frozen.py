"""Weights that are packed and transformed once for many calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bconv.ops.reference.call import Tensors


class FrozenWeights:
    """Holds the weights and their packed forms, whose addresses a CUDA graph may keep."""

    def __init__(self) -> None:
        self._replays: dict[tuple[Any, ...], Any] = {}

    def replay_for(self, replay: Any, tensors: Tensors) -> Any:
        key = (replay, *[t if t is None else t.data_ptr() for t in tensors[1:]])
        if key not in self._replays:
            self._replays[key] = replay.frozen(range(1, len(tensors)))
        return self._replays[key]

    def refresh(self) -> None:
        """Packs the weights again, after they have changed in place."""
        for replay in self._replays.values():
            replay.refresh()


current: ContextVar[FrozenWeights | None] = ContextVar("frozen weights", default=None)


@contextmanager
def frozen_weights() -> Iterator[FrozenWeights]:
    """Promises that no weight changes, so that inference on a GPU packs each layer's only once.

    A CUDA graph captured after a first call then holds no packing. Keep the result as long as the
    graph, and refresh it after the weights change. On the CPU this does nothing.

        with frozen_weights() as weights, torch.no_grad():
            agent(frames)
            with torch.cuda.graph(graph):
                logits, values = agent(frames)
        optimiser.step()
        weights.refresh()
    """
    token = current.set(weights := FrozenWeights())
    try:
        yield weights
    finally:
        current.reset(token)
