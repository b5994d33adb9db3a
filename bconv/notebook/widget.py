"""The maze widget's Python side. It edits the maze and runs the agent; widget.js draws."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze import Cell, Maze
from bconv.envs.maze_engine import render
from bconv.envs.maze_paths import MOVES, NO_PATH, distances
from bconv.notebook.markup import image_url
from bconv.report.spectrum_plots import COLOUR_MAP
from bconv.spectra import Spectrum
from bconv.spectra.spectrum import filter_labels
from bconv.study.layers import evaluating, maze_logits
from bconv.study.passes import activations, layer_input

try:
    import anywidget
    import traitlets
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "MazeWidget needs the notebook extra: in bconv's folder, pip install '.[lab,notebook]'"
    ) from error


class MazeWidget(anywidget.AnyWidget):
    """A maze to edit by clicking, with the agent's policy and one filter's activations beside it.

    Args:
        agent: a module that maps uint8 frames [N, 64, 64, 3] to (logits [N, 15], values).
        maze: the maze to begin with. `widget.maze` is the current one, and can be set.
        layer: the name of a layer whose output is a map [N, C, H, W].
        filters: a `Spectrum` whose filters read that layer's input. Without one, the layer's
            output channels are shown.

    Attributes:
        filter: the chosen filter's number, counted direction by direction. It can be set.
        field: for each cell that the mouse could stand on, the policy's mean move (down, right).
        activations: [filters, H, W], on the current frame.

    Example:
        >>> import bconv
        >>> from bconv.envs.maze_text import parse_maze
        >>> agent, block = bconv.load("maze"), "conv_seqs.0.res_block0"
        >>> filters = bconv.decompose(agent.get_submodule(block))
        >>> MazeWidget(agent, parse_maze("M.C"), block, filters).activations.shape
        torch.Size([64, 32, 32])
    """

    _esm = Path(__file__).with_name("widget.js")
    _css = Path(__file__).with_name("widget.css")

    filter = traitlets.CInt(0).tag(sync=True)
    _labels = traitlets.List(traitlets.Unicode()).tag(sync=True)
    # One value for all that is drawn, so that the panels never show different mazes.
    _scene = traitlets.Dict().tag(sync=True)

    field: dict[Cell, tuple[float, float]]
    activations: Tensor

    def __init__(
        self, agent: nn.Module, maze: Maze, layer: str, filters: Spectrum | None = None
    ) -> None:
        if not isinstance(agent, nn.Module):
            raise TypeError(f"agent must be an nn.Module; got {type(agent).__name__}")
        if not isinstance(filters, Spectrum | None):
            raise TypeError(f"filters must come from decompose; got {type(filters).__name__}")
        if not isinstance(layer, str):
            raise TypeError(f"layer must be a name in named_modules(); got {type(layer).__name__}")
        super().__init__()
        self._agent, self._layer, self._filters = agent, layer, filters
        self.maze = maze
        self._labels = _labels_of(filters, len(self.activations))
        self.on_msg(self._on_click)

    @property
    def maze(self) -> Maze:
        """The maze as the clicks have left it. Setting it runs the agent, and redraws."""
        return self._maze

    @maze.setter
    @torch.no_grad()
    def maze(self, maze: Maze) -> None:
        if not isinstance(maze, Maze):
            raise TypeError(f"maze must be a Maze; got {type(maze).__name__}")
        cells = [cell for cell in maze.open_cells() if cell != maze.cheese]
        frames = render([maze.edit(mouse=cell) for cell in cells], allow_unreachable=True)
        frame = frames[cells.index(maze.mouse)]
        maps, moves = self._maps(frame), self._mean_moves(frames)
        self._maze, self._frame, self.activations = maze, frame, maps
        self.field = {cell: (down, right) for cell, (down, right) in zip(cells, moves, strict=True)}
        self._draw()

    def __repr__(self) -> str:
        return f"MazeWidget({self.maze!r}, {self._layer!r})"

    def _maps(self, frame: np.ndarray) -> Tensor:
        if self._filters is None:
            maps = activations(self._agent, frame[None], self._layer)[self._layer][0]
        else:
            x = layer_input(self._agent, self._layer, frame[None])
            try:
                maps = self._filters.activations(x)[0].flatten(0, 1)
            except ValueError as error:
                raise ValueError(
                    f"filters must read the input of {self._layer}, {list(x.shape[1:])}; "
                    f"got {self._filters!r}. Decompose that layer"
                ) from error
        if maps.dim() != 3 or not len(maps):
            raise ValueError(
                f"layer must give maps [filters, H, W], as a convolution does; {self._layer} gives "
                f"{list(maps.shape)}"
            )
        return maps.to("cpu", torch.float32)

    def _mean_moves(self, frames: np.ndarray) -> list[list[float]]:
        # A copy, since an agent may change its input in place, and one of these frames is shown.
        batch = torch.from_numpy(frames).to(device_of(self._agent), copy=True)
        with evaluating(self._agent):
            logits = maze_logits(self._agent(batch))
        return (logits.to("cpu", torch.float64).softmax(1).numpy() @ MOVES).tolist()

    def _on_click(self, _: object, click: dict[str, Any], buffers: object) -> None:
        try:
            self.maze = _edited(self.maze, click["tool"], tuple(click["cell"]))
        except Exception as error:  # a notebook shows no traceback from a widget's callback
            self._scene = self._scene | {"note": f"Not changed: {error}."}

    @traitlets.validate("filter")
    def _check_filter(self, proposal: dict[str, Any]) -> int:
        if not 0 <= (number := proposal["value"]) < len(self.activations):
            raise ValueError(f"filter must be 0 to {len(self.activations) - 1}; got {number}")
        return number

    @traitlets.observe("filter")
    def _draw(self, change: object = None) -> None:
        maze, values = self.maze, self.activations[self.filter]
        limit = float(values.nan_to_num(0, 0, 0).abs().max()) or 1
        colours = colormaps[COLOUR_MAP](0.5 + 0.5 * values.numpy() / limit, bytes=True)
        # JSON has no NaN.
        arrows = [[*cell, *move] for cell, move in self.field.items() if np.isfinite(move).all()]
        note = ""
        if len(arrows) < len(self.field):
            note = f"The logits overflow in {len(self.field) - len(arrows)} cells."
        elif maze.cheese and distances(maze)[maze.mouse] == NO_PATH:
            note = "Walls cut the mouse off from the cheese."
        self._scene = {
            "walls": maze.walls.tolist(),
            "mouse": maze.mouse,
            "cheese": maze.cheese,
            "frame": image_url(self._frame),
            "arrows": arrows,
            "map": image_url(colours[..., :3]),
            "limit": f"{limit:.3g}",
            "note": note,
        }


def _edited(maze: Maze, tool: str, cell: Any) -> Maze:
    """The maze after a click. A second click takes the cheese or a wall away."""
    if tool == "mouse":
        return maze.edit(mouse=cell)
    if tool == "cheese":
        return maze.edit(cheese=None if cell == maze.cheese else cell)
    if tool != "wall":
        raise ValueError(f"the tool must be cheese, mouse or wall; got {tool!r}")
    if taken := {maze.mouse: "mouse", maze.cheese: "cheese"}.get(cell):
        raise ValueError(f"the {taken} is at {cell}; move it before you build a wall there")
    is_open = cell in maze.open_cells()
    return maze.edit(add_walls=[cell]) if is_open else maze.edit(remove_walls=[cell])


def _labels_of(filters: Spectrum | None, count: int) -> list[str]:
    if filters is None:
        return [f"channel {number}" for number in range(count)]
    return filter_labels(filters)
