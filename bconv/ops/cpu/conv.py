"""The convolution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.call import Gradients, is_channels_last
from bconv.ops.conv import ConvCall
from bconv.ops.cpu import native
from bconv.ops.cpu.plan import choose_plan, expected_gain, has_plan
from bconv.ops.cpu.shapes import LARGEST_TILE, AxisShape, ConvShape, Plan, Task
from bconv.ops.torch_conv import is_one_product

# How much faster PyTorch is in bfloat16 than in float32. The kernels compute in float32.
_BFLOAT16_SPEEDUP = 8 if _cpu.HAS_MATRIX_UNIT else 1.6 if _cpu.HAS_BFLOAT16_DOT else 0.7


def covers(call: ConvCall) -> bool:
    tasks = tasks_of(call, training=True) if call.may_use_kernels() else ()
    return bool(tasks) and all(map(has_plan, tasks))


def pays_off(call: ConvCall, training: bool) -> bool:
    # Nearly all lanes would idle, and oneDNN has kernels for this that the model omits.
    outputs, inputs, rows, columns = call.weight_u.shape
    if max(outputs, inputs) <= 2 and rows * columns <= 49 and call.x.dtype == torch.float32:
        return False
    rival = _BFLOAT16_SPEEDUP if call.x.dtype == torch.bfloat16 else 1
    return expected_gain(tasks_of(call, training), call.groups) > rival


def loses_to_eager_torch(call: ConvCall, training: bool) -> bool:
    """A 1×1 layer is one matrix product, and torch's needs no staging."""
    return is_one_product(call) and (is_channels_last(call.x) or not native.outruns_blas())


def forward(call: ConvCall, out: Tensor, kept: Tensor | None) -> None:
    plan = _plan(call, backward=False, training=kept is not None)
    images = [out] if kept is None else [out, *call.split(kept)]
    for group, (y, *branches) in _groups(call, plan, images):
        _forward(group, plan, y, branches)


def backward(call: ConvCall, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
    plan = _plan(call, backward=True, training=True)
    for group, parts in _groups(call, plan, [grad, *call.split(kept), outs[0]], outs[1:]):
        _backward(group, plan, parts[0], parts[1:-5], parts[-5:])


def _groups(
    call: ConvCall, plan: Plan, images: list[Any], filters: Gradients = ()
) -> list[tuple[ConvCall, list[Any]]]:
    """Each group as a call of its own, with its channels of the images and then of the filters."""
    if plan.direct:
        call = _with_dense_weights(call)
    if call.groups == 1:
        return [(call, [*images, *filters])]

    def share(tensors: Sequence[Any], axis: int, group: int) -> list[Any]:
        return [
            t if t is None else t.unflatten(axis, (call.groups, -1)).select(axis, group)
            for t in tensors
        ]

    return [
        (
            ConvCall._make([*share(call[:1], 1, g), *share(call[1:5], 0, g), *call[5:]])._replace(
                groups=1
            ),
            share(images, 1, g) + share(filters, 0, g),
        )
        for g in range(call.groups)
    ]


def _with_dense_weights(call: ConvCall) -> ConvCall:
    """The direct kernels read a weight as a matrix, in either memory format."""
    u, v = call.weight_u, call.weight_v
    dense = u.is_contiguous() or u.is_contiguous(memory_format=torch.channels_last)
    if dense and (v is None or v.stride() == u.stride()):
        return call
    return call._replace(weight_u=u.contiguous(), weight_v=v if v is None else v.contiguous())


def _forward(call: ConvCall, plan: Plan, out: Tensor, branches: list[Tensor]) -> None:
    biases = [None if bias is None else bias.float().contiguous() for bias in call.biases()]
    addend = call.x if call.residual else None
    arguments = (biases, addend, out, branches, plan.reuses_filters)
    _launch(_cpu.conv_forward, call, plan, *arguments)


def _backward(
    call: ConvCall, plan: Plan, grad: Tensor, branches: list[Tensor], outs: Gradients
) -> None:
    grad_x, count = outs[0], len(call.weights())
    weight_outs, bias_outs = outs[1 : 1 + count], outs[3 : 3 + count]
    sums = _float_sums(weight_outs, call.weight_u), _float_sums(bias_outs)
    addend = grad if call.residual else None
    if grad_x is not None and not _meets_each_input_once(call, plan):
        addend = grad_x.zero_() if addend is None else grad_x.copy_(addend)
    arguments = (grad, branches, addend, grad_x, *sums)
    _launch(_cpu.conv_backward, call, plan, *arguments)
    for wanted, totals in zip((weight_outs, bias_outs), sums, strict=True):
        for out, total in zip(wanted, totals, strict=False):
            if out is not None and out is not total:
                out.copy_(total)


def _meets_each_input_once(call: ConvCall, plan: Plan) -> bool:
    """Tiles overlap unless the filter is a point, and strided ones may leave some inputs out."""
    return max(call.stride) == 1 and (plan.tiles == (1, 1) or call.weight_u.shape[2:] == (1, 1))


def _launch(kernel: Callable[..., None], call: ConvCall, plan: Plan, *arguments: Any) -> None:
    schedule = (plan.block, plan.teams, int(plan.banded), *plan.chunk)
    tiling = (plan.rows, plan.columns, schedule)
    native.launch(
        kernel, plan.direct, call.x, call.weights(), *tiling, *arguments, isa=_instruction_set(call)
    )


def _float_sums(outs: Gradients, like: Tensor | None = None) -> list[Tensor]:
    """The kernels sum in float32, and compute both branches' gradients or neither's."""
    wanted = [out for out in outs if out is not None]
    if not wanted:
        return []
    model = wanted[0] if like is None else like
    return [
        out
        if out is not None and out.dtype == torch.float32 and out.stride() == model.stride()
        else torch.empty_like(model, dtype=torch.float32)
        for out in outs
    ]


def tasks_of(call: ConvCall, training: bool) -> tuple[Task, ...]:
    """Of one group: the forward pass, and in training the backward pass."""
    sizes = (call.x.shape, call.weight_u.shape, 1 if call.weight_v is None else 2, call.groups)
    spacing = (*call.padding, *call.dilation, *call.stride)
    return _tasks(
        *sizes, spacing, _cpu.LANES[_instruction_set(call)], torch.get_num_threads(), training
    )


@functools.lru_cache(maxsize=4096)
def _tasks(
    x: torch.Size,
    weight: torch.Size,
    branches: int,
    groups: int,
    spacing: tuple[int, ...],
    lanes: int,
    threads: int,
    training: bool,
) -> tuple[Task, ...]:
    rows, columns = (AxisShape(x[2 + i], weight[2 + i], *spacing[i::2]) for i in (0, 1))
    if max(rows.extent(), columns.extent(), rows.stride, columns.stride) > LARGEST_TILE:
        return ()
    shape = ConvShape(x[0], weight[1], weight[0] // groups, branches, rows, columns)
    forward = Task(shape, False, lanes, threads, inference=not training)
    return (forward, Task(shape, True, lanes, threads)) if training else (forward,)


def _instruction_set(call: ConvCall) -> str:
    outputs, inputs, _, _ = call.weight_u.shape
    return native.instruction_set(max(inputs, outputs // call.groups))


def _plan(call: ConvCall, backward: bool, training: bool) -> Plan:
    plan = choose_plan(tasks_of(call, training)[backward])
    assert plan is not None, "covers() refuses a call that has no plan"
    return plan
