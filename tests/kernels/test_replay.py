"""A replay does what its launcher would, on other tensors."""

import pytest
import torch
from bconv_kernels import conv_candidates, conv_problem
from bconv_kernels.launch import call_torch
from bconv_kernels.replay import Replay
from bconv_kernels.workloads import PRECISIONS, bimpala_workloads
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.support import CHANNELS_LAST, blank, normal


def training_tensors():
    """x and grad are slices, so their blocks start before them."""
    dtype = torch.float16
    x, grad = (normal(3, 4, 3, 6, dtype=dtype)[1:] for _ in "xg")
    inputs = [x, grad, *(normal(4, 4, 3, 5, dtype=dtype) / 8 for _ in "uv"), normal(4, dtype=dtype)]
    branches = blank((2, 8, 3, 6), dtype, CHANNELS_LAST)
    return [*inputs, branches, *(blank(t.shape, dtype) for t in inputs)]


@pytest.mark.parametrize("name", ["direct-64", "spectral-128", "spectral-sliding", "stacked"])
def test_a_replay_equals_its_launcher(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recorded = training_tensors()
    problem = conv_problem(recorded[0], recorded[2:4], padding=(1, 2), residual=True)
    (candidate,) = (each for each in conv_candidates(problem) if each.name == name)

    def forward(x, grad, u, v, bias, branches, out, *gradients):
        candidate.forward(x, [u, v], [bias, None], out, branches)

    def backward(x, grad, u, v, bias, branches, out, grad_x, grad_u, grad_v, grad_bias):
        candidate.backward(grad, x, [u, v], branches, grad_x, [grad_u, grad_v], [grad_bias, None])

    replays = [Replay(function, recorded) for function in (forward, backward)]
    for seed in (1, 2):
        actual, expected = (torch.manual_seed(seed) and training_tensors() for _ in "ae")
        for replay, function in zip(replays, (forward, backward), strict=True):
            replay(actual)
            function(*expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(out.isnan().all() for out in recorded[5:])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_launchers_compute_nothing_that_a_replay_would_miss(precision):
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if not operator.is_view:
                names.add(operator.__name__)
            return operator(*arguments, **keywords or {})

    with Watch():
        bimpala_workloads(precision, batch=64)
    assert names
    assert [name for name in names if "empty" not in name] == []


def doubling(made):
    def double(x):
        made.append(2 * x)
        return made[-1]

    return lambda x, out: call_torch(double, x, out=out)


def test_a_result_of_torchs_is_adopted_without_a_copy():
    made, x, out = [], normal(3, 4), torch.empty(3, 4)
    Replay(doubling(made), (x, out))((x, out))
    assert torch.equal(out, 2 * x)
    assert out.data_ptr() == made[0].data_ptr()


@pytest.mark.parametrize("rows", [slice(0, 5), slice(1, 4)])
def test_a_view_is_written_where_it_lies(rows):
    x, whole = normal(5, 4), torch.zeros(5, 4)
    arguments = x[rows], whole[rows]
    Replay(doubling([]), arguments)(arguments)
    expected = torch.zeros(5, 4)
    expected[rows] = 2 * x[rows]
    assert torch.equal(whole, expected)


def test_autocast_does_not_reach_a_call_to_torch():
    def square(x, out):
        call_torch(torch.matmul, x, x, out=out)

    x, replayed, direct = normal(4, 4), torch.empty(4, 4), torch.empty(4, 4)
    with torch.autocast(x.device.type, torch.bfloat16):
        Replay(square, (x, replayed))((x, replayed))
        square(x, direct)
    assert torch.equal(replayed, x @ x)
    assert torch.equal(direct, x @ x)
