"""Turns an agent's logits into actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Categorical

from bconv.agents.device import device_of
from bconv.envs.games import LARGEST_SEED
from bconv.envs.maze_engine import Frames
from bconv.envs.maze_paths import MOVES
from bconv.evaluate.any_agent import call_agent, in_eval_mode

Agent = Callable[[Tensor], tuple[Tensor | Categorical, Tensor]]
ACTIONS = len(MOVES)


@dataclass(frozen=True)
class Policy:
    """An agent, and the way that its logits become actions.

    Args:
        agent: maps frames [N, H, W, C] to logits [N, actions], or a `Categorical`, and values.
            A module plays in eval mode. None acts uniformly.
        seed: fixes the actions drawn in each episode.
        greedy: take the likeliest action, instead of drawing one.
        actions: their number; ProcGen has 15.

    Example:
        >>> from bconv.envs.maze_text import parse_maze
        >>> from bconv.evaluate import Policy, play_mazes
        >>> def go_right(frames):
        ...     return torch.eye(15)[7].expand(len(frames), 15), None
        >>> play_mazes(Policy(go_right, greedy=True), [parse_maze("M..C")])[0].steps
        3
    """

    agent: Agent | None
    seed: int = 0
    greedy: bool = False
    actions: int = ACTIONS

    def __post_init__(self) -> None:
        if not 0 <= self.seed <= LARGEST_SEED:
            raise ValueError(f"seed must be 0 to {LARGEST_SEED}; got {self.seed}")

    def generator(self, episode: int) -> np.random.Generator:
        """An episode's own generator, so that what is played beside it changes nothing."""
        return np.random.default_rng([self.seed, episode])

    def act(self, frames: Frames, generators: Sequence[np.random.Generator]) -> NDArray[np.int64]:
        bounds = self.bounds(self._logits(frames))
        if np.isnan(bounds).any():
            raise FloatingPointError("the agent's logits are NaN or infinite; check its weights")
        draws = np.array([generator.random() for generator in generators])
        return (bounds <= draws[:, None]).sum(1)

    def bounds(self, logits: Tensor) -> NDArray[np.float64]:
        """The cumulative probabilities [N, actions − 1], or NaN where the logits overflowed.

        The action is the number of these that a uniform draw reaches.
        """
        chances = logits.cpu().double().softmax(1)
        if self.greedy:
            chances = 0 * chances + nn.functional.one_hot(chances.argmax(1), self.actions)
        return chances.cumsum(1).numpy()[:, :-1]

    def _logits(self, frames: Frames) -> Tensor:
        if self.agent is None:
            return torch.zeros(len(frames), self.actions, dtype=torch.float64)
        module = self.agent if isinstance(self.agent, nn.Module) else nn.Module()
        with torch.no_grad(), in_eval_mode(module):
            outputs = call_agent(self.agent, torch.from_numpy(frames).to(device_of(module)))
        if isinstance(outputs, Tensor) or outputs[0].shape != (len(frames), self.actions):
            raise ValueError(
                f"the agent must return (logits, values), with logits [N, {self.actions}]"
            )
        return outputs[0]
