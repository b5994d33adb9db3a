"""Every private name of torch's and Python's that bconv uses. tests/test_internals.py shows
which one a new release has moved. The public spellings are missing, or too slow for a small layer.
"""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

is_any_autocast_enabled = _C._is_any_autocast_enabled
no_autocast = _C._DisableAutocast
no_torch_function = _C.DisableTorchFunction
is_torch_function_off = _C._is_torch_function_all_disabled
forward_mode = forward_ad._set_fwd_grad_enabled
# Both take a backend and an operation, such as "cuda" and "conv".
fp32_precision, set_fp32_precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
is_deterministic, is_cudnn_deterministic = (
    _C._get_deterministic_algorithms,
    _C._get_cudnn_deterministic,
)
# Takes a name from `os.environ.encodekey`. It is ten times faster than `os.environ.get`.
raw_variable = os.environ._data.get  # type: ignore[attr-defined]
add_to_each, tree_map_only = torch._foreach_add_, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
TorchDispatchMode = _python_dispatch.TorchDispatchMode

_transforms_active, _mode_count, _is_tracing = (
    _C._are_functorch_transforms_active,
    _C._len_torch_dispatch_stack,
    _C._is_tracing,
)


def is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Under `torch.func` or in forward mode, where the bare operator would give zeros."""
    return _transforms_active() or (
        forward_ad._current_level >= 0
        and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    )


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Whether a compiler, tracer, transform, mode or subclass must see the operations on these."""
    return (
        torch.compiler.is_compiling()
        or not ORDINARY_TYPES.issuperset(map(type, tensors))
        or _mode_count() > 0
        or _is_tracing()
        or _transforms_active()
        or (forward_ad._current_level >= 0 and is_transformed(tensors))
    )


ORDINARY_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])


def has_memory(tensor: Tensor) -> bool:
    """A batch of gradients has none, nor has forward mode's stand-in for zeros."""
    return _C._has_storage(tensor) and not (tensor._is_zerotensor() or tensor.is_meta)


def is_wrapper(tensor: Tensor | None) -> bool:
    """A subclass made of other tensors, such as a DTensor. It has rules for torch's operations."""
    # Dynamo in torch 2.11 cannot trace `hasattr` on these classes.
    return getattr(type(tensor), "__tensor_flatten__", None) is not None


def version(tensor: Tensor) -> int:
    """It grows when the tensor, or a view of it, is written to. Inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


class EagerDispatchMode(TorchDispatchMode):
    """For use where nothing is compiled. Other modes import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class TorchsOwnOperations(EagerDispatchMode):
    """A context in which bconv's operations are spelt out in torch's, for a watcher to read."""

    is_active = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))

    @classmethod
    def active(cls) -> list["TorchsOwnOperations"]:
        modes = map(_C._get_dispatch_stack_at, range(_mode_count()))
        return [mode for mode in modes if isinstance(mode, cls) and mode.is_active]

    @classmethod
    @contextlib.contextmanager
    def suspended(cls) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mode in cls.active():
                mode.is_active = False
                stack.callback(setattr, mode, "is_active", True)
            yield


def needs_torchs_own_operations() -> bool:
    """TorchScript and ONNX know no others, `functionalize` refuses an autograd.Function, and a
    FLOP counter would count none."""
    transforms = _C._functorch.get_interpreter_stack() or []
    modes = [type(_C._get_dispatch_stack_at(i)).__module__ for i in range(_mode_count())]
    return (
        _is_tracing()
        or any(transform.key().name == "Functionalize" for transform in transforms)
        or "torch.utils.flop_counter" in modes
        or bool(TorchsOwnOperations.active())
        # The exporter always has a mode, and asking imports torch.onnx.
        or (bool(modes) and torch.onnx.is_in_onnx_export())
    )


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_saving_on_cpu() -> bool:
    """Whether the saved-tensor hooks in force are `save_on_cpu`'s, which recompute nothing."""
    pack, _ = _C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    return getattr(pack, "__qualname__", "").startswith("save_on_cpu.")


def call_stack() -> list[FrameType]:
    """The outermost frame first, and the caller's last."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]


def running_checkpoints() -> Iterator[tuple[Any, str, int]]:
    """Torch's non-reentrant checkpoints. For each: an object, its attribute that a backward pass
    calls to compute the function again, and its depth in `call_stack`."""
    for depth, frame in enumerate(call_stack()):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            generator = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if generator and (state := generator.f_locals.get("new_frame")):
                state.early_stop = False  # so that the function returns, and can be checked
                yield state, "recompute_fn", depth


def backward_method(ctx: Any) -> str:
    """The method of an `autograd.Function`'s ctx that autograd calls for the backward pass."""
    return "apply_boxed" if getattr(ctx._forward_cls, "boxed_grads_call", False) else "apply"


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def composite_form(op: Any) -> Any:
    """The function that spells this operator out in others, or None if it has its own kernels."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = op.namespace == "aten" and has(key) and not has(_C.DispatchKey.CPU)
    return functools.partial(op._op_dk, key) if is_composite else None


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator writes to."""
    if not op._schema.is_mutable:
        return []
    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    written = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
    return [leaf for leaf in tree_flatten(written)[0] if isinstance(leaf, Tensor)]


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled code does not notice a new hook. Nothing is compiled before the slow import."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, but for the one that only sets a default device."""
    if not _C._is_torch_function_mode_enabled():
        return []
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [mode for mode in modes if type(mode).__module__ != "torch.utils._device"]


# Not None in code that torch.compile runs as it is, while it compiles the functions that it calls.
compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def start_no_graph(function: Any, nor_within: bool) -> None:
    """torch.compile starts none at this function, though it still traces through a call of it."""
    frames = _C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_within else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)


def break_graph_if(reason_for: Callable[[Any], str | None], value: Any) -> None:
    """For code that Dynamo traces. It calls `reason_for(value)` for real, once, and breaks the
    graph if that gives a reason. `assume_constant_result` would tie the graph to that value."""
    from torch._dynamo.comptime import comptime

    comptime(_break_graph_if)


def _break_graph_if(context: Any) -> None:
    reason_for, value = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("reason_for", "value")
    )
    if reason := reason_for.get_function()(value.value):
        context.graph_break(reason)


def own_parameters(module: torch.nn.Module, *names: str) -> list[Any]:
    """None for one that is computed, since reading it could change a parametrisation's state."""
    return [module._parameters.get(name) for name in names]


def gradient_hooks(tensor: Tensor) -> dict[str, Any]:
    """The attributes that hold them. Setting these on another tensor registers them there."""
    names = ("_backward_hooks", "_post_accumulate_grad_hooks")
    return {name: hooks for name in names if (hooks := getattr(tensor, name))}


def padding_of(conv: torch.nn.Conv2d) -> list[int]:
    """What it passes to `F.pad`, in the modes other than zeros."""
    return conv._reversed_padding_repeated_twice


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def recompile_limit(graphs: int) -> Any:
    """A context in which torch.compile keeps this many graphs for one function."""
    return torch._dynamo.config.patch(recompile_limit=graphs)
