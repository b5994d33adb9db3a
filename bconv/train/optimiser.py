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
        # The fused step ignores strides. So it cannot take a weight with gaps in memory, such as a
        # slice, and gradients and slots must have their weight's layout, such as channels-last.
        fused = all(p.stride() == torch.empty_like(p).stride() for p in rest.values())
        fused = fused and not any(p.is_complex() for p in rest.values())
        adam = torch.optim.Adam(rest.values(), rate, eps=config.adam_epsilon, fused=fused)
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
            # A frozen weight has none. Freezing others can move one between Muon and Adam.
            slots = {
                number: {slot: _laid_out_as(weight, saved) for slot, saved in by_name[name].items()}
                for number, (name, weight) in enumerate(owned.items())
                if ("momentum" if isinstance(part, Muon) else "exp_avg") in by_name.get(name, ())
            }
            part.load_state_dict(part.state_dict() | {"state": slots})


def _laid_out_as(weight: Tensor, slot: Tensor) -> Tensor:
    """A file holds every tensor as contiguous. A count of steps has no layout."""
    return torch.empty_like(weight).copy_(slot) if slot.dim() else slot
