"""The fastest way through torch's own convolution, for the calls that no kernel serves better."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bconv.ops.autograd import is_transformed, needs_no_dispatch
from bconv.ops.buffers import recycled
from bconv.ops.call import is_channels_last
from bconv.ops.gate import gate, gate_gradients

if TYPE_CHECKING:
    from bconv.ops.conv import ConvCall

# Below this, changing a layout costs more in calls than it saves.
_SMALLEST_RELAID = 1 << 15


def torch_conv(call: "ConvCall") -> Tensor:
    x, weight = call.x, call.weight_u
    if call.needs_channels_first():
        return call.reference()
    if (
        not x.is_cpu
        or is_channels_last(weight)
        or max(x.numel(), weight.numel()) < _SMALLEST_RELAID
    ):
        return _stacked(call)
    count, outputs, height, width = call.output_shape()
    if x.dtype == torch.float64 and call.groups == 1 and 0 < count * height * width <= outputs:
        return _unfolded(call)
    if is_channels_last(x):
        # torch would bring the weights into x's layout, though they are the larger.
        if weight.numel() > 4 * x.numel():
            y = _stacked(call._replace(x=x.contiguous()))
            return y.contiguous(memory_format=torch.channels_last)
    elif call.groups > 1 and x.dtype != torch.float64:
        # oneDNN's grouped convolutions are several times faster with the channels last.
        return _stacked(
            call._replace(x=x.contiguous(memory_format=torch.channels_last))
        ).contiguous()
    elif x.shape[1] == 1 and outputs < 8:
        # One channel has no layout of its own, and so few outputs are twice as fast channels-last.
        return _stacked(call, torch.channels_last).contiguous()
    return _stacked(call)


def is_one_product(call: "ConvCall") -> bool:
    """A float32 1×1 layer with enough pixels to repay stacking its weights."""
    (count, _, height, width), (outputs, _, *kernel) = call.x.shape, call.weight_u.shape
    plain = max(*kernel, *call.stride, call.groups) == 1 and max(call.padding) == 0
    if not plain or call.x.dtype != torch.float32 or count * height * width < 256:
        return False
    # Channels first, each sample has a gradient of the weights of its own.
    return is_channels_last(call.x) or (call.weight_v is not None and height * width >= 2 * outputs)


def _is_planar_on_cpu(call: "ConvCall") -> bool:
    channels_last = is_channels_last(call.x) or is_channels_last(call.weight_u)
    return call.x.is_cpu and not channels_last


def _unfolded(call: "ConvCall") -> Tensor:
    """torch's float64 convolution unfolds x in each branch and pass, and copies the weights."""
    count, channels, height, width = call.output_shape()
    geometry = (call.weight_u.shape[2:], call.dilation, call.padding, call.stride)
    patches = F.unfold(call.x, *map(tuple, geometry)).mT.contiguous()
    pairs = zip(call.weights(), call.biases(), strict=True)
    y = gate([F.linear(patches, weight.flatten(1), bias) for weight, bias in pairs])
    y = y.view(count, height, width, channels).permute(0, 3, 1, 2)
    y = y + call.x if call.residual else y
    return y if is_channels_last(call.x) else y.contiguous()


def _stacked(call: "ConvCall", layout: torch.memory_format | None = None) -> Tensor:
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
    if layout is None and _is_planar_on_cpu(call) and is_one_product(call):
        # oneDNN would reorder x and the result.
        factors = weight.flatten(1).expand(count, -1, -1), call.x.flatten(2)
        branches = torch.bmm(*factors) if bias is None else torch.baddbmm(bias[:, None], *factors)
        branches = branches.unflatten(2, (height, width))
    else:
        branches = F.conv2d(call.x, weight, bias, call.stride, call.padding, call.dilation)
    return StackedGate.apply(branches, call.x if call.residual else None)


class StackedGate(torch.autograd.Function):
    """u·v + addend, with u and v the halves of `branches` along its channels.

    Autograd would concatenate the halves' gradients; here they are written side by side at once.
    """

    @staticmethod
    def forward(ctx: Any, branches: Tensor, addend: Tensor | None) -> Tensor:
        ctx.save_for_backward(branches)
        u, v = branches.chunk(2, 1)
        out = recycled(torch.empty_like(u))
        return torch.mul(u, v, out=out) if addend is None else torch.addcmul(addend, u, v, out=out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        (branches,) = ctx.saved_tensors
        u, v = branches.chunk(2, 1)
        grad_addend = grad if ctx.needs_input_grad[1] else None
        if torch.is_grad_enabled() or is_transformed([grad]) or not needs_no_dispatch(grad):
            return torch.cat(gate_gradients(grad, (u, v)), 1), grad_addend
        result = recycled(torch.empty_like(branches))
        for other, out in zip((v, u), result.chunk(2, 1), strict=True):
            torch.mul(grad, other, out=out)
        return result, grad_addend
