"""The MLPs of the algebra study: embeddings, a stack of hidden layers, and a linear head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bconv.algebra.plan import LIMITS
from bconv.algebra.tasks import Task
from bconv.limits import check_size
from bconv.nn import FCBilinear
from bconv.ops.reference.gate import gated

# Each kind's gate and its number of branches.
_GATES = {"swiglu": ("silu", 2), "relu": ("relu", 1)}


class Joined(nn.Module):
    """A ReLU or SwiGLU layer on its inputs, side by side."""

    def __init__(self, kind: str, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.branches = _GATES[kind]
        self.linear = nn.Linear(inputs, hidden * self.branches, bias=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        y = self.linear(torch.cat(inputs, -1))
        return gated(self.gate, y.chunk(2, -1) if self.branches == 2 else [y])


class Mlp(nn.Module):
    """An MLP that maps two tensors of symbols, each [N], to logits [N, classes].

    Both inputs share one table of embeddings. Nothing has a bias.

    Args:
        task: it sets the numbers of symbols and classes.
        kinds: each hidden layer's kind: "bilinear", "swiglu" or "relu".
        embedding: the embeddings' width.
        hidden: the hidden layers' width.

    Example:
        >>> from bconv import algebra
        >>> task = algebra.make_task("add", 7)
        >>> algebra.Mlp(task, ["bilinear", "relu"])(*task.pairs()).shape
        torch.Size([49, 7])
    """

    def __init__(self, task: Task, kinds: Sequence[str], embedding: int = 32, hidden: int = 64):
        super().__init__()
        check_size("embedding", embedding, LIMITS["embedding"])
        check_size("hidden", hidden, LIMITS["hidden"])
        check_size("the number of kinds", len(kinds), LIMITS["depth"])
        self.embedding = nn.Embedding(task.symbols, embedding)
        self.layers = nn.ModuleList()
        for kind in kinds:
            single, joined = (hidden, hidden) if self.layers else (embedding, 2 * embedding)
            self.layers.append(
                FCBilinear(single, hidden) if kind == "bilinear" else Joined(kind, joined, hidden)
            )
        self.head = nn.Linear(hidden, task.size, bias=False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        inputs = self.embedding(torch.stack([a, b])).unbind()
        for layer in self.layers:
            inputs = (layer(*inputs),)
        return self.head(*inputs)
