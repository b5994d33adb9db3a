"""The agent as a rollout runs it: weights prepared once, and on a GPU one graph for each step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.nn import BConv2D, FCBilinear, ReluConv2D, Stem
from bconv.ops.gpu.frozen import FrozenWeights, frozen_weights
from bconv.train.cuda_graphs import Graphed
from bconv.train.forward import Forward

# Autocast would narrow all of their parameters in every call. Other layers' stay as they are.
_AUTOCAST_LAYERS = (nn.Conv2d, nn.Linear, BConv2D, FCBilinear, ReluConv2D, Stem)


class Actor:
    """Inside `prepared()`, maps a batch of frames to rows of the logits and then the value.

    `forward` calls `agent` at `precision`. On a GPU, each call overwrites the last one's result.
    """

    def __init__(self, agent: nn.Module, forward: Forward, precision: str) -> None:
        def outputs(frames: Tensor) -> list[Tensor]:
            logits, values = forward(frames)
            return [torch.cat([logits, values[:, None]], 1)]

        self.forward, self.device = forward, device_of(agent)
        self.graphed = Graphed(outputs, self.device)
        # A graph reads the same memory in every replay, so packed and narrow weights are kept.
        self._packed: list[FrozenWeights] = []
        self._casts = [
            (layer, name, weight, nn.Parameter(weight.detach().bfloat16(), requires_grad=False))
            for layer in agent.modules()
            if precision == "bf16" and isinstance(layer, _AUTOCAST_LAYERS)
            for name, weight in layer.named_parameters(recurse=False)
        ]

    def __call__(self, frames: Tensor) -> Tensor:
        return self.graphed(frames)[0]

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """The weights must not change inside it."""
        graphs = len(self.graphed.graphs)
        with torch.no_grad(), frozen_weights() as packed:
            try:
                for layer, name, weight, narrow in self._casts:
                    setattr(layer, name, narrow.copy_(weight))
                for earlier in self._packed:
                    earlier.refresh()
                yield
            finally:
                for layer, name, weight, _ in self._casts:
                    setattr(layer, name, weight)
                if len(self.graphed.graphs) > graphs:
                    self._packed.append(packed)

    def release_graphs(self) -> None:
        self.graphed.graphs.clear()
        self._packed.clear()
