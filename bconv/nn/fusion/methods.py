"""Defines the methods that `fuse` sets on a module's instance, where they hide its class's."""

import contextlib
import gc
import inspect
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.fusion import layers
from bconv.nn.fusion.matcher import ProductMatcher, may_begin_a_product, may_fuse
from bconv.nn.fusion.migration import rename_pairs
from bconv.ops.gpu.device import is_capturing

# Each method of `Methods`, and the method of torch's that it replaces.
REPLACED = {
    "convolve": "_conv_forward",
    "pool": "forward",
    "call": "_call_impl",
    "load": "_load_from_state_dict",
    "reduce": "__reduce_ex__",
    "replicate": "_replicate_for_data_parallel",
}
# Matching costs microseconds at each torch call, so after a miss it is off for this many calls.
BACKOFF_CALLS = 256
_MOST_SHAPES = 64


class Methods:
    """The replacement methods of one fused module, and what they have learnt about its inputs.

    It refers to the module weakly, so that a model is freed as soon as it is dropped.
    """

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self.module: Any = weakref.ref(module)
        self.names = tuple(names)
        # A pool has no weights to free, and the user may hold nothing but its `forward`.
        self.strong_reference = module if "pool" in names else None
        # For each kind of input: whether the kernels take the call, and how long matching is off.
        self.uses_kernels: dict[Hashable, bool] = {}
        self.backoffs: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Methods, (self.module(), self.names)

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = self._receiver()
        y = self._on_kernels(layers.convolution, conv, input, weight, bias)
        if y is None:
            return getattr(type(conv), REPLACED["convolve"])(conv, input, weight, bias)
        return y

    def pool(self, input: Tensor) -> Any:
        pool = self._receiver()
        y = self._on_kernels(layers.pooling, pool, input)
        return type(pool).forward(pool, input) if y is None else y

    def _on_kernels(self, describe: Any, layer: nn.Module, *tensors: Any) -> Tensor | None:
        """The layer's output from the kernels, or None to leave the call to torch.

        `describe` is `layers.convolution` or `layers.pooling`.
        """
        if layer is not self.module():
            return None
        if torch.compiler.is_compiling():  # a test of the size would bound its dynamic shapes
            call = describe(layer, *tensors)
            return None if call is None else call.run()
        if modes := internals.function_modes():
            if not _is_matcher(modes):  # the user's own mode must see torch's call
                return None
            with internals.no_torch_function():
                if may_begin_a_product(layer, tensors) and (call := describe(layer, *tensors)):
                    return modes[0].convolve(self, layer, call)
                modes[0].interrupt(tensors)
                return self._on_kernels(describe, layer, *tensors)
        if layers.is_small(layer, *tensors):
            return None
        key = layers.signature_of(tensors[0])
        uses_kernels = self.uses_kernels.get(key)
        if uses_kernels is False:
            return None
        call = describe(layer, *tensors)
        is_new = uses_kernels is None and key is not None
        if is_new and not (internals.is_intercepted(tensors) or is_capturing(tensors[0].device)):
            uses_kernels = call is not None and call.has_kernels()
            _remember(self.uses_kernels, key, uses_kernels)
        return None if call is None or uses_kernels is False else call.run()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module under a `ProductMatcher`: its own, or that of an outer module."""
        module = self._receiver()
        call = getattr(type(module), REPLACED["call"])
        if torch.compiler.is_compiling() or internals.compiler_callback() is not None:
            return call(module, *args, **kwargs)
        x, modes = args[0] if args else None, internals.function_modes()
        if modes and not _is_matcher(modes):
            return call(module, *args, **kwargs)
        key = type(x) is Tensor and not x.is_nested and x.shape, torch.is_grad_enabled()
        if remaining := self.backoffs.get(key):
            self.backoffs[key] = remaining - 1
        if remaining or not may_fuse(()):
            return call(module, *args, **kwargs)
        matcher = modes[0] if modes else ProductMatcher()
        before = matcher.products
        with contextlib.nullcontext() if modes else matcher:
            result = call(module, *args, **kwargs)
        if matcher.products == before:
            _remember(self.backoffs, key, BACKOFF_CALLS)
        matcher.products = before  # an outer module has no need to look for these
        return result

    def load(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        module = self._receiver()
        rename_pairs(module, state_dict, prefix)
        getattr(type(module), REPLACED["load"])(module, state_dict, prefix, *args, **kwargs)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """Gives a copy or a pickle its own methods. A shallow copy would share these."""
        module = self._receiver()
        make, arguments, state, *rest = getattr(type(module), REPLACED["reduce"])(module, protocol)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if not self._owns(name, value)}
        return rebuilt, (make, arguments, self._installed_on(module, self.names)), state, *rest

    def replicate(self) -> nn.Module:
        module = self._receiver()
        replica = getattr(type(module), REPLACED["replicate"])(module)
        return install(replica, self._installed_on(module, self.names))

    def _receiver(self) -> Any:
        """The module on which the method that asks was called.

        A module that takes over a fused one's `__dict__`, its heir, gets these bound methods too,
        and Python does not tell them so. But torch and `copy` call them from a function whose first
        argument is the module. Any other call is the owner's if it has no heir, and else refused.
        """
        module = self.module()
        if torch.compiler.is_dynamo_compiling():
            internals.break_graph_if(Methods._reason_to_refuse, self)
            return module
        caller: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        code = caller.f_code
        first = caller.f_locals.get(code.co_varnames[0] if code.co_argcount else "self")
        if first is module and module is not None:
            return module
        if _inherited(first) is self:
            self._disinherit(first)
            return first
        if reason := self._reason_to_refuse():
            raise RuntimeError(reason)
        return module

    def _reason_to_refuse(self) -> str | None:
        """Why a call may not be the owner's. All heirs lose their methods, so a retry succeeds."""
        module = self.module()
        if module is None or _may_have_heirs(module):
            for each in gc.get_objects():
                if methods := _inherited(each):
                    methods._disinherit(each)
        if self.module() is not None:
            return None
        return (
            "this method belongs to a fused module that no longer exists, or another module took "
            "over its __dict__. Such a module runs unfused from now on, so repeat the call, and "
            "look up or compile the method again. To avoid this, make that module before bconv.fuse"
        )

    def _disinherit(self, heir: nn.Module) -> None:
        """The heir runs as it is written. The owner gets new methods, since someone may have taken
        one of these from the heir."""
        for name in self._installed_on(heir, REPLACED):
            del vars(heir)[REPLACED[name]]
        owner, self.module, self.strong_reference = self.module(), lambda: None, None
        if owner is not None and vars(owner) is not vars(heir):
            install(owner, self._installed_on(owner, self.names))

    def _owns(self, name: str, value: Any) -> bool:
        return name in REPLACED.values() and getattr(value, "__self__", None) is self

    def _installed_on(self, module: nn.Module, names: Iterable[str]) -> list[str]:
        """Those of the methods that the user has not replaced since."""
        own = vars(module)
        return [name for name in names if self._owns(REPLACED[name], own.get(REPLACED[name]))]


# Every model shares this code, which would soon reach the compiler's limit on recompiling.
internals.start_no_graph(Methods.call, nor_within=False)
internals.start_no_graph(Methods.convolve, nor_within=True)
internals.start_no_graph(Methods.pool, nor_within=True)
internals.start_no_graph(Methods._receiver, nor_within=True)


def _inherited(value: Any) -> Methods | None:
    """The methods that a module has from another's `__dict__`."""
    if not issubclass(type(value), nn.Module):  # isinstance would wake lazy objects
        return None
    # A module that borrows one method on purpose does not have the one for pickling.
    methods = getattr(vars(value).get(REPLACED["reduce"]), "__self__", None)
    return methods if isinstance(methods, Methods) and methods.module() is not value else None


def _may_have_heirs(module: nn.Module) -> bool:
    """Whether anything else holds its `__dict__`, or a method in it. It spares a slow search."""
    # Each is held by its owner, and as the argument here.
    name = REPLACED["replicate"]
    return sys.getrefcount(vars(module)) > 2 or sys.getrefcount(vars(module).get(name)) > 2


def _is_matcher(modes: Sequence[Any]) -> bool:
    return len(modes) == 1 and isinstance(modes[0], ProductMatcher)


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MOST_SHAPES:
        table.clear()
    table[key] = value


def install(module: nn.Module, names: Sequence[str]) -> nn.Module:
    """Sets these of `Methods`' methods on the module."""
    methods = Methods(module, names)
    for name in (*names, "reduce", "replicate"):
        vars(module)[REPLACED[name]] = getattr(methods, name)
    return module


def rebuilt(make: Any, arguments: tuple[Any, ...], names: Sequence[str]) -> nn.Module:
    """Unpickles a fused module. Stored pickles name this function, so it must keep its name."""
    return install(make(*arguments), names)


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether the user has set, on this instance, the method that `name` would stand in for."""
    value = vars(module).get(REPLACED[name])
    return value is not None and not isinstance(getattr(value, "__self__", None), Methods)
