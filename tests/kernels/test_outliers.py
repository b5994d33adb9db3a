import pytest
import torch
from bconv_kernels.fourier import fourier_tables, plan_rows
from bconv_kernels.outliers import flag_outliers
from bconv_kernels.transforms import analyse

from tests.kernels.support import blank, normal


def analysed(x):
    plan = plan_rows(x.shape[3], taps=5, padding=2)
    table = fourier_tables(plan, x.device).inputs
    return analyse(x, None, table, plan.inputs, plan.points, 1, x.dtype, tf32=False)


def flagged(samples, inputs=None, gradients=None, **options):
    flags = blank((samples,), torch.uint8)
    flag_outliers(flags, inputs, gradients, **options)
    return flags.tolist()


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
def test_only_samples_that_a_transform_would_spoil_are_flagged():
    ordinary = normal(6, 70, 9, 9)
    ordinary[1] *= 1e20
    ordinary[2] *= 1e-20
    ordinary[3] = 0
    ordinary[4, :, 1:] = 0
    ordinary[5, 0] *= 1e4
    assert flagged(6, analysed(ordinary)) == [0] * 6
    assert flagged(6, analysed(ordinary), blanks=True) == [0, 0, 0, 1, 1, 0]

    spoilt = normal(5, 70, 9, 9)
    spoilt[0, 69, 8, 8] = float("nan")
    spoilt[1, 0, 0, 0] = float("-inf")
    spoilt[2, 3, 4, 5] = -1e3
    spoilt[3, :, :5] *= 1e8
    spoilt[4] *= 1e35
    assert flagged(5, analysed(spoilt)) == [1] * 5
    assert flagged(3, gradients=analysed(spoilt[:3])) == [1, 1, 0]


@pytest.mark.parametrize("width", [4, 70], ids=["whole rows", "segments"])
def test_a_sample_flagged_on_either_side_leaves_both_spectra(width):
    x, grad = normal(4, 3, 2, width), normal(4, 5, 3, width)
    x[1, 2, 1, -1] = grad[3, 0, 0, 0] = 1e9
    sides = analysed(x), analysed(grad)
    before = [side.spectrum.unflatten(3, (4, -1)).clone() for side in sides]
    assert flagged(4, *sides) == [0, 1, 0, 1]
    for side, expected in zip(sides, before, strict=True):
        expected[:, :, :, 1::2] = 0
        assert torch.equal(side.spectrum, expected.flatten(3))
    assert flagged(4, sides[0], blanks=True) == [0, 1, 0, 0]
