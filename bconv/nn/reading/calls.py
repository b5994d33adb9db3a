"""Gives each call that a `TorchFunctionMode` sees one name for all its spellings."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

_IN_PLACE_OPERATOR = re.compile(r"__i(add|sub|mul|div|truediv|floordiv|pow|mod|and|or|xor)__")
_SYNONYMS = {
    "radd": "add",
    "subtract": "sub",
    "rmul": "mul",
    "multiply": "mul",
    "divide": "div",
    "truediv": "div",
    "true_divide": "div",
    "negative": "neg",
    "mm": "matmul",
}


class Call:
    """One call of a torch function, with its arguments and the tensor that it overwrites."""

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs or {}
        spelling = getattr(func, "__name__", "")
        if spelling == "__get__":  # a property, such as .T
            spelling = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        self.name, in_place = _parse(spelling)
        self.target: Tensor | None = None  # the tensor that it overwrites
        if in_place or self.kwargs.get("inplace"):
            self.target = next(self.tensors(), None)
        elif isinstance(self.kwargs.get("out"), Tensor):
            self.target = self.kwargs["out"]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def bind(self, *names: str, **defaults: Any) -> list[Any]:
        """The leading arguments, whether they were passed by position or by name."""
        given = defaults | self.kwargs | dict(zip((*names, *defaults), self.args, strict=False))
        return [given.get(name) for name in (*names, *defaults)]

    def leaves(self) -> Iterator[Any]:
        return leaves([self.args, *(item for item in self.kwargs.items() if item[0] != "out")])

    def tensors(self) -> Iterator[Tensor]:
        return (leaf for leaf in self.leaves() if isinstance(leaf, Tensor))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@functools.cache
def _parse(spelling: str) -> tuple[str, bool]:
    """The name, and whether the call works in place."""
    spelling = spelling.partition(".")[0]  # an exported program calls overloads
    operator = _IN_PLACE_OPERATOR.fullmatch(spelling)
    name = operator[1] if operator else spelling.strip("_")
    in_place = operator or name == "setitem" or spelling.endswith(f"{name}_")
    return _SYNONYMS.get(name, name), bool(in_place) and name != "requires_grad"
