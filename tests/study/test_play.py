import pytest
import torch

from bconv import study
from bconv.envs.maze_engine import level_mazes, render
from bconv.envs.maze_paths import LEFT, RIGHT, STAY
from bconv.envs.maze_text import parse_maze
from bconv.evaluate import Policy, play_mazes

# The cheese is at (7, 5), two steps left of the mouse.
MAZE = parse_maze("C.M..")


def test_without_an_edit_it_ends_as_the_engine_does(agent):
    def forward(mazes, numbers):
        return agent(torch.from_numpy(render(mazes)))

    mazes = [parse_maze("C..M..."), parse_maze("M.\n.C"), MAZE]
    for number, episode in enumerate(play_mazes(Policy(agent, 3), mazes)):
        ends = study.play_edited(forward, mazes, steps=episode.steps, seed=3)
        assert ends[number] == ("cheese" if episode.solved else "timeout")


def test_each_maze_gets_its_own_edit_and_its_own_ending():
    logits = 100 * torch.eye(15)[[LEFT, RIGHT, STAY, STAY]]
    logits[3] = torch.nan

    def ends(steps):
        mazes, goals = iter([MAZE] * 4), torch.tensor([[7, 9]] * 4)
        return study.play_edited(lambda _, n: (logits[n], None), mazes, goals, steps=steps)

    assert ends(2) == ["cheese", "goal", "timeout", "overflow"]
    assert ends(1) == ["timeout", "timeout", "timeout", "overflow"]


def test_bad_arguments_are_named():
    def forward(mazes, numbers):
        return torch.zeros(3, 15), None

    with pytest.raises(ValueError, match="a cell for each of 1 mazes; got 2"):
        study.play_edited(forward, [MAZE], [(7, 9), (7, 8)])
    with pytest.raises(ValueError, match=r"goals\[0\] must be an open cell"):
        study.play_edited(forward, [MAZE], [(0, 0)])
    with pytest.raises(ValueError, match="logits for its 1 mazes; got 3"):
        study.play_edited(forward, [MAZE])
    with pytest.raises(TypeError, match="mazes must hold mazes"):
        study.play_edited(forward, ["C.M"])


def test_mazes_may_come_from_an_iterator(agent):
    examples = study.maze_examples(level_mazes(range(40)), odd=lambda maze: maze.seed % 2)
    assert len(examples.frames) == 40
    assert study.ablate(agent, "actions", [0], iter([MAZE])).levels == 1
