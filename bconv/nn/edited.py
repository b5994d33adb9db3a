"""A bilinear layer whose output has been changed along some directions."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bconv.nn.conv import BConv2D
from bconv.nn.linear import FCBilinear


class EditedLayer(nn.Module):
    """A bilinear layer with a correction along some directions of its output.

    It computes `q + write · [read · q; units(x)]` with q = product(x), plus x if `residual`.
    `product` and `units` are bilinear layers, and `read` and `write` are matrices that act on
    channels. `keep_filters` and `remove_filters` build this layer.
    """

    read: Tensor
    write: Tensor

    def __init__(
        self,
        product: BConv2D | FCBilinear,
        units: BConv2D | FCBilinear | None,
        read: Tensor,
        write: Tensor,
        residual: bool,
    ) -> None:
        super().__init__()
        self.product, self.units, self.residual = product, units, residual
        self.register_buffer("read", read)
        self.register_buffer("write", write)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x)
        terms = [self._mix(self.read, y)] if len(self.read) else []
        if self.units is not None:
            terms.append(self.units(x))
        if terms:
            y = y + self._mix(self.write, torch.cat(terms, -3 if self._is_conv else -1))
        return y + x if self.residual else y

    @property
    def _is_conv(self) -> bool:
        return isinstance(self.product, BConv2D)

    def _mix(self, matrix: Tensor, y: Tensor) -> Tensor:
        return F.conv2d(y, matrix[:, :, None, None]) if self._is_conv else F.linear(y, matrix)

    def extra_repr(self) -> str:
        return "residual=True" if self.residual else ""
