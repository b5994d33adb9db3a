"""Context managers that record or change a layer's output. They nest in any order."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributions import Categorical

from bconv.internals import uncompiled, version
from bconv.study.layers import INTERVENTIONS_OFF, layer_named


@contextmanager
def record(agent: nn.Module, *names: str, inputs: bool = False) -> Iterator[dict[str, Tensor]]:
    """A context that keeps layers' outputs while you call the module yourself.

    It sees what :func:`intervene` does in the blocks around it, but not in those inside it.

    Args:
        agent: any module.
        *names: the layers.
        inputs: keep each layer's first argument instead.

    Yields:
        A dict with each layer's latest output, [N, ...], by name. Gradients flow through them. One
        that the module then overwrites, as `ReLU(inplace=True)` does, is a copy from before that.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> with study.record(model, "1") as seen:
        ...     y = model(torch.randn(5, 4))
        >>> seen["1"].shape
        torch.Size([5, 8])
    """
    seen: dict[str, Tensor] = {}
    # The module's own tensors are preferred, since only they have a gradient from its outputs.
    copies: dict[str, tuple[Tensor, int, Tensor]] = {}

    def keep(name: str, _: nn.Module, given: tuple[Any, ...], output: Any = None) -> None:
        if not INTERVENTIONS_OFF.get():
            seen[name] = value = given[0] if inputs else output
            if isinstance(value, Tensor):
                copies[name] = value, version(value), value.clone()

    def undo_overwrites(*_: object) -> None:
        for name, (value, written, copy) in copies.items():
            if seen.get(name) is value and (value.is_inference() or version(value) != written):
                seen[name] = copy
        copies.clear()

    with ExitStack() as stack, uncompiled():
        for name in names:
            layer = layer_named(agent, name)
            register = layer.register_forward_pre_hook if inputs else layer.register_forward_hook
            stack.enter_context(register(partial(keep, name)))
        stack.enter_context(agent.register_forward_hook(undo_overwrites))
        stack.callback(undo_overwrites)  # if only a part or another method was called
        yield seen


def intervene(
    agent: nn.Module, name: str, change: Callable[[Tensor], Tensor]
) -> AbstractContextManager[None]:
    """A context in which a layer's output y, or the first tensor in a tuple, becomes `change(y)`.

    Args:
        agent: any module.
        name: the layer. Each of its calls is changed.
        change: returns a tensor of y's shape.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> with study.intervene(model, "1", torch.zeros_like):
        ...     torch.equal(model(torch.randn(4)), model[2].bias)
        True
    """
    return changed_output(layer_named(agent, name), name, change)


def substitute(
    agent: nn.Module, name: str, other: Callable[[Tensor], Tensor]
) -> AbstractContextManager[None]:
    """A context in which another module or function computes a layer's output.

    Args:
        agent: any module.
        name: the layer. Its hooks still run.
        other: gets the layer's arguments. It may be a result of :func:`bconv.keep_filters`.

    Example:
        >>> from bconv import study
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> x = torch.randn(5, 4)
        >>> with study.substitute(model, "1", torch.tanh):
        ...     torch.equal(model(x), model[2](model[0](x).tanh()))
        True
    """
    return replaced_forward(layer_named(agent, name), other)


@contextmanager
def changed_output(
    layer: nn.Module, name: str, change: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    def changed(output: Any) -> Any:
        if isinstance(output, Categorical):
            return Categorical(logits=changed(output.logits), validate_args=False)
        if isinstance(output, tuple | list):
            parts = [changed(output[0]), *output[1:]]
            return getattr(output, "_make", type(output))(parts)  # a named tuple has _make
        result = change(output)
        if not isinstance(result, Tensor) or result.shape != output.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                f"the change to {name} must return a tensor of shape {list(output.shape)}; "
                f"got {got}"
            )
        # It may be a tensor that the caller keeps, and the next layer may work in place.
        return result if result is output else result.clone()

    hook = layer.register_forward_hook(
        lambda _, x, y: None if INTERVENTIONS_OFF.get() else changed(y)
    )
    with hook, uncompiled():
        yield


@contextmanager
def replaced_forward(layer: nn.Module, other: Callable[..., Tensor]) -> Iterator[None]:
    # The module stays in place, so that its hooks still run.
    attributes = vars(layer)
    before = {"forward": attributes["forward"]} if "forward" in attributes else {}
    attributes["forward"] = other
    try:
        # Torch's transformer layers skip their parts' `forward`, unless one of them has a hook.
        with layer.register_forward_hook(lambda *_: None), uncompiled():
            yield
    finally:
        del attributes["forward"]
        attributes.update(before)
