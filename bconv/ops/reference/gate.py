"""The epilogue of a gated layer. Two branches are multiplied; a single one goes through ReLU."""

from collections.abc import Sequence

import torch
from torch import Tensor


def gate(branches: Sequence[Tensor]) -> Tensor:
    return branches[0] * branches[1] if len(branches) == 2 else branches[0].relu()


def gate_gradients(grad: Tensor, branches: Sequence[Tensor]) -> list[Tensor]:
    if len(branches) == 2:
        return [grad * branches[1], grad * branches[0]]
    return [torch.where(branches[0] <= 0, 0, grad)]
