"""The sliding kernel in float32, where its candidate is not offered and errors show best."""

import pytest
import torch
import torch.nn.functional as F
from bconv_kernels.indexing import Window
from bconv_kernels.packing import STACKED, TRANSPOSED, pack_weights
from bconv_kernels.sliding import can_slide, slide, slide_gradient_partials

from tests.kernels.support import CHANNELS_LAST, TOLERANCE, assert_close, blank, exact, normal


@pytest.mark.parametrize(
    ("shape", "out_channels", "groups", "taps", "padding"),
    [
        ((2, 6, 5, 67), 4, 2, 7, 3),
        ((1, 35, 4, 2), 40, 1, 3, 0),
        ((1, 2, 1, 2), 2, 1, 8, 7),
        ((1, 3, 2, 1), 2, 1, 1, 0),
    ],
    ids=["two blocks of lines", "several blocks of columns", "most padding", "one tap"],
)
def test_all_three_passes(shape, out_channels, groups, taps, padding):
    planes, channels = shape[0], shape[1] // groups
    x = normal(*shape).contiguous(memory_format=CHANNELS_LAST)
    weight = normal(planes * out_channels, channels, taps, 1)
    source, filters = (exact(tensor).requires_grad_() for tensor in (x, weight))
    y = F.conv2d(source.flatten(0, 1), filters, padding=(padding, 0), groups=planes * groups)
    y = y.unflatten(0, (planes, -1))
    grad = normal(*y.shape).contiguous(memory_format=CHANNELS_LAST)
    y.backward(exact(grad))

    window = Window(taps, 1, padding_h=padding)
    assert can_slide(window, out_channels)
    out, grad_x = (blank(t.shape, torch.float32, CHANNELS_LAST) for t in (y, x))
    forward, backward = (
        pack_weights([weight], order, planes * groups, torch.float32, tf32=False)
        for order in (STACKED, TRANSPOSED)
    )
    slide(x, forward, window, out, tf32=False)
    slide(grad, backward, window.transposed(), grad_x, tf32=False)
    partials = slide_gradient_partials(x, grad, window, groups, tf32=False)
    grad_weight = partials.sum(0).view(-1, taps, 1, channels).permute(0, 3, 1, 2)
    expected = {"out": y.detach(), "x": source.grad, "weight": filters.grad}
    assert_close(
        {"out": out, "x": grad_x, "weight": grad_weight}, expected, TOLERANCE[torch.float32]
    )
