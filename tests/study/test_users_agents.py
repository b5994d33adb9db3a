"""The study's tools run a user's own `forward`, whatever its layers are called."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical

import bconv
from bconv import BConv2D, Bimpala, FCBilinear, study
from bconv.agents import Checkpoint, Impala, make_agent
from bconv.envs.games import Levels
from bconv.envs.maze_engine import level_mazes, render
from bconv.evaluate import Policy, play_mazes
from bconv.report.ablation_table import ablation_table
from bconv.report.page import Picture
from bconv.report.study_page import write_study_page
from bconv.study.ablation import Outcome, fingerprint
from bconv.study.curves import Curves
from bconv.study.prefix_cache import PrefixCache
from bconv.study.study_plan import SHIPPED_CURVES
from bconv.study.untrained import untrained
from tests.nn.user_models import PaperBimpala

MAZES = list(level_mazes([0, 2, 11, 14]))
SOURCE = study.MazeSource([Levels("maze")], "easy")


class Negated(Bimpala):
    def forward(self, frames):
        logits, values = super().forward(frames)
        return -logits, values


class Inverted(Bimpala):
    def forward(self, frames):
        return super().forward(255 - frames)


class Mine(nn.Module):
    """Defined out of order, with a path around its dense layer and one head for all outputs."""

    def __init__(self, squash=False):
        super().__init__()
        self.out, self.mix = nn.Linear(12, 16), FCBilinear(4 * 7 * 7, 12, bias=True)
        self.late = BConv2D(4, 4, 3, stride=2)
        self.early = BConv2D(4, 4, 3, padding=1, bias=True, residual=True)
        self.eye = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.drop, self.around, self.spare = nn.Dropout(), nn.Linear(4, 12), nn.Linear(1, 1)
        self.squash = squash

    def forward(self, frames):
        x = self.eye(frames.permute(0, 3, 1, 2) / 32 - 3)
        y = self.mix(self.late(self.early(x)).flatten(1))
        y = self.drop(y.tanh() if self.squash else y) + self.around(x.mean((2, 3)))
        out = self.out(y)
        return 3 * out[:, :15], out[:, 15]


@pytest.fixture(scope="module")
def cheese():
    return study.cheese_examples(SOURCE.full_size(16, part=1))


def test_an_agent_that_negates_its_logits_is_scored_as_it_plays():
    agent, mazes = bconv.load("maze", into=Negated()), SOURCE.behaviour(4, "seeds")
    found = study.ablate(agent, "actions", [1], mazes, greedy=True)
    assert found.intact.success == found.rows[0].success == 0
    plain = bconv.load("maze")
    assert study.ablate(plain, "actions", [1], mazes, greedy=True).intact.success == 1
    assert fingerprint(agent, None) != fingerprint(plain, None)


def test_its_spectra_are_those_of_its_own_logits(agent):
    negated = Negated(3, 4, 8, bias=True)
    negated.load_state_dict(agent.state_dict())
    values = [study.action_spectra(each).eigenvalues.sort().values for each in (agent, negated)]
    torch.testing.assert_close(values[0], -values[1].flip(1))


def test_activations_are_those_of_an_agent_that_inverts_its_frames(agent, frames):
    inverted = Inverted(3, 4, 8, bias=True)
    inverted.load_state_dict(agent.state_dict())
    expected = study.activations(agent, 255 - frames)
    torch.testing.assert_close(study.activations(inverted, frames), expected, rtol=0, atol=0)


def test_an_impala_with_the_users_own_blocks_is_probed(cheese):
    def block():
        return nn.Sequential(nn.Conv2d(4, 3, 1), nn.GELU(), nn.Conv2d(3, 4, 1))

    agent = Impala(3, 4, 8, block, lambda inputs: nn.Linear(inputs, 8))
    before = copy.deepcopy(agent.state_dict())
    names = ["conv", "conv_seqs.1.res_block0", "conv_seqs.2.res_block0.0", "value_fc"]
    scores, probes = study.probe_layers(agent, cheese, names[::-1])
    assert [row.layer for row in scores.rows] == names
    assert [probe.weights.shape[1] for probe in probes] == [4, 4, 3, 1]
    torch.testing.assert_close(agent.state_dict(), before, rtol=0, atol=0)


def test_layers_order_and_sizes_come_from_the_forward_pass():
    agent, frames = Mine(), torch.randint(256, (130, 64, 64, 3), dtype=torch.uint8)
    found = study.activations(agent, frames)
    order = ["eye.0", "eye.1", "eye.2", "early", "late", "mix", "drop", "around", "out"]
    assert list(found) == study.layer_names(agent, frames) == order
    assert agent.training and agent.eye[1].num_batches_tracked == 0
    for count in (2, 130):  # the ReLU works in place
        assert study.activations(agent, frames[:count], "eye.1", "late")["eye.1"].min() < 0
    torch.testing.assert_close(3 * found["out"][:, :15], agent.eval()(frames)[0])
    torch.testing.assert_close(study.layer_input(agent, "early", frames), found["eye.2"])
    with pytest.raises(ValueError, match=r"does not call spare; choose one of eye\.0"):
        study.activations(agent, frames, "spare")


def test_a_module_that_is_no_agent_is_probed():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.memory = nn.Embedding(4, 6), nn.GRU(6, 5, batch_first=True)

        def forward(self, tokens):
            return self.memory(self.embed(tokens))[0][:, -1]

    tokens = torch.randint(4, (80, 3))
    examples = study.Examples(tokens, {"last": tokens[:, -1] > 1}, np.arange(80))
    scores, probes = study.probe_layers(Reader(), examples)
    assert [probe.weights.shape for probe in probes] == [(1, 3, 6), (1, 3, 5)]
    assert scores.rows[0].f1.value == 1 > scores.rows[0].shuffled.value


@pytest.mark.parametrize(
    ("target", "remove"),
    [
        *((target, False) for target in ("actions", "last-conv", "eye")),
        *((target, True) for target in ("all-convs", "early", "around")),
    ],
)
def test_an_ablation_plays_the_agents_own_episodes(target, remove):
    agent = Mine().eval()
    found = study.ablate(agent, target, [1], MAZES[:2], remove=remove)
    frames = study.ablation.typical_frames(MAZES[:2], 0)
    assert found.layers == {
        "actions": ["mix"],
        "last-conv": ["late"],
        "all-convs": ["early", "late"],
    }.get(target, [target])
    with study.ablated(agent, target, 1, remove=remove, frames=frames):
        expected = Outcome.of(play_mazes(Policy(agent), MAZES[:2]))
    assert vars(found.rows[0]).items() >= vars(expected).items()
    assert ("principal components" in ablation_table(found)) == (target in ("eye", "around"))


@torch.no_grad()
def test_the_actions_are_read_through_whatever_follows_the_dense_layer(frames):
    agent = Mine().eval()
    logits, values = agent(frames)
    with study.ablated(agent, "actions", 24):
        torch.testing.assert_close(agent(frames)[0].softmax(1), logits.softmax(1))
    with study.ablated(agent, "actions", 0):
        emptied, same_values = agent(frames)
    with study.intervene(agent, "mix", torch.zeros_like):
        torch.testing.assert_close(emptied, agent(frames)[0])
    assert torch.equal(same_values, values)
    assert study.split_decision(agent, frames[0]).reconstruction_error < 1e-5
    with pytest.raises(ValueError, match="not linear in one output of mix"):
        study.action_spectra(Mine(squash=True))


@torch.no_grad()
def test_an_agent_may_return_a_distribution(frames):
    plain = Mine().eval()
    agent = copy.deepcopy(plain)
    agent.register_forward_hook(lambda _, x, out: (Categorical(logits=out[0]), out[1]))
    with study.ablated(plain, "actions", 1), study.ablated(agent, "actions", 1):
        found, expected = agent(frames)[0].probs, plain(frames)[0].softmax(1)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_components_are_ordered_and_do_not_depend_on_a_channels_scale():
    agent, frames = PaperBimpala(3, 4, 8).double(), torch.from_numpy(render(MAZES)).double()
    layer, twin = "hidden_fc1", copy.deepcopy(agent)
    factors = 2.0 ** torch.arange(8)[:, None]
    twin.hidden_fc1.weight *= factors
    twin.hidden_fc2.weight /= factors

    def errors(agent):
        intact, found = agent(frames)[1], []
        for k in (0, 1, 3):  # four frames span three components
            with study.ablated(agent, layer, k, frames=frames):
                found.append(float((agent(frames)[1] - intact).norm()))
        return found

    assert errors(agent) == pytest.approx(errors(twin), abs=1e-12)
    assert errors(agent)[2] < 1e-9 * errors(agent)[0]


@pytest.mark.parametrize(
    ("make", "layer", "computed"),
    [
        (lambda: Bimpala(3, 4, 8), "hidden_fc", {"hidden_fc"}),
        (
            lambda: Inverted(3, 4, 8),
            "conv_seqs.2.res_block1",
            {"conv_seqs.2.res_block1", "hidden_fc"},
        ),
        (Mine, "mix", {"early", "late", "mix"}),  # `around` reads the layer before these
        (lambda: PaperBimpala(3, 4, 8), "hidden_fc2", set()),
    ],
)
def test_the_prefix_cache_skips_only_what_nothing_later_reads(
    make, layer, computed, frames, monkeypatch
):
    agent, calls = make(), Counter()
    cache = PrefixCache(agent, frames[:3], [layer])
    names = {m: n for n, m in agent.named_modules()}
    expected, kept = cache.logits(frames), study.passes.read(agent, frames, cache.taps)
    for kind in (BConv2D, FCBilinear):

        def counted(self, x, forward=kind.forward):
            calls[names[self]] += 1
            return forward(self, x)

        monkeypatch.setattr(kind, "forward", counted)
    with cache.resumed(*kept):
        torch.testing.assert_close(cache.logits(frames), expected)
    assert set(calls) == computed


def test_an_intervention_before_the_edit_counts_once(agent):
    with study.intervene(agent, "conv_seqs", lambda y: -2 * y):
        found = study.ablate(agent, "actions", [16], MAZES)
        assert found.intact == Outcome.of(play_mazes(Policy(agent), MAZES))


def test_a_compiled_agent_is_ablated(frames):
    agent = Mine().eval()
    agent.compile(backend="eager")
    before = agent(frames)[0]
    with study.intervene(agent, "mix", torch.zeros_like):
        assert not torch.allclose(agent(frames)[0], before)
    with study.substitute(agent, "mix", lambda x: x.new_zeros(len(x), 12)):
        assert not torch.allclose(agent(frames)[0], before)


@pytest.mark.parametrize("architecture", ["bimpala", "bimpala-bias", "swiglu"])
def test_the_untrained_control_is_a_new_agent(architecture):
    agent = make_agent(architecture, 3, (2, 3), 4).double()
    torch.manual_seed(5)
    fresh = make_agent(architecture, 3, (2, 3), 4).double()
    with untrained(agent, 5):
        torch.testing.assert_close(agent.state_dict(), fresh.state_dict())


def test_every_weight_of_the_control_is_drawn_again():
    agent = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)))
    agent.gains = nn.Parameter(torch.arange(9.0))
    before = copy.deepcopy(agent.state_dict())
    with untrained(agent, 1):
        assert not any(map(torch.equal, agent.state_dict().values(), before.values()))
        assert agent(torch.ones(6)).isfinite().all()


def test_the_whole_study_takes_other_names(tmp_path, monkeypatch):
    monkeypatch.setattr(Picture, "data_url", lambda _: "")  # slow, and tested elsewhere
    plan = study.StudyPlan(levels=2, probe_mazes=40, held_out="seeds", layer="early")
    found = study.run_study(Checkpoint(Mine(squash=True)), tmp_path / "study", plan)
    assert (found.subject.architecture, found.decision) == ("Mine", None)
    write_study_page(tmp_path / "page.html", "mine", found, Curves.load(SHIPPED_CURVES))
    assert "The layer early can be probed" in (tmp_path / "page.html").read_text()


class Odd(nn.Module):
    """An agent with one habit that ours lack."""

    def __init__(self, habit=""):
        super().__init__()
        self.habit, self.eye = habit, nn.Conv2d(3, 4, 16, 16)
        self.block, self.critic_block = BConv2D(4, 4, 1, residual=True), BConv2D(4, 4, 1)
        self.tokens, self.dense, self.critic = FCBilinear(4, 4), *(FCBilinear(64, 6) for _ in "ab")
        self.head = nn.Linear(6, 7 if habit == "seven actions" else 15)

    def forward(self, frames):
        seen = self.eye(frames.permute(0, 3, 1, 2) / 32 - 4)
        x = self.block(self.block(seen) if self.habit == "shared" else seen)
        x = self.tokens(x.flatten(2).mT) if self.habit == "tokens" else x
        logits = self.head(self.dense(x.flatten(1)))
        if self.habit == "in place":
            logits /= 4
        return logits, self.critic(self.critic_block(seen).flatten(1)).sum(1)


@torch.no_grad()
@pytest.mark.parametrize("habit", ["", "in place", "hooked"])
def test_the_policys_layers_are_ablated_and_not_the_critics(habit, frames):
    agent = Odd(habit)
    if habit == "hooked":
        agent.dense.register_forward_hook(lambda _, x, y: 3 * y)
    for target, layer, change in (
        ("actions", "dense", lambda x: x.new_zeros(len(x), 6)),
        ("last-conv", "block", lambda x: x),
    ):
        with study.substitute(agent, layer, change):
            expected = agent(frames)[0]
        with torch.inference_mode(), study.ablated(agent, target, 0):
            torch.testing.assert_close(agent(frames)[0], expected)
    agent.dense = nn.Linear(64, 6)
    with pytest.raises(ValueError, match="no such layer on which its logits depend"):
        study.action_spectra(agent)


@torch.no_grad()
def test_a_layer_with_its_own_forward_is_not_read_from_its_weights(frames):
    class Halved(BConv2D):
        def forward(self, x):
            return super().forward(x) / 2

    agent = Odd()
    agent.block = Halved(4, 4, 1)
    logits = agent(frames)[0]
    for target, everything in (("all-convs", 2), ("block", 4)):
        with study.ablated(agent, target, everything, frames=frames):
            torch.testing.assert_close(agent(frames)[0], logits)
    probe = study.Probe("block", "any", [0, 1], torch.ones(1, 4, 4, 4), torch.ones(1))
    with pytest.raises(ValueError, match="block has a forward of its own"):
        study.probe_filters(agent, probe)


@torch.no_grad()
def test_the_channels_of_tokens_lie_on_the_last_axis(frames):
    agent = Odd("tokens")
    mean = study.activations(agent, frames, "tokens")["tokens"].mean(0).expand(5, 16, 4)
    with study.ablated(agent, "tokens", 2, remove=True, frames=frames):
        torch.testing.assert_close(study.activations(agent, frames, "tokens")["tokens"], mean)
    assert study.find_circuit(agent, MAZES[:2], MAZES[2:]).graph.nodes
    probe = study.Probe("tokens", "any", [0, 1], torch.ones(1, 4, 4), torch.ones(1))
    with pytest.raises(ValueError, match="only on a convolution's map or on one vector"):
        study.probe_filters(agent, probe)
    agent.tokens = nn.Linear(4, 4)
    with study.ablated(agent, "tokens", 1, frames=frames):
        y = study.activations(agent, frames, "tokens")["tokens"]
    assert torch.linalg.matrix_rank((y - y.mean(0)).flatten(0, 1), rtol=1e-4) == 1


def test_what_would_be_measured_wrongly_is_refused(frames, tmp_path):
    plan = study.StudyPlan(levels=1, probe_mazes=40, held_out="seeds", layer="block")
    for habit, message in (("shared", "calls block 2 times"), ("seven actions", "has 7 logits")):
        with pytest.raises(ValueError, match=message):
            study.ablate(Odd(habit), "block", [1], MAZES[:1], remove=True)
        with pytest.raises(ValueError, match=message):
            study.run_study(Checkpoint(Odd(habit)), tmp_path / "study", plan)
        assert not any(tmp_path.iterdir())
    relu = nn.ReLU()
    with (
        pytest.raises(ValueError, match="calls 0 2 times"),
        study.ablated(nn.Sequential(relu, nn.Linear(3, 3), relu), "0", 1, frames=torch.ones(4, 3)),
    ):
        pass


@torch.no_grad()
def test_a_part_of_torchs_transformer_is_substituted():
    model, x = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True).eval(), torch.randn(2, 3, 4)
    with study.intervene(model, "linear1", torch.zeros_like):
        expected = model(x)
    with study.substitute(model, "linear1", lambda x: x.new_zeros(2, 3, 6)):
        torch.testing.assert_close(model(x), expected)


def test_a_module_that_works_in_place_leaves_the_frames_alone():
    frames = -torch.ones(2, 3)
    study.activations(nn.Sequential(nn.ReLU(inplace=True)), frames)
    assert (frames == -1).all()


def test_the_control_gives_back_weights_that_a_reset_assigns_anew():
    class Assigning(nn.Module):
        def reset_parameters(self):
            self.weight, self.mask = nn.Parameter(torch.randn(3)), torch.randn(3)

    agent = Assigning()
    agent.reset_parameters()
    with torch.inference_mode():
        agent.last_output = torch.ones(1)
    weight, before = agent.weight, torch.cat([agent.weight, agent.mask])
    with untrained(agent, 1):
        assert not torch.isin(torch.cat([agent.weight, agent.mask]), before).any()
    assert agent.weight is weight
    assert torch.equal(torch.cat([agent.weight, agent.mask]), before)


def test_a_study_does_not_resume_with_another_loose_tensor():
    agent = Odd()
    agent.mask = torch.ones(2)
    before = fingerprint(agent, None)
    agent.mask = torch.zeros(2)
    assert fingerprint(agent, None) != before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_what_is_recorded_or_patched_in_survives_a_layer_that_works_in_place(mode):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    x, patch = torch.randn(5, 4), -torch.ones(5, 8)
    with mode():
        with study.record(model, "0") as outputs, study.record(model, "1", inputs=True) as inputs:
            model(x)
            assert torch.equal(outputs["0"], model[0].forward(x))
            assert torch.equal(inputs["1"], outputs["0"])
        with study.intervene(model, "0", lambda y: patch):
            model(x)
    assert (patch == -1).all()


def test_a_recorded_output_has_a_gradient_from_the_models():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1))
    with study.record(model, "1") as seen:
        y = model(torch.randn(1, 4))
    assert torch.equal(torch.autograd.grad(y, seen["1"])[0], model[2].weight)


@pytest.mark.parametrize("training", [False, True])
def test_the_control_of_a_spectral_norm_is_normalised(training):
    torch.manual_seed(0)
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)))
    before = study.activations(model.train(training), torch.eye(16), "0")["0"]
    with untrained(model, 0):
        weight = study.activations(model, torch.eye(16), "0")["0"] - model[0].bias
        assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=0.05)
    assert torch.equal(study.activations(model, torch.eye(16), "0")["0"], before)
    assert all(layer.training == training for layer in model.modules())


def test_a_study_tells_agents_apart_by_their_imaginary_parts():
    agent = nn.Linear(2, 2, dtype=torch.complex64)
    before = fingerprint(agent, None)
    agent.weight.data += 1j
    assert fingerprint(agent, None) != before
