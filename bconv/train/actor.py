"""Runs the agent during a rollout, with its weights prepared once for all steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.internals import has_forward_hooks
from bconv.nn import BConv2D, FCBilinear, ReluConv2D, Stem
from bconv.ops.gpu.frozen import FrozenWeights, frozen_weights
from bconv.train.cuda_graphs import Graphed
from bconv.train.forward import Forward

# Autocast would cast all of these layers' parameters in every call, so it is done once.
_AUTOCAST_LAYERS = (nn.Conv2d, nn.Linear, BConv2D, FCBilinear, ReluConv2D, Stem)


class Actor:
    """An actor maps a batch of frames to rows that hold the logits and then the value.

    Call it inside `prepared()`. `forward` calls `agent` at `precision`. On a GPU it is a CUDA
    graph, and each call overwrites the last one's result.
    """

    def __init__(self, agent: nn.Module, forward: Forward, precision: str) -> None:
        def outputs(frames: Tensor) -> list[Tensor]:
            logits, values = forward(frames)
            return [torch.cat([logits, values[:, None]], 1)]

        self.forward, self.device = forward, device_of(agent)
        self.graphed = Graphed(outputs, self.device)
        # A graph reads the same memory in every replay, so packed and cast weights stay alive.
        self._packed: list[FrozenWeights] = []
        self._casts = [
            (layer, name, weight, nn.Parameter(weight.detach().bfloat16(), requires_grad=False))
            for layer in agent.modules()
            if precision == "bf16" and isinstance(layer, _AUTOCAST_LAYERS)
            if not has_forward_hooks(layer)  # such as a spectral norm's, which needs float32
            for name, weight in layer.named_parameters(recurse=False)
        ]

    def __call__(self, frames: Tensor) -> Tensor:
        return self.graphed(frames)[0]

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Casts and packs the weights for one rollout. They must not change inside it."""
        graphs = len(self.graphed.graphs)
        with torch.no_grad(), frozen_weights() as packed:
            try:
                for layer, name, weight, cast in self._casts:
                    setattr(layer, name, cast.copy_(weight))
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
