import contextlib
import functools
from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bconv import load
from bconv.train import device, games
from bconv.train.clock import Clock
from bconv.train.folder import RunFolder
from bconv.train.run import train
from tests.train.support import SHORT, make_trainer, needs_gpu, weights

both_methods = pytest.mark.parametrize("method", ["ppo", "imitate"])
both_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])


@contextlib.contextmanager
def host_reads():
    """Lists the calls that would make the host wait, were the tensors on a GPU."""
    reads = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}:
                reads.append(str(function))
            return function(*args, **kwargs or {})

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "tolist", "__array__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    with Methods(), Operators():
        yield reads


def test_the_watcher_sees_reads():
    with host_reads() as reads:
        x = torch.ones(2)
        x[0].item(), bool(x[0]), x[x > 0], x.tolist()
    assert len(reads) == 4


@both_methods
@both_precisions
def test_beyond_each_steps_download_an_update_reads_one_result(method, precision):
    trainer = make_trainer(method=method, precision=precision, epochs=2, samples_per_pass=20)
    with host_reads() as reads:
        trainer.update()
    assert reads == ["tolist"]


def test_bf16_computes_in_bfloat16_and_keeps_float32_weights():
    trainer, seen = make_trainer(precision="bf16"), set()
    trainer.agent.conv_seqs.register_forward_hook(lambda module, x, y: seen.add(y.dtype))
    before = weights(trainer.agent)
    trainer.update()
    assert seen == {torch.bfloat16}
    assert weights(trainer.agent).dtype == torch.float32
    assert not torch.equal(weights(trainer.agent), before)


def test_frozen_weights_stay():
    trainer = make_trainer(samples_per_pass=12)
    trainer.agent.conv.requires_grad_(False)
    before = weights(trainer.agent.conv), weights(trainer.agent)
    trainer.update()
    assert torch.equal(weights(trainer.agent.conv), before[0])
    assert not torch.equal(weights(trainer.agent), before[1])


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it replays the recorded operators on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **kwargs or {})
        self.calls.append((call, result := call()))
        return result

    def replay(self):
        for call, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@both_precisions
@pytest.mark.parametrize("forced", ["cpu", "reference"])
def test_replayed_rollouts_and_passes_follow_new_frames_and_weights(monkeypatch, precision, forced):
    # By default, a dispatch mode such as the tape sees another of plain PyTorch's forms.
    monkeypatch.setenv("BCONV_BACKEND", forced)
    monkeypatch.setitem(games.GROUPS, "cpu", 2)
    for name in ("Stream", "stream", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Tape)
    monkeypatch.setattr(torch.cuda, "graph", lambda tape, **options: tape)
    results = []
    for graphed in (False, True):
        torch.manual_seed(0)
        trainer = make_trainer(precision=precision, learning_rate=1e-2, samples_per_pass=12)
        trainer.learner.gradients.enabled = trainer.collector.actor.graphed.enabled = graphed
        trainer.update(), trainer.update()
        results.append(weights(trainer.agent))
    graphs = trainer.collector.actor.graphed.graphs, trainer.learner.gradients.graphs
    assert [*map(len, graphs)] == [1, 2]
    assert torch.equal(*results)
    trainer.release_graphs()
    assert not any(graphs)


@pytest.mark.parametrize(
    ("name", "gpus", "rank", "expected"),
    [
        ("auto", 0, None, "cpu"),
        ("auto", 2, None, "cuda:0"),
        ("cuda:1", 2, None, "cuda:1"),
        ("cuda", 2, 1, "cuda:1"),
        ("cpu", 2, 1, "cpu"),
        ("cuda", 0, None, "sees 0 GPUs"),
        ("auto", 1, 1, "there is no cuda:1"),
        ("cuda:0", 2, 1, "its own GPU"),
        ("gpu", 1, None, "device must be"),
    ],
)
def test_choice_of_device(monkeypatch, name, gpus, rank, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    if " " not in expected:
        assert device.choose_device(name) == torch.device(expected)
        return
    with pytest.raises(ValueError, match=expected):
        device.choose_device(name)


@needs_gpu
@pytest.mark.triton
@both_precisions
def test_cuda_graph_equals_eager_after_learning(precision):
    trainer = make_trainer("cuda", precision=precision, kernel_size=7, width=32, hidden=256)
    trainer.update()
    frames, actor = trainer.collector.latest_frames()[0], trainer.collector.actor
    with torch.no_grad():
        logits, values = trainer.infer(frames)
    with actor.prepared():
        torch.testing.assert_close(actor(frames), torch.cat([logits, values[:, None]], 1))


@needs_gpu
@pytest.mark.triton
@both_precisions
def test_learning_in_graphs_equals_learning_without(monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    results = []
    for graphed in (False, True):
        torch.manual_seed(0)
        trainer = make_trainer("cuda", precision=precision, learning_rate=1e-2, samples_per_pass=12)
        trainer.learner.gradients.enabled = graphed
        trainer.update(), trainer.update()
        results.append(weights(trainer.agent))
    torch.testing.assert_close(*results)


@needs_gpu
@pytest.mark.triton
@both_methods
def test_learning_never_waits_for_the_gpu(method):
    trainer = make_trainer("cuda", method=method, kernel_size=7, width=32, hidden=256)
    trainer.update()
    samples = trainer.select(trainer.play(trainer.generator(), Clock())[0], trainer.generator())
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = trainer.learner.learn(samples, trainer.generator(), 1e-4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results.is_cuda
    assert results.isfinite().all()


@needs_gpu
@pytest.mark.triton
def test_a_run_moves_between_devices(tmp_path):
    train(tmp_path, **SHORT, device="cuda", precision="bf16")
    train(tmp_path, resume=True, steps=320, device="cpu")
    agent = train(tmp_path, resume=True, steps=384, device="cuda")
    assert torch.equal(weights(agent).cpu(), weights(load(tmp_path)))
    assert [row.update for row in RunFolder(tmp_path).read_metrics()] == [1, 2, 3, 4, 5, 6]
