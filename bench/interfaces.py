"""Times the public functions and the commands, each on a small input and on a large one.

python -m bench.interfaces [WORD ...]    # only the groups, or the rows, that hold one of the words

Each row gives a first call on the small input, a second one, and one call on the large input.
The layers are compared with plain PyTorch by `bconv bench`.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import torch

from bench.interface_calls import GROUPS

# torch's own first convolution and backward pass are not bconv's cost.
START_UP = """
import time, torch
x = torch.randn(8, 32, 16, 16)
torch.nn.Conv2d(32, 32, 7)(x).sum().backward()
start = time.perf_counter()
import bconv
bconv.BConv2D(32, 32, 7, padding=3)(x).sum().backward()
print(time.perf_counter() - start)
"""


def start_up_seconds() -> float:
    """The median of five fresh processes."""
    command = [sys.executable, "-c", START_UP]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def milliseconds(call: Callable[[], object]) -> str:
    start = time.perf_counter()
    call()
    return f"{(time.perf_counter() - start) * 1e3:,.1f}"


def rows(words: list[str]) -> Iterator[list[str]]:
    if not words or "import" in words:
        yield ["`import bconv` and a first call", f"{start_up_seconds() * 1e3:,.1f}", "", ""]
    row_words = set(words) - {"import", *(group.__name__ for group in GROUPS)}
    for group in GROUPS:
        whole = not words or group.__name__ in words
        small = group(large=False) if whole or row_words else {}
        if names := [name for name in small if whole or any(word in name for word in row_words)]:
            yield [f"**{group.__name__}**: {' '.join(str(group.__doc__).split())}", "", "", ""]
            large = group(large=True)
            for name in names:
                yield [f"`{name}`", *map(milliseconds, (small[name], small[name], large[name]))]


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| call | small, first, ms | small, again | large |\n|---|---:|---:|---:|")
    for row in rows(sys.argv[1:]):
        print(f"| {' | '.join(row)} |", flush=True)
