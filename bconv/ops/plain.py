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


def plain_function(call: Call, tuned: bool = True) -> Callable[..., Tensor]:
    """The call as a function of its tensors. The shortcuts spare tiny layers building a `Call`."""
    formulation: Any = type(call).reference
    if isinstance(call, LinearCall):
        gate = gate_name(call.gate)
        return lambda *tensors: gated(gate, linears(*tensors))
    if isinstance(call, PoolCall):
        return call.window().pool
    if isinstance(call, ConvCall) and not call.needs_channels_first():
        formulation = _tuned_formulation(call) if tuned and call.x.is_cpu else None
        if formulation is None:
            gate, geometry, residual = gate_name(call.gate), call[5:9], call.residual
            return lambda *t: gated(gate, convolutions(geometry, *t), t[0] if residual else None)
    rebuild = rebuilder(call)
    return lambda *tensors: formulation(rebuild(tensors))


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


def _tuned_formulation(call: ConvCall) -> Any:
    """A function of the call, or None if two convolutions do as well."""
    x, weight = call.x, call.weight_u
    count, outputs, height, width = call.output_shape()
    if max(x.numel(), weight.numel(), count * outputs * height * width) < _SMALLEST_RELAID:
        return None
    if is_channels_last(x) and _is_bound_by_its_output(call):
        return None  # the gate would read a stack's halves with gaps
    if is_channels_last(weight):
        return _stacked
    if x.dtype == torch.float64 and call.groups == 1 and 0 < count * height * width <= outputs:
        return _unfolded
    if is_channels_last(x):
        # torch would bring the weights into x's layout, though they are the larger.
        if weight.numel() > 4 * x.numel():
            return _in_layout(torch.contiguous_format, torch.channels_last)
    elif call.groups > 1 and x.dtype != torch.float64:
        # oneDNN's grouped convolutions are several times faster with the channels last.
        return _in_layout(torch.channels_last, torch.contiguous_format)
    elif x.shape[1] == 1 and outputs < 8:
        # One channel has no layout of its own, and so few outputs are twice as fast channels-last.
        return lambda call: _stacked(call, torch.channels_last).contiguous()
    return _stacked


def _is_bound_by_its_output(call: ConvCall) -> bool:
    outputs, inputs = call.weight_u.shape[:2]
    few_terms = inputs < 8 and call.weight_u.shape[1:].numel() < 64
    if call.x.dtype == torch.bfloat16 and few_terms and max(*call.stride, call.groups) == 1:
        return True
    return call.is_pointwise() and outputs >= inputs and call.saved_bytes() > 4 << 20


def _in_layout(inner: torch.memory_format, outer: torch.memory_format) -> Any:
    def run(call: ConvCall) -> Tensor:
        y = _stacked(call._replace(x=call.x.contiguous(memory_format=inner)))
        return y.contiguous(memory_format=outer)

    return run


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


def _stacked(call: ConvCall, layout: torch.memory_format | None = None) -> Tensor:
    """One convolution for both branches reads x once, and fills wide vectors with few channels."""
    count, _, height, width = call.output_shape()
    # On few pixels, copying the weights costs more than stacking them saves.
    if call.weight_v is None or call.groups > 1 or count * height * width < 128:
        return call.reference()
    if call.bias_u is None or call.bias_v is None:
        if call.bias_u is not call.bias_v:
            return call.reference()
        bias = None
    else:
        bias = torch.cat([call.bias_u, call.bias_v])
    weight = torch.cat([call.weight_u, call.weight_v])
    if layout is not None:
        weight = weight.clone(memory_format=layout)
    planar = layout is None and not (is_channels_last(call.x) or is_channels_last(call.weight_u))
    if planar and is_one_product(call):
        # oneDNN would reorder x and the result.
        factors = weight.flatten(1).expand(count, -1, -1), call.x.flatten(2)
        branches = torch.bmm(*factors) if bias is None else torch.baddbmm(bias[:, None], *factors)
        branches = branches.unflatten(2, (height, width))
    else:
        branches = F.conv2d(call.x, weight, bias, call.stride, call.padding, call.dilation)
    return call.epilogue(branches.chunk(2, 1))
