"""Candidates whose launches are recorded once, and then replayed."""

import contextlib
from collections.abc import Hashable, Iterable

from bconv_kernels.replay import Replay, compile_together

from bconv.ops.gpu.work import Inputs, Outs, Run, signature


class Replayed:
    """Serves inputs of one signature, as each of the selection's candidates does."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._replays: dict[Hashable, Replay] = {}

    def __call__(self, inputs: Inputs, outs: Outs) -> None:
        self.replay(inputs, outs)((*inputs, *outs))

    def for_outs(self, inputs: Inputs, outs: Outs) -> Run:
        """For outputs of one signature too."""
        replay = self.replay(inputs, outs)
        return lambda inputs, outs: replay((*inputs, *outs))

    def replay(self, inputs: Inputs, outs: Outs) -> Replay:
        key, count = tuple(map(signature, outs)), len(inputs)
        if key not in self._replays:
            self._replays[key] = Replay(
                lambda *arguments: self.run(arguments[:count], arguments[count:]), (*inputs, *outs)
            )
        return self._replays[key]


def compile_runs(runs: Iterable[Run], inputs: Inputs, outs: Outs) -> None:
    # Whatever fails here does so again in its trial, which names the candidate.
    with contextlib.suppress(Exception):
        compile_together([run.replay(inputs, outs) for run in runs if isinstance(run, Replayed)])
