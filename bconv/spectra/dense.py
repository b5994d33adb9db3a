"""Writes out a layer's quadratic forms as D×D matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bconv.internals import is_transformed
from bconv.ops.buffers import recycled
from bconv.ops.dispatch import kernels_for
from bconv.ops.gpu.work import TRITON, Work, work_of
from bconv.ops.reference.call import Plan
from bconv.spectra.arguments import Directions, Indices, as_directions, as_indices
from bconv.spectra.backend import full_matmul, no_autocast
from bconv.spectra.memory import check_fits
from bconv.spectra.patches import Layer, branch_rows

# The elements that the CPU forms at a time: their two terms stay in the cache.
BLOCK = 1 << 18


def b_sym(
    layer: Layer,
    directions: Directions | None = None,
    *,
    channels: Indices | slice | None = None,
) -> Tensor:
    """The symmetric matrices B for which a layer's product in channel c is XᵀB[c]X.

    X is a patch in `unfold`'s order, followed by 1 if the layer has biases. Its length is D.

    Args:
        layer: a `BConv2D` or an `FCBilinear`, without a gate.
        directions: [m, C_out], for the forms Q[j] = Σ_c directions[j, c] B[c] instead.
        channels: indices or a slice, for only those matrices. Not together with `directions`.

    Returns:
        [C_out, D, D], or one matrix for each direction or chosen channel. It is differentiable.

    Example:
        >>> layer, x = bconv.FCBilinear(5, 3), torch.randn(5)
        >>> forms = bconv.b_sym(layer)
        >>> forms.shape
        torch.Size([3, 5, 5])
        >>> torch.allclose(forms @ x @ x, layer(x), atol=1e-5)
        True
    """
    u, v = branch_rows(layer)
    if directions is not None and channels is not None:
        raise ValueError("pass directions or channels, not both")
    if channels is not None:
        if not isinstance(channels, slice):
            channels = as_indices("channels", channels, len(u), u.device).flatten()
        u, v = u[channels], v[channels]
    mix = None if directions is None else as_directions(directions, len(u), u)
    fewer = "channels, as in b_sym(layer, channels=[0, 1])" if mix is None else "directions"
    check_fits(
        "b_sym's result",
        _shape(u, mix),
        layer.weight_u,
        f"Ask for fewer {fewer}, or use decompose(), which never builds these matrices",
    )
    with no_autocast(u.device):
        return dense_forms(u, v, mix, layer.weight_u.dtype)


def dense_forms(u: Tensor, v: Tensor, mix: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`quadratic_forms`, written in one pass where no `torch.func` transform is active."""
    if is_transformed([u, v, mix]):
        return quadratic_forms(u, v, mix).to(dtype)
    return _DenseForms.apply(u, v, mix, dtype)


def quadratic_forms(u: Tensor, v: Tensor, mix: Tensor | None) -> Tensor:
    """sym(uᵀ diag(row) v) for each row of `mix`, None being the identity. Plain PyTorch."""
    half = _half_forms(u, v, mix)
    return half + half.mT


def _half_forms(u: Tensor, v: Tensor, mix: Tensor | None) -> Tensor:
    if mix is None:
        return u[:, :, None] / 2 * v[:, None, :]
    if len(mix) > u.shape[1]:
        # With this many directions, the channels' own forms are the smaller intermediate.
        return full_matmul(mix, _half_forms(u, v, None).flatten(1)).view(_shape(u, mix))
    return full_matmul(u.T * (mix[:, None, :] / 2), v)


def _shape(u: Tensor, mix: Tensor | None) -> tuple[int, int, int]:
    return len(u if mix is None else mix), u.shape[1], u.shape[1]


class _DenseForms(torch.autograd.Function):
    """`quadratic_forms`, without a second array of the result's size in either pass."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, mix: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(u, v, mix)
        call = FormsCall(u, v, mix, dtype)
        kernels = kernels_for(call)
        return kernels(u, v, mix) if kernels else call.reference()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        u, v, mix = ctx.saved_tensors
        grad = grad.to(u.dtype)
        rows = torch.stack([u, v], 1) if mix is None else torch.cat([u, v])
        by_u, by_v = ((rows @ grad + rows @ grad.mT) / 2).chunk(2, 1)
        if mix is None:
            return by_v[:, 0], by_u[:, 0], None, None
        weights = mix[:, :, None]
        return (weights * by_v).sum(0), (weights * by_u).sum(0), (by_u * v).sum(2), None


def _write_forms(u: Tensor, v: Tensor, mix: Tensor | None, out: Tensor) -> None:
    """Both terms are rounded before they are added, so that `out` is symmetric bit for bit."""
    size = out.shape[1]
    budget = BLOCK if out.is_cpu else 64 * BLOCK
    matrices, rows = max(1, budget // size**2), max(1, budget // size)
    for first in range(0, len(out), matrices):
        some = slice(first, first + matrices)
        if mix is not None:
            half = _half_forms(u, v, mix[some])
            torch.add(half, half.mT, out=out[some])
            continue
        left, right = u[some, None, :] / 2, v[some, None, :]
        blocks = (tensor.split(rows, 1) for tensor in (out[some], left.mT, right.mT))
        for block, left_column, right_column in zip(*blocks, strict=True):
            torch.add(left_column * right, right_column * left, out=block)


class FormsCall(NamedTuple):
    """The arguments of `dense_forms`, as the backends take them. x is u."""

    x: Tensor
    v: Tensor
    mix: Tensor | None
    dtype: torch.dtype

    def empty_output(self) -> Tensor:
        return self.x.new_empty(_shape(self.x, self.mix), dtype=self.dtype)

    def reference(self) -> Tensor:
        out = recycled(self.empty_output())
        if out.numel():
            _write_forms(self.x, self.v, self.mix, out)
        return out


@work_of.register
def _triton_work(call: FormsCall, needs: Sequence[bool]) -> Work:
    from bconv_kernels.forms import symmetric_forms

    plan = Plan(lambda tensors, out, _: symmetric_forms(tensors[0], tensors[1], tensors[2], out))
    return Work("dense forms", {TRITON: lambda: plan} if call.x.dtype == torch.float32 else {})
