"""Combines Adam and Muon into one optimiser whose state can be saved by name."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from bconv.train.config import TrainConfig
from bconv.train.muon import Muon


class Optimiser:
    """Muon trains the parameters that are named in `hidden`, and Adam all others."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], hidden: Collection[str], config: TrainConfig
    ) -> None:
        matrices = {name: weight for name, weight in parameters.items() if name in hidden}
        rest = {name: p for name, p in parameters.items() if name not in matrices}
        rate = config.learning_rate
        adam = torch.optim.Adam(rest.values(), rate, eps=config.adam_epsilon, fused=True)
        self._parts: list[tuple[torch.optim.Optimizer, Mapping[str, Tensor]]] = [(adam, rest)]
        if matrices:
            self._parts.append((Muon(matrices.values(), rate), matrices))

    def set_learning_rate(self, rate: float) -> None:
        for part, _ in self._parts:
            part.param_groups[0]["lr"] = rate

    def step(self) -> None:
        for part, _ in self._parts:
            part.step()

    def state(self) -> dict[str, Tensor]:
        """The state under keys such as "conv.weight.exp_avg". It is empty before any step."""
        return {
            f"{name}.{slot}": tensor
            for part, owned in self._parts
            for name, parameter in owned.items()
            for slot, tensor in part.state.get(parameter, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        by_name: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            name, _, slot = key.rpartition(".")
            by_name.setdefault(name, {})[slot] = tensor
        for part, owned in self._parts:
            # A frozen weight has none.
            slots = {n: by_name[name] for n, name in enumerate(owned) if name in by_name}
            part.load_state_dict(part.state_dict() | {"state": slots})
