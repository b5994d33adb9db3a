"""A user's own agent loads back the same, or is refused."""

import copy
import json
import sys
import warnings
from argparse import Namespace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from bconv import Bimpala, fuse, load
from bconv.agents import Checkpoint, Impala, Stage, export, save
from bconv.agents.checkpoint import FORMAT
from bconv.envs.games import Levels
from tests.nn.user_models import PaperBimpala

FRAMES = (torch.arange(2 * 64 * 64 * 3) ** 2 % 251).byte().view(2, 64, 64, 3)


class Mine(nn.Module):
    def __init__(self, activation=nn.Tanh, stride=16, temperature=1.0):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 2, 3, stride), nn.BatchNorm2d(2), activation())
        self.head, self.twin = nn.LazyLinear(5), nn.Linear(5, 5)
        self.tied = nn.Linear(5, 5)
        self.tied.weight = self.twin.weight
        self.projection, self.temperature = torch.randn(5, 5), temperature
        self.register_buffer("mean", torch.rand(3, 1, 1), persistent=False)

    def forward(self, frames):
        x = self.body(frames.permute(0, 3, 1, 2) / 255 - self.mean).flatten(1)
        x = self.tied(self.twin(self.head(x))) @ self.projection
        return x[:, 1:] / self.temperature, x[:, 0]


class Negated(Bimpala):
    def forward(self, frames):
        logits, values = super().forward(frames)
        return -logits, values


def assert_same(a, b):
    torch.testing.assert_close(a.eval()(FRAMES), b.eval()(FRAMES), rtol=0, atol=0)


def called(agent):
    agent(FRAMES)
    return agent


def own_blocks():
    return Impala(3, (2, 3), 4, lambda n: nn.Conv2d(n, n, 1), lambda n: nn.Linear(n, 4))


@pytest.mark.parametrize("make", [Mine, lambda: Negated(3, 2, 4), own_blocks])
def test_a_custom_agent_loads_into_a_new_one(tmp_path, make):
    agent, path, into = called(make()), tmp_path / "file", make()
    save(agent, path)
    assert load(path, into=into) is into
    assert_same(into, agent)
    with pytest.raises(ValueError, match=rf"custom {type(agent).__name__}; .* into=module"):
        load(path)
    with pytest.raises(ValueError, match="none of bconv's architectures"):
        export(agent, path)


def test_history_needs_no_class(tmp_path):
    history = [Stage("ppo", Levels("maze"), 3), Stage("ppo", None, 4, env="MiniGrid-Empty-5x5-v0")]
    Checkpoint(called(Mine()), history).save(tmp_path / "file")
    assert Checkpoint.load_history(tmp_path / "file") == history
    export(Bimpala(3, 2, 4), tmp_path / "file")
    assert Checkpoint.load_history(tmp_path / "file") == []


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Mine(nn.ReLU), "body.2 of into is a torch.ReLU, not a torch.Tanh"),
        (lambda: Mine(stride=17), r"body.0 of into has stride=\[17, 17\], not \[16, 16\]"),
        (lambda: Bimpala(3, 2, 4), "into has no layer body"),
    ],
)
def test_another_network_is_refused_and_left_alone(tmp_path, other, message):
    save(called(Mine()), tmp_path / "file")
    into = called(other()).eval()
    before = into(FRAMES)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "file", into=into)
    torch.testing.assert_close(into(FRAMES), before, rtol=0, atol=0)


def test_a_subclass_does_not_load_into_its_base_and_a_changed_attribute_is_named(tmp_path):
    save(Negated(3, 2, 4), tmp_path / "file")
    with pytest.raises(ValueError, match=r"into is a bconv\.Bimpala"):
        load(tmp_path / "file", into=Bimpala(3, 2, 4))
    save(called(Mine(temperature=0.5)), tmp_path / "file")
    with pytest.warns(UserWarning, match=r"into has temperature=1\.0, not 0\.5"):
        load(tmp_path / "file", into=Mine())
    with pytest.raises(TypeError, match="an instance of nn"):
        load(tmp_path / "file", into=Mine)


@pytest.mark.parametrize("write", [save, export, lambda a, path: torch.save(a.state_dict(), path)])
def test_our_weights_load_into_a_subclass(tmp_path, write):
    agent = Bimpala(3, 2, 4)
    write(agent, tmp_path / "file")
    assert torch.equal(load(tmp_path / "file", Negated(3, 2, 4))(FRAMES)[0], -agent(FRAMES)[0])
    with pytest.raises(ValueError, match=r"conv\.\w+ must be"):
        load(tmp_path / "file", Negated(3, 3, 4))


def reordered(agent):
    stage = agent.conv_seqs[0]
    first = stage.res_block0
    del stage.res_block0
    stage.add_module("res_block0", first)


CHANGES = {
    "extra layer conv_seqs.0.2": lambda a: a.conv_seqs[0].append(nn.InstanceNorm2d(2)),
    "residual=False": lambda a: setattr(a.conv_seqs[1].res_block0, "residual", False),
    "gate='silu'": lambda a: setattr(a.hidden_fc, "gate", "silu"),
    "other weights": lambda a: setattr(a, "hidden_fc", nn.Linear(128, 4)),
    "another order": reordered,
    "a hook": lambda a: a.conv.register_forward_hook(lambda layer, x, y: -y),
    "a replaced method": lambda a: setattr(a.conv_seqs[0].res_block1, "forward", torch.neg),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_to_our_agent_is_never_lost(tmp_path, message):
    agent, into, path = Bimpala(3, 2, 4), Bimpala(3, 2, 4), tmp_path / "file"
    for each in (agent, into):
        CHANGES[message](each)
    for write in (save, export):
        with pytest.raises(ValueError, match=f"{message}.* would not load again"):
            write(agent, path)
    assert not path.exists()
    save(agent, path, custom=True)
    assert_same(load(path, into), agent)
    with pytest.raises(ValueError, match="custom Bimpala"):
        load(path)


def test_a_hook_that_only_looks_is_no_change(tmp_path):
    agent = Bimpala(3, 2, 4)
    agent.conv.register_forward_hook(lambda *_: None)
    save(agent, tmp_path / "file")
    assert_same(load(tmp_path / "file"), agent)


class Counting(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}


def unregistered(hold=lambda layer: [layer]):
    agent = nn.Linear(1, 1)
    agent.layers = hold(nn.Linear(1, 1))
    return agent


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Mine, "head.weight has no values yet"),
        (lambda: Counting(1, 1), "is a dict"),
        (unregistered, "layers keeps weights in a plain list"),
        (partial(unregistered, lambda layer: [(layer, nn.ReLU())]), "in a plain list"),
        (partial(unregistered, lambda layer: {"heads": [layer]}), "in a plain dict"),
        (partial(unregistered, lambda layer: SimpleNamespace(a=layer)), "plain SimpleNamespace"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(tmp_path, make, message):
    with pytest.raises(ValueError, match=message):
        save(make(), tmp_path / "file")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "architecture", [{"name": "this:s", "sizes": {}}, {"layers": {"": {"class": "this.s"}}}]
)
def test_nothing_that_a_file_names_is_imported(tmp_path, architecture):
    notes = {"architecture": json.dumps(architecture), "history": "[]", "value_unit": "null"}
    FORMAT.save(tmp_path / "file", {}, notes)
    with pytest.raises(ValueError, match="does not hold an agent"):
        load(tmp_path / "file")
    assert "this" not in sys.modules


class Configured(nn.Linear):
    def __init__(self, **attributes):
        super().__init__(1, 1)
        vars(self).update(attributes)


class RunningMean:
    def __init__(self, mean):
        self.mean = mean


@pytest.mark.parametrize(
    ("name", "saved", "other"),
    [
        ("activation", torch.relu, nn.functional.gelu),
        ("activation", partial(torch.clamp, max=1), partial(torch.clamp, max=2)),
        ("gains", [1, 2], [1, 3]),
        ("gains", list(range(999)), list(range(1, 1000))),
        ("masks", [torch.ones(2)], [torch.zeros(2)]),
        ("mean", np.ones(3), np.zeros(3)),
        ("scale", np.float32(1), np.float32(2)),
        ("config", {"skip": True}, {"skip": False}),
        ("config", Namespace(skip=True), Namespace(skip=False)),
        ("config", Levels("maze"), Levels("heist")),
        ("_temperature", 1.0, 0.5),
        ("statistics", RunningMean(np.ones(3)), RunningMean(np.zeros(3))),
        ("statistics", [RunningMean(torch.ones(3))], [RunningMean(torch.zeros(3))]),
    ],
)
def test_any_setting_that_differs_is_named(tmp_path, name, saved, other):
    save(Configured(**{name: saved}), tmp_path / "file")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(tmp_path / "file", Configured(**{name: copy.deepcopy(saved)}))
    with pytest.warns(UserWarning, match=f"into has {name}="):
        load(tmp_path / "file", Configured(**{name: other}))


def test_what_into_lacks_is_named_but_fusing_is_no_change(tmp_path):
    save(Configured(temperature=0.5), tmp_path / "file")
    with pytest.warns(UserWarning, match=r"lacks temperature=0\.5"):
        load(tmp_path / "file", Configured())
    for change in ("a hook", "a replaced method"):
        CHANGES[change](agent := Bimpala(3, 2, 4))
        Checkpoint(agent).save(tmp_path / "file")
        with pytest.warns(UserWarning, match="lacks a hook or a replaced forward"):
            load(tmp_path / "file", Bimpala(3, 2, 4))
    save(fuse(PaperBimpala(7, 16, 4), verbose=False), tmp_path / "file")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(tmp_path / "file", PaperBimpala(7, 16, 4))


@pytest.mark.parametrize("at_first", [{}, {"mean": None}, {"mean": 0.0}])
def test_a_tensor_that_was_measured_later_comes_back(tmp_path, at_first):
    save(Configured(mean=torch.arange(3.0)), tmp_path / "file")
    assert load(tmp_path / "file", Configured(**at_first)).mean.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="mean of into is a str"):
        load(tmp_path / "file", Configured(mean="running"))


def test_separate_weights_do_not_load_into_tied_ones(tmp_path):
    agent = called(Mine())
    agent.tied.weight = nn.Parameter(torch.ones(5, 5))
    save(agent, tmp_path / "file")
    with pytest.raises(ValueError, match="are tied, but were saved with different values"):
        load(tmp_path / "file", Mine())


@pytest.mark.filterwarnings("error")
def test_lazy_layers_are_compared_as_those_that_they_become(tmp_path):
    def make(stride=1):
        return nn.Sequential(nn.LazyConv2d(2, 3, stride), nn.LazyBatchNorm2d()).eval()

    x, first, file = FRAMES.movedim(3, 1) / 255, make(), tmp_path / "file"
    expected = first(x)
    save(first, file)
    with pytest.raises(ValueError, match="0 of into has stride="):
        load(file, make(stride=2))
    # Torch leaves the input sizes of a loaded layer at 0, even after a call.
    loaded = load(file, make())
    for _ in ("before its first call", "after it"):
        save(loaded, file)
        for into in (first, make(), loaded):
            assert torch.equal(load(file, into)(x), expected)
