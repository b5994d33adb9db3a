"""Gives each operation a rule, from the multipliers of its outputs to those of its inputs.

A rule is exact if Σ multiplier · difference is the same on both sides. Each takes the operation's
step in the run on x, its step in the run on the baseline, and a multiplier or None for each output.
It returns multipliers by the inputs' places among the leaves.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bconv.circuits import maxima, softmax
from bconv.circuits.steps import CONV, POOL, Step
from bconv.circuits.values import difference, is_index
from bconv.ops.autograd import gradients
from bconv.ops.reference.conv import ConvCall

OutputMultipliers = list[Any]  # a tensor or None for each output
InputMultipliers = dict[int, Tensor]  # by the input's index in `Step.leaves`

# Pointwise operations that torch does not tag as such, or not in every version.
UNTAGGED = frozenset(
    [
        "hardswish",
        "leaky_relu",
        "_prelu_kernel",
        "log_sigmoid_forward",
        "rrelu_with_noise",
        "floor_divide",
    ]
)
# A derivative stands in for a secant that it matches within this many roundings.
ROUNDINGS = 4


def pull_back(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    rule = RULES.get(now.name) or (_secant if _is_pointwise(now.name) else _midpoint)
    return rule(now, before, given)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [] if packet is None else [getattr(packet, each) for each in packet.overloads()]
    return name in UNTAGGED or any(torch.Tag.pointwise in each.tags for each in overloads)


def _midpoint(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """The Jacobian halfway between the inputs: exact if the operation is at most quadratic."""
    middles = {}
    for i, value in now.inputs.items():
        ends = value.tensor, before.leaves[i].tensor
        if value.dtype == now.outputs[0].dtype == torch.uint8:  # frames on their way to a cast
            ends = ends[0].to(_dtype(given)), ends[1].to(_dtype(given))
        if ends[0].is_floating_point():
            middles[i] = (ends[0] + ends[1]).div_(2)
    return _derivatives(now, middles, given)


def _derivatives(
    step: Step, point: dict[int, Tensor], given: OutputMultipliers
) -> InputMultipliers:
    """The vector-Jacobian product at a point. It is empty if torch has none."""
    leaves = {i: t.detach().requires_grad_() for i, t in point.items() if t.is_floating_point()}
    try:
        with torch.enable_grad():
            outputs = zip(step.run(point | leaves), given, strict=False)
            pairs = [(y, g) for y, g in outputs if g is not None and y.requires_grad]
            if not (pairs and leaves):
                return {}
            ys, gs = zip(*pairs, strict=True)
            found = torch.autograd.grad(ys, list(leaves.values()), gs, allow_unused=True)
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        return {}
    return {i: each for i, each in zip(leaves, found, strict=True) if each is not None}


def _secant(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """Slopes between the two ends. Several inputs move one at a time, in both orders."""
    if (multiplier := given[0]) is None:
        return {}
    shape, places = multiplier.shape, list(now.inputs)
    ends = {i: (before.leaves[i].tensor, now.leaves[i].tensor) for i in places}
    orders = [places, places[::-1]] if len(places) > 1 else [places]
    slopes: dict[int, Any] = dict.fromkeys(places, 0)
    for order in orders:
        point, start = {i: ends[i][0].expand(shape) for i in places}, before.outputs[0].tensor
        for i in order:
            moved = point | {i: ends[i][1].expand(shape)}
            end = now.outputs[0].tensor if i == order[-1] else now.run(moved)[0]
            slopes[i] = slopes[i] + _slope(now, moved, i, point[i], (start, end), multiplier.dtype)
            point, start = moved, end
    multiplier = multiplier / len(orders) if len(orders) > 1 else multiplier
    return {i: (multiplier * slopes[i]).sum_to_size(now.leaves[i].shape) for i in places}


def _slope(
    step: Step,
    point: dict[int, Tensor],
    i: int,
    first: Tensor,
    ys: tuple[Tensor, Tensor],
    dtype: torch.dtype,
) -> Tensor:
    run, rise = difference(point[i], first, dtype), difference(ys[1], ys[0], dtype)
    secant = (rise / run).nan_to_num_(0, 0, 0)
    if not (first.is_floating_point() and ys[0].is_floating_point()):
        return secant
    # Between close ends the secant is mostly rounding, or 0/0.
    middle = (first + point[i]).div_(2)
    derivative = _derivatives(step, point | {i: middle}, [torch.ones_like(rise)]).get(i)
    if derivative is None:
        return secant
    size = ys[0].abs().add_(ys[1].abs()).add_(middle.mul_(derivative).abs_())
    miss = rise.addcmul_(derivative, run, value=-1).abs_()
    return derivative.where(miss <= size.mul_(ROUNDINGS * torch.finfo(rise.dtype).eps), secant)


def _sum(sign: int, now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    alpha = sign * now.arguments()[1].get("alpha", 1)
    if not now.outputs[0].dtype.is_floating_point or len(now.arguments()[0]) != 2:
        return _secant(now, before, given)
    sums = {i: given[0].sum_to_size(value.shape) for i, value in now.inputs.items() if i < 2}
    return {i: each * alpha if i and alpha != 1 else each for i, each in sums.items()}


def _product(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """u·v − u′·v′ = v̄·(u − u′) + ū·(v − v′)."""
    found, factors = {}, now.arguments()[0]
    for i in now.inputs.keys() & {0, 1}:
        other = factors[1 - i]
        if 1 - i in now.inputs:
            other = other.to(given[0].dtype).lerp(before.leaves[1 - i].tensor.to(given[0]), 0.5)
        found[i] = (given[0] * other).sum_to_size(now.leaves[i].shape)
    return found


def _cast(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    source, target = now.leaves[0], now.outputs[0]
    if target.dtype.is_floating_point or target.dtype == source.dtype:
        return {0: given[0].to(source.buffer.storage.device)}
    return _secant(now, before, given)


def _copy(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    source = now.inputs.get(1)
    if source is None:
        return {}
    return {1: given[0].sum_to_size(source.shape).to(source.buffer.storage.device)}


def _convolution(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """The rule for torch's convolution, which our kernels may transpose faster."""
    x, weight, _, stride, padding, dilation, transposed, _, groups = now.arguments()[0]
    if list(now.inputs) != [0] or x.dim() != 4 or transposed:
        return _midpoint(now, before, given)
    stride, padding, dilation = (tuple(each * 2)[:2] for each in (stride, padding, dilation))
    call = ConvCall(x, weight, None, None, None, stride, padding, dilation, groups, False)
    return _input_gradient(call, given[0], call.empty_saved())


def _bilinear(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """The kernels' backward pass, on the mean of the two runs' branches."""
    if list(now.inputs) != [0]:
        return _midpoint(now, before, given)
    call, saved = ConvCall(*now.arguments()[0][:-1]), now.outputs[1].tensor
    if not (saved.numel() or call.is_plain()):  # the kernel computes the branches again
        call = call._replace(x=call.x.lerp(before.leaves[0].tensor, 0.5))
    elif before.outputs[1] is not now.outputs[1]:
        # Nothing else reads the branches, so both runs keep just their mean.
        saved.lerp_(before.outputs[1].tensor, 0.5)
        before.outputs[1] = now.outputs[1]
    return _input_gradient(call, given[0], saved)


def _input_gradient(call: ConvCall, multiplier: Tensor, saved: Tensor) -> InputMultipliers:
    found: Any = gradients(call, multiplier, saved, [True, False, False, False, False])
    return {0: found[0]}


def _quotient(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """As `_secant`, but quick for a constant divisor."""
    (_, divisor), options = now.arguments()
    if list(now.inputs) != [0] or options:
        return _secant(now, before, given)
    return {0: (given[0] / divisor).sum_to_size(now.leaves[0].shape)}


def _lookup(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
    """A token gets the share of the row that it picks from a constant table."""
    ids, is_rows = now.leaves[1], now.name == "embedding" or len(now.leaves) == 2
    if list(now.inputs) != [1] or not is_rows or not is_index(ids.dtype):
        return _midpoint(now, before, given)
    dtype = torch.promote_types(given[0].dtype, torch.float32)
    rise = now.outputs[0].tensor.to(dtype) - before.outputs[0].tensor.to(dtype)
    shares = (rise * given[0])[..., None].flatten(len(ids.shape)).sum(-1)
    run = difference(ids.tensor, before.leaves[1].tensor, dtype)
    return {1: (shares / run).masked_fill_(run == 0, 0)}


def _dtype(given: OutputMultipliers) -> torch.dtype:
    return next(each.dtype for each in given if each is not None)


def _maximum(rule: Callable[[Step, Step, Tensor], Tensor]) -> Callable[..., InputMultipliers]:
    def pull(now: Step, before: Step, given: OutputMultipliers) -> InputMultipliers:
        if len(now.inputs) > 1:  # `max` of two tensors
            return _secant(now, before, given)
        return {} if given[0] is None else {0: rule(now, before, given[0])}

    return pull


RULES: dict[str, Callable[[Step, Step, OutputMultipliers], InputMultipliers]] = {
    "add": functools.partial(_sum, 1),
    "sub": functools.partial(_sum, -1),
    "mul": _product,
    "div": _quotient,
    "_to_copy": _cast,
    "clone": _cast,
    "copy": _copy,
    "convolution": _convolution,
    "embedding": _lookup,
    "index": _lookup,
    "_softmax": softmax.softmax,
    "_safe_softmax": softmax.softmax,
    "_scaled_dot_product_flash_attention_for_cpu": softmax.attention,
    CONV: _bilinear,
    POOL: _maximum(maxima.kernel_pool),
    **{
        name: _maximum(functools.partial(maxima.torch_pool, axes))
        for axes in (2, 3)
        for name in (f"max_pool{axes}d_with_indices", f"adaptive_max_pool{axes}d")
    },
    **dict.fromkeys(["max", "min", "amax", "amin"], _maximum(maxima.reduction)),
}
