"""Says which torch calls keep a tensor an affine map, and how they change the map.

A rule takes a `Step` and returns its result's forms. It may raise `NearMissError` with a few words
on the call, which end up in a message. A call without a rule is not affine.
"""

import re
from collections.abc import Callable
from numbers import Number

import torch
from torch import Tensor

from bconv.nn.reading.affine import Affine
from bconv.nn.reading.calls import Call
from bconv.nn.reading.filters import NearMissError
from bconv.nn.reading.names import SUMS
from bconv.nn.reading.values import AffineForms, Step, shared_forms

PRODUCT = "another product"

# Arithmetic


def _sum(step: Step) -> AffineForms:
    x, y = step.call.bind("input", "other")
    alpha = step.call.kwargs.get("alpha", 1)
    a, b = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[step.call.name]
    if shared := shared_forms(step.value(x), step.value(y)):
        return {
            source: u.joined(v, lambda u, v: u.scaled(a, 0).plus(v.scaled(b, 0)))
            for source, (u, v) in shared.items()
        }
    for term, scale, other, factor in ((x, a, y, b), (y, b, x, a)):
        if step.value(term).forms and step.are_constant(other):
            return step.scale(term, scale, factor * other)
    if step.are_constant(x) or step.are_constant(y) or is_activation(step):
        return {}
    raise NearMissError("a sum with a term that reads another input")


def _mul(step: Step) -> AffineForms:
    x, y = step.call.bind("input", "other")
    for factor, other in ((x, y), (y, x)):
        if step.value(factor).forms and step.are_constant(other):
            return step.scale(factor, other)
    if step.are_constant(x) or step.are_constant(y) or is_activation(step):
        return {}
    raise NearMissError(PRODUCT)


def is_activation(step: Step) -> bool:
    """Whether it joins two functions of one tensor, as in u * sigmoid(u)."""
    a, b = (step.value(x).origin for x in step.call.bind("input", "other"))
    return bool(a and b and a.piece == b.piece and (a.obstacles or b.obstacles))


def normalised_piece(step: Step) -> int | None:
    """u's piece, if the step scales u by a function of the sum of its squares, as RMSNorm does."""
    if step.call.name not in ("mul", "div"):
        return None
    a, b = (step.value(x).origin for x in step.call.bind("input", "other"))
    if not (a and b and a.piece == b.piece):
        return None
    for u, scale in ((a, b), (b, a)):
        if PRODUCT not in u.obstacles and scale.obstacles[:2] in [(PRODUCT, s) for s in SUMS]:
            return u.piece
    return None


def _div(step: Step) -> AffineForms:
    x, y = step.call.bind("input", "other")
    if step.call.kwargs.get("rounding_mode") or not step.are_constant(y):
        raise NearMissError("a division")
    return step.apply(x, lambda affine: affine.scaled(affine.filters.bias.new_ones(1) / y, 0))


def _batch_norm(step: Step) -> AffineForms:
    x, mean, variance, weight, bias, training, _, eps = step.call.bind(
        "input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
    )
    if step.call.func is not torch.nn.functional.batch_norm:  # torch's own order of arguments
        mean, variance, weight, bias = weight, bias, mean, variance
    if training:
        raise NearMissError("a BatchNorm that uses the batch's statistics (call model.eval())")
    if not step.are_constant(mean, variance, weight, bias):
        raise NearMissError("a BatchNorm whose weights depend on the input")
    shape = (-1, *[1] * (x.dim() - 2))

    def fold(affine: Affine) -> Affine:
        scale = (variance.to(affine.filters.bias) + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        return affine.scaled(scale.view(shape), shift.view(shape))

    return step.apply(x, fold)


# Calls that keep the values


def _copy(step: Step) -> AffineForms:
    if not (step.result.is_floating_point() or step.result.is_complex()):
        raise NearMissError(f"a cast to {step.result.dtype}")
    if (x := next(step.call.tensors())).device != step.result.device:
        raise NearMissError("a move to another device")
    return step.apply(x, lambda affine: affine)


def _dropout(step: Step) -> AffineForms:
    if is_dropping(step.call):
        raise NearMissError("dropout (call model.eval())")
    return _copy(step)


def is_dropping(call: Call) -> bool:
    _, rate, training = call.bind("input", "p", "train" if "train" in call.kwargs else "training")
    return bool(rate and training)


def _reshape(step: Step) -> AffineForms:
    x, shape = next(step.call.tensors()), step.result.shape
    if x.dtype != step.result.dtype:
        raise NearMissError(f"a view as {step.result.dtype}")
    move = Tensor.expand if step.call.name.startswith("expand") else Tensor.reshape
    return step.apply(x, lambda affine: affine.moved(lambda t: move(t, shape)))


def _move(step: Step) -> AffineForms:
    """Repeats the call on the elements' channels and positions."""
    (x, *indices), func, index = step.call.tensors(), step.call.func, step.index
    if not step.are_constant(*indices):
        raise NearMissError("an index that depends on the input")
    args = step.call.args[1:]
    kwargs = {name: value for name, value in step.call.kwargs.items() if value is not x}

    def move(tensor: Tensor) -> Tensor:
        moved = func(tensor, *args, **kwargs)
        return moved if index is None else moved[index]

    return step.apply(x, lambda affine: affine.moved(move))


# fmt: off
COPIES = {
    "alias", "bfloat16", "clone", "contiguous", "data", "detach", "double", "float", "half", "to",
    "type", "type_as",
}
DROPOUTS = {
    "alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout",
    "feature_dropout",
}
RESHAPES = {
    "expand", "expand_as", "flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten",
    "unsqueeze", "view", "view_as",
}
MOVES = {
    "T", "channel_shuffle", "chunk", "flip", "getitem", "index_select", "mT", "moveaxis", "movedim",
    "narrow", "permute", "pixel_shuffle", "pixel_unshuffle", "repeat", "repeat_interleave", "roll",
    "select", "slice", "split", "split_with_sizes", "swapaxes", "swapdims", "t", "tensor_split",
    "transpose", "unbind",
}
# fmt: on
RULES: dict[str, Callable[[Step], AffineForms]] = {
    **dict.fromkeys(COPIES, _copy),
    **dict.fromkeys(DROPOUTS, _dropout),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(MOVES, _move),
    **dict.fromkeys(("add", "sub", "rsub"), _sum),
    "mul": _mul,
    "div": _div,
    "neg": lambda step: step.scale(next(step.call.tensors()), -1),
    "batch_norm": _batch_norm,
}


def expansion(call: Call) -> Callable[[], Tensor] | None:
    """The same call in the steps that have rules, if it hides a layer or a product."""
    x, y, z = call.bind("input", "second", "third")
    options = call.kwargs
    if call.name == "square" or (call.name == "pow" and isinstance(y, Number) and y == 2):
        return lambda: x * x
    if call.name == "addcmul" and z is not None:
        return lambda: torch.add(x, y * z, alpha=options.get("value", 1))
    if call.name == "addmm" and z is not None and x.dim() == 1 and not options:
        return lambda: torch.nn.functional.linear(y, z.T, x)
    if call.name == "einsum" and isinstance(x, str) and len(factors := [*call.tensors()]) == 2:
        terms = re.split(",|->", x.replace(" ", ""))
        if len(terms) == 3 and len(set(terms)) == 1:
            return lambda: torch.mul(*factors)
    _, axis = call.bind("input", "dim")
    if call.name == "glu":
        return lambda: (halves := x.chunk(2, -1 if axis is None else axis))[0] * halves[1].sigmoid()
    plain = isinstance(axis, int) and z is None and options.keys() <= {"dim"}
    if call.name == "prod" and plain and x.dim() and x.size(axis) == 2:
        return lambda: torch.mul(*x.unbind(axis))
    return None
