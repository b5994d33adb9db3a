"""Recognises the torch calls that are layers, and describes their results as affine maps."""

import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from bconv.internals import base
from bconv.nn.reading.affine import CONV_AXIS, DENSE_AXIS, Affine, Layout
from bconv.nn.reading.calls import Call
from bconv.nn.reading.filters import Axis, Filters, NearMissError, padding_option
from bconv.nn.reading.rules import RULES
from bconv.nn.reading.values import AffineForm, AffineForms, Padded, Source, Step
from bconv.ops.checks import pair
from bconv.ops.reference.conv import padding_amounts


def weight_of(step: Step) -> Tensor | None:
    """The layer's weight, or None if the call is not a layer."""
    if re.fullmatch(r"linear|conv(_transpose)?\dd", step.call.name):
        return step.call.bind("input", "weight")[1]
    tensors = [tensor for tensor in step.call.tensors() if tensor.is_floating_point()]
    constants = [tensor for tensor in tensors if step.are_constant(tensor)]
    if step.call.name in RULES or len(constants) == len(tensors):
        return None  # as where a matmul builds weights
    if step.call.name not in ("matmul", "einsum"):
        # A layer of another kind, which a near miss should name.
        constants = [t for t in constants if t.dim() > 1 and isinstance(base(t), nn.Parameter)]
    return next(iter(constants), None)


def layer_forms(step: Step, weight: Tensor, module: str) -> AffineForms:
    """The result as a map of the layer's input, and of what that is a map of."""
    call = step.call
    x, _, bias = call.bind("input", "weight", "bias")
    if call.name in ("matmul", "einsum"):
        (x, weight), bias = _as_linear(call, weight), None
    elif (call.name, weight.dim()) not in (("conv2d", 4), ("linear", 2)):
        raise NearMissError(f"{call.name} (only conv2d and linear have a bilinear layer)")
    elif not step.are_constant(weight, bias):
        raise NearMissError("weights that depend on the input")
    value, groups, axes, mode = step.value(x), 1, (Axis(), Axis()), "zeros"
    padder = module
    if call.name == "conv2d":
        groups, axes = _geometry(call)
        if value.padded and padding_option(axes) == (0, 0):
            rows, columns = value.padded.amounts
            wider = Axis(*axes[0][:3], *rows), Axis(*axes[1][:3], *columns)
            if padding_option(wider) is not None:
                axes, (x, value, _, mode, padder) = wider, value.padded
    axis = CONV_AXIS if call.name == "conv2d" else DENSE_AXIS
    output = (step.result.shape, axis, x.device)
    own = AffineForm(
        x.clone(),  # the model may overwrite x before the product
        lambda: Affine(Filters.of(weight, bias, groups, axes, mode), Layout.of(*output)),
        (weight.dtype, step.result.dtype),
        frozenset([module, padder]),
        torch.is_grad_enabled(),
    )
    earlier = {source: own.joined(form, Affine.after) for source, form in value.forms.items()}
    return {Source(value.number, axis): own} | earlier


def padding_of(step: Step, module: str) -> Padded | None:
    """What a convolution needs in order to take over this call of `pad`."""
    x, amounts, mode, filling = step.call.bind("input", "pad", mode="constant", value=None)
    if len(amounts) not in (2, 4) or min(amounts) < 0 or filling:
        return None
    left, right, top, bottom = map(int, (*amounts, 0, 0)[:4])
    mode, value = "zeros" if mode == "constant" else mode, replace(step.value(x), padded=None)
    return Padded(x.clone(), value, ((top, bottom), (left, right)), mode, module)


def _geometry(call: Call) -> tuple[int, tuple[Axis, Axis]]:
    _, weight, _, stride, padding, dilation, groups = call.bind(
        "input", "weight", "bias", stride=1, padding=0, dilation=1, groups=1
    )
    window = weight.shape[2:], pair("stride", stride, 1), pair("dilation", dilation, 1)
    rows, columns = map(Axis, *window, *padding_amounts(padding, *window))
    return groups, (rows, columns)


def _as_linear(call: Call, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`linear`'s input and weight, for a matrix that acts on the other operand's last axis."""
    operands = list(call.tensors())
    equation = "...i,io->...o" if call.name == "matmul" else call.args[0]
    terms = re.split(",|->", equation.replace(" ", ""))
    if len(operands) == 2 and len(terms) == 3 and weight.dim() == 2:
        x, matrix, output = terms if weight is operands[1] else (terms[1], terms[0], terms[2])
        lead, inner, outer = x[:-1], x[-1:], output[-1:]
        fits = lead == output[:-1] and inner != outer and not {inner, outer} & {*lead, "."}
        if fits and matrix in (outer + inner, inner + outer):
            return operands[weight is operands[0]], weight if matrix[0] == outer else weight.T
    raise NearMissError(f"{call.name} (only a matrix on the input's last axis is read)")
