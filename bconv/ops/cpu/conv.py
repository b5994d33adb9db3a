"""Plans for a convolution: the cheapest of the dense kernels, the grouped ones and PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bconv import _cpu
from bconv.ops.cpu import grouped, native
from bconv.ops.cpu.schedule import choose_schedule, expected_gain
from bconv.ops.cpu.shapes import LARGEST_TILE, ConvShape, Schedule, Task, for_each_pass
from bconv.ops.plain import is_one_product
from bconv.ops.reference.call import Plan, is_channels_last
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.gate import GATES, NONE

# From this size on, torch's results come as fresh pages, whose faults outweigh a 1×1 layer.
_FRESH_PAGES_BYTES = 32 << 20
# With so few outputs a 1×1 layer waits for memory, so that even a slow BLAS wins.
_FEW_OUTPUTS = 24
# The gain that the cost model must expect. It leaves out page faults, and with the channels last
# whole layers gained a fifth less than their passes did when timed alone.
_MARGIN, _CHANNELS_LAST_MARGIN, _FRESH_PAGES_MARGIN = 1.1, 1.35, 0.8


def prepare(
    call: ConvCall, needs: Sequence[bool], forced: bool, must_save: bool = False
) -> Plan | None:
    """If `forced`, or if it `must_save` its branches, a layer of one group gets dense kernels."""
    if call.has_small_groups():
        return grouped.prepare(call, any(needs), forced)
    # The cost model prices PyTorch's convolution, which such a layer would not use.
    planar = not (is_channels_last(call.x) or is_channels_last(call.weight_u))
    uses_blas = not forced and planar and is_one_product(call)
    if not call.suits_cpu_kernels() or (uses_blas and _suits_blas(call)):
        return None
    tasks = tasks_of(call, needs)
    dense = for_each_pass(choose_schedule, tasks)
    if not forced:
        gain, margin = expected_gain(tasks, dense, call), 0 if uses_blas else _margin(call, needs)
        if call.groups == 1 and not must_save:
            narrow = for_each_pass(grouped.ungrouped_schedule, tasks)
            if expected_gain(tasks, narrow, call) > max(gain, margin):
                return grouped.plan_of(call, narrow[0], narrow[-1])
        if gain <= margin:
            return None
    return Plan(forward_pass(call, dense[0]), backward_pass(call, dense[-1])) if dense else None


def _margin(call: ConvCall, needs: Sequence[bool]) -> float:
    largest = max(math.prod(call.output_shape()) * len(call.weights()), needs[0] * call.x.numel())
    if largest * call.x.element_size() >= _FRESH_PAGES_BYTES:
        return _FRESH_PAGES_MARGIN
    return _CHANNELS_LAST_MARGIN if is_channels_last(call.x) else _MARGIN


def _suits_blas(call: ConvCall) -> bool:
    """For a 1×1 layer with its channels first. BLAS needs no staging, and mostly wins."""
    if call.saved_bytes() >= _FRESH_PAGES_BYTES or call.is_cheap_to_recompute():
        return False
    return not native.outruns_blas() or len(call.weight_u) <= _FEW_OUTPUTS


def tasks_of(call: ConvCall, needs: Sequence[bool]) -> tuple[Task, ...]:
    """One group's forward pass, and in training its backward pass. Empty if a filter is too big."""
    shape = ConvShape.of_group(call)
    rows, columns = shape.rows, shape.columns
    if max(rows.extent(), columns.extent(), rows.stride, columns.stride) > LARGEST_TILE:
        return ()
    machine = _cpu.LANES[_instruction_set(call)], torch.get_num_threads()
    bfloat16 = call.x.dtype == torch.bfloat16 and _cpu.HAS_BFLOAT16_DOT and native.lanes() == 16
    planar, gated = not is_channels_last(call.x), call.gate != NONE
    forward = Task(shape, False, *machine, not any(needs), bfloat16, planar, gated)
    backward = forward._replace(
        backward=True, input_gradient=needs[0], weight_gradients=any(needs[1:3])
    )
    return (forward, backward) if any(needs) else (forward,)


def forward_pass(call: ConvCall, schedule: Schedule) -> Callable[..., None]:
    launch, residual = _bind(_cpu.conv_forward, call, schedule), call.residual
    scattered, saves = _are_scattered(call, schedule), call.saved_bytes() > 0

    def forward(tensors: Any, out: Tensor, saved: Tensor | None) -> None:
        x, u, v, a, b = tensors
        if scattered:
            u, v = u.contiguous(), v if v is None else v.contiguous()
        a, b = (
            a if a is None else a.float().contiguous(),
            b if b is None else b.float().contiguous(),
        )
        launch(x, u, v, a, b, x if residual else None, out, saved if saves else None)

    return forward


def backward_pass(call: ConvCall, schedule: Schedule) -> Callable[..., None]:
    launch, residual = _bind(_cpu.conv_backward, call, schedule), call.residual
    scattered, branches = _are_scattered(call, schedule), len(call.weights())
    accumulates = not _writes_each_input_once(ConvShape.of_group(call), schedule)
    in_place, saves = call.x.dtype == torch.float32 and not scattered, call.saved_bytes() > 0

    def backward(tensors: Any, grad: Tensor, saved: Tensor, outs: Any) -> None:
        (x, u, v, _, _), (grad_x, *sums), addend = tensors, outs, grad if residual else None
        if scattered:
            u, v = u.contiguous(), v if v is None else v.contiguous()
        if grad_x is not None and accumulates:
            addend = grad_x.zero_() if addend is None else grad_x.copy_(addend)
        # The kernels sum in float32, and compute both branches' gradients or neither's.
        for i, like in ((0, u), (2, sums[3] if sums[2] is None else sums[2])):
            missing = (sums[i] is None) + (sums[i + 1] is None)
            if missing < 2 and not (in_place and missing == 2 - branches):
                for j in range(i, i + branches):
                    sums[j] = torch.empty_like(like, dtype=torch.float32)
        launch(x, u, v, grad, saved if saves else None, addend, grad_x, *sums)
        for out, total in zip(outs[1:], sums, strict=True):
            if out is not None and out is not total:
                out.copy_(total)

    return backward


def _writes_each_input_once(shape: ConvShape, schedule: Schedule) -> bool:
    """Whether the tiles reach the last input, and no two of them overlap."""
    return all(
        (tiles == 1 or axis.taps == axis.stride == 1)
        and (axis.outputs() - 1) * axis.stride + axis.extent() - axis.padding >= axis.inputs
        for axis, tiles in zip((shape.rows, shape.columns), schedule.tiles, strict=True)
    )


def _bind(kernel: Callable[..., None], call: ConvCall, schedule: Schedule) -> Callable[..., None]:
    sharing = (schedule.block, schedule.teams, schedule.banded, *schedule.chunk)
    numbers = (
        schedule.direct,
        call.groups,
        *sharing,
        schedule.reuses_filters,
        [*GATES].index(call.gate),
        schedule.paired,
    )
    tiling = schedule.rows, schedule.columns, tuple(map(int, numbers))
    return native.bind(kernel, *tiling, isa=_instruction_set(call))


def _are_scattered(call: ConvCall, schedule: Schedule) -> bool:
    """The direct kernels read a weight as a matrix, in either memory format unless it is paired."""
    u, v = call.weight_u, call.weight_v
    last = not schedule.paired and u.movedim(1, 3).is_contiguous()
    dense = last or u.is_contiguous()
    return schedule.direct and not (dense and (v is None or v.stride() == u.stride()))


def _instruction_set(call: ConvCall) -> str:
    outputs, inputs, _, _ = call.weight_u.shape
    return native.instruction_set(max(inputs, outputs // call.groups))
