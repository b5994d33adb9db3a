"""Follows the torch calls of a model's own code, and reports each product of layers' outputs."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bconv import internals
from bconv.nn.reading import layers, rules
from bconv.nn.reading.calls import Call
from bconv.nn.reading.filters import NearMissError
from bconv.nn.reading.names import layer_name
from bconv.nn.reading.product import Product
from bconv.nn.reading.values import Origin, Step, Value

_UNREPEATABLE = re.compile("rand|empty|bernoulli|normal$|uniform|nomial|poisson|exponential|gumbel")
_READS_NO_VALUES = re.compile(r"\w+_like|new_(zeros|ones|full)")
_READS_FIRST_ONLY = re.compile(r"\w+_as|to")
_numbers = itertools.count(1)


@dataclass
class Scope:
    """A module's call, while it runs."""

    path: str
    depth: int  # of Python's stack
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    unwatched: Value | None = None  # stands for its outputs, if it is not watched


class Watcher(TorchFunctionMode):
    """Tracks which tensors are affine maps of which, and reports each product of such tensors.

    `on_product` may return another result for a product. Layers are read in the named `modules`
    alone, or with None in all.
    """

    def __init__(
        self,
        model: nn.Module,
        on_product: Callable[[Product], Tensor | None],
        modules: Collection[str] | None,
    ) -> None:
        super().__init__()
        self.on_product, self.modules = on_product, modules
        self.scopes: list[Scope] = []
        self.is_paused = self.is_reporting = False
        self.normalised: Counter[int] = Counter()  # the pieces whose squares served a norm
        # Each is called with a product and the tensor that takes its place.
        self.replacement_hooks: list[Callable[[Tensor, Tensor], None]] = []
        self._values = WeakIdKeyDictionary()
        self._owners: dict[int, list[str]] = {}
        for path, module in model.named_modules():
            self.note_constants(module)
            for parameter in module.parameters(recurse=False):
                self._owners.setdefault(id(parameter), []).append(path)

    def note_constants(self, module: nn.Module) -> None:
        with internals.no_torch_function():
            for tensor in (*module.buffers(recurse=False), *vars(module).values()):
                if isinstance(tensor, Tensor) and tensor not in self._values:
                    self.value(tensor).is_constant = True

    def pause_in(self, scope: Scope, inputs: list[Tensor]) -> None:
        """Leaves a module's call unwatched, unless it may be part of a product."""
        with internals.no_torch_function():
            values = [*map(self.value, inputs)]
        if internals.function_modes()[-1] is self and not any(value.forms for value in values):
            number = hash((scope.path, *(value.number for value in values)))
            scope.unwatched = Value(number, all(value.is_constant for value in values))
            self.__exit__(None, None, None)
            self.is_paused = True
            scope.stack.callback(self.__enter__)
            scope.stack.callback(setattr, self, "is_paused", False)
            scope.stack.enter_context(internals.TorchsOwnOperations.suspended())

    def note_unwatched(self, call: Value, outputs: list[Tensor]) -> None:
        with internals.no_torch_function():
            for index, tensor in enumerate(outputs):
                number, version = hash((call.number, index)), internals.version(tensor)
                self._values.setdefault(tensor, Value(number, call.is_constant, version=version))

    def value(self, tensor: Tensor) -> Value:
        value, version = self._values.get(tensor), internals.version(tensor)
        if value is None or (isinstance(tensor, nn.Parameter) and not value.is_constant):
            value = Value(next(_numbers), isinstance(tensor, nn.Parameter), version=version)
        elif value.version != version:
            origin = value.origin and value.origin.through("a write to another view of its memory")
            value = Value(next(_numbers), value.is_constant, origin=origin, version=version)
        else:
            return value
        self._values[tensor] = value
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs)
        if call.name in ("backward", "grad"):
            self.is_paused = True  # torch hides from a mode what runs within a call
            try:
                return call.run()
            finally:
                self.is_paused = False
        with internals.no_torch_function():
            values = {id(tensor): self.value(tensor) for tensor in call.tensors()}
            is_constant = all(value.is_constant for value in values.values())
            steps = None if is_constant or call.target is not None else rules.expansion(call)
        if steps and (call.name == "addmm" or any(value.forms for value in values.values())):
            with self:
                return steps()
        result = call.run()
        with internals.no_torch_function():
            return self._record(call, values, result)

    def _record(self, call: Call, values: dict[int, Value], result: Any) -> Any:
        several = isinstance(result, list | tuple)
        outputs = result if several else [call.target if result is None else result]
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            if id(output) in values and output is not call.target:
                continue  # it had nothing to do, as in x.contiguous()
            step = Step(call, values, output, index if several else None)
            value = self._describe(step)
            if (piece := rules.normalised_piece(step)) is not None:
                self.normalised[piece] += 1
            if call.name == "mul" and (new := self._report(step)) is not None:
                for hook in self.replacement_hooks:
                    hook(output, new)
                result = output = output.copy_(new) if output is call.target else new
            if output is call.target and not value.is_constant:
                self.value(internals.base(output)).is_constant = False
            value.version, self._values[output] = internals.version(output), value
        return result

    def _describe(self, step: Step) -> Value:
        call, (number, is_constant) = step.call, _identity(step)
        if not _is_ordinary(step.result):
            return Value(number, is_constant)
        weight = layers.weight_of(step)
        is_read = self.modules is None or self._module in self.modules
        origin = _origin(step, number) if weight is None else Origin(self._name_of(weight), number)
        padded = layers.padding_of(step, self._module) if call.name == "pad" and is_read else None
        forms = {}
        if origin:
            try:
                if weight is not None:
                    forms = layers.layer_forms(step, weight, self._module) if is_read else {}
                elif call.name in rules.RULES:
                    forms = rules.RULES[call.name](step)
                else:
                    raise NearMissError(call.name)
            except NearMissError as obstacle:
                origin = origin.through(str(obstacle))
        return Value(number, is_constant, forms, origin, padded)

    def _report(self, step: Step) -> Tensor | None:
        a, b = map(step.value, step.call.bind("input", "other"))
        product = Product((a, b), step.result, [(each.depth, each.path) for each in self.scopes])
        is_far = any(
            value.is_constant or (value.origin and value.origin.is_far) for value in (a, b)
        )
        is_near = product.layers and not (is_far or rules.is_activation(step))
        self.is_reporting = True
        try:
            return self.on_product(product) if product.forms or is_near else None
        finally:
            self.is_reporting = False

    @property
    def _module(self) -> str:
        return self.scopes[-1].path if self.scopes else ""

    def _name_of(self, weight: Tensor) -> str:
        return layer_name(self._module, self._owners.get(id(internals.base(weight)), []))


def active_watchers() -> list[Watcher]:
    return [mode for mode in internals.function_modes() if isinstance(mode, Watcher)]


def _is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _read_values(step: Step) -> list[Value]:
    """What is known of the arguments whose values the result depends on."""
    tensors = [] if _READS_NO_VALUES.fullmatch(step.call.name) else list(step.call.tensors())
    return [
        *map(step.value, tensors[:1] if _READS_FIRST_ONLY.fullmatch(step.call.name) else tensors)
    ]


def _identity(step: Step) -> tuple[int, bool]:
    """The result's number, and whether it is constant."""
    call, read, arguments = step.call, _read_values(step), list(step.call.leaves())
    is_random = call.name in rules.DROPOUTS and rules.is_dropping(call)
    is_data = any(isinstance(argument, np.ndarray) for argument in arguments)
    if is_random or is_data or _UNREPEATABLE.search(call.name):
        return next(_numbers), False
    is_copy = call.name in rules.COPIES or call.name in rules.DROPOUTS
    if is_copy and next(call.tensors()).dtype == step.result.dtype:
        return read[0].number, read[0].is_constant
    key = [step.value(a).number if isinstance(a, Tensor) else repr(a) for a in arguments]
    return hash((call.name, step.index, *key)), all(value.is_constant for value in read)


def _origin(step: Step, number: int) -> Origin | None:
    """The origin that the result inherits from the arguments, if the call is not a layer."""
    read = _read_values(step)
    origins = [v.origin for v in read if v.origin and not any(map(v.is_source_of, read))]
    if len({origin.piece for origin in origins}) > 1 or (origins and step.call.name in rules.MOVES):
        return min(origins, key=lambda origin: len(origin.obstacles))._replace(piece=number)
    return max(origins, key=lambda origin: len(origin.obstacles), default=None)
