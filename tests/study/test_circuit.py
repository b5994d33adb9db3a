"""The circuit's chapter finds a planted detector, and gives one finding for one policy."""

import json
from dataclasses import replace

import pytest
import torch

from bconv import Part, attribute, decompose, patch
from bconv.agents import Bimpala, ReluImpala
from bconv.envs.games import Levels
from bconv.envs.maze_text import parse_maze
from bconv.report import study_verdicts
from bconv.report.study_circuit import circuit_figure
from bconv.stats import Estimate
from bconv.study import MazeSource, circuit, find_circuit
from bconv.study.candidates import find_candidates
from bconv.study.circuit import Circuit
from bconv.study.concepts import MOVE_ACTIONS, best_move
from bconv.study.forks import Forks
from bconv.study.scales import scaled_spectrum
from tests.study.equivalents import FREEDOMS, channels, equivalent, numbers
from tests.study.planted import FILTER, LAYER, arenas, planted_agent

MAZES = MazeSource([Levels("maze")], "easy").full_size(10, part=3)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def planted():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(circuit, "CONVOLUTION_FILTERS", 1)
        patched.setattr(circuit, "STEP_LIMIT", 40)
        return find_circuit(planted_agent(), arenas(24, seed=1), arenas(16, seed=2))


def test_the_planted_filter_is_the_circuit(planted):
    (node,) = planted.graph.nodes
    assert node.layer == LAYER
    assert node.share == pytest.approx(1, abs=0.05)
    assert (torch.tensor(node.pattern) * FILTER[0]).sum() > 0.99


def test_patching_it_alone_restores_the_logits_and_the_behaviour(planted, tmp_path):
    row = planted.convolutions
    assert row.logits.filters.value == pytest.approx(1, abs=0.05)
    assert row.reached.filters.value == planted.intact.value > 0.9
    assert row.reached.filters.low > max(row.reached.random.high, planted.unpatched.high)
    assert abs(row.logits.random.value) < 0.05
    planted.save(tmp_path / "circuit.json")
    assert Circuit.load(tmp_path / "circuit.json") == planted
    assert len(circuit_figure(planted.graph).axes[0].images) == 5


def test_the_verdict_follows_the_numbers(planted):
    def holds(**changes):
        row = planted.convolutions
        row = replace(row, logits=replace(row.logits, **changes))
        return study_verdicts._circuit(replace(planted, convolutions=row)).holds

    assert holds() is True
    assert holds(filters=Estimate(0.4, 0.35, 0.45, 99)) is False
    assert holds(turned=Estimate(1, 0.8, 1.2, 99)) is None
    assert study_verdicts._circuit(replace(planted, unpatched=planted.intact)).holds is None


def test_at_a_fork_only_the_cheese_and_the_best_move_differ():
    forks = Forks.of(MAZES, 0, CPU)
    for maze, decoy, weights in zip(forks.mazes, forks.decoys, forks.weights, strict=True):
        assert decoy == maze.edit(cheese=decoy.cheese)
        assert weights[MOVE_ACTIONS[best_move(maze)]] > 0 > weights[MOVE_ACTIONS[best_move(decoy)]]
        assert (float(weights.sum()), float(weights.abs().sum())) == pytest.approx((0, 2))


@torch.no_grad()
def test_the_candidates_shares_add_up_to_their_directions(agent):
    agent, name = equivalent(agent.double(), channels), "conv_seqs.1.res_block0"
    forks = Forks.of(MAZES, 0, CPU)
    found = attribute(agent, forks.frames, forks.decoy_frames, forks.difference)
    candidates = find_candidates(agent, forks, found)[name]
    shares = found.filters(name, candidates.chosen(torch.arange(len(candidates))))
    # A whole basis of directions needs no adjusted pseudo-inverse.
    basis = torch.linalg.svd(candidates.steps).Vh
    basis[:3] = candidates.steps
    whole = decompose(agent.get_submodule(name), basis / candidates.scales)
    last = scaled_spectrum(agent, name, candidates.steps / candidates.scales).take([7])
    rest = found.filters(name, replace(candidates, spectrum=last).chosen(torch.arange(3)))
    torch.testing.assert_close(
        shares.sum(2) + rest[..., 0], found.filters(name, whole).sum(2)[:, :3]
    )


def test_an_equivalent_agent_has_the_same_circuit(agent):
    first, second = (
        numbers(json.loads(find_circuit(each, MAZES[:5], MAZES[5:]).to_json()))
        for each in (agent.double(), equivalent(agent, *FREEDOMS))
    )
    torch.testing.assert_close(torch.tensor(first), torch.tensor(second), atol=1e-6, rtol=1e-5)


def test_a_saved_circuit_gives_the_filters_that_were_patched(agent, tmp_path):
    find_circuit(agent.eval(), iter(MAZES[:3]), iter(MAZES[5:8])).save(tmp_path / "circuit.json")
    found, forks = Circuit.load(tmp_path / "circuit.json"), Forks.of(MAZES[:3])
    spectra = found.spectra(agent)
    assert sum(int(each.eigenvalues.count_nonzero()) for each in spectra.values()) == 12
    patched = patch(agent, forks.frames, *(Part(n, filters=each) for n, each in spectra.items()))
    with torch.no_grad():
        outputs = agent(forks.frames), patched(forks.decoy_frames), agent(forks.decoy_frames)
    real, restored, decoy = (float(forks.difference(each).sum()) for each in outputs)
    share = (restored - decoy) / (real - decoy)
    assert share == pytest.approx(found.whole.logits.filters.value, rel=1e-3)

    for other in Bimpala(3, 4, 8, bias=True), Bimpala(3, 6, 8):
        with pytest.raises(ValueError, match="agent must be the one that the circuit was found in"):
            found.spectra(other)
    stored = json.loads(found.to_json())
    del stored["directions"]  # as release 0.4.0 wrote it
    (tmp_path / "old.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="call find_circuit again"):
        Circuit.load(tmp_path / "old.json").spectra(agent)


def test_what_has_no_circuit_is_refused(agent):
    with pytest.raises(ValueError, match="needs a BConv2D"):
        find_circuit(ReluImpala(3, 2, 2), MAZES, MAZES)
    with pytest.raises(ValueError, match="none of the 1 mazes has a fork"):
        find_circuit(agent, [parse_maze("M.C")], MAZES)
    with pytest.raises(ValueError, match="has no cheese"):
        find_circuit(agent, [MAZES[0].edit(cheese=None)], MAZES)
    with pytest.raises(TypeError, match="selection must be a list of mazes; got Maze"):
        find_circuit(agent, MAZES[1:], MAZES[0])
    with pytest.raises(ValueError, match="2 of the mazes are also in selection"):
        find_circuit(agent, MAZES[:6], MAZES[4:])
