"""Carries multipliers back through two recorded runs of one model."""

from collections.abc import Collection, Iterator
from itertools import zip_longest

from torch import Tensor

from bconv.circuits.rules import InputMultipliers, OutputMultipliers, pull_back
from bconv.circuits.steps import Step
from bconv.circuits.tape import Tape
from bconv.circuits.values import Buffer, Multipliers, Value

Pair = tuple[Step, Step]


def paired(now: Tape, before: Tape) -> list[Pair]:
    """The two runs' steps side by side."""
    for first, second in zip_longest(now.steps, before.steps):
        if first is None or second is None or _outline(first) != _outline(second):
            raise ValueError(
                f"the model must run the same operations on x and on baseline; it ran "
                f"{describe(first)} on x, and {describe(second)} on baseline. Its Python code or "
                "its shapes depend on the input's values; torch.where can replace such a branch"
            )
    return list(zip(now.steps, before.steps, strict=True))


def describe(step: Step | None) -> str:
    if step is None:
        return "nothing more"
    return f"{step.name} in {step.module}" if step.module else step.name


def walk_back(
    pairs: list[Pair], multipliers: Multipliers, wanted: Collection[Buffer]
) -> Iterator[tuple[Pair, OutputMultipliers, InputMultipliers]]:
    """Carries the multipliers back, and yields those on both sides of each step that they reach.

    Only the `wanted` buffers keep theirs.
    """
    for now, before in reversed(pairs):
        given = [multipliers.get(output) for output in now.outputs]
        for value, older in now.inherited:
            if older.varies and (rest := _rest(now, value, multipliers)) is not None:
                multipliers.add_flat(older, rest)
        for value in [*now.outputs, *(value for value, _ in now.inherited)]:
            if value.buffer not in wanted:
                multipliers.flat.pop(value.buffer, None)
        if any(each is not None for each in given):
            readable = not any(_is_complex(leaf) for leaf in now.leaves + now.outputs)
            found = pull_back(now, before, given) if now.inputs and readable else {}
            for i, multiplier in found.items():
                multipliers.add(now.leaves[i], multiplier)
            yield (now, before), given, found


def _rest(step: Step, value: Value, multipliers: Multipliers) -> Tensor | None:
    """The multipliers of the memory that the step left as it was."""
    flat = multipliers.flat.get(value.buffer)
    if flat is None or step.op is None:
        return flat
    if value.size == len(flat):
        return None
    flat = flat.clone()
    value.view(flat).zero_()
    return flat


def _is_complex(leaf: object) -> bool:
    return isinstance(leaf, Value) and leaf.dtype.is_complex


def _outline(step: Step) -> tuple[object, ...]:
    values = [leaf for leaf in step.leaves + step.outputs if isinstance(leaf, Value)]
    return step.op, step.module, [(value.shape, value.is_followed) for value in values]
