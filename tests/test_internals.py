"""If one of these fails after an upgrade, the private name that it tests has moved or changed."""

import os
import re
from pathlib import Path

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bconv
from bconv import internals


def test_only_that_module_uses_torchs_private_names():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]")  # not __version__
    users = [
        p for p in Path(bconv.__file__).parent.rglob("*.py") if private.search(p.read_text("utf-8"))
    ]
    assert [path.name for path in users] == ["internals.py"]


def test_autocast():
    assert not internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.is_any_autocast_enabled()
        with internals.no_autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


def test_switches(monkeypatch):
    assert internals.fp32_precision("cuda", "conv") == torch.backends.cudnn.conv.fp32_precision
    assert internals.is_deterministic() == torch.are_deterministic_algorithms_enabled()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert internals.is_cudnn_deterministic()


def test_variables(monkeypatch):
    name = os.environ.encodekey("BCONV_BACKEND")
    assert internals.raw_variable(name) is None
    monkeypatch.setenv("BCONV_BACKEND", "cpu")
    assert os.fsdecode(internals.raw_variable(name)) == "cpu"


def test_checkpoints():
    def function(x):
        seen.extend(internals.running_checkpoints())
        return x.sin()

    seen = []
    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=False)
    ((holder, attribute, depth),) = seen
    assert callable(getattr(holder, attribute)) and depth >= len(internals.call_stack())


def test_saving_on_the_cpu_is_told_from_other_hooks():
    with torch.autograd.graph.save_on_cpu():
        assert internals.is_saving_on_cpu()
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            assert not internals.is_saving_on_cpu()
    assert not internals.is_saving_on_cpu()


def test_watchers():
    x, seen = torch.ones(2), []

    def look(tensor):
        seen.append((internals.is_intercepted([tensor]), internals.needs_torchs_own_operations()))
        return tensor + 1

    look(x)
    torch.vmap(look)(x)
    with forward_ad.dual_level():
        look(forward_ad.make_dual(x, x))
    torch.func.functionalize(look)(x)
    with FlopCounterMode(display=False):
        look(x)
    assert seen == [(False, False), (True, False), (True, False), (True, True), (True, True)]


def test_wrappers():
    assert internals.is_wrapper(torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged))
    assert not any(map(internals.is_wrapper, [torch.ones(1), None]))


def test_memory_and_hooks():
    assert internals.has_memory(torch.ones(1))
    assert not internals.has_memory(torch.ones(1, device="meta"))
    assert not internals.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()


def test_views_and_their_versions():
    view = (whole := torch.ones(2))[:1]
    view.zero_()
    assert internals.base(view) is whole is internals.base(whole) and internals.version(whole) == 1


def test_asking_for_torchs_own_operations():
    with internals.TorchsOwnOperations():
        with internals.TorchsOwnOperations.suspended():
            assert not internals.needs_torchs_own_operations()
        assert internals.needs_torchs_own_operations() and not internals.is_torch_function_off()
    with internals.no_torch_function():
        assert internals.is_torch_function_off()


def test_keeping_a_gpu_busy():
    assert callable(torch.cuda._sleep)


def test_function_modes():
    with torch.device("cpu"):
        assert internals.function_modes() == []
        with torch.overrides.BaseTorchFunctionMode() as mode:
            assert internals.function_modes() == [mode]
    assert internals.compiler_callback() is None


def test_a_convolutions_own_attributes():
    conv = torch.nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect")
    torch.nn.utils.parametrizations.weight_norm(conv)
    assert internals.own_parameters(conv, "weight", "bias") == [None, conv.bias]
    assert list(internals.padding_of(conv)) == [2, 2, 1, 1]
