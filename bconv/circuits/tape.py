"""Watches a model run, below autograd, and records every operation that its input reaches.

There the user's spelling is gone: methods, functions, custom autograd functions and checkpoints
have all become torch's operators and ours.
"""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from bconv.circuits import expansions
from bconv.circuits.checks import WHOLE_BATCH_ERRORS, check_operation
from bconv.circuits.origins import Origins
from bconv.circuits.steps import CONV, POOL, Product, Step, name_of, tensors_in
from bconv.circuits.values import Buffer, Value, is_index
from bconv.internals import (
    EagerDispatchMode,
    composite_form,
    tree_flatten,
    tree_map_only,
    uncompiled,
    written_arguments,
)
from bconv.nn.reading.names import numbered
from bconv.nn.reading.watcher import active_watchers
from bconv.ops.reference.conv import ConvCall
from bconv.spectra.memory import check_bytes

# Their results do not depend on their arguments' values.
SHAPE_ONLY = re.compile(r"\w+_like|new_\w+")
# A batch with fewer entries is not worth a trial run. A token stands for a row of embeddings.
SMALL_BATCH, TOKEN_ENTRIES = 1 << 16, 1 << 8


class Tape(EagerDispatchMode):
    """The record of one run. Subclasses may change the run, at `on_output` and `on_product`."""

    input: Value

    def __init__(self, for_backward: bool, earlier: "Tape | None" = None) -> None:
        """This run may write to memory that the `earlier` one read."""
        super().__init__()
        self.for_backward, self.earlier = for_backward, earlier
        self.steps: list[Step] = []
        self.layers: dict[str, Any] = {}  # each module's outputs, with Values for tensors
        self.products: dict[str, Product] = {}
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        # By a tensor's id: the tensor, its storage's buffer, and a buffer of its own.
        self._aliases: dict[int, tuple[Tensor, Buffer, Buffer]] = {}
        self._sharers: dict[Buffer, list[Buffer]] = {}
        self._running = [("", 0)]  # each module that is running, and its first step
        self._unread: dict[Buffer, int] = {}  # with the number of the step that made each
        self._layer_counts, self._product_counts = Counter[str](), Counter[str]()
        self._sees_products, self._is_paused = True, False

    def run(self, model: nn.Module, x: Tensor, then: Callable[[Any], Any] = lambda y: y) -> Any:
        """`then(model(x))`, on a copy of x in the layout of the earlier run's."""
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            x = torch.empty_like(self.earlier.input.tensor if self.earlier else x).copy_(x)
            self.input, self._origins = self._store(x, varies=True), Origins(model)
            self._unread.clear()
            stack.enter_context(uncompiled())
            if self.for_backward:  # the fast path is one operation, which has no derivative
                stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
            self._watchers = active_watchers()
            for watcher in self._watchers:
                watcher.replacement_hooks.append(self._follow_replacement)
                stack.callback(watcher.replacement_hooks.pop)
            stack.callback(self._watchers.clear)
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave))
            with self:
                outputs = model(x)
                self._sees_products, self._running = False, [("metric", 0)]
                return then(outputs)

    def on_output(self, name: str, output: Any) -> Any:
        return output

    def on_product(self, name: str, product: Product) -> None:
        pass

    def value(self, tensor: Tensor) -> Value:
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = Buffer(storage, tensor.dtype, varies=False)
        buffer = self._buffers[storage]
        _, parent, own = self._aliases.get(id(tensor), (None, None, buffer))
        return Value.of(tensor, own if parent is buffer else buffer)

    def varying_bytes(self) -> int:
        buffers = {value.buffer for step in self.steps if step.op for value in step.outputs}
        return sum(buffer.storage.nbytes() for buffer in buffers)

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if self._is_paused or SHAPE_ONLY.fullmatch(name) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if composite := composite_form(op):  # autograd, which would open it, is off in here
            with self:
                return composite(*args, **kwargs)
        check_operation(name, args, self._running[-1][0])
        given, structure = tree_flatten((args, kwargs))
        leaves = [self.value(leaf) if _is_dense(leaf) else leaf for leaf in given]
        varying = [leaf for leaf in leaves if isinstance(leaf, Value) and leaf.buffer.varies]
        targets = written_arguments(op, args, kwargs)
        if varying and (result := self._expanded(name, args, kwargs, len(varying))) is not None:
            if not (targets and isinstance(result, Tensor)):
                return result
            with self:
                return targets[0].copy_(result)
        written = [i for i, leaf in enumerate(given) if any(leaf is t for t in targets)]
        older = [self._snapshot(target.untyped_storage()) for target in targets]
        if varying and self.for_backward and name in (CONV, POOL):
            # The kernel saves what a backward pass needs, unless it is quicker to compute again.
            args = (*args[:-1], name == POOL or not ConvCall(*args[:-1]).is_cheap_to_recompute())
        result = op(*args, **kwargs)
        outputs = [tensor for tensor in tensors_in(result) if _is_dense(tensor)]
        if not targets and self._are_views(outputs, given, leaves):
            return result
        step = Step(op, self._running[-1][0], leaves, structure, written=written)
        for target, buffer in zip(targets, older, strict=True):
            step.inherited.append((self._store(target, bool(varying)), buffer))
        for output in outputs:
            is_new = not any(output is target for target in targets)
            value = self._store(output, bool(varying)) if is_new else self.value(output)
            step.outputs.append(value)
        if varying:
            self._record(step, varying)
        return result

    def _expanded(self, name: str, args: Any, kwargs: Any, varying: int) -> Any:
        if "out" in kwargs:
            return None
        if name == CONV and varying > 1:  # the weights vary too
            with self:
                return ConvCall(*args[:-1]).reference(), args[0].new_empty(0)
        if name in expansions.LAYERS:
            with self:
                return expansions.LAYERS[name](*args, **kwargs)
        if not (self.for_backward and name in expansions.OTHERS):
            return None
        before, self._sees_products = self._sees_products, False
        with self:
            result = expansions.OTHERS[name](*args, **kwargs)
        self._sees_products = before
        return result

    def _store(self, tensor: Tensor, varies: bool) -> Value:
        buffer = Buffer(tensor.untyped_storage(), tensor.dtype, varies)
        self._buffers[buffer.storage], self._unread[buffer] = buffer, len(self.steps)
        return Value.of(tensor, buffer)

    def _snapshot(self, storage: torch.UntypedStorage) -> Buffer:
        """Moves what is about to be overwritten to a copy, where the records find it."""
        if self.earlier and storage in self.earlier._buffers:
            self.earlier._snapshot(storage)
        buffer = self._buffers.pop(storage, None) or Buffer(storage, torch.uint8, varies=False)
        copy = storage.clone()
        for each in [buffer, *self._sharers.get(buffer, [])]:
            each.storage = copy
        return buffer

    def _are_views(self, outputs: list[Tensor], given: list[Any], leaves: list[Any]) -> bool:
        if not (outputs and given and isinstance(leaves[0], Value)):
            return False
        storage = given[0].untyped_storage()
        if any(output.untyped_storage() is not storage for output in outputs):
            return False
        if id(given[0]) in self._aliases:
            parent = self._buffers[storage]
            self._aliases |= {id(view): (view, parent, leaves[0].buffer) for view in outputs}
        return True

    def _record(self, step: Step, varying: list[Value]) -> None:
        self.steps.append(step)
        for value in varying:
            self._unread.pop(value.buffer, None)
        square = self._origins.square_within_norm(step, varying)
        if square and (name := self._name_of(square)) is not None:
            del self.products[name]
        self._origins.follow(step, varying)
        if any(watcher.is_reporting for watcher in self._watchers):
            return  # a replacement's own products would take the model's names
        if self._sees_products and (found := self._origins.product(step, varying, len(self.steps))):
            name = numbered(found[0], self._product_counts)
            self.products[name] = found[1]
            self.on_product(name, found[1])

    def _name_of(self, buffer: Buffer) -> str | None:
        return next((n for n, each in self.products.items() if each.total.buffer is buffer), None)

    def _follow_replacement(self, product: Tensor, replacement: Tensor) -> None:
        """Within `find_bilinear(...).replace`, a product's name stands for its replacement."""
        if (name := self._name_of(self.value(product).buffer)) is not None:
            total, position = self.value(replacement), len(self.steps)
            self.products[name] = replace(self.products[name], total=total, position=position)
            self.on_product(name, self.products[name])

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self._running.append((name, len(self.steps)))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        # A module that raised an error, which its caller caught, never left.
        while (running := self._running.pop())[0] != name:
            pass
        if not name:
            return None
        name = numbered(name, self._layer_counts)
        in_place = _is_dense(output) and any(output is each for each in args)
        in_place = in_place and self._is_own(self.value(output), running[1])
        if (changed := self.on_output(name, output)) is not output:
            # The caller of a module that works in place may ignore what it returns.
            output = output.copy_(changed) if in_place else changed
        if self.for_backward:
            output = _map_tensors(functools.partial(self._distinct, running[1]), output)
        self.layers[name] = _map_tensors(self.value, output)
        return output

    def _is_own(self, value: Value, first_step: int) -> bool:
        """Whether the module that began at that step made this value, and nothing has read it."""
        return self._unread.get(value.buffer, -1) >= first_step

    def _distinct(self, first_step: int, tensor: Tensor) -> Tensor:
        """The same output, with multipliers that count only what is done with this output.

        An `nn.Identity` on a skip path returns memory that the other path reads as well.
        """
        value = self.value(tensor)
        if not value.is_followed:
            return tensor
        if value.overlaps:
            return tensor.clone(memory_format=torch.contiguous_format)
        if self._is_own(value, first_step):
            return tensor
        alias, parent = tensor.view_as(tensor), self._buffers[tensor.untyped_storage()]
        own = Buffer(parent.storage, parent.dtype, True)
        self._origins.share(own, like=parent)
        self._sharers.setdefault(parent, []).append(own)
        self._aliases[id(alias)], self._unread[own] = (alias, parent, own), len(self.steps)
        self.steps.append(Step(None, "", inherited=[(value.within(own), value.buffer)]))
        return alias


def check_memory(model: nn.Module, x: Tensor, for_backward: bool, copies: int) -> None:
    """Refuses a batch whose values would not fit, judging by a run on two of its samples."""
    if len(x) < 16 or x.numel() * (TOKEN_ENTRIES if is_index(x.dtype) else 1) < SMALL_BATCH:
        return
    tape = Tape(for_backward)
    try:
        tape.run(model, x[:2])
    except WHOLE_BATCH_ERRORS:
        return
    needed = copies * (tape.varying_bytes() + x[:2].nbytes) * len(x) // 2
    check_bytes(f"the values of {len(x):,} samples", needed, x.device, "Pass fewer at a time")


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def _map_tensors(function: Callable[[Tensor], Any], output: Any) -> Any:
    return tree_map_only(Tensor, lambda t: function(t) if _is_dense(t) else t, output)
