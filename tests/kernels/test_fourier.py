"""The tables alone: every shipped kind of plan must reproduce a correlation."""

import pytest
import torch
import torch.nn.functional as F
from bconv_kernels.fourier import fourier_tables, plan_rows

from tests.kernels.support import TOLERANCE, exact, relative_error


@pytest.mark.parametrize(
    ("width", "taps", "padding", "points"),
    [
        (8, 7, 3, 16),
        (16, 7, 3, 28),
        (32, 7, 3, 52),
        (40, 7, 3, 64),
        (64, 7, 3, 56),
        (99, 22, 0, 62),
    ],
)
def test_tables_correlate(width, taps, padding, points):
    plan = plan_rows(width, taps, padding)
    assert plan.points == points
    inputs, outputs, kernel = map(exact, fourier_tables(plan, torch.get_default_device()))
    x, weight = torch.randn(width).double(), torch.randn(taps).double()
    expected = F.conv1d(x[None], weight[None, None], padding=padding)[0]

    total, step, shift, span = plan.inputs
    segments = F.pad(x, (shift, span + step)).unfold(0, span, step)[:total]
    coefficients = (segments @ inputs[:span]) * (weight @ kernel[:taps])
    y = (coefficients @ outputs[: plan.outputs.span].T).flatten()[: len(expected)]
    assert relative_error(y, expected) <= TOLERANCE[torch.float32]
