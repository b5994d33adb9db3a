"""Makes the deep copy of a model that `fuse` returns."""

import copy
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bconv import internals

Model = TypeVar("Model", bound=nn.Module)


def copy_of(model: Model) -> Model:
    """Like `copy.deepcopy`, but hooks, closures and parameters' attributes follow the copy."""
    # deepcopy drops a parameter's attributes and gradient hooks, so they are copied beside it.
    extras = [(p, vars(p) | internals.gradient_hooks(p)) for p in model.parameters()]
    memo: dict[int, Any] = {}
    with Detaching():
        try:
            twin, extras = copy.deepcopy((model, extras), memo)
        except TypeError:  # it holds a lock or an open file, say, which the two will share
            modules = {id(module): module for module in model.modules()}
            shared = _uncopyable([*map(vars, modules.values()), extras], modules)
            memo = {id(value): value for value in shared}
            twin, extras = copy.deepcopy((model, extras), memo)
    # deepcopy shares functions, so a hook or a replaced `forward` would go on using the original.
    tables = [value for value in memo.values() if isinstance(value, (dict, list))]
    for table in (*map(vars, twin.modules()), *tables):
        items: Any = table.items() if isinstance(table, dict) else enumerate(table)
        for key, value in list(items):
            if inspect.isfunction(value) and (new := _rebound(value, memo)) is not value:
                table[key] = new
    for parameter, attributes in extras:
        for name, value in attributes.items():
            setattr(parameter, name, value)
    return twin


class Detaching(TorchFunctionMode):
    """Detaches the computed tensors that torch refuses to copy, such as a pruned weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _uncopyable(value: Any, memo: dict[int, Any]) -> Iterator[Any]:
    """Yields the value, or those of its items, that cannot be copied and are not in `memo`."""
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _uncopyable(item, memo)
    elif not isinstance(value, Tensor):
        try:
            copy.deepcopy(value, memo)
        except TypeError:
            yield value


def _rebound(value: Any, memo: dict[int, Any], callers: tuple[Any, ...] = ()) -> Any:
    """The value's copy. A function is closed over the copies of what it was closed over."""
    if isinstance(value, types.MethodType) and id(value.__self__) in memo:
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if not inspect.isfunction(value) or value in callers:
        return memo.get(id(value), value)

    def copied(part: Any) -> Any:
        return _rebound(part, memo, (*callers, value))

    def cell_for(cell: types.CellType) -> types.CellType:
        if cell == types.CellType() or (new := copied(cell.cell_contents)) is cell.cell_contents:
            return cell
        return types.CellType(new)

    closure, given, named = value.__closure__ or (), value.__defaults__ or (), value.__kwdefaults__
    cells, defaults = tuple(map(cell_for, closure)), tuple(map(copied, given))
    keywords = {name: copied(part) for name, part in (named or {}).items()}
    before = (*closure, *given, *(named or {}).values())
    if all(map(operator.is_, before, (*cells, *defaults, *keywords.values()))):
        return value
    twin = types.FunctionType(value.__code__, value.__globals__, None, defaults, cells)
    twin.__kwdefaults__ = keywords
    vars(twin).update(vars(value))
    return twin
