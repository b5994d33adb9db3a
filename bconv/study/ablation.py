"""Plays the same mazes, with the same random numbers, under each k and beside its controls.

The mazes go in blocks. Within a block, all conditions share each position's frame, and the layers
before the first edited one. A block is also what is saved, and what one process plays.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from bconv.agents.stored import architecture_of
from bconv.agents.structure import loose_tensors
from bconv.envs.maze import TIME_LIMIT, Maze
from bconv.envs.maze_engine import Frames, render
from bconv.evaluate import Episode, Policy, walk_randomly
from bconv.evaluate.walks import Position, walk
from bconv.records import Record
from bconv.stats import mean_interval, wilson_interval
from bconv.study.components import Components
from bconv.study.layers import evaluating
from bconv.study.maze_sets import as_mazes
from bconv.study.passes import read
from bconv.study.prefix_cache import ActivationCache, PrefixCache
from bconv.study.probes import Probe
from bconv.study.protocol_record import ProtocolRecord
from bconv.study.study_plan import PROTOCOL
from bconv.study.targets import Means, Target, TargetSpec
from bconv.train.ranks import ALONE, Ranks
from bconv.train.trainer import derived_seed

MAZES_PER_BLOCK = 100
# A removed filter's mean is taken over this many frames.
MEAN_FRAMES = 256
# A larger output is computed again from the frame, so that a block stays under 1 GB.
_MOST_KEPT_VALUES = 8192


@dataclass(frozen=True)
class Outcome:
    """How well the mazes were played under one condition, with 95% intervals across mazes."""

    success: float
    low: float | None
    high: float | None
    steps: float  # a failure counts 500
    steps_low: float | None
    steps_high: float | None
    solved_steps: float | None  # in the solved mazes only
    solved_steps_low: float | None
    solved_steps_high: float | None
    overflows: int  # episodes lost to logits that were not finite

    @staticmethod
    def of(episodes: Sequence[Episode]) -> "Outcome":
        solved = [episode.steps for episode in episodes if episode.solved]
        success = wilson_interval(len(solved), len(episodes))
        steps = _steps([episode.steps for episode in episodes])
        in_solved, low, high = _steps(solved) if solved else (None, None, None)
        overflows = sum(episode.overflowed for episode in episodes)
        return Outcome(
            success.value, success.low, success.high, *steps, in_solved, low, high, overflows
        )


@dataclass(frozen=True)
class Row(Outcome):
    """The outcome for one k."""

    k: int
    # Keeping k random filters, or the removal's edit in a random direction. Drawn for each block.
    control: Outcome


@dataclass(frozen=True)
class Ablation(ProtocolRecord):
    """What :func:`ablate` measured. It saves as JSON.

    An outcome has `success`, the share of the mazes solved, with its 95% interval from `low` to
    `high`; `steps`, in which a failure counts 500; `solved_steps`; and `overflows`.

    Attributes:
        target: the target, or for a layer's name "layer-filters" or "layer-components".
        layers: those that were edited.
        remove: whether the top k were removed, or kept.
        rank: the largest possible k.
        levels: the number of mazes.
        maze_set: their name.
        greedy: whether the likeliest action was taken.
        seed: that of the actions and the controls.
        intact: the outcome without an edit.
        floor: that of uniformly random actions.
        rows: an outcome for each `k`, with that of its `control`.
        protocol: the version of the study's measures, now 2.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.maze_text import parse_maze
        >>> found = study.ablate(bconv.Bimpala(3, 4, 8), "actions", [0, 1], [parse_maze("M.C")])
        >>> found.save("ablation.json")
        >>> study.Ablation.load("ablation.json").layers
        ['hidden_fc']
    """

    FORMAT = "bconv-ablation"
    NOUN = "an ablation's results"

    target: str
    layers: list[str]
    remove: bool
    rank: int
    levels: int
    maze_set: str
    greedy: bool
    seed: int
    intact: Outcome
    floor: Outcome
    rows: list[Row]
    protocol: int


@dataclass(frozen=True)
class _Block(Record):
    """The episodes of one block of mazes, saved so that an ablation can resume."""

    FORMAT = "bconv-ablation-block"
    NOUN = "a block of an ablation"

    episodes: dict[str, list[Episode]]  # by condition


def ablate(
    agent: nn.Module,
    target: str,
    counts: Iterable[int],
    mazes: Iterable[Maze],
    *,
    maze_set: str = "given mazes",
    remove: bool = False,
    probe: Probe | None = None,
    greedy: bool = False,
    seed: int = 0,
    ranks: Ranks = ALONE,
    scratch: Path | None = None,
    progress: bool = False,
) -> Ablation:
    """Plays mazes with a target's top k filters kept, or removed, beside a random control.

    Every condition plays the same mazes with the same random numbers.

    Args:
        agent: any module from uint8 frames [N, 64, 64, 3] to logits [N, 15] and values.
        target: as for :func:`ablated`.
        counts: the values of k.
        mazes: such as `MazeSource.behaviour` gives.
        maze_set: what the result calls them.
        remove: replace the top k by their mean over these mazes, with the mouse and the cheese at
            random cells, instead of keeping only them.
        probe: for the target "probe".
        greedy: take the likeliest action instead of drawing one.
        seed: for the actions and the controls.
        ranks: the processes that share the mazes, under torchrun.
        scratch: a folder for finished blocks of mazes, from which the same call resumes.
        progress: show a bar.

    Returns:
        An :class:`Ablation`, with a row for each k in rising order.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.maze_text import parse_maze
        >>> found = study.ablate(bconv.Bimpala(3, 4, 8), "actions", [0, 1], [parse_maze("M.C")])
        >>> [(row.k, row.success, row.control.success) for row in found.rows]
        [(0, 1.0, 1.0), (1, 1.0, 1.0)]
    """
    mazes = as_mazes("mazes", mazes)
    if not mazes:
        raise ValueError("an ablation needs a maze; got none")
    sample = torch.from_numpy(
        render([mazes[n % len(mazes)] for n in range(3)], allow_unreachable=True)
    )
    spec = TargetSpec.of(agent, target, probe.layer if probe else None, sample)
    ks, sampler = spec.checked(counts), Policy(None, seed, greedy)
    if not ks:
        raise ValueError("an ablation needs a k; got none")
    prefix = PrefixCache(agent, sample, spec.layers, most_values=_MOST_KEPT_VALUES)
    frames = typical_frames(mazes, seed) if spec.needs_frames(remove) else sample
    chosen = spec.build(agent, probe, frames)
    means = {k: chosen.means(chosen.masks(k), frames) for k in ks} if remove else None
    pictures = [(maze.layout, maze.mouse, maze.faces_right, maze.seed) for maze in mazes]
    settings = (PROTOCOL, target, ks, remove, greedy, seed, pictures)
    folder = scratch and scratch / f"ablation-{fingerprint(agent, settings, probe)}"

    starts = range(0, len(mazes), MAZES_PER_BLOCK)
    blocks = ranks.on_leader(lambda: _saved_blocks(folder, starts))
    left = [start for start in starts if start not in blocks]
    rounds = [left[i : i + ranks.count] for i in range(0, len(left), ranks.count)]
    for each in tqdm(rounds, f"ablating {target}", leave=False, disable=not progress):
        mine = {
            at: _play(chosen, prefix, ks, means, mazes[at : at + MAZES_PER_BLOCK], sampler, at)
            for at in each[ranks.rank : ranks.rank + 1]
        }
        for share in ranks.gather(mine):
            blocks |= share
            if folder and ranks.is_leader:
                _save_blocks(folder, share)
    if folder and ranks.is_leader:
        shutil.rmtree(folder, ignore_errors=True)

    def outcome(condition: str) -> Outcome:
        return Outcome.of([e for start in starts for e in blocks[start].episodes[condition]])

    rows = [Row(**vars(outcome(f"top {k}")), k=k, control=outcome(f"random {k}")) for k in ks]
    floor = Outcome.of(walk_randomly(mazes, seed))
    return Ablation(
        spec.kind,
        spec.layers,
        remove,
        spec.rank,
        len(mazes),
        maze_set,
        greedy,
        seed,
        outcome("intact"),
        floor,
        rows,
        PROTOCOL,
    )


def typical_frames(mazes: Sequence[Maze], seed: int) -> Frames:
    """Frames with the mouse and the cheese at random cells, so that their mean locates neither."""
    random, moved = np.random.default_rng(seed), []
    for number in random.integers(len(mazes), size=MEAN_FRAMES):
        mouse, cheese = map(tuple, random.permutation(mazes[number].open_cells())[:2].tolist())
        moved.append(mazes[number].edit(mouse=mouse, cheese=cheese))
    return render(moved, allow_unreachable=True)


def fingerprint(agent: nn.Module, settings: object, probe: Probe | None = None) -> str:
    """A hash by which saved results are matched to their agent and settings."""
    digest = hashlib.sha256(repr((settings, probe and probe.layer)).encode())
    tensors = [*agent.state_dict().values(), *([probe.weights] if probe else [])]
    # A subclass may compute something else from the same weights.
    if layers := architecture_of(agent).get("layers"):
        digest.update(repr(layers).encode())
        tensors += loose_tensors(agent).values()
    for tensor in (each for each in tensors if isinstance(each, Tensor)):  # extra state may be none
        dtype = torch.promote_types(tensor.dtype, torch.float64)  # complex stays complex
        digest.update(tensor.detach().to("cpu", dtype).numpy().tobytes())
    return digest.hexdigest()[:16]


def _play(
    target: Target | Components,
    prefix: PrefixCache,
    ks: Sequence[int],
    means: dict[int, Means] | None,
    mazes: Sequence[Maze],
    sampler: Policy,
    at: int,
) -> _Block:
    """Plays one block under every condition. The filters are removed if `means` are given."""
    cache = ActivationCache(mazes, lambda frames: read(target.agent, frames, prefix.taps))

    def logits(asked: Sequence[Position]) -> Tensor:
        frames, *kept = cache(asked)
        with prefix.resumed(*kept):
            return prefix.logits(frames)

    def play() -> list[Episode]:
        with evaluating(target.agent):  # once, which spares each step the switch
            return walk(logits, mazes, sampler, at)

    episodes = {"intact": play()}
    for k in ks:
        generator = torch.Generator().manual_seed(derived_seed(sampler.seed, at, k))
        top = target.masks(k)
        if means is None:
            drawn = target.masks(k, generator)
            edit, control = target.keeping(top), target.keeping(drawn)
            alike = all(map(Tensor.equal, top.values(), drawn.values()))
        else:
            edit, control = (target.removing(top, means[k], each) for each in (None, generator))
            alike = k == 0
        with edit:
            episodes[f"top {k}"] = episodes[f"random {k}"] = play()
        if not alike:
            with control:
                episodes[f"random {k}"] = play()
    return _Block(episodes)


def _steps(lengths: Sequence[int]) -> tuple[float, float | None, float | None]:
    mean = mean_interval(lengths).within(1, TIME_LIMIT)
    return mean.value, mean.low, mean.high


def _saved_blocks(folder: Path | None, starts: Sequence[int]) -> dict[int, _Block]:
    blocks = {}
    for start in starts if folder else ():
        with contextlib.suppress(OSError, ValueError):  # it is then played again
            blocks[start] = _Block.load(f"{folder}/{start}.json")
    return blocks


def _save_blocks(folder: Path, blocks: dict[int, _Block]) -> None:
    # A read-only or full disk costs only the chance to resume.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for start, block in blocks.items():
            block.save(folder / f"{start}.json")
