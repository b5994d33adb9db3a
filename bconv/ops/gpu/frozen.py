"""Lets inference pack and transform unchanging weights once for many calls."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from bconv.ops.gpu.device import is_capturing
from bconv.ops.reference.call import Tensors


class FrozenWeights:
    """A cache of the weights' packed forms, whose addresses a CUDA graph may keep."""

    def __init__(self) -> None:
        self._replays: dict[tuple[Any, ...], Any] = {}
        # Replays whose weights died, as autocast's and parametrisations' do after each call.
        self._uncached: set[Any] = set()

    def run(self, replay: Any, tensors: Tensors, out: Tensor) -> None:
        """Runs a forward pass on (x, *weights), and packs the weights only if they are new."""
        key = (replay, *map(id, tensors[1:]))
        is_new = key not in self._replays and replay not in self._uncached
        # A capture runs nothing, so later calls would read weights that were never packed.
        if is_new and not is_capturing(out.device):
            self._replays[key] = replay.frozen(range(1, len(tensors)))
            for weight in filter(torch.is_tensor, tensors[1:]):
                weakref.finalize(weight, _forget, weakref.ref(self), key)
        # Other objects on the same memory, so that the weights themselves can die.
        self._replays.get(key, replay)(
            (*[t if t is None else t.detach() for t in tensors], out, None)
        )

    def refresh(self) -> None:
        """Packs the weights again, after they have changed in place."""
        for replay in [*self._replays.values()]:
            replay.refresh()


def _forget(owner: "weakref.ref[FrozenWeights]", key: tuple[Any, ...]) -> None:
    if weights := owner():
        weights._uncached.add(key[0])
        weights._replays.pop(key, None)


current: ContextVar[FrozenWeights | None] = ContextVar("frozen weights", default=None)


@contextmanager
def frozen_weights() -> Iterator[FrozenWeights]:
    """Promises that no weight changes, so that inference on a GPU packs each layer's only once.

    A CUDA graph captured after a first call then holds no packing. Keep the result as long as the
    graph, and refresh it after the weights change. On the CPU this does nothing.

    Yields:
        The packed weights. Their `refresh()` packs them again.

    Example:
        >>> from bconv.ops import frozen_weights
        >>> layer, x = bconv.BConv2D(8, 8, 7), torch.randn(2, 8, 16, 16)
        >>> with frozen_weights() as weights, torch.no_grad():
        ...     y = layer(x)  # on a GPU, capture a second call with torch.cuda.graph
        >>> layer.reset_parameters()  # or an optimiser's step
        >>> weights.refresh()
    """
    token = current.set(weights := FrozenWeights())
    try:
        yield weights
    finally:
        current.reset(token)
