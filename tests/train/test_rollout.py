import contextvars

import numpy as np
import pytest
import torch
from torch import nn

from bconv.envs.vector import make_environments
from bconv.nn import BConv2D
from bconv.train import games, rollout
from bconv.train.actor import Actor
from bconv.train.clock import Clock
from bconv.train.cuda_graphs import Graphed, _Graph
from bconv.train.forward import at_precision
from bconv.train.run import train
from tests.train.support import SHORT, make_trainer, needs_gpu, outcome

DEVICES = ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.triton])]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Two groups of games, and results that arrive only once they are waited for.

    Gives the set of the downloads under way.
    """
    under_way = set()

    def download(tensor, into):
        def wait():
            into.copy_(result)
            under_way.discard(wait)

        result = tensor.clone()
        into.fill_(torch.nan)
        under_way.add(wait)
        return wait

    monkeypatch.setitem(games.GROUPS, "cpu", 2)
    if not torch.cuda.is_available():
        monkeypatch.setattr(rollout, "download", download)
    return under_way


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "envs"), [("fp32", 5), ("bf16", 4)])
def test_a_rollout_equals_one_step_after_another(as_on_a_gpu, device, precision, envs):
    trainer = make_trainer(device, envs=envs, precision=precision, learning_rate=1e-2)
    trainer.agent.logits_fc.weight.data *= 300  # so that the frames decide the actions
    trainer.update()  # graphs and narrow weights must follow this change
    twin = make_environments(trainer.config.training_levels(), envs, seed=1)
    twin.restore(trainer.collector.states())
    played = trainer.collector.collect(trainer.generator(), Clock())

    noise = -torch.empty(16, envs, 15).exponential_(generator=trainer.generator()).log()
    sizes = [len(frames) for frames in trainer.collector.latest_frames()]
    assert sizes == [envs - 2, 2]

    @torch.no_grad()
    def infer(frames):
        parts = map(trainer.learner.forward, torch.from_numpy(frames).to(device).split(sizes))
        return map(torch.cat, zip(*parts, strict=True))

    frames = twin.first_frames()
    for t in range(16):
        logits, values = infer(frames)
        assert np.array_equal(played.frames[t].cpu(), frames)
        torch.testing.assert_close(played.log_policy[t], logits.log_softmax(1))
        torch.testing.assert_close(played.values[t], values)
        actions = (logits.cpu() + noise[t]).argmax(1)
        assert torch.equal(played.actions[t].cpu(), actions)
        frames, rewards, ended = twin.step(actions.numpy())
        assert np.array_equal([played.rewards[t], played.ended[t]], [rewards, ended])
    torch.testing.assert_close(played.values[-1], list(infer(frames))[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches the stand-in for a GPU")
def test_games_step_while_the_other_group_is_inferred(as_on_a_gpu):
    trainer, seen = make_trainer(), []
    for group in trainer.collector.groups:

        def step(actions, step=group.step):
            seen.append(len(as_on_a_gpu))
            return step(actions)

        group.step = step
    trainer.update()
    assert seen == [1] * 2 * 16
    assert not as_on_a_gpu


@pytest.mark.parametrize("method", ["ppo", "imitate"])
def test_groups_resume_exactly_and_under_another_grouping(
    tmp_path, monkeypatch, as_on_a_gpu, method
):
    settings = SHORT | {"method": method, "schedule": "constant", "device": "cpu", "envs": 5}
    train(tmp_path / "whole", **settings | {"steps": 160})
    train(tmp_path / "parts", **settings | {"steps": 80})
    train(tmp_path / "parts", resume=True, steps=160, device="cpu")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")

    train(tmp_path / "whole", resume=True, steps=240, device="cpu")
    monkeypatch.setitem(games.GROUPS, "cpu", 1)
    train(tmp_path / "parts", resume=True, steps=240, device="cpu")
    whole, parts = (outcome(tmp_path / name) for name in ("whole", "parts"))
    assert parts["episodes"] == whole["episodes"]
    for name in ("entropy", "value_loss"):
        assert parts["metrics"][-1][name] == pytest.approx(whole["metrics"][-1][name], rel=1e-3)


def test_each_group_learns_its_own_answers(as_on_a_gpu):
    trainer = make_trainer(method="imitate", envs=5, discount=0.5)
    left = np.concatenate([teacher.guide.steps_left() for teacher in trainer.labelled_games])
    lessons, _ = trainer.play(trainer.generator(), Clock())
    assert lessons.returns[:5].tolist() == pytest.approx(0.5 ** (left - 1.0))
    assert len(set(trainer.collector.states())) == 5


@needs_gpu
@pytest.mark.triton
def test_games_beside_a_gpu_draw_into_pinned_memory():
    groups = make_trainer("cuda").collector.groups
    assert [torch.from_numpy(g.first_frames()).is_pinned() for g in groups] == [True, True]


def test_a_rollout_narrows_its_weights_once():
    trainer, seen = make_trainer(precision="bf16"), []
    layer, before = trainer.agent.hidden_fc, list(trainer.agent.parameters())
    layer.register_forward_pre_hook(lambda module, x: seen.append(module.weight_u))
    trainer.collector.collect(trainer.generator(), Clock())
    assert [weight.dtype for weight in set(seen)] == [torch.bfloat16]
    with pytest.raises(KeyboardInterrupt), trainer.collector.actor.prepared():
        raise KeyboardInterrupt
    assert list(map(id, trainer.agent.parameters())) == list(map(id, before))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_graphs_packed_weights_follow_each_update(triton, monkeypatch, precision):
    def capture(self, inputs):
        # As a graph does, it keeps reading the packed weights that it was captured with.
        context, outputs = contextvars.copy_context(), self.function(*inputs)
        return _Graph(
            lambda: outputs[0].copy_(context.run(self.function, *inputs)[0]), inputs, outputs
        )

    if not torch.cuda.is_available():
        monkeypatch.setattr(Graphed, "_capture", capture)
    agent, x = BConv2D(2, 2, 1), torch.randn(1, 2, 2, 4)
    forward = at_precision(lambda x: (agent(x).flatten(1), x[:, 0, 0, 0]), precision)
    actor = Actor(agent, forward, precision)
    actor.graphed.enabled = True
    for _ in range(3):
        with torch.no_grad():
            agent.weight_u.normal_()
            expected = forward(x)[0]
        with actor.prepared():
            assert torch.equal(actor(x)[:, :-1], expected)
    assert len(actor._packed) == 1
    actor.release_graphs()
    assert not actor._packed


def test_weights_that_autocast_leaves_alone_stay_wide():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale = nn.Linear(3, 16), nn.Parameter(torch.rand(16))

        def forward(self, x):
            out = self.linear(x) * self.scale
            return out[:, :15], out[:, 15]

    agent, x = Scaled(), torch.randn(2, 3)
    forward = at_precision(agent, "bf16")
    actor, expected = Actor(agent, forward, "bf16"), forward(x)[0]
    with actor.prepared():
        assert torch.equal(actor(x)[:, :15], expected)
