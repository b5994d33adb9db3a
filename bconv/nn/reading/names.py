"""Names layers and products alike for `find_bilinear`, `attribute` and `patch`."""

from collections import Counter
from collections.abc import Sequence

# A square that is summed so, and then scales what was squared, is part of a norm and has no name.
SUMS = ("mean", "sum")


def layer_name(caller: str, owners: Sequence[str]) -> str:
    """A layer is named for the module that calls it, unless only others hold its weights."""
    return caller if caller in owners or not owners else owners[0]


def product_name(layers: Sequence[str], is_square: bool) -> str:
    """From the factors' last layers: "block.a*b", "block.conv" or "block.a**2"."""
    first, last = layers[0], layers[-1]
    if first == last:
        return f"{first}**2" if is_square else first
    parents = [first[: i + 1] for i, letter in enumerate(first) if letter == "."]
    shared = max((parent for parent in parents if last.startswith(parent)), default="")
    return f"{first}*{last.removeprefix(shared)}"


def numbered(name: str, counts: Counter[str]) -> str:
    """Counts the name. From its second use on, it is "name#2" and so on."""
    counts[name] += 1
    return name if counts[name] == 1 else f"{name}#{counts[name]}"


def unnumbered(name: str) -> str:
    return name.partition("#")[0]
