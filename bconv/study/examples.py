"""Labelled frames of any game, split so that no group lies on both sides."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from bconv.envs.games import Levels
from bconv.envs.maze_engine import Frames
from bconv.evaluate import Policy, play_levels
from bconv.limits import check_size
from bconv.study.study_plan import MOST_LEVELS

# Of the groups. Probes are fitted on the first part, choices made on the second, and scores
# measured on the third.
SHARES = {"fit": 0.6, "select": 0.15, "test": 0.25}
MOST_CLASSES = 64


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled frames for probes, split into parts to fit on, to select on and to test on.

    Args:
        frames: [N, ...], whatever the agent takes.
        labels: by each concept's name, [N] booleans, integers or strings, of 2 to 64 classes.
        groups: [N]. Frames that resemble each other, such as those of one maze or one episode,
            share a group, and so a part. The groups are split 60 : 15 : 25.
        seed: for that split, and for a probe's controls.

    Attributes:
        rows: the frames' numbers in each of the parts "fit", "select" and "test".

    Example:
        >>> from bconv import study
        >>> x, odd = torch.randn(40, 4), np.arange(40) % 2
        >>> examples = study.Examples(x, {"odd": odd}, groups=np.arange(40) // 2)
        >>> {part: len(rows) for part, rows in examples.rows.items()}
        {'fit': 24, 'select': 6, 'test': 10}
    """

    frames: Frames
    labels: Mapping[str, NDArray]
    groups: NDArray
    seed: int = 0
    rows: Mapping[str, NDArray[np.int64]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.labels, Mapping) or not self.labels:
            raise TypeError("labels must map each concept's name to its classes: {'name': [...]}")
        labels = {name: np.asarray(values) for name, values in self.labels.items()}
        groups = np.asarray(self.groups)
        for name, values in (*labels.items(), ("groups", groups)):
            if values.shape != (len(self.frames),):
                raise ValueError(
                    f"{name!r} must have one entry for each of the {len(self.frames)} frames; "
                    f"got shape {list(values.shape)}"
                )
        rows = _split(groups, self.seed)
        for name, values in labels.items():
            _check_classes(name, values, rows)
        frames = torch.as_tensor(self.frames).cpu().numpy()
        vars(self).update(frames=frames, labels=labels, groups=groups, rows=rows)

    def label(self, concept: str | None) -> tuple[str, NDArray]:
        """The name of `concept`, and each frame's class, [N]. None stands for the only concept."""
        name = next(iter(self.labels)) if concept is None and len(self.labels) == 1 else concept
        if name is None or name not in self.labels:
            raise ValueError(f"concept must be one of {list(self.labels)}; got {concept!r}")
        return name, self.labels[name]


def played_frames(
    policy: Policy, levels: Levels, episodes: int, every: int = 8
) -> tuple[Frames, NDArray[np.int64]]:
    """Frames from whole episodes of any ProcGen game, to label for :class:`Examples`.

    Args:
        policy: who plays.
        levels: the game and its levels.
        episodes: how many to play.
        every: keep one frame in this many.

    Returns:
        uint8 frames [N, 64, 64, 3], and their groups [N]. Episodes that start from the same frame
        share a group, since a level may be drawn twice.

    Example:
        >>> from bconv import study
        >>> from bconv.envs.games import Levels
        >>> from bconv.evaluate import Policy
        >>> frames, groups = study.played_frames(Policy(None), Levels("maze"), episodes=1)
        >>> frames.shape[1:], len(set(groups))
        ((64, 64, 3), 1)
    """
    check_size("episodes", episodes, MOST_LEVELS)
    if every < 1:
        raise ValueError(f"every must be at least 1; got {every}")
    frames, numbers, steps = [], [], [0] * episodes
    starts: dict[int, int] = {}

    def watch(episode: int, frame: Frames | None) -> None:
        if frame is not None and steps[episode] % every == 0:
            frames.append(frame.copy())
            numbers.append(starts.setdefault(episode, zlib.crc32(frame.tobytes())))
        steps[episode] += 1

    play_levels(policy, levels, episodes, watch)
    return np.stack(frames), np.array(numbers)


def _split(groups: NDArray, seed: int) -> dict[str, NDArray[np.int64]]:
    names = np.random.default_rng(seed).permutation(np.unique(groups))
    ends = np.round(np.cumsum(list(SHARES.values())) * len(names)).astype(int)
    parts = np.split(names, ends[:-1])
    if not all(map(len, parts)):
        raise ValueError(f"{len(names)} groups are too few to split; use at least 8")
    return {n: np.flatnonzero(np.isin(groups, p)) for n, p in zip(SHARES, parts, strict=True)}


def _check_classes(name: str, values: NDArray, rows: Mapping[str, NDArray[np.int64]]) -> None:
    classes = np.unique(values)
    if len(classes) < 2:
        raise ValueError(f"the concept {name!r} has one class only, {classes[0]}; it needs two")
    if len(classes) > MOST_CLASSES or (classes != classes).any():
        raise ValueError(
            f"the concept {name!r} must have at most {MOST_CLASSES} classes, and no NaN; "
            f"got {len(classes)}. Cut a continuous label into bins"
        )
    for part, chosen in rows.items():
        for missing in np.setdiff1d(classes, values[chosen]):
            raise ValueError(
                f"class {missing} of the concept {name!r} is in too few groups: none fell in the "
                f"part to {part} on. Add examples"
            )
