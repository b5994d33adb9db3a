"""The widget's Python side. check_browser.py clicks on the real thing."""

import json

import numpy as np
import pytest
import torch

import bconv
from bconv.envs.maze_engine import render
from bconv.envs.maze_paths import distances
from bconv.envs.maze_text import parse_maze
from bconv.notebook import MazeWidget

BLOCK = "conv_seqs.0.res_block0"
# The mouse is at (6, 6), and the cheese at (8, 6).
MAZE = parse_maze("M..\n##.\nC..")


@pytest.fixture(scope="module")
def agent():
    return bconv.load("maze")


@pytest.fixture
def spectrum(agent):
    return bconv.decompose(agent.get_submodule(BLOCK))[:2]


@pytest.fixture
def widget(agent, spectrum):
    return MazeWidget(agent, MAZE, BLOCK, spectrum)


def click(widget, tool, cell):
    widget._handle_custom_msg({"tool": tool, "cell": list(cell)}, [])
    return widget._scene


def test_the_field_is_the_mean_move_from_each_cell(widget, agent):
    assert set(widget.field) == set(MAZE.open_cells()) - {MAZE.cheese}
    steps = distances(MAZE)
    for cell, move in widget.field.items():
        p = agent(torch.from_numpy(render([MAZE.edit(mouse=cell)])))[0][0].softmax(0).detach()
        np.testing.assert_allclose(move, [p[3] - p[5], p[6:9].sum() - p[:3].sum()], atol=1e-3)
        assert steps[tuple(np.add(cell, np.round(move)).astype(int))] == steps[cell] - 1


def test_clicks_edit_the_maze_and_everything_follows(widget, agent, spectrum):
    first = widget._scene
    click(widget, "cheese", (8, 8))
    click(widget, "mouse", (6, 7))
    scene = click(widget, "wall", (7, 7))
    maze = MAZE.edit(cheese=(8, 8), mouse=(6, 7), remove_walls=[(7, 7)])
    assert widget.maze == maze
    assert all(scene[key] != first[key] for key in ("walls", "frame", "arrows", "map"))
    x = agent.conv(torch.from_numpy(render([maze]))).detach()
    expected = spectrum.activations(x)[0].flatten(0, 1)
    torch.testing.assert_close(widget.activations, expected, atol=1e-4, rtol=1e-4)
    assert agent.training == bconv.load("maze").training


def test_a_second_click_takes_the_cheese_or_a_wall_away(widget):
    assert "cut the mouse off" in click(widget, "wall", (7, 8))["note"]
    assert not click(widget, "wall", (7, 8))["note"]
    assert widget.maze == MAZE
    click(widget, "cheese", MAZE.cheese)
    assert widget.maze.cheese is None
    assert len(widget.field) == 7


@pytest.mark.parametrize(
    ("tool", "cell", "reason"),
    [
        ("cheese", (0, 0), "inside a wall"),
        ("mouse", (8, 6), "both at"),
        ("wall", (6, 6), "the mouse is at (6, 6); move it before you build a wall"),
        ("wall", (99, 0), "outside the world"),
        ("door", (7, 7), "must be cheese, mouse or wall"),
    ],
)
def test_an_impossible_click_changes_nothing_and_says_why(widget, tool, cell, reason):
    before = widget._scene
    scene = click(widget, tool, cell)
    assert reason in scene["note"]
    assert widget.maze == MAZE
    assert scene | {"note": ""} == before


def test_choosing_a_filter_redraws_its_map(widget):
    before = widget._scene
    widget.filter = 3
    assert widget._labels[3].startswith("channel 1, filter 1")
    assert widget._scene["map"] != before["map"]
    assert widget._scene["limit"] == f"{widget.activations[3].abs().max():.3g}"
    with pytest.raises(ValueError, match="filter must be 0 to 3; got 4"):
        widget.filter = 4


def test_without_filters_it_shows_channels_and_survives_overflow():
    agent = bconv.Bimpala(3, 4, 8).requires_grad_(False)
    agent.logits_fc.bias.fill_(torch.inf)
    widget = MazeWidget(agent, parse_maze("M.C", mode="hard"), BLOCK)
    assert widget._labels == [f"channel {number}" for number in range(len(widget.activations))]
    assert "overflow in 2 cells" in json.dumps(widget._scene, allow_nan=False)


def test_bad_arguments_are_named(agent):
    with pytest.raises(TypeError, match="agent must be"):
        MazeWidget("maze", MAZE, BLOCK)
    with pytest.raises(TypeError, match="maze must be a Maze; got str"):
        MazeWidget(agent, "M.C", BLOCK)
    with pytest.raises(TypeError, match="filters must come from decompose"):
        MazeWidget(agent, MAZE, BLOCK, [0, 1])
    with pytest.raises(ValueError, match="unknown layer 'block'"):
        MazeWidget(agent, MAZE, "block")
    with pytest.raises(ValueError, match=r"hidden_fc gives \[256\]"):
        MazeWidget(agent, MAZE, "hidden_fc")
    with pytest.raises(TypeError, match="layer must be a name"):
        MazeWidget(agent, MAZE, agent.hidden_fc)
    with pytest.raises(ValueError, match=f"filters must read the input of {BLOCK}"):
        MazeWidget(agent, MAZE, BLOCK, bconv.decompose(bconv.BConv2D(5, 4, 3)))


def test_an_agent_that_changes_its_input_leaves_the_shown_frame_alone():
    agent = bconv.Bimpala(3, 4, 8)
    frame = MazeWidget(agent, MAZE, BLOCK)._scene["frame"]
    agent.register_forward_pre_hook(lambda _, given: given[0].bitwise_not_())
    assert MazeWidget(agent, MAZE, BLOCK)._scene["frame"] == frame
