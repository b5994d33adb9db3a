"""Registers an operation with torch.library and runs its kernels.

`bconv::NAME(*arguments, keep)` returns the output and what the backward pass needs, which is
empty unless `keep`. `bconv::NAME_backward(grad, kept, *arguments, needs)` returns a gradient for
each tensor argument, empty where none is needed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv.ops.autograd import Derivatives, is_transformed
from bconv.ops.backends import Kernels, choose_kernels, cpu_settings, forced_backend
from bconv.ops.buffers import recycled
from bconv.ops.call import Call, Gradients
from bconv.ops.gpu import selection
from bconv.ops.gpu.device import is_capturing
from bconv.ops.gpu.work import signature

_LIBRARY = torch.library.Library("bconv", "DEF")
_ORDINARY_TYPES = frozenset([Tensor, torch.nn.Parameter])

# From this size on, a CPU layer recomputes its branches in the backward pass, a part at a time.
KEEP_LIMIT_BYTES = 128 << 20
RECOMPUTED_PART_BYTES = 32 << 20


_MOST_ROUTES = 4096


class _Route(NamedTuple):
    kernels: Kernels | None
    keep: bool
    plain: bool  # without kernels, the reference itself is wanted
    # The kernels beat `PlainKernels`, all that a compiled graph has, but not `without_kernels`.
    only_in_graphs: bool = False


_routes: dict[tuple[Any, ...], _Route] = {}


class Operator:
    def __init__(
        self,
        name: str,
        kernels: str,
        make_call: Callable[..., Any],
        tensors: str,
        options: str,
        without_kernels: Callable[[Any], Tensor] = lambda call: call.reference(),
    ) -> None:
        """`kernels` names the module in each backend; `tensors` and `options` are the schema."""
        self.kernels, self.make_call, self.without_kernels = kernels, make_call, without_kernels
        self.tensor_count = tensors.count("Tensor")
        arguments = ", ".join(filter(None, [tensors, options]))
        results = ", ".join(["Tensor"] * self.tensor_count)
        self.op = _define(
            f"{name}({arguments}, bool keep) -> (Tensor, Tensor)", self._forward, self._outputs
        )
        backward_op = _define(
            f"{name}_backward(Tensor grad, Tensor kept, {arguments}, bool[] needs) -> ({results})",
            self._backward,
            self._gradient_outputs,
        )
        self.derivatives = Derivatives(
            self.op, backward_op, self._backward, make_call, self.tensor_count, _LIBRARY
        )

    def __call__(self, call: Call) -> Tensor:
        """Checks the call, and returns its output."""
        arguments = list(call)
        tensors = [tensor for tensor in arguments[: self.tensor_count] if tensor is not None]
        compiling = torch.compiler.is_compiling()
        # Tracers and tensor subclasses know torch's own operations only.
        ordinary = not (compiling or torch.jit.is_tracing()) and _ORDINARY_TYPES.issuperset(
            map(type, tensors)
        )
        if not ordinary or call.x is None:
            call.check()
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        transformed = is_transformed(tensors)
        if not ordinary:
            plain = not compiling or transformed or tensors[-1].is_complex()
            if plain or not call.may_use_kernels():
                return call.reference()
            # A limit on the size would bound an exported program's dynamic dimensions.
            keep = training and not torch.compiler.is_exporting() and _worth_keeping(call)
            return self.op(*arguments, keep)[0]
        watched = transformed or torch._C._len_torch_dispatch_stack()
        route = self._route(call, training) if watched else self._known_route(call, training)
        if not route.kernels or route.only_in_graphs:
            return call.reference() if watched or route.plain else self.without_kernels(call)
        if watched:
            if _needs_torchs_own_operations():
                return call.reference()
            return self.derivatives.function.apply(*arguments, route.keep)[0]
        # With nobody watching, the dispatcher would only add its time, which small layers feel.
        if not training:
            out = recycled(call.empty_output())
            route.kernels.forward(call, out, None)
            return out
        run = functools.partial(_run_forward, route.kernels, call, route.keep)
        return self.derivatives.direct_function.apply(*arguments, run)[0]

    def _route(self, call: Call, training: bool) -> _Route:
        call.check()
        if call.x.layout != torch.strided:
            return _Route(None, keep=False, plain=True)
        plain = call.x.is_complex() or forced_backend() == "reference"
        kernels = choose_kernels(self.kernels, call, training)
        loses = getattr(kernels, "loses_to_eager_torch", None)
        only_in_graphs = bool(loses and not forced_backend() and loses(call, training))
        return _Route(kernels, training and _worth_keeping(call), plain, only_in_graphs)

    def _known_route(self, call: Any, training: bool) -> _Route:
        """Checks and choices depend on nothing but this key, so they are made once."""
        x, tensors, settings = call.x, call[: self.tensor_count], cpu_settings()
        if x.is_cpu and "triton" not in settings:
            layouts: list[Any] = [t if t is None else (t.shape, t.dtype, t.is_cpu) for t in tensors]
            layouts.append(x.layout == torch.strided and x.stride())
        elif (x.is_cuda or x.is_cpu) and all(map(_has_signature, tensors)):
            layouts = [t if t is None else (signature(t), t.device) for t in tensors]
            settings += selection.settings()
        else:
            return self._route(call, training)
        key = (self, *layouts, call[self.tensor_count :], training, settings)
        route = _routes.get(key)
        if route is None:
            if len(_routes) >= _MOST_ROUTES:
                _routes.clear()
            route = self._route(call, training)
            if is_capturing(x.device):  # its choices are makeshifts
                return route
            if specialise := getattr(route.kernels, "specialised", None):
                route = route._replace(kernels=specialise())
            _routes[key] = route
        return route

    def _call(self, arguments: Sequence[Any]) -> Any:
        """From an operator's arguments, in which the dispatcher makes lists of tuples."""
        return self.make_call(*[tuple(a) if type(a) is list else a for a in arguments[:-1]])

    def _outputs(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        call = self.make_call(*arguments[:-1])
        call.check()
        return _empty_outputs(call, keep=arguments[-1])

    def _forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        call, keep = self._call(arguments), arguments[-1]
        return _run_forward(self._choose(call, training=keep), call, keep)

    def _gradient_outputs(self, grad: Tensor, kept: Tensor, *arguments: Any) -> Any:
        outs = [
            torch.empty_like(tensor) if needed else grad.new_empty(0)
            for tensor, needed in zip(arguments, arguments[-1], strict=False)
        ]
        return tuple(outs) if len(outs) > 1 else outs[0]

    def _backward(self, grad: Tensor, kept: Tensor, *arguments: Any) -> Any:
        results = self._gradient_outputs(grad, kept, *arguments)
        call, needs = self._call(arguments), arguments[-1]
        outs = [
            recycled(out) if needed else None
            for out, needed in zip(results if len(needs) > 1 else [results], needs, strict=True)
        ]
        if kept.dim() > 1:
            self._choose(call).backward(call, grad, kept, outs)
        else:
            self._recompute_and_backward(call, grad, outs)
        return results

    def _recompute_and_backward(self, call: Call, grad: Tensor, outs: Gradients) -> None:
        grad_x, *wanted = outs
        shares = [None if out is None else torch.empty_like(out) for out in wanted]
        exact = torch.promote_types(grad.dtype, torch.float32)
        totals = [None if out is None else torch.zeros_like(out, dtype=exact) for out in wanted]
        samples = max(1, RECOMPUTED_PART_BYTES * len(grad) // max(1, call.kept_bytes()))
        for start in range(0, len(grad), samples):
            rows = slice(start, start + samples)
            part = call._replace(x=call.x[rows])
            kernels = self._choose(part)
            _, kept = _run_forward(kernels, part, keep=True)
            # Kernels may give a tensor other memory, which a view of all of it would not pass on.
            whole = grad_x is None or samples >= len(grad)
            part_outs = [grad_x if whole else grad_x[rows], *shares]  # type: ignore[index]
            kernels.backward(part, grad[rows], kept, part_outs)
            for total, share in zip(totals, shares, strict=True):
                if total is not None and share is not None:
                    total.add_(share)
        _copy(wanted, totals)

    def _choose(self, call: Call, training: bool = True) -> "Kernels | PlainKernels":
        return self._known_route(call, training).kernels or PlainKernels()


def recorded(function: Callable[..., Tensor], x: Any, *arguments: Any) -> Tensor:
    """Keeps a call whole under `torch.fx.symbolic_trace`, whose proxies have no shapes to check."""
    return x.tracer.create_proxy("call_function", function, (x, *arguments), {})


class PlainKernels:
    """The reference, for compiled graphs: they hold the operator whatever the shapes."""

    def forward(self, call: Call, out: Tensor, kept: Tensor | None) -> None:
        if kept is None:
            out.copy_(call.reference())
        else:
            _copy([out, kept], call.output_and_kept())

    def backward(self, call: Call, grad: Tensor, kept: Tensor, outs: Gradients) -> None:
        _copy(outs, call.gradients(grad, kept, [out is not None for out in outs]))


def _has_signature(tensor: Tensor | None) -> bool:
    return tensor is None or (tensor.layout == torch.strided and not tensor.is_neg())


def _needs_torchs_own_operations() -> bool:
    """`functionalize` refuses an autograd.Function, and a FLOP counter would count none."""
    transforms = torch._C._functorch.get_interpreter_stack() or []
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(transform.key().name == "Functionalize" for transform in transforms) or any(
        type(mode).__module__ == "torch.utils.flop_counter" for mode in modes
    )


def _empty_outputs(call: Call, keep: bool) -> tuple[Tensor, Tensor]:
    out = call.empty_output()
    return out, call.empty_kept() if keep else out.new_empty(0)


def _run_forward(kernels: Kernels | PlainKernels, call: Call, keep: bool) -> tuple[Tensor, Tensor]:
    out, kept = map(recycled, _empty_outputs(call, keep))
    kernels.forward(call, out, kept if keep else None)
    return out, kept


def _copy(outs: Gradients, values: Sequence[Any]) -> None:
    for out, value in zip(outs, values, strict=True):
        if out is not None:
            out.copy_(value)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bconv::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.bconv, name).default


def _worth_keeping(call: Call) -> bool:
    if not call.x.is_cpu or call.kept_bytes() < KEEP_LIMIT_BYTES:
        return True
    # A part is whole samples, so recomputing huge ones would save little.
    return call.kept_bytes() > 2 * RECOMPUTED_PART_BYTES * call.x.shape[0]
