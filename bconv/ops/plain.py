"""The fastest way through torch's own operations, for the calls that no kernel serves better."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.ops.reference.call import Call, Plan, Tensors, is_channels_last, rebuilder
from bconv.ops.reference.conv import ConvCall, convolutions
from bconv.ops.reference.gate import gate_name, gated
from bconv.ops.reference.linear import LinearCall, linears
from bconv.ops.reference.pool import PoolCall

# Below this, changing a layout or stacking the weights costs more in calls than it saves.
_SMALLEST_RELAID = 1 << 15

# A call as a function of its tensors. It is cached, so it must hold none of them.
Function = Callable[..., Tensor]


def plain_function(call: Call, tuned: bool = True) -> Function:
    """Every choice is made here, once, which spares small layers most of a call's cost."""
    if isinstance(call, LinearCall):
        gate = gate_name(call.gate)
        return lambda *tensors: gated(gate, linears(*tensors))
    if isinstance(call, PoolCall):
        return call.window().pool
    if isinstance(call, ConvCall) and not (call.needs_channels_first() or call.needs_float32()):
        return _tuned(call) if tuned and call.x.is_cpu else _separate(call)
    rebuild = rebuilder(call)
    return lambda *tensors: rebuild(tensors).reference()


def plain_plan(call: Call) -> Plan:
    """Plain PyTorch as a plan, for compiled graphs, which hold the operator at any shape."""
    rebuild = rebuilder(call)

    def forward(tensors: Tensors, out: Tensor, saved: Tensor | None) -> None:
        call = rebuild(tensors)
        copy_each(
            [out, saved], [call.reference(), None] if saved is None else call.output_and_saved()
        )

    def backward(tensors: Tensors, grad: Tensor, saved: Tensor, outs: Tensors) -> None:
        copy_each(outs, rebuild(tensors).gradients(grad, saved, [out is not None for out in outs]))

    return Plan(forward, backward)


def copy_each(outs: Tensors, values: Sequence[Any]) -> None:
    for out, value in zip(outs, values, strict=True):
        if out is not None:
            out.copy_(value)


def _separate(call: ConvCall) -> Function:
    gate, geometry, residual = gate_name(call.gate), call[5:9], call.residual
    return lambda *t: gated(gate, convolutions(geometry, *t), t[0] if residual else None)


def _tuned(call: ConvCall) -> Function:
    x, weight = call.x, call.weight_u
    count, outputs, height, width = call.output_shape()
    y_size = count * outputs * height * width
    if max(x.numel(), weight.numel(), y_size) < _SMALLEST_RELAID:
        return _separate(call)
    if is_channels_last(x) and _is_bound_by_its_output(call):
        return _separate(call)  # the gate would read a stack's halves with gaps
    if is_channels_last(weight):
        return _stacked(call, channels_last=True)
    if x.dtype == torch.float64 and call.groups == 1 and 0 < count * height * width <= outputs:
        rebuild = rebuilder(call)
        return lambda *tensors: _unfolded(rebuild(tensors))
    if is_channels_last(x):
        # torch would bring the weights into x's layout, though they are the larger.
        if weight.numel() > 2 * (x.numel() + y_size):
            return _in_other_layout(_separate(call), channels_last=False)
    elif call.groups > 1 and x.dtype != torch.float64:
        # oneDNN's grouped convolutions are several times faster with the channels last.
        return _in_other_layout(_separate(call), channels_last=True)
    elif x.shape[1] == 1 and outputs < 8:
        # So few outputs are twice as fast channels-last.
        return _in_other_layout(_stacked(call, True), channels_last=True)
    return _stacked(call, is_channels_last(x))


def _is_bound_by_its_output(call: ConvCall) -> bool:
    outputs, inputs = call.weight_u.shape[:2]
    few_terms = inputs < 8 and call.weight_u.shape[1:].numel() < 64
    if call.x.dtype == torch.bfloat16 and few_terms and max(*call.stride, call.groups) == 1:
        return True
    return call.is_pointwise() and outputs >= inputs and call.saved_bytes() > 4 << 20


def _in_other_layout(run: Function, channels_last: bool) -> Function:
    layouts = [torch.contiguous_format, torch.channels_last]
    inner, outer = layouts[channels_last], layouts[not channels_last]
    return lambda x, *t: run(x.contiguous(memory_format=inner), *t).contiguous(memory_format=outer)


def is_one_product(call: ConvCall) -> bool:
    """A float32 1×1 layer with enough pixels to repay stacking its weights."""
    (count, _, height, width), outputs = call.x.shape, len(call.weight_u)
    if not call.is_pointwise() or call.x.dtype != torch.float32 or count * height * width < 256:
        return False
    # Channels first, each sample has a gradient of the weights of its own.
    return is_channels_last(call.x) or (call.weight_v is not None and height * width >= 2 * outputs)


def _unfolded(call: ConvCall) -> Tensor:
    """torch's float64 convolution unfolds x in each branch and pass, and copies the weights."""
    count, channels, height, width = call.output_shape()
    geometry = (call.weight_u.shape[2:], call.dilation, call.padding, call.stride)
    patches = F.unfold(call.x, *map(tuple, geometry)).mT.contiguous()
    pairs = zip(call.weights(), call.biases(), strict=True)
    rows = [F.linear(patches, weight.flatten(1), bias) for weight, bias in pairs]
    y = call.epilogue([each.view(count, height, width, channels).movedim(3, 1) for each in rows])
    return y if is_channels_last(call.x) else y.contiguous()


def _stacked(call: ConvCall, channels_last: bool) -> Function:
    """One convolution for both branches reads x once, and fills wide vectors with few channels."""
    count, _, height, width = call.output_shape()
    stackable = call.weight_v is not None and (call.bias_u is None) == (call.bias_v is None)
    # On few pixels, copying the weights costs more than stacking them saves.
    if not stackable or call.groups > 1 or count * height * width < 128:
        return _separate(call)
    gate, geometry, residual = gate_name(call.gate), call[5:8], call.residual
    # oneDNN would reorder x and the result.
    by_blas = not channels_last and is_one_product(call)

    def run(x: Tensor, u: Tensor, v: Tensor, bias_u: Any, bias_v: Any) -> Tensor:
        weight = torch.cat([u, v])
        bias = None if bias_u is None else torch.cat([bias_u, bias_v])
        if by_blas:
            pair = weight.flatten(1).expand(count, -1, -1), x.flatten(2)
            branches = torch.bmm(*pair) if bias is None else torch.baddbmm(bias[:, None], *pair)
            branches = branches.unflatten(2, (height, width))
        else:
            # Here once, or torch would in each pass. `to` also marks a weight of one channel.
            weight = weight.to(memory_format=torch.channels_last) if channels_last else weight
            branches = torch.conv2d(x, weight, bias, *geometry)
        return gated(gate, branches.chunk(2, 1), x if residual else None)

    return run
