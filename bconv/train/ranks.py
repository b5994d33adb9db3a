"""Lets torchrun's processes train one agent together. Without torchrun there is just one."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among all, and their collective operations. Rank 0 is the leader.

    Every process must make the same calls, in the same order.
    """

    rank: int = 0
    count: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, total: int) -> slice:
        """This process's equal part of `total` items."""
        size = total // self.count
        return slice(self.rank * size, (self.rank + 1) * size)

    def average(self, tensor: Tensor) -> Tensor:
        """Averages a tensor over the processes, in place. On a GPU the host does not wait."""
        if self.count > 1:
            dist.all_reduce(tensor)
            tensor /= self.count
        return tensor

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites each tensor with the leader's values."""
        if self.count > 1:
            for tensor in tensors:
                dist.broadcast(shared := tensor.contiguous(), 0)
                tensor.copy_(shared)

    def moments(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance over all processes' equal shares."""
        mean = self.average(tensor.mean())
        return mean, self.average((tensor - mean).square().mean())

    def gather(self, item: T) -> Sequence[T]:
        if self.count == 1:
            return [item]
        items: list[Any] = [None] * self.count
        dist.all_gather_object(items, item)
        return items

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs `action` on the leader only. Every process gets its result or its error."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextmanager
    def independently(self) -> Iterator[None]:
        """Each process does its own work inside it, and then waits for the others however long."""
        if self.count == 1:
            yield
            return
        # The default group gives up after half an hour at most.
        patient = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        yield
        dist.barrier(patient)
        dist.destroy_process_group(patient)


ALONE = Ranks()


@contextmanager
def process_group(device: torch.device, alone: bool = False) -> Iterator[Ranks]:
    """Makes `device` the current one, and unless `alone`, joins the processes of torchrun."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if alone:
            yield ALONE
            return
        grouped = dist.is_available() and dist.is_initialized()
        if not grouped and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # An optimiser imports it later, when its default arguments would keep the group alive.
            # The group's threads then now and again abort the process as it exits.
            importlib.import_module("torch.distributed.nn")
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
            grouped = True
        yield Ranks(dist.get_rank(), dist.get_world_size()) if grouped else ALONE
