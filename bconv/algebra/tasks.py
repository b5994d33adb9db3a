"""A task is a table of right answers: `table[a, b]`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.algebra.plan import SIZES
from bconv.limits import check_size

TRAINING_SHARE = 0.9
# The interaction matrices hold p³ numbers, and each power of the cycle's matrix takes N³ products.
LARGEST_TABLE, LONGEST_CYCLE = 256, 1024


@dataclass(frozen=True, eq=False)
class Task:
    """An operation to learn, as the table of its right answers.

    Args:
        name: what results call it.
        table: [n, n] whole numbers from 0 to n − 1, with a∘b in row a and column b. A cycle has one
            column, [n, 1], and its second input is the one relation.

    Example:
        >>> from bconv.algebra import Task
        >>> a = torch.arange(4)
        >>> Task("xor", a[:, None] ^ a).true_interactions().shape
        torch.Size([4, 4, 4])
    """

    name: str
    table: Tensor

    def __post_init__(self) -> None:
        table = torch.as_tensor(self.table)
        if table.dim() != 2 or len(table) < 2 or table.shape[1] not in (1, len(table)):
            raise ValueError(f"table must be square, of 2 rows or more; got {list(table.shape)}")
        if len(table) > (most := LONGEST_CYCLE if table.shape[1] == 1 else LARGEST_TABLE):
            raise ValueError(f"table may have at most {most} rows; got {len(table)}")
        for row, column in (~torch.isin(table, torch.arange(len(table)))).nonzero()[:1].tolist():
            raise ValueError(
                f"row {row + 1} holds {table[row, column].item()} in column {column + 1}, but a "
                f"table of {len(table)} rows takes whole numbers from 0 to {len(table) - 1}"
            )
        object.__setattr__(self, "table", table.long())

    @property
    def size(self) -> int:
        """The number of elements, n, which is also the number of classes."""
        return len(self.table)

    @property
    def is_cycle(self) -> bool:
        """Whether the table has one column."""
        return self.table.shape[1] == 1

    @property
    def symbols(self) -> int:
        """The number of embeddings, which is n, and one more for a cycle's relation."""
        return self.size + self.is_cycle

    def pairs(self) -> tuple[Tensor, Tensor]:
        """Both inputs' symbols, each [entries], for the entries of the flattened table."""
        seconds = torch.tensor([self.size]) if self.is_cycle else torch.arange(self.size)
        a, b = torch.cartesian_prod(torch.arange(self.size), seconds).T
        return a, b

    def split(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Entries to train on and to validate on, drawn by `generator`. A cycle has all in both."""
        entries = torch.randperm(self.table.numel(), generator=generator)
        count = min(round(TRAINING_SHARE * len(entries)), len(entries) - 1)
        return (entries, entries) if self.is_cycle else (entries[:count], entries[count:])

    def true_interactions(self) -> Tensor:
        """The true operator's matrices, [classes, a, b]: 1 where the class is the answer."""
        return F.one_hot(self.table, self.size).permute(2, 0, 1).double()


def make_task(name: str, size: int | None = None) -> Task:
    """One of the built-in tasks.

    Args:
        name: "add" for a + b and "mul" for a · b, modulo `size`; "cycle" for h → h + 1.
        size: the modulus, 97 by default and at most 256; or the cycle's length, 400 by default and
            at most 1,024.

    Returns:
        A :class:`Task`.

    Example:
        >>> from bconv.algebra import make_task
        >>> make_task("add", 3).table.tolist()
        [[0, 1, 2], [1, 2, 0], [2, 0, 1]]
    """
    if name not in SIZES:
        raise ValueError(f"unknown task {name!r}; choose one of {', '.join(SIZES)}")
    size = SIZES[name] if size is None else size
    most = LONGEST_CYCLE if name == "cycle" else LARGEST_TABLE
    check_size(f"the size of {name}", size, most, least=2)
    a = torch.arange(size)[:, None]
    return Task(name, (a + 1 if name == "cycle" else a + a.T if name == "add" else a * a.T) % size)


def logarithm_order(p: int) -> list[int] | None:
    """g⁰, g¹, ... for the least g that gives every non-zero residue; None unless p is prime."""
    orders = ([pow(g, i, p) for i in range(p - 1)] for g in range(1, p))
    return next((order for order in orders if set(order) == set(range(1, p))), None)
