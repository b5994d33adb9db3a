"""Runs an agent's own `forward` again and again without computing its first layers again.

One layer, the cut, returns the output that was kept for these frames. The layers that end before
it return NaN at no cost. So if anything later reads one of them, the logits show it, and an earlier
cut is tried, or none.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze import Maze
from bconv.evaluate.walks import Position, Views
from bconv.study.interventions import replaced_forward
from bconv.study.layers import LayerCall, evaluating, maze_logits, trace_calls
from bconv.study.passes import Tap, empty_rows, read

_MOST_TRIALS = 8


class PrefixCache:
    """Skips what the agent computes before any of `layers` begins, or with `through` ends.

    It is checked on `frames`, and keeps at most `most_values` for each frame.
    """

    def __init__(
        self,
        agent: nn.Module,
        frames: Tensor,
        layers: Sequence[str],
        *,
        through: bool = False,
        most_values: float = torch.inf,
    ) -> None:
        self.agent, self.device = agent, device_of(agent)
        self.taps: list[Tap] = []  # what `resumed` needs: the cut's output, if there is a cut
        self._skipped: list[tuple[nn.Module, Tensor]] = []
        calls = trace_calls(agent, frames)
        counts = Counter(call.name for call in calls)
        limit = min((c.end if through else c.begin for c in calls if c.name in layers), default=0)
        plain = [c for c in calls if c.end <= limit and counts[c.name] == 1 and _is_rows(c, frames)]
        cuts = [call for call in reversed(plain) if call.output[0].numel() <= most_values]
        expected = self.logits(frames)
        for cut in cuts[:_MOST_TRIALS]:
            self._cut_at(cut, [call for call in plain if call.end < cut.begin])
            # The agent's own code may object to NaN in any way.
            with suppress(Exception), self.resumed(*read(agent, frames, self.taps)):
                if (self.logits(frames) - expected).norm() <= 1e-6 * expected.norm():
                    return
        self.taps, self._skipped = [], []

    @torch.no_grad()
    def logits(self, frames: Tensor) -> Tensor:
        with evaluating(self.agent):
            return maze_logits(self.agent(frames.to(self.device)))

    @contextmanager
    def resumed(self, *kept: Tensor) -> Iterator[None]:
        """For one pass over the frames at which `taps` read `kept`."""
        with ExitStack() as stack:
            for output in kept:
                for layer, nan in self._skipped:
                    blank = nan.expand(len(output), *nan.shape[1:])
                    stack.enter_context(replaced_forward(layer, _constant(blank)))
                stack.enter_context(replaced_forward(self._cut, _constant(output)))
                # The kept output has been through the layer's hooks already.
                stack.enter_context(self._cut.register_forward_hook(_constant(output)))
            yield

    def _cut_at(self, cut: LayerCall, before: Sequence[LayerCall]) -> None:
        self.taps, self._cut = [Tap(cut.name)], self.agent.get_submodule(cut.name)
        outermost = [a for a in before if not any(b.begin < a.begin < b.end for b in before)]
        self._skipped = [
            (self.agent.get_submodule(call.name), _nan_like(call.output[:1])) for call in outermost
        ]


class ActivationCache:
    """Each position's frame, and the tensors that `see` makes of it, both computed once."""

    def __init__(self, mazes: Sequence[Maze], see: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self._frames, self._see = Views(mazes), see
        self._known: dict[Position, Sequence[Tensor]] = {}

    def __call__(self, positions: Sequence[Position]) -> list[Tensor]:
        frames = self._frames(positions)
        if new := [row for row, position in enumerate(positions) if position not in self._known]:
            seen = self._see(frames[new])
            for number, row in enumerate(new):
                self._known[positions[row]] = [part[number : number + 1] for part in seen]
        parts = zip(*(self._known[position] for position in positions), strict=True)
        return [frames, *(torch.cat(p, out=empty_rows(p[0], len(positions))) for p in parts)]


def _is_rows(call: LayerCall, frames: Tensor) -> bool:
    output = call.output
    return (
        isinstance(output, Tensor)
        and output.is_floating_point()
        and output.shape[:1] == frames.shape[:1]
    )


def _nan_like(tensor: Tensor) -> Tensor:
    return tensor.new_full((), torch.nan).expand_as(tensor)


def _constant(value: Tensor) -> Callable[..., Tensor]:
    return lambda *_, **__: value
