"""Keeps a `Watcher` on a model: hooks tell it which module runs, and when it may pause."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bconv import internals
from bconv.nn.reading.product import Product
from bconv.nn.reading.values import Value
from bconv.nn.reading.watcher import Scope, Watcher, active_watchers


@contextlib.contextmanager
def watching(
    model: nn.Module,
    on_product: Callable[[Product], Tensor | None],
    modules: Collection[str] | None = None,
    on_escape: Callable[[list[Value]], None] | None = None,
    within: Sequence[str] = (),
) -> Iterator[Watcher]:
    """Watches this thread, and the model's modules wherever else they are called.

    That is in other threads, and where a backward pass computes them again. No watcher sees what
    becomes of the outputs of such a call, so they are passed to `on_escape`. The block counts as
    part of the calls of the modules `within`, the outermost first.
    """
    local, is_open = threading.local(), True
    read = {module for path, module in model.named_modules() if modules is None or path in modules}
    needed = {module for module in model.modules() if not read.isdisjoint(module.modules())}

    def start(stack: contextlib.ExitStack) -> Watcher:
        stack.callback(setattr, local, "watcher", getattr(local, "watcher", None))
        local.watcher = stack.enter_context(Watcher(model, on_product, modules))
        return local.watcher

    def enter(path: str, module: nn.Module, *inputs: Any) -> None:
        if not is_open or internals.is_torch_function_off():
            return
        watcher = getattr(local, "watcher", None)
        if module not in needed and (watcher is None or watcher.is_paused):
            return
        scope = Scope(path, len(internals.call_stack()) - 1)
        if watcher is None or watcher.is_paused:
            if any(w.on_product is on_product for w in active_watchers()):
                return
            watcher = start(scope.stack)
        if module in read and not internals.TorchsOwnOperations.active():
            scope.stack.enter_context(internals.TorchsOwnOperations())
        elif module not in needed and _has_layers(module):
            watcher.pause_in(scope, _tensors(inputs))
        watcher.note_constants(module)
        watcher.scopes.append(scope)

    def leave(path: str, module: nn.Module, _: Any, output: Any) -> None:
        watcher = getattr(local, "watcher", None)
        if not (watcher and watcher.scopes and watcher.scopes[-1].path == path):
            return
        if internals.is_torch_function_off():
            return
        scope = watcher.scopes.pop()
        scope.stack.close()
        if scope.unwatched:
            watcher.note_unwatched(scope.unwatched, _tensors(output))
        if on_escape and local.watcher is not watcher:
            on_escape([*map(watcher.value, _tensors(output))])

    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.uncompiled())
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                first, last = functools.partial(enter, path), functools.partial(leave, path)
                stack.enter_context(
                    module.register_forward_pre_hook(first, prepend=True, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(last, always_call=True))
        if model in read:  # its methods run without its hooks
            stack.enter_context(internals.TorchsOwnOperations())
        watcher = start(stack)
        try:
            for path in within:
                enter(path, model.get_submodule(path))
            for scope in watcher.scopes:
                scope.depth = 0
            yield watcher
        finally:
            is_open = False  # a copy of the model keeps the hooks
            while watcher.scopes:  # hooks do not run on a KeyboardInterrupt
                watcher.scopes.pop().stack.close()


def _has_layers(module: nn.Module) -> bool:
    """Watching slows each call down, and takes fused layers off their kernels."""
    layers = nn.Conv2d | nn.MaxPool2d | nn.Linear
    return any(isinstance(child, layers) for child in module.modules())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.tree_flatten(tree)[0] if isinstance(leaf, Tensor)]
