"""Reads layers' inputs and outputs from a forward pass, which stops once it has them all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze_engine import Frames
from bconv.study.layers import (
    as_batch,
    evaluating,
    first_tensor,
    layer_named,
    layer_names,
    output_shapes,
)

_FRAMES_PER_PASS = 128
# `layer_outputs` holds outputs as large together as this many of the largest.
_LAYERS_IN_MEMORY = 4


class Tap(NamedTuple):
    """A place to read: a layer's output, or its input."""

    layer: str
    is_input: bool = False


class _Done(BaseException):
    """Ends a forward pass. It is no Exception, so that the agent's own handlers let it through."""


def activations(agent: nn.Module, frames: Frames | Tensor, *names: str) -> dict[str, Tensor]:
    """The outputs of a module's layers.

    The module's own `forward` runs, in evaluation mode and without gradients. A layer that is
    called several times gives its first output, and one that returns a tuple its first tensor.

    Args:
        agent: any module.
        frames: a batch of its inputs, [N, ...].
        *names: layers of `named_modules()`; by default, all of :func:`layer_names`.

    Returns:
        Each layer's output, [N, ...], by name.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> study.activations(model, torch.randn(5, 4), "1")["1"].shape
        torch.Size([5, 8])
    """
    chosen = names or layer_names(agent, frames)
    return dict(zip(chosen, read(agent, frames, [Tap(name) for name in chosen]), strict=True))


def layer_input(agent: nn.Module, name: str, frames: Frames | Tensor) -> Tensor:
    """The first argument that a layer gets, read as :func:`activations` reads its output.

    Args:
        agent: any module.
        name: the layer.
        frames: a batch of the module's inputs, [N, ...].

    Returns:
        A tensor [N, ...].

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> study.layer_input(model, "2", torch.randn(5, 4)).shape
        torch.Size([5, 8])
    """
    return read(agent, frames, [Tap(name, is_input=True)])[0]


def layer_outputs(
    agent: nn.Module, frames: Frames | Tensor, names: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """`activations` in the agent's order, with only a few layers' outputs in memory at a time."""
    shapes = output_shapes(agent, frames)
    if unseen := [name for name in names if name not in shapes]:
        activations(agent, frames[:1], *unseen)  # says why
    sizes = {name: shape.numel() for name, shape in shapes.items() if name in names}
    left = [*sizes, *unseen]
    while left:
        room, group = _LAYERS_IN_MEMORY * max(sizes.values(), default=0), []
        while left and (room := room - sizes.get(left[0], 0)) >= 0:
            group.append(left.pop(0))
        outputs = activations(agent, frames, *group)
        for name in group:
            yield name, outputs.pop(name)


@torch.no_grad()
def read(agent: nn.Module, frames: Frames | Tensor, taps: Sequence[Tap]) -> list[Tensor]:
    """The tensor at each tap, computed in small batches. The layers' other hooks run first."""
    batch, device, wanted = as_batch(frames), device_of(agent), set(taps)
    found: dict[Tap, Tensor] = {}
    seen: set[Tap] = set()
    start = 0

    def keep(tap: Tap, value: object) -> None:
        if tap in seen:
            return
        seen.add(tap)
        tensor, count = first_tensor(value), min(_FRAMES_PER_PASS, len(batch) - start)
        if tensor is None or tensor.shape[:1] != (count,):
            got = type(value).__name__ if tensor is None else list(tensor.shape)
            raise ValueError(f"{tap.layer} must have a row for each of {count} frames; got {got}")
        if count == len(batch):
            # A copy, unless the pass ends here: a later layer may work in place.
            found[tap] = tensor if seen == wanted else tensor.clone()
        else:
            if tap not in found:
                found[tap] = empty_rows(tensor, len(batch))
            found[tap][start : start + count] = tensor
        if seen == wanted:
            raise _Done

    def listener(tap: Tap) -> Callable[..., None]:
        if tap.is_input:
            return lambda _, given, named: keep(tap, (*given, *named.values()))
        return lambda _, given, output: keep(tap, output)

    with ExitStack() as stack, evaluating(agent):
        for tap in wanted:
            layer = layer_named(agent, tap.layer)
            if tap.is_input:
                stack.enter_context(
                    layer.register_forward_pre_hook(listener(tap), with_kwargs=True)
                )
            else:
                stack.enter_context(layer.register_forward_hook(listener(tap)))
        for start in range(0, len(batch) if taps else 0, _FRAMES_PER_PASS):
            seen.clear()
            with suppress(_Done):
                # A copy, since an agent may scale its input in place.
                agent(batch[start : start + _FRAMES_PER_PASS].to(device, copy=True))
            for tap in wanted - seen:
                raise ValueError(
                    f"the agent's forward does not call {tap.layer}; choose one of "
                    f"{', '.join(layer_names(agent, batch))}"
                )
    return [found[tap] for tap in taps]


def empty_rows(like: Tensor, count: int) -> Tensor:
    """`count` rows, laid out in memory as those of `like` are."""
    last = like.dim() == 4 and like.stride(1) == 1 and not like.is_contiguous()
    layout = torch.channels_last if last else torch.contiguous_format
    shape = (count, *like.shape[1:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)
