"""Recognises products while a module's own `forward` runs.

A pattern is a run of torch calls with no other between them, so nothing can have changed its
tensors on the way:

    a(x), b(x), their product, and perhaps its sum with x
    a split into halves, and their product

Where `a` last began such a product with `b`, its call computes both, and the product as well.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bconv import internals
from bconv.nn.fusion.layers import Convolution, is_small
from bconv.nn.fusion.products import Pair, Temporary, product_of_halves

_PRODUCTS = (Tensor.mul, Tensor.multiply, torch.mul, torch.multiply)
_SUMS = (Tensor.add, torch.add)
_SPLITS = (Tensor.chunk, Tensor.split, torch.chunk, torch.split)
# On smaller tensors, a node of our own costs more than the join that it spares.
_SMALLEST_SPLIT_BYTES = 1 << 20

# For each layer, the one that it was last multiplied with.
_partners: weakref.WeakKeyDictionary[Any, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


class _FirstBranch(NamedTuple):
    """A convolution's call, which may turn out to be the first branch of a product.

    With `precomputed`, u came from that pair, whose second branch has the weight and bias `guess`.
    """

    key: Any
    call: Convolution
    u: Tensor
    precomputed: Pair | None = None
    guess: Sequence[Tensor | None] = ()

    def could_pair_with(self, call: Convolution) -> bool:
        return self.call.x is call.x and self.call.geometry == call.geometry


class _Expected(NamedTuple):
    """The next step of a pattern: `compute` stands in for one of `functions` on the `operands`."""

    functions: tuple[Any, ...]
    operands: tuple[Tensor, Tensor]
    compute: Callable[[], Tensor | None]


class ProductMatcher(TorchFunctionMode):
    """Follows the torch calls of one module call, on one thread, and fuses the products among them.

    `products` counts those that it has fused.
    """

    def __init__(self) -> None:
        super().__init__()
        self.products = 0
        self._step: _FirstBranch | _Expected | None = None
        self._inputs: Sequence[Tensor | None] = ()
        self._state: object = None
        self._temporaries: dict[int, Temporary] = {}

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._take_step()
        # Whatever is still alive, the user's code has kept.
        while self._temporaries:
            self._temporaries.popitem()[1].escape()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a child that is compiled on its own
            return func(*args, **kwargs)
        step = self._take_step()
        if isinstance(step, _Expected) and func in step.functions and not kwargs:
            matches = sorted(map(id, args)) == sorted(map(id, step.operands))
            if matches and (result := step.compute()) is not None:
                return result
        self._let_escape(args, kwargs)
        result = func(*args, **kwargs)
        if func in _SPLITS and args:
            self._note_split(args[0], result)
        return result

    def convolve(self, key: Any, layer: nn.Module, call: Convolution) -> Tensor:
        """Runs a layer's call. The layer's partner is remembered for as long as `key` lives."""
        first = self._take_step()
        self._let_escape(call[:3])
        if isinstance(first, _FirstBranch) and first.could_pair_with(call):
            return self._second(first, layer, call)
        guess = _guess_partner(key)
        precomputed = None if guess[0] is None else Pair.of(call, *guess)
        if precomputed is not None and precomputed.writes_branches():
            precomputed.compute()
            first = _FirstBranch(key, call, precomputed.branch(0), precomputed, guess)
            self._track(first.u, precomputed.layout)
        else:
            first = _FirstBranch(key, call, call.run())
        self._expect(first, (*call[:3], *guess, first.u))
        return first.u

    def interrupt(self, tensors: Sequence[Any]) -> None:
        """Stands for a torch call on these that the matcher will not see."""
        self._take_step()
        self._let_escape(tensors)

    def _second(self, first: _FirstBranch, layer: nn.Module, call: Convolution) -> Tensor:
        u, pair = first.u, first.precomputed
        if pair is not None and call.weight is first.guess[0] and call.bias is first.guess[1]:
            v = pair.branch(1)
            self._track(v, pair.layout)
        else:
            v, pair = call.run(), None

        def product() -> Tensor | None:
            found = pair or Pair.of(first.call, call.weight, call.bias)
            if found is None:
                return None
            _partners[first.key] = weakref.ref(layer)
            temporaries = self._factors(u, v)
            y = found.product(u, v, temporaries)

            def total() -> Tensor | None:
                return found.plus_input(y, [*temporaries, self._track(y)])

            self._expect(_Expected(_SUMS, (y, call.x), total), (*inputs, y))
            return y

        inputs = (*first.call[:3], call.weight, call.bias)
        self._expect(_Expected(_PRODUCTS, (u, v), product), (*inputs, u, v))
        return v

    def _note_split(self, whole: Any, parts: Any) -> None:
        if _state([whole]) is None or len(parts) != 2 or parts[0].shape != parts[1].shape:
            return
        is_real = whole.is_cpu and whole.is_floating_point() and not whole.is_nested
        if not (is_real and whole.requires_grad and torch.is_grad_enabled()):
            return
        if whole.nbytes >= _SMALLEST_SPLIT_BYTES:
            axis = [a == b for a, b in zip(whole.shape, parts[0].shape, strict=True)].index(False)

            def product() -> Tensor:
                return product_of_halves(whole, axis, parts, self._factors(*parts))

            self._expect(_Expected(_PRODUCTS, parts, product), [whole])

    def _expect(self, step: _FirstBranch | _Expected, inputs: Sequence[Tensor | None]) -> None:
        self._step, self._inputs, self._state = step, inputs, _state(inputs)

    def _take_step(self) -> _FirstBranch | _Expected | None:
        """The pattern so far, if nothing has changed since."""
        step, inputs = self._step, self._inputs
        self._step, self._inputs = None, ()
        is_current = step is not None and self._state is not None and self._state == _state(inputs)
        return step if is_current else None

    def _factors(self, *tensors: Tensor) -> list[Temporary]:
        self.products += 1
        return [self._track(tensor) for tensor in tensors]

    def _track(self, tensor: Tensor, layout: torch.memory_format | None = None) -> Temporary:
        known = self._temporaries.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            known = self._temporaries[id(tensor)] = Temporary(tensor, layout)
        return known

    def _let_escape(self, *arguments: Any) -> None:
        if self._temporaries:
            for leaf in _leaves(arguments):
                if (temporary := self._temporaries.pop(id(leaf), None)) is not None:
                    temporary.escape()


def may_fuse(tensors: Sequence[Any]) -> bool:
    # Checkpointing must save the same tensors when it runs the code again, outside the matcher.
    return not (internals.is_intercepted(tensors) or internals.has_saved_tensor_hooks())


def may_begin_a_product(layer: nn.Module, tensors: Sequence[Any]) -> bool:
    is_usual = isinstance(layer, nn.Conv2d) and layer.padding_mode == "zeros"
    return is_usual and may_fuse(tensors) and not is_small(layer, *tensors)


def _guess_partner(key: Any) -> list[Any]:
    """The weight and bias of the layer's last partner, or two Nones.

    Only a product renews the guess, so a wrong one is made once.
    """
    partner = _partners.pop(key, lambda: None)()
    return [None, None] if partner is None else internals.own_parameters(partner, "weight", "bias")


def _state(tensors: Sequence[Tensor | None]) -> object:
    """The modes and the tensors' versions, which can change unseen. None rules fusing out."""
    if not may_fuse(tensors):
        return None
    assert tensors[0] is not None
    device = "cuda" if tensors[0].is_cuda else "cpu"
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        [internals.version(tensor) for tensor in tensors if tensor is not None],
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
