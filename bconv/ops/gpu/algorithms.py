"""Turns each operation's launchers into plans, whose launches are recorded and then replayed."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import bconv_kernels as kernels
import torch
from bconv_kernels.precision import uses_tf32
from bconv_kernels.replay import Replay, compile_together
from torch import Tensor

from bconv.ops.gpu import frozen
from bconv.ops.gpu.work import TRITON, Work, work_of
from bconv.ops.reference.call import Plan, Tensors, split
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.linear import LinearCall, as_rows
from bconv.ops.reference.pool import PoolCall
from bconv.ops.reference.stem import StemCall

# forward(*tensors, out, saved) and backward(*tensors, grad, saved, *gradients)
Launchers = tuple[Callable[..., None], Callable[..., None]]


@work_of.register
def _conv(call: ConvCall, needs: Sequence[bool]) -> Work:
    geometry = call.stride, call.padding, call.dilation, call.groups, call.residual
    problem = kernels.conv_problem(call.x, call.weights(), *geometry, gate=call.gate)
    found = kernels.conv_candidates(problem)
    launchers = {each.name: _gated(each, len(call.weights()), lambda t: t) for each in found}
    return _replayed("conv", call, needs, launchers, tf32=uses_tf32(call.x))


@work_of.register
def _linear(call: LinearCall, needs: Sequence[bool]) -> Work:
    problem = kernels.linear_problem(as_rows(call.x), call.weights(), gate=call.gate)
    found = kernels.linear_candidates(problem)
    launchers = {each.name: _gated(each, 2, as_rows) for each in found if call.is_matrix()}
    return _replayed("linear", call, needs, launchers, tf32=uses_tf32(call.x, matmul=True))


def _gated(candidate: Any, branches: int, view: Callable[[Tensor], Tensor]) -> Launchers:
    """Adapts a candidate to a call's tensors: x, two weights and two biases."""

    def forward(x: Tensor, u: Tensor, v: Any, bias_u: Any, bias_v: Any, *results: Any) -> None:
        out, saved = (t if t is None else view(t) for t in results)
        candidate.forward(view(x), [u, v][:branches], [bias_u, bias_v][:branches], out, saved)

    def backward(x: Tensor, u: Tensor, v: Any, bias_u: Any, bias_v: Any, *others: Any) -> None:
        *maps, grad_u, grad_v, grad_bias_u, grad_bias_v = others
        grad, saved, grad_x = (t if t is None else view(t) for t in maps)
        gradients = [grad_u, grad_v][:branches], [grad_bias_u, grad_bias_v][:branches]
        candidate.backward(grad, view(x), [u, v][:branches], saved, grad_x, *gradients)

    return forward, backward


@work_of.register
def _pool(call: PoolCall, needs: Sequence[bool]) -> Work:
    window = call.window()
    passes: Launchers = (
        lambda x, out, argmax: kernels.max_pool_forward(x, *window, out, argmax),
        lambda x, grad, argmax, out: kernels.max_pool_backward(grad, argmax, *window, out),
    )
    return _replayed("pool", call, needs, {TRITON: passes})


@work_of.register
def _stem(call: StemCall, needs: Sequence[bool]) -> Work:
    window, tf32 = call.window(), uses_tf32(call.weight)

    def passes(run_forward: Callable[..., None], run_backward: Callable[..., None]) -> Launchers:
        def backward(frames: Tensor, weight: Tensor, _: Tensor, *others: Any) -> None:
            grad, argmax, _, grad_weight, grad_bias = others
            grad_weight = torch.empty_like(weight) if grad_weight is None else grad_weight
            run_backward(grad, frames, argmax, *window, grad_weight, grad_bias, tf32)

        return lambda *t: run_forward(*t[:3], *window, *t[3:], tf32), backward

    found = kernels.stem_candidates(call.x, call.weight, tf32)
    launchers = {name: passes(*pair) for name, pair in found.items()}
    return _replayed("stem", call, needs, launchers, tf32=tf32, comparable=_with_chosen_values)


def _with_chosen_values(call: StemCall, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Rounding may give a near tie to either side, so a position is judged by its value."""
    if len(results) == 1:
        return results
    maps, window = call.convolved(), call.window()
    inside = torch.ones_like(results[1], dtype=torch.bool)
    pixels = torch.zeros_like(inside, dtype=torch.long)
    for axis, place in enumerate(window.locate(results[1]), 2):
        first = torch.arange(place.shape[axis], device=maps.device) * window.stride - window.padding
        offset = place - (first[:, None] if axis == 2 else first)
        inside &= (place >= 0) & (place < maps.shape[axis]) & (offset < window.size)
        pixels = pixels * maps.shape[axis] + place
    values = maps.flatten(2).gather(2, (pixels * inside).flatten(2)).view(inside.shape)
    return [results[0], values.where(inside, torch.nan)]


def _replayed(
    name: str, call: Any, needs: Sequence[bool], launchers: Mapping[str, Launchers], **fields: Any
) -> Work:
    """The `Work` whose candidates replay these launchers. Each is recorded when first needed."""

    @functools.cache
    def replays(candidate: str) -> list[Replay]:
        forward, backward = launchers[candidate]
        tensors, out = split(call)[0], call.empty_output()
        if not any(needs):
            return [Replay(forward, (*tensors, out, None))]
        outs = [torch.empty_like(t) if n else None for t, n in zip(tensors, needs, strict=True)]
        arguments = (*tensors, out, call.empty_saved())
        return [Replay(forward, arguments), Replay(backward, (*arguments, *outs))]

    def compile_all(names: Iterable[str]) -> None:
        # Whatever fails here does so again in its trial, which names the candidate.
        with contextlib.suppress(Exception):
            compile_together([replay for each in names for replay in replays(each)])

    def plan(candidate: str) -> Plan:
        return _plan(call.empty_output().stride(), call.empty_saved().stride(), *replays(candidate))

    # Triton knows nothing of the lazy negation in views such as `z.conj().imag`.
    tensors = [t for t in split(call)[0] if t is not None]
    covered = tensors[-1].dtype in kernels.DTYPES and not any(t.is_neg() for t in tensors)
    candidates = {each: functools.partial(plan, each) for each in launchers if covered}
    return Work(name, candidates, compile=compile_all, **fields)


def _plan(
    grad_strides: Any, saved_strides: Any, replay: Replay, backward_replay: Any = None
) -> Plan:
    def forward(tensors: Tensors, out: Tensor, saved: Tensor | None) -> None:
        if saved is None and (weights := frozen.current.get()):
            weights.run(replay, tensors, out)
        else:
            replay((*tensors, out, saved))

    def backward(tensors: Tensors, grad: Tensor, saved: Tensor, outs: Tensors) -> None:
        grad, saved = _with_layout(grad, grad_strides), _with_layout(saved, saved_strides)
        backward_replay((*tensors, grad, saved, *outs))

    return Plan(forward, backward)


def _with_layout(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, or a copy of it, with the strides and alignment that the replay recorded."""
    if tensor.stride() == strides and tensor.data_ptr() % 16 == 0 and not tensor.is_neg():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
