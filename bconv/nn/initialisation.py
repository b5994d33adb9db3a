"""Initialises a layer's weights, also those that a transformers checkpoint lacks."""

import math

import torch
from torch import Tensor, nn


def initialise(weight: Tensor, bias: Tensor | None) -> None:
    """Draws what an `nn.Conv2d` or `nn.Linear` would."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        fan_in = math.prod(weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        nn.init.uniform_(bias, -bound, bound)


class InitialisedWhenMissing(nn.Module):
    """A layer that draws the weights that `from_pretrained` did not find.

    transformers builds a model on the meta device, gives such weights uninitialised memory, and
    fills only the layers that it knows. It has no hook for others, but it asks each module for
    `_is_hf_initialized` just before the model's own `_init_weights`, which thus has the last word.
    Meanwhile it swaps `nn.init`'s functions for its own, which pass over the loaded weights.
    """

    _was_built_empty = False

    def __init__(self) -> None:
        super().__init__()
        self._was_built_empty = torch.get_default_device().type == "meta"

    def reset_parameters(self) -> None:
        raise NotImplementedError

    @property
    def _is_hf_initialized(self) -> bool:
        is_done = vars(self).get("_is_hf_initialized", False)
        is_asked = nn.init.uniform_.__module__.startswith("transformers.")
        if self._was_built_empty and is_asked and not is_done:
            self.reset_parameters()
        return is_done

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, is_done: bool) -> None:
        vars(self)["_is_hf_initialized"] = is_done
