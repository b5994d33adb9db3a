import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from bconv.agents import Checkpoint, ReluImpala, Stage, load, save
from bconv.cli import main
from bconv.envs.games import Levels
from bconv.envs.maze_engine import level_mazes, render
from bconv.evaluate import Policy, play_mazes
from bconv.evaluate.walks import Views, walk
from bconv.study import MazeSource, ablate, ablated, ablation, action_spectra, played_frames
from bconv.study.ablation import Outcome

MAZES = list(level_mazes([0, 2, 11, 14, 15]))


def test_a_trained_agents_layers_are_found_without_frames():
    """It is then traced on noise, where its values are huge."""
    agent, frames = load("maze"), torch.from_numpy(render(MAZES))
    found, expected = action_spectra(agent), action_spectra(agent, frames)
    torch.testing.assert_close(found.eigenvalues, expected.eigenvalues)
    for target in ("actions", "last-conv"):
        with torch.no_grad(), ablated(agent, target, 1):
            logits = agent(frames)[0]
        assert not torch.allclose(logits, agent(frames)[0], atol=1e-2)


@pytest.mark.parametrize("greedy", [False, True])
def test_walks_see_the_engines_frames(greedy):
    def chaotic(frames):
        """Any changed pixel changes the policy."""
        total = (frames.flatten(1) * torch.arange(64 * 64 * 3)).sum(1, keepdim=True)
        return (total % (torch.arange(15) + 101) / 50).double(), None

    policy, views = Policy(chaotic, 3, greedy), Views(MAZES, lambda frames: chaotic(frames)[0])
    assert walk(views, MAZES, policy) == play_mazes(policy, MAZES)


def test_overflow_loses_the_episode():
    (episode,) = walk(lambda asked: torch.full((1, 15), torch.inf), MAZES[:1], Policy(None))
    assert (episode.overflowed, episode.solved, episode.steps) == (True, False, 500)


@pytest.mark.parametrize("target", ["actions", "last-conv", "all-convs"])
def test_rows_equal_plain_play(agent, monkeypatch, target):
    monkeypatch.setattr(ablation, "MAZES_PER_BLOCK", 2)
    mazes = MAZES[:4]
    found = ablate(agent, target, [1, 0], mazes, seed=1)
    with ablated(agent, target, 1):
        expected = Outcome.of(play_mazes(Policy(agent, 1), mazes))
    assert [row.k for row in found.rows] == [0, 1]
    assert vars(found.rows[1]).items() >= vars(expected).items()
    assert expected != found.rows[0].control


def test_resumes_from_finished_blocks(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(ablation, "MAZES_PER_BLOCK", 2)
    play, arguments = ablation._play, (agent, "actions", [1], MAZES)
    whole = ablate(*arguments)

    def interrupted(*given):
        if given[-1] == 4:
            raise KeyboardInterrupt
        return play(*given)

    with mock.patch.object(ablation, "_play", interrupted), pytest.raises(KeyboardInterrupt):
        ablate(*arguments, scratch=tmp_path)
    with mock.patch.object(ablation, "_play", wraps=play) as played:
        ablate(*arguments, seed=1, scratch=tmp_path)
        assert played.call_count == 3
        assert ablate(*arguments, scratch=tmp_path) == whole
        assert played.call_count == 4
    assert not any(tmp_path.iterdir())


def test_two_processes_give_one_processs_rows(agent, tmp_path, capsys):
    save(agent, tmp_path / "agent")
    command = [
        "ablate",
        str(tmp_path / "agent"),
        "--k=0,1",
        "--levels=5",
        "--held-out=seeds",
        "--json",
    ]
    assert main(command) == 0
    alone = json.loads(capsys.readouterr().out)
    assert {"k", "success", "low", "high", "steps", "steps_low"} <= set(alone["rows"][0])

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    program = (
        "import sys; from bconv.cli import main; from bconv.study import ablation; "
        "ablation.MAZES_PER_BLOCK = 2; sys.exit(main(sys.argv[1:]))"
    )
    group |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program, *command, "--device=cpu"],
            env=os.environ | group | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in (0, 1)
    ]
    first, second = (process.communicate(timeout=120)[0] for process in processes)
    shared = json.loads(first)
    assert not second
    # The random controls are drawn for each block.
    for row in (*shared["rows"], *alone["rows"]):
        del row["control"]
    assert shared == alone


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ablate {0}/agent --target last-conv --k 0,3", "k must be 0 to 2"),
        ("ablate {0}/agent --k 17", "k must be 0 to 16"),
        ("ablate {0}/agent --target probe --layer block", "choose one of conv, conv_seqs.0"),
        ("ablate {0}/agent --target probe --layer conv", "conv is not bilinear"),
        ("ablate {0}/agent --target probe --cell 20 20 --probe-mazes 40", "one class only"),
        ("ablate {0}/relu --target all-convs", "no such layer"),
        ("ablate {0}/agent --target last-conv --layer conv", "--layer needs --target probe"),
        ("ablate {0}/agent --seed -1", "seed must be 0 to"),
        ("study {0}/agent --curves {0}/agent", "does not hold a sweep's curves"),
        ("ablate {0}/agent --levels 100000000", "from 1 to 100,000;"),
        ("ablate {0}/agent --target probe --probe-mazes 100000000", "from 40 to 20,000;"),
        (f"study {{0}}/agent --out {{0}}/new --levels {10**24}", "from 1 to 100,000;"),
        ("study {0}/agent --out {0}/new --probe-mazes 100000000", "from 40 to 20,000;"),
        ("ablate {0}/heist", "trained on heist"),
        ("study {0}/heist --out {0}/new", "trained on heist"),
        ("study {0}/agent --out {0}/new --layer block", "unknown layer"),
        ("study {0}/agent --out {0}", "holds other files"),
    ],
)
def test_refusals_come_before_any_work(agent, tmp_path, capsys, command, message):
    save(agent, tmp_path / "agent")
    save(ReluImpala(3, 4, 8), tmp_path / "relu")
    Checkpoint(agent, [Stage("ppo", Levels("heist"), 1)]).save(tmp_path / "heist")
    assert main(command.format(tmp_path).split()) == 1
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 3


def test_huge_sizes_are_refused_in_python_too(agent):
    source = MazeSource([Levels("maze")], "easy")
    for call in (
        lambda: source.behaviour(10**8, "seeds"),
        lambda: source.full_size(10**8, part=1),
        lambda: played_frames(Policy(None), Levels("heist"), 10**8),
        lambda: ablate(agent, "actions", range(10**12), MAZES),
    ):
        with pytest.raises(ValueError, match=r"must be .*\d to \d"):
            call()
