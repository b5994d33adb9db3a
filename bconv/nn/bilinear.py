"""Defines the base class of the bilinear layers, and checks two layers that are to become one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from bconv.nn.initialisation import InitialisedWhenMissing, initialise
from bconv.ops.reference.conv import padding_amounts
from bconv.ops.reference.gate import NONE, gate_name

Device = torch.device | str | int | None


class BilinearLayer(InitialisedWhenMissing):
    """The base of `BConv2D` and `FCBilinear`. It holds the branches' parameters and the gate."""

    weight_u: nn.Parameter
    weight_v: nn.Parameter
    bias_u: nn.Parameter | None
    bias_v: nn.Parameter | None
    gate: str | None = None

    def __init__(
        self,
        shape: Sequence[int],
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        gate: str | None,
    ) -> None:
        super().__init__()
        self.gate = None if gate_name(gate) == NONE else gate

        def empty(size: Sequence[int]) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype))

        self.weight_u, self.weight_v = empty(shape), empty(shape)
        for name in ("bias_u", "bias_v"):
            self.register_parameter(name, empty(shape[:1]) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws what two `nn.Conv2d` or `nn.Linear`, made one after the other, would draw."""
        initialise(self.weight_u, self.bias_u)
        initialise(self.weight_v, self.bias_v)

    def take_parameters(self, *parameters: Any) -> None:
        """Sets weight_u, weight_v, bias_u and bias_v, in that order. A bias may be None."""
        self.weight_u, self.weight_v, self.bias_u, self.bias_v = parameters

    def _copy_parameters(self, a: nn.Conv2d | nn.Linear, b: nn.Conv2d | nn.Linear) -> None:
        tensors = (a.weight, b.weight, a.bias, b.bias)
        self.take_parameters(
            *(
                t if t is None else nn.Parameter(t.detach().clone(), t.requires_grad)
                for t in tensors
            )
        )


def check_pair(kind: type[nn.Conv2d | nn.Linear], a: nn.Module, b: nn.Module) -> None:
    from bconv.nn.reading.plain import is_plain  # a layer's import should not wait for it

    for name, layer in (("a", a), ("b", b)):
        if not isinstance(layer, kind):
            raise TypeError(
                f"{name} must be a torch.nn.{kind.__name__}; got {type(layer).__name__}"
            )
        if not is_plain(layer):
            raise ValueError(
                f"a call of {name} ({type(layer).__name__}) does more than its weight and bias "
                "say, through a hook or a forward of its own, so a copy of those would compute "
                "something else. bconv.find_bilinear(model, x) reads the weights that a call uses"
            )
    if difference := mismatch(a, b):
        raise ValueError(f"a and b must match, but {difference}")


def mismatch(a: nn.Module, b: nn.Module) -> str | None:
    """Why two convolutions, or two linear layers, cannot be one layer's branches; or None."""
    first, second = _settings(a), _settings(b)
    for name, value in first.items():
        if second.get(name) != value:
            return f"their {name} differs ({value} and {second.get(name)})"
    return None


def _settings(layer: Any) -> dict[str, object]:
    weight = layer.weight
    settings = {"weight shape": list(weight.shape), "dtype": weight.dtype, "device": weight.device}
    if isinstance(layer, nn.Conv2d):
        settings |= {k: getattr(layer, k) for k in ("stride", "dilation", "groups", "padding_mode")}
        before, after = padding_amounts(
            layer.padding, layer.kernel_size, layer.stride, layer.dilation
        )
        settings["padding"] = before if before == after else (before, after)
    return settings
