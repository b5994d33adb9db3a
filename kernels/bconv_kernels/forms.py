"""Computes the symmetric matrices of a bilinear layer's quadratic forms, for `b_sym`.

    out[m] = (H + Hᵀ)/2, with H = Σ_c mix[m, c] · u[c]ᵀ v[c], or H = u[m]ᵀ v[m] without a mix.

u and v are [C, D], mix is [M, C] and out is [M, D, D], all contiguous. The time goes into writing
out, so every element is written once and nothing of its size is read. A program forms one tile on
or above the diagonal and stores it twice, the second time transposed. That halves the arithmetic,
and makes the result symmetric bit for bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, launch
from .precision import dot, round_to

TILE = 64
CHANNELS_PER_STEP = 16


@triton.jit(do_not_specialize=["channels"])
def _symmetric_forms_kernel(
    u: tl.tensor,
    v: tl.tensor,
    mix: tl.tensor,
    out: tl.tensor,
    channels: int,
    size: int,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(size, TILE)
    matrix = program // tiles // tiles
    tile_row, tile_column = program // tiles % tiles, program % tiles
    if tile_row <= tile_column:
        rows = (tile_row * TILE + tl.arange(0, TILE))[:, None]
        columns = (tile_column * TILE + tl.arange(0, TILE))[None, :]
        row_mask, column_mask = rows < size, columns < size
        if mix is None:
            down, across = matrix * size + rows, matrix * size + columns
            tile = tl.load(u + down, row_mask, 0) * 0.5 * tl.load(v + across, column_mask, 0)
            tile += tl.load(v + down, row_mask, 0) * 0.5 * tl.load(u + across, column_mask, 0)
        else:
            tile = tl.full((TILE, TILE), 0, tl.float32)
            for start in range(0, channels, STEP):
                channel = start + tl.arange(0, STEP).to(INDEX)
                mask = channel < channels
                weight = tl.load(mix + matrix * channels + channel, mask, 0)[None, :] * 0.5
                down, down_mask = channel[None, :] * size + rows, mask[None, :] & row_mask
                across = channel[:, None] * size + columns
                across_mask = mask[:, None] & column_mask
                left = tl.load(u + down, down_mask, 0) * weight
                tile = dot(left, tl.load(v + across, across_mask, 0), tile, False)
                left = tl.load(v + down, down_mask, 0) * weight
                tile = dot(left, tl.load(u + across, across_mask, 0), tile, False)

        tile = round_to(tile, out.dtype.element_ty, False)
        first, inside = out + matrix * size * size, row_mask & column_mask
        if tile_row == tile_column:
            tile = tl.where(rows <= columns, tile, tl.trans(tile))
        else:
            tl.store(first + columns * size + rows, tile, inside)
        tl.store(first + rows * size + columns, tile, inside)


def symmetric_forms(u: Tensor, v: Tensor, mix: Tensor | None, out: Tensor) -> None:
    """Overwrite `out`, in float32 or a half precision, from float32 u, v and mix."""
    channels, size = u.shape
    launch(
        _symmetric_forms_kernel,
        len(out) * cdiv(size, TILE) ** 2,
        u=u.contiguous(),
        v=v.contiguous(),
        mix=None if mix is None else mix.contiguous(),
        out=out,
        channels=channels,
        size=size,
        TILE=TILE,
        STEP=CHANNELS_PER_STEP,
        num_warps=8,
        # Triton may compute the transpose anew, and would fuse the other of the two products.
        enable_fp_fusion=False,
    )
