"""A replay does what its launcher would, on other tensors."""

import sys

import pytest
import torch
from bconv_kernels import conv_candidates, conv_problem
from bconv_kernels.launch import call_torch, record
from bconv_kernels.replay import Replay
from bconv_kernels.triton_internals import parameters_of
from bconv_kernels.workspace import plan_workspace, storages_of
from torch.utils._python_dispatch import TorchDispatchMode

from bench.gpu_workloads import PRECISIONS, bimpala_workloads
from tests.kernels.support import CHANNELS_LAST, blank, normal


def training_tensors():
    """x and grad are slices, so their blocks start before them."""
    dtype = torch.float16
    x, grad = (normal(3, 4, 3, 6, dtype=dtype)[1:] for _ in "xg")
    inputs = [x, grad, *(normal(4, 4, 3, 5, dtype=dtype) / 8 for _ in "uv"), normal(4, dtype=dtype)]
    branches = blank((2, 8, 3, 6), dtype, CHANNELS_LAST)
    return [*inputs, branches, *(blank(t.shape, dtype) for t in inputs)]


def passes(name, recorded):
    problem = conv_problem(recorded[0], recorded[2:4], padding=(1, 2), residual=True)
    (candidate,) = (each for each in conv_candidates(problem) if each.name == name)

    def forward(x, grad, u, v, bias, branches, out, *gradients):
        candidate.forward(x, [u, v], [bias, None], out, branches)

    def backward(x, grad, u, v, bias, branches, out, grad_x, grad_u, grad_v, grad_bias):
        candidate.backward(grad, x, [u, v], branches, grad_x, [grad_u, grad_v], [grad_bias, None])

    return forward, backward


@pytest.mark.parametrize("name", ["direct-64", "spectral-128", "spectral-sliding", "stacked"])
def test_a_replay_equals_its_launcher(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recorded = training_tensors()
    forward, backward = passes(name, recorded)
    replays = [Replay(function, recorded) for function in (forward, backward)]
    for seed in (1, 2):
        actual, expected = (torch.manual_seed(seed) and training_tensors() for _ in "ae")
        for replay, function in zip(replays, (forward, backward), strict=True):
            replay(actual)
            function(*expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(out.isnan().all() for out in recorded[5:])


def job_names(work):
    with record() as launches:
        work()
    return [[job.name for job in launch.jobs] for launch in launches]


@pytest.mark.parametrize(
    ("name", "launches"), [("direct-64", 2), ("spectral-sliding", 4), ("stacked", 3)]
)
def test_a_frozen_replay_prepares_its_weights_on_request(name, launches):
    arguments = training_tensors()
    arguments[4] = normal(8, dtype=torch.float16)[::2]  # torch has to copy this bias
    forward, _ = passes(name, arguments)
    frozen = Replay(forward, arguments).frozen([2, 3, 4])
    frozen.refresh()

    def expected(*changed):
        copies = [*changed, *arguments[len(changed) : 5], *training_tensors()[5:]]
        forward(*copies)
        return copies[6]

    frozen(arguments)
    assert torch.equal(arguments[6], expected())
    old = arguments[2].clone()
    arguments[0] = training_tensors()[0]
    arguments[2].mul_(2)
    later = job_names(lambda: frozen(arguments))
    assert len(later) == launches
    assert torch.equal(arguments[6], expected(*arguments[:2], old))

    refreshed = job_names(frozen.refresh)
    assert {*flat(refreshed)} <= {"fourier_tables", "pack_weights", "sparse_filters", "torch"}
    frozen(arguments)
    assert torch.equal(arguments[6], expected())


@pytest.fixture
def started(monkeypatch):
    """What would reach Triton's compiled launchers."""
    calls = []
    monkeypatch.setattr(
        "bconv_kernels.replay.bind", lambda *_: (lambda *v: calls.append(flat(v)), ["handle"])
    )
    return calls


def flat(values):
    nested = (flat(each) if isinstance(each, list | tuple) else [each] for each in values)
    return [value for part in nested for value in part]


def test_kernels_get_the_addresses_of_the_arguments_and_of_one_workspace(started):
    recorded, arguments = training_tensors(), training_tensors()
    _, backward = passes("spectral-sliding", recorded)
    replay, allocated = Replay(backward, recorded), []
    replay(recorded)
    started.clear()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if not operator.is_view:
                allocated.append(result)
            return result

    with Watch():
        replay(arguments)
    (workspace,) = allocated
    with record() as launches:
        backward(*arguments)
    given = {tensor.untyped_storage() for tensor in arguments}
    offsets, size = plan_workspace(launches, given)
    assert size == len(workspace)

    def address(value):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        moved = (
            0 if storage in given else workspace.data_ptr() + offsets[storage] - storage.data_ptr()
        )
        return value.data_ptr() + moved

    for launch, values in zip(launches, started, strict=True):
        own = flat(launch.arguments[name] for name in parameters_of(launch.kernel))
        assert values[:3] + values[4:] == [launch.programs, 1, 1, "handle", *map(address, own)]


@pytest.mark.parametrize("name", ["direct-64", "spectral-sliding"])
def test_a_replay_makes_no_python_call_for_a_launch(monkeypatch, name):
    monkeypatch.setattr("bconv_kernels.replay.bind", lambda *_: ("".format, []))
    arguments, calls = training_tensors(), []
    replay = Replay(passes(name, arguments)[1], arguments)
    replay(arguments)
    sys.setprofile(
        lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename)
    )
    try:
        replay(arguments)
    finally:
        sys.setprofile(None)
    assert sum("bconv_kernels" in file for file in calls) == 1


def test_temporaries_share_memory_only_when_their_lives_are_apart():
    block = next(w for w in bimpala_workloads("bfloat16") if w.candidate == "spectral-sliding")
    offsets, size = plan_workspace(block.backward, external=())
    assert size < 0.9 * sum(storage.nbytes() for storage in offsets)
    for number in range(len(block.backward)):
        before, after = (
            {storage for launch in part for storage in storages_of(launch)}
            for part in (block.backward[: number + 1], block.backward[number:])
        )
        spans = sorted((offsets[s], offsets[s] + s.nbytes()) for s in before & after)
        edges = [edge for span in spans for edge in span]
        assert edges == sorted(edges)
        assert edges[-1] <= size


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


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("rows", [slice(0, 5), slice(1, 4)])
def test_a_view_is_written_where_it_lies(rows, inference):
    with torch.inference_mode(inference):  # in which a view does not know its base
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
