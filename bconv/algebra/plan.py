"""The settings of an algebra study. This module does not import torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bconv.limits import check_size

KINDS = ("bilinear", "swiglu", "relu")
# The published modulus, or the cycle's length.
SIZES = {"add": 97, "mul": 97, "cycle": 400}
TARGET_ACCURACY = 0.99
# The cycle's models are also compared where their loss first falls below this.
EQUAL_LOSS = 0.1
WEIGHT_DECAY = 0.3
LIMITS = {
    "seeds": 10_000,
    "depth": 1_000,
    "embedding": 65_536,
    "hidden": 65_536,
    "batch": 10**9,
    "steps": 10**9,
}


@dataclass(frozen=True)
class AlgebraPlan:
    """The models of an algebra study, and how they are trained. Sizes are held to `LIMITS`.

    Args:
        models: each is a kind of layer ("bilinear", "swiglu" or "relu"), or a stack such as
            "bilinear+relu".
        seeds: the runs of each model.
        depth: the layers of a model that names one kind.
        embedding: the embeddings' width.
        hidden: the hidden layers' width.
        batch: the pairs in one step.
        learning_rate: AdamW's.
        weight_decay: AdamW's. None stands for 0.3, or for 0 on a cycle.
        steps: the most that a seed is trained for.

    Example:
        >>> from bconv.algebra import AlgebraPlan
        >>> plan = AlgebraPlan(models=["bilinear", "bilinear+relu"], depth=3)
        >>> [plan.layers(model) for model in plan.models]
        [['bilinear', 'bilinear', 'bilinear'], ['bilinear', 'relu']]
    """

    models: Sequence[str] = KINDS
    seeds: int = 5
    depth: int = 1
    embedding: int = 32
    hidden: int = 64
    batch: int = 64
    learning_rate: float = 1e-3
    weight_decay: float | None = None
    steps: int = 30_000

    def __post_init__(self) -> None:
        for name, most in LIMITS.items():
            check_size(name, getattr(self, name), most)
            object.__setattr__(self, name, int(getattr(self, name)))  # JSON takes no NumPy integer
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive; got {self.learning_rate}")
        if not 0 <= (self.weight_decay or 0) < math.inf:
            raise ValueError(f"weight_decay must be at least 0; got {self.weight_decay}")
        if not self.models or len(set(self.models)) < len(self.models):
            raise ValueError(f"models must list one or more, each once; got {self.models!r}")
        for model in self.models:
            self.layers(model)

    def layers(self, model: str) -> list[str]:
        """The kind of each hidden layer of `model`."""
        kinds = model.split("+")
        if not set(kinds) <= set(KINDS):
            raise ValueError(
                f"unknown model {model!r}; choose from {', '.join(KINDS)}, or join them with +"
            )
        check_size("the number of layers in a stack", len(kinds), LIMITS["depth"])
        return kinds * self.depth if len(kinds) == 1 else kinds
