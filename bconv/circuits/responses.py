"""Runs a model as far as one module, and reads some filters' or channels' activations there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bconv.circuits.checks import check_model, unknown_name
from bconv.internals import uncompiled
from bconv.nn import FCBilinear
from bconv.nn.reading.state import left_as_found
from bconv.spectra import Spectrum
from bconv.spectra.arguments import Indices, as_indices
from bconv.spectra.spectrum import filter_labels

Respond = Callable[[Tensor], Tensor]


class _Reached(Exception):
    """Ends a run at the module, since the rest of the model has no say."""


class Responses:
    """Maps the model's input to [N, F, *places], for the F filters of a spectrum or F channels."""

    def __init__(self, model: nn.Module, name: str, filters: Spectrum | Indices | None) -> None:
        check_model(model)
        modules = dict(model.named_modules(remove_duplicate=False))
        if name not in modules:
            raise ValueError(unknown_name("module", name, modules))
        self.model, self.name, self.module, self.filters = model, name, modules[name], filters
        self.channel_axis = 1

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(spectrum := self.filters, Spectrum):
            inputs = self._reach(x, is_input=True)
            spectrum.patches.check_shape(f"the input of {self.name!r}", inputs)
            values = spectrum.activations(inputs)
            if spectrum.patches.is_conv:
                return values.flatten(1, 2)
            return values.flatten(-2).movedim(-1, 1)
        values = self._reach(x, is_input=False).movedim(self.channel_axis, 1)
        return values if self.filters is None else values[:, self._channels(values.shape[1])]

    def spread(self, respond: Respond, x: Tensor, nan_mask: Tensor) -> Tensor:
        """Which responses a NaN reaches from these values of x. All, if the model refuses NaN."""
        with_nan = x.where(~nan_mask, torch.nan)
        try:
            with left_as_found(self.model):  # or its running statistics would keep the NaN
                return respond(with_nan).isnan()
        except (AssertionError, RuntimeError, ValueError):
            return torch.ones_like(respond(x.expand_as(with_nan)), dtype=torch.bool)

    def find_channel_axis(self, x: Tensor, corner: Tensor) -> None:
        """NaN in a corner of the input reaches all channels, but only some places."""
        if isinstance(self.filters, Spectrum):
            return
        hits = self.spread(functools.partial(self._reach, is_input=False), x, corner)
        first, last = (torch.equal(hits.any(axis), hits.all(axis)) for axis in (1, -1))
        if first == last:
            last = hits.dim() == 3 or isinstance(self.module, nn.Linear | FCBilinear)
        self.channel_axis = -1 if last else 1

    def labels(self, count: int) -> Sequence[str]:
        """For the `count` filters."""
        if isinstance(self.filters, Spectrum):
            return filter_labels(self.filters)
        return [f"channel {c}" for c in (range(count) if self.filters is None else self._chosen)]

    def _channels(self, count: int) -> list[int]:
        given: Any = self.filters
        self._chosen = as_indices("filters", given, count, torch.device("cpu")).flatten().tolist()
        return self._chosen

    def _reach(self, x: Tensor, is_input: bool) -> Tensor:
        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            raise _Reached(next(iter([*args, *kwargs.values()]), None))

        def after(_: nn.Module, __: Any, output: Any) -> None:
            raise _Reached(output)

        if is_input:
            hook = self.module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            hook = self.module.register_forward_hook(after)
        try:
            with hook, uncompiled():
                self.model(x.clone())  # which may write to its input
        except _Reached as reached:
            (value,) = reached.args
        else:
            raise ValueError(f"the model did not call its module {self.name!r}")
        if not isinstance(value, Tensor) or value.dim() < 2 or len(value) != len(x):
            got = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise ValueError(
                f"the {'input' if is_input else 'output'} of {self.name!r} must be a tensor "
                f"[{len(x)}, ...] with a row for each image; got {got}"
            )
        return value
