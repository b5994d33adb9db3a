"""Users' own agents and Gymnasium environments, through every command."""

import json
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minigrid.wrappers import RGBImgPartialObsWrapper
from PIL import Image
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn.utils import parametrizations

from bconv import Bimpala, load
from bconv.agents import Checkpoint, Stage, make_agent
from bconv.agents.impala import ARCHITECTURES
from bconv.cli import main
from bconv.envs.games import Levels
from bconv.envs.gymnasium import TEST_SEEDS, TRAINING_SEEDS, GymnasiumEnv
from bconv.evaluate import Policy, evaluate_env, play_levels
from bconv.report.learning_curves import plot_learning_curves
from bconv.study.curves import Curves
from bconv.train.clock import Clock
from bconv.train.forward import DivergedError
from bconv.train.hidden_weights import hidden_weights
from bconv.train.run import open_run, train
from bconv.train.snapshot import Snapshot
from tests.nn.user_models import PaperBimpala
from tests.train.own import MINIGRID, Agent, Lamps
from tests.train.support import SMALL_AGENT, flags, outcome, weights

BRIEF = {"steps": 128, "envs": 4, "rollout": 8, "epochs": 1, "minibatches": 2, "device": "cpu"}
OWN = ["--agent=tests.train.own:Agent", f"--env={MINIGRID}"]


def lamps_with(**attributes):
    return type("Lamps", (Lamps,), attributes)


def observing(space):
    return lamps_with(observation_space=space, light=lambda self: space.low)


def test_a_module_learns_in_place_and_loads_again(tmp_path):
    agent = Agent((3, 4, 1), 3)
    settings = BRIEF | {"steps": 3000, "envs": 8, "learning_rate": 1e-2, "discount": 0.5}
    assert train(tmp_path, agent=agent, env=Lamps, **settings) is agent
    saved = Checkpoint.load(tmp_path, into=Agent((3, 4, 1), 3))
    assert saved.history == [Stage("ppo", None, 3008, env="tests.train.own:Lamps")]
    assert torch.equal(weights(saved.agent), weights(agent))
    statistics = agent.body[1].running_mean.clone()
    found = evaluate_env(Policy(agent), Lamps, 100).sets["unseen_seeds"]
    assert found.agent.mean_return.value > 4.5 > 2.5 > found.random.mean_return.value
    assert agent.training
    assert torch.equal(agent.body[1].running_mean, statistics)


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_minigrid_resumes_exactly(tmp_path, optimiser):
    settings = BRIEF | {"agent": Agent, "env": MINIGRID, "optimiser": optimiser}
    train(tmp_path / "whole", **settings)
    train(tmp_path / "parts", **settings | {"steps": 64})
    train(tmp_path / "parts", **settings, resume=True)
    whole, parts = (outcome(tmp_path / n, Agent((7, 7, 3), 7)) for n in ("whole", "parts"))
    assert whole == parts
    assert ("body.4.weight.momentum" in whole) == (optimiser == "muon")


def test_an_environment_that_ignores_its_seed_starts_new_episodes(tmp_path):
    class Unseeded(Lamps):
        def light(self):
            return np.random.default_rng().integers(256, size=(3, 4), dtype=np.uint8)

    train(tmp_path, agent=Agent, env=Unseeded, **BRIEF)
    settings = {"agent": Agent, "env": Unseeded, "steps": 160}
    with (
        pytest.warns(UserWarning, match="new episodes replace .* lead to other frames"),
        open_run(tmp_path, settings, resume=True, device="cpu") as run,
    ):
        assert [metrics.mean_length for metrics in run.updates()] == [5]


@pytest.mark.parametrize("terminates", [False, True])
def test_only_a_truncated_episode_is_bootstrapped_from_its_last_frame(tmp_path, terminates):
    class Counter(Lamps):
        def light(self):
            return np.full((3, 4), self.steps, np.uint8)

        def step(self, action):
            frame, _, _, truncated, info = super().step(action)
            return frame, 0.0, terminates and truncated, truncated, info

    class Reader(nn.Linear):
        def forward(self, frames):
            count = frames[:, 0, 0].float()
            return super().forward(count), count

    settings = {"agent": Reader(1, 3), "env": Counter, "discount": 0.5, "gae_lambda": 0.0}
    with open_run(tmp_path, settings | {"envs": 2, "rollout": 6}, device="cpu") as run:
        samples, _ = run.trainer.play(run.trainer.generator(), Clock())
    last = 0 if terminates else 2.5
    assert samples.returns.view(6, 2).T.tolist() == [[0.5, 1, 1.5, 2, last, 0.5]] * 2


def test_our_architectures_take_the_environments_frames_and_actions(tmp_path):
    def pixels():
        return RGBImgPartialObsWrapper(gymnasium.make(MINIGRID), tile_size=3)

    train(tmp_path, env=pixels, **BRIEF, **SMALL_AGENT)
    logits, _ = load(tmp_path)(torch.zeros(2, 21, 21, 3, dtype=torch.uint8))
    assert logits.shape == (2, 7)
    with pytest.raises(ValueError, match=r"must map uint8 frames \[3, 64, 64, 3\]"):
        train(tmp_path / "maze", init=tmp_path, **BRIEF)


def test_frames_of_floats_reach_an_own_agent(tmp_path):
    floats = lamps_with(observation_space=spaces.Box(0, 255, (3, 4), np.float64))
    with open_run(tmp_path, {"agent": Agent, "env": floats, "envs": 2}, device="cpu") as run:
        assert run.trainer.collector.frames.dtype == torch.float32


def test_a_subclass_trains_on_procgen_and_is_taken_over(tmp_path):
    class Negated(Bimpala):
        def forward(self, frames):
            logits, values = super().forward(frames)
            return -logits, values

    first = train(tmp_path / "first", agent=Negated(3, 4, 8), method="imitate", **BRIEF)
    with pytest.raises(ValueError, match="give it again with --agent"):
        train(tmp_path / "second", init=tmp_path / "first", **BRIEF)
    settings = {"agent": Negated(3, 4, 8), "init": tmp_path / "first", "envs": 16, "rollout": 4}
    with open_run(tmp_path / "second", settings, device="cpu") as run:
        assert torch.equal(weights(run.agent), weights(first))
        assert run.trainer.value_unit == pytest.approx(10)


def test_the_commands(tmp_path, capsys):
    out = f"--out={tmp_path}/run"
    assert main(["train", *OWN, *flags(BRIEF), out]) == 0
    for given, missing in zip(OWN, ["--env", "--agent"], strict=True):
        assert main(["train", "--resume", given, out]) == 1
        assert main(["eval", f"{tmp_path}/run", "--env=minigrid:MiniGrid-Empty-5x5-v0"]) == 1
        assert f"give it again with {missing}" in capsys.readouterr().err
    assert main(["train", "--resume", OWN[0], "--env=MiniGrid-Empty-5x5-v0", out]) == 1
    assert "only steps can change" in capsys.readouterr().err
    assert main(["train", "--resume", *OWN, "--steps=160", out]) == 0
    capsys.readouterr()
    gif = tmp_path / "play.gif"
    assert main(["eval", f"{tmp_path}/run", *OWN, "--levels=2", "--json", f"--gif={gif}"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["game"], found["engine"]) == (MINIGRID, "gymnasium")
    assert found["sets"]["unseen_seeds"]["agent"]["episodes"] == 2
    with Image.open(gif) as picture:
        assert picture.n_frames > 1


def test_a_sweep_of_an_agent_in_the_current_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_nets.py").write_text("from tests.train.own import Agent as Mine, Lamps\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["sweep", "--agent=my_nets:Mine", "--env=my_nets:Lamps", *flags(BRIEF), "--out=out"]
    assert main([*command, "--seeds=1"]) == main([*command, "--seeds=2"]) == 0
    assert "2 of 2" in capsys.readouterr().out
    assert [path.name for path in sorted(tmp_path.glob("out/Lamps/Mine/*"))] == ["seed0", "seed1"]
    assert main([*command, "--width=8"]) == 1
    assert "agent takes the place of width" in capsys.readouterr().err

    # The same sweep grows by an architecture, to which alone the sizes apply, and by an agent.
    done = (tmp_path / "out/Lamps/Mine/seed0/checkpoint.safetensors").stat().st_mtime_ns
    more = ["--architectures=relu", *flags(SMALL_AGENT), "--agent=tests.train.own:Agent"]
    assert main([*command, "--seeds=1", *more]) == 0
    assert (tmp_path / "out/Lamps/Mine/seed0/checkpoint.safetensors").stat().st_mtime_ns == done
    assert load(tmp_path / "out/Lamps/relu/seed0").width == SMALL_AGENT["width"]
    results = Curves.load(tmp_path / "out/curves.json")
    finished = {curve.architecture: curve.finished_seeds for curve in results.curves}
    assert finished == {"relu": 1, "Mine": 1, "Agent": 1}
    assert results.settings["agent"] == "my_nets:Mine tests.train.own:Agent"
    assert results.settings["width"] == SMALL_AGENT["width"]
    (legend,) = plot_learning_curves(results).legends
    assert [text.get_text() for text in legend.get_texts()] == list(finished)
    assert len({line.get_color() for line in legend.get_lines()}) == 3


def test_what_a_run_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_file.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    train(tmp_path, agent=Agent, env=Lamps, **BRIEF)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("tests.train.own:Agent", "named_in_a_file:Agent"))
    with pytest.raises(ValueError, match="imports nothing that a file names"):
        train(tmp_path, resume=True, env=Lamps)
    train(tmp_path, resume=True, agent=Agent, env=Lamps, steps=160, device="cpu")
    assert Snapshot.load(tmp_path / "state.safetensors", Agent((3, 4, 1), 3)).updates == 5


class Plain(nn.Module):
    """`finish` makes the outputs from the logits and the values."""

    def __init__(self, finish=lambda *outputs: outputs):
        super().__init__()
        self.eyes, self.middle, self.decoder = nn.Linear(12, 8), nn.Linear(8, 8), nn.Linear(8, 12)
        self.heads, self.finish = nn.Linear(8, 4), finish

    def forward(self, frames):
        # In place, where the frames are floats already.
        outputs = self.heads(self.middle(self.eyes(frames.float().div_(255).flatten(1))))
        return self.finish(outputs[:, :3], outputs[:, 3])


class Lookup(nn.Embedding):
    def forward(self, pixels):
        return super().forward((pixels > 0).long()).sum(1)


class Returns(nn.Linear):
    def __init__(self, result):
        super().__init__(1, 1)
        self.result = result

    def forward(self, frames):
        return self.result(torch.zeros(len(frames), 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "must observe an image"),
        ({"env": "Nowhere-v0"}, "could not be made: .*Nowhere"),
        ({"env": "no_such_module:Game-v0"}, "could not be imported"),
        ({"env": Lamps()}, "a function that makes an environment"),
        ({"env": dict}, "must make one gymnasium.Env; got a dict"),
        ({"env": partial(lambda same: same, Lamps())}, "a new environment in each call"),
        ({"env": lamps_with(action_space=spaces.Box(0, 1))}, "must have Discrete actions"),
        ({"env": lamps_with(light=lambda self: np.zeros((5, 5)))}, r"but gave \[5, 5, 1\]"),
        ({"env": lamps_with(light=lambda self: np.full((3, 4), 0.5))}, "uint8 .* gave float64"),
        ({"env": lamps_with(reset=lambda self, seed: self.frame)}, "reset.* failed"),
        ({"env": lamps_with(step=lambda self, a: (self.frame, 0, False, {}))}, "step.* failed"),
        ({"agent": Plain(lambda x, v: (x.softmax(1), v))}, "returns probabilities"),
        ({"agent": Plain(lambda x, v: (x.tanh().mul_(2), v))}, "backward pass.* inplace"),
        ({"agent": Plain(lambda x, v: (x.detach(), v.detach()))}, "backward pass"),
        ({"agent": Plain(lambda x, v: (Normal(x, 1), v))}, "returned Normal and"),
        ({"agent": Plain(lambda x, v: (Categorical(logits=x[:, :2]), v))}, r"returned \[3, 2\]"),
        (
            {"agent": Plain(lambda x, v: (Categorical(x.new_tensor([2, -1]), None, True), v))},
            "Simplex",
        ),
        ({"agent": Plain(lambda x, v: (x + torch.tensor([0, 1, 1]).log(), v))}, "with -1e8"),
        ({"agent": "Agent"}, "as module:name"),
        ({"agent": "tests.train.own:Nothing"}, "as module:name"),
        ({"agent": "tests.train.own:SHARED"}, "as module:name"),
        ({"agent": nn.Linear}, "could not be made"),
        ({"agent": {}}, "must give a torch.nn.Module; got dict"),
        ({"agent": nn.Linear(1, 4)}, "it raised RuntimeError"),
        ({"agent": Returns(lambda x: x)}, r"it returned \[3, 3\]$"),
        ({"agent": Returns(lambda x: (x[:, :2], x[:, 0]))}, r"returned \[3, 2\] and \[3\]"),
        ({"agent": Returns(lambda x: (x, x[:, 0])).requires_grad_(False)}, "no weights to train"),
        ({"width": 8}, "agent takes the place of width"),
        ({"game": "heist"}, "env takes the place of game"),
        ({"method": "imitate"}, "only maze"),
        ({"agent": None, "env": observing(spaces.Box(0, 9, (3, 8, 8), "B"))}, "take uint8 frames"),
        ({"agent": None, "env": observing(spaces.Box(0, 1, (8, 8, 3)))}, "take uint8 frames"),
    ],
)
def test_the_wrong_kind_is_refused_before_any_file(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **{"agent": Agent, "env": Lamps} | BRIEF | settings)
    assert not list(tmp_path.iterdir())


def test_training_and_evaluation_draw_other_seeds():
    seeds = []

    class Noting(Lamps):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    source = GymnasiumEnv(Noting)
    seeds.clear()  # of its trial
    games = source.batch(4, seed=0)
    for _ in range(10):
        games.step(np.zeros(4, np.int64))
    assert len({seed for seed in seeds if seed in TRAINING_SEEDS}) == len(seeds) == 12
    seeds.clear()
    evaluate_env(Policy(None), Noting, 4)
    assert all(seed in TEST_SEEDS for seed in seeds)
    assert seeds[1:9] == seeds[9:]  # the agent's, and the random policy's


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_muon_takes_the_same_layers_of_our_agents_as_stored_runs_expect(architecture):
    agent = make_agent(architecture, 3, 4, 8)
    inner = {n for n, _ in agent.named_parameters() if n.startswith(("conv_seqs.", "hidden_fc."))}
    found = hidden_weights(agent, torch.zeros(2, 64, 64, 3, dtype=torch.uint8))
    assert found == {name for name in inner if "weight" in name}


def test_muon_says_when_it_has_nothing_to_train(tmp_path):
    agent = Returns(lambda x: (x + agent.bias, x[:, 0]))
    settings = {"agent": agent, "env": Lamps, "optimiser": "muon"}
    with pytest.warns(UserWarning, match="Adam trains all"), open_run(tmp_path, settings):
        pass


def test_muon_finds_hidden_layers_whatever_their_names_and_order():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.pi, self.v = (
                nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, n))
                for n in (4, 1)
            )
            self.mix, self.eyes = nn.Linear(4, 4), nn.Linear(3, 4)
            self.places, self.offsets = nn.Embedding(1, 4), nn.Parameter(torch.zeros(1, 4))

        def forward(self, frames):
            x = self.eyes(frames) + self.places(torch.zeros(1).long()) + self.offsets
            x = x + self.mix(x)
            return self.pi(x).log_softmax(1), self.v(x).squeeze(1)

    found = {name.removesuffix(".weight") for name in hidden_weights(Towers(), torch.ones(2, 3))}
    assert found == {"mix", "pi.0", "pi.2", "v.0", "v.2"}


def test_an_agent_may_write_to_its_frames(tmp_path):
    floats = lamps_with(observation_space=spaces.Box(0, 255, (3, 4)))
    first, second = (
        train(tmp_path / name, agent=Plain, env=env, **BRIEF)
        for name, env in (("floats", floats), ("bytes", Lamps))
    )
    assert torch.equal(weights(first), weights(second))


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_frozen_and_unused_weights_stay_as_they_are(tmp_path, optimiser):
    agent = Plain()
    agent(torch.ones(1, 12))[1].backward()  # as earlier training leaves it
    agent.eyes.weight.requires_grad_(False)
    before = {name: weight.clone() for name, weight in agent.named_parameters()}
    train(tmp_path, agent=agent, env=Lamps, optimiser=optimiser, **BRIEF)
    same = {name for name, w in agent.named_parameters() if torch.equal(w, before[name])}
    assert same == {"eyes.weight", "decoder.weight", "decoder.bias"}


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_a_categorical_trains_and_plays_as_its_logits_do(tmp_path, optimiser):
    finishes = {
        "logits": lambda x, v: (x, v),
        "distribution": lambda x, v: (Categorical(logits=x), v),
        "probabilities": lambda x, v: [Categorical(probs=x.softmax(1)), v],
    }
    settings = BRIEF | {"env": Lamps, "optimiser": optimiser, "learning_rate": 1e-2}
    plain, *others = (
        train(tmp_path / name, agent=partial(Plain, finish), **settings)
        for name, finish in finishes.items()
    )
    for agent in others:
        torch.testing.assert_close(weights(agent), weights(plain), rtol=1e-3, atol=1e-4)
        assert evaluate_env(Policy(agent), Lamps, 8) == evaluate_env(Policy(plain), Lamps, 8)


def test_the_papers_agent_trains_resumes_and_plays(tmp_path):
    settings = BRIEF | {"agent": partial(PaperBimpala, 3, 4, 8), "steps": 32, "precision": "bf16"}
    train(tmp_path, **settings)
    train(tmp_path, **settings | {"steps": 64}, resume=True)
    agent = load(tmp_path, into=PaperBimpala(3, 4, 8))
    assert len(play_levels(Policy(agent), Levels("starpilot"), 1)) == 1


def test_a_categorical_of_nan_is_a_diverged_run(tmp_path):
    # torch.compile turns the default validation off, for the whole process.
    agent = Plain(lambda x, v: (Categorical(logits=x, validate_args=True), v))
    settings = {"agent": agent, "env": Lamps, "envs": 2, "rollout": 8}
    with open_run(tmp_path, settings, device="cpu") as run:
        updates = run.updates()
        next(updates)
        agent.heads.bias.data[0] = torch.nan
        with pytest.raises(DivergedError, match="update 2: the agent's output is not finite"):
            next(updates)
    with pytest.raises(FloatingPointError, match="NaN or invalid"):
        play_levels(Policy(agent), GymnasiumEnv(Lamps), 1)


def test_the_trial_leaves_the_agent_as_it_was(tmp_path):
    agent = Agent((3, 4, 1), 3)
    with open_run(tmp_path, {"agent": agent, "env": Lamps, "envs": 2}, device="cpu"):
        assert agent.body[1].num_batches_tracked == 0
        assert all(weight.grad is None for weight in agent.parameters())


def in_layout(layout):
    """`Plain`, whose weights have the same values and another order in memory."""
    agent = Plain()
    for layer in (agent.eyes, agent.middle):
        layer.weight.data = layout(layer.weight.data)
    return agent


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
@pytest.mark.parametrize(
    "layout",
    [lambda w: w.T.contiguous().T, lambda w: torch.cat([w, w], 1)[:, : w.shape[1]]],
    ids=["transposed", "sliced"],
)
def test_weights_that_are_not_contiguous_train_and_resume_alike(tmp_path, layout, optimiser):
    settings = BRIEF | {"env": Lamps, "optimiser": optimiser, "learning_rate": 1e-2}
    plain = train(tmp_path / "plain", agent=Plain, **settings)
    settings["agent"] = partial(in_layout, layout)
    whole = train(tmp_path / "whole", **settings)
    train(tmp_path / "parts", **settings | {"steps": 64})
    parts = train(tmp_path / "parts", **settings, resume=True)
    assert torch.equal(weights(parts), weights(whole))
    torch.testing.assert_close(weights(whole), weights(plain), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "eyes",
    [
        # A minibatch has one sample more than a pass holds.
        lambda: nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8)),
        # It divides by each frame's deviation.
        lambda: nn.Sequential(nn.LayerNorm(12, eps=0), nn.Linear(12, 8)),
        lambda: Lookup(2, 8, sparse=True),
    ],
    ids=["batch norm", "standardised frames", "sparse gradients"],
)
def test_other_first_layers_train(tmp_path, eyes):
    agent = Plain(lambda x, v: (Categorical(logits=x, validate_args=True), v))
    agent.eyes = eyes()
    before = weights(agent.eyes)
    train(tmp_path, agent=agent, env=Lamps, samples_per_pass=15, **BRIEF)
    assert not torch.equal(weights(agent.eyes), before)


def test_a_command_asks_for_what_was_left_out_though_the_rest_would_not_fit(tmp_path, capsys):
    floats = lamps_with(observation_space=spaces.Box(0, 255, (3, 4)))
    train(tmp_path / "run", agent=Agent, env=floats, **BRIEF)
    for out, start in (("run", {"resume": True}), ("new", {"init": tmp_path / "run"})):
        with pytest.raises(ValueError, match="give it again with --agent"):
            train(tmp_path / out, env=floats, **start)
    assert main(["eval", f"{tmp_path}/run", OWN[0]]) == 1
    assert "give it again with --env" in capsys.readouterr().err


def test_a_run_resumes_with_other_layers_frozen(tmp_path):
    settings = BRIEF | {"env": Lamps, "optimiser": "muon"}
    first, second = train(tmp_path, agent=Plain, **settings | {"steps": 64}), Plain()
    second.eyes.requires_grad_(False)  # so the next layer is the first, and passes to Adam
    train(tmp_path, agent=second, resume=True, **settings)
    assert torch.equal(second.eyes.weight, first.eyes.weight)
    assert not torch.equal(second.middle.weight, first.middle.weight)


class Fourier(Plain):
    def __init__(self):
        super().__init__()
        self.middle = nn.Linear(5, 5, dtype=torch.complex64)

    def forward(self, frames):
        spectrum = torch.fft.rfft(self.eyes(frames.flatten(1) / 255))
        outputs = self.heads(torch.fft.irfft(self.middle(spectrum)))
        return outputs[:, :3], outputs[:, 3]


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
@pytest.mark.filterwarnings("ignore:muon has nothing")
def test_complex_weights_keep_their_imaginary_parts(tmp_path, optimiser):
    settings = BRIEF | {"agent": Fourier, "env": Lamps, "optimiser": optimiser}
    whole = train(tmp_path / "whole", **settings)
    early = train(tmp_path / "parts", **settings | {"steps": 64})
    assert torch.equal(weights(train(tmp_path / "parts", **settings, resume=True)), weights(whole))
    assert not torch.equal(whole.middle.weight.imag, early.middle.weight.imag)
    own = ["--agent=tests.train.test_own:Fourier", "--env=tests.train.own:Lamps"]
    assert main(["eval", str(tmp_path / "whole"), *own, "--levels=2"]) == 0


@pytest.mark.parametrize(
    ("norm", "name"),
    [
        (parametrizations.weight_norm, "middle.parametrizations.weight.original1"),
        (parametrizations.spectral_norm, "middle.parametrizations.weight.original"),
        (nn.utils.spectral_norm, "middle.weight_orig"),
    ],
)
def test_normalised_weights_train_with_muon_in_bfloat16(tmp_path, norm, name):
    agent = Plain()
    for layer in (agent.eyes, agent.middle, agent.heads):
        norm(layer)
    agent.decoder = nn.LayerNorm([3, 4])
    before = agent.get_parameter(name).clone()
    train(tmp_path, agent=agent, env=Lamps, optimiser="muon", precision="bf16", **BRIEF)
    slots = Snapshot.load(tmp_path / "state.safetensors", agent).optimiser
    assert [key for key in slots if key.endswith(".momentum")] == [f"{name}.momentum"]
    assert not torch.equal(agent.get_parameter(name), before)


def test_an_environment_is_blamed_for_its_nan(tmp_path):
    def spoilt(place):
        def step(self, action):
            results = list(Lamps.step(self, action))
            results[place] = results[place] * (np.nan if self.steps == 3 else 1)
            return results

        return lamps_with(step=step, observation_space=spaces.Box(0, 255, (3, 4)))

    with pytest.raises(DivergedError, match="environment gave frames with NaN"):
        train(tmp_path / "frames", agent=Plain, env=spoilt(0), **BRIEF)
    with pytest.raises(ValueError, match="rewards must be finite; it gave nan"):
        train(tmp_path / "rewards", agent=Plain, env=spoilt(1), **BRIEF)
    with pytest.raises(ValueError, match="rewards must be finite; it gave nan"):
        evaluate_env(Policy(None), spoilt(1), 2)
