"""The settings of a study. This module does not import torch, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from bconv.envs.games import LARGEST_SEED
from bconv.limits import check_size

# What k counts, for each target of an ablation.
TARGETS = {
    "actions": "eigenvectors of each action",
    "last-conv": "eigenfilters of each channel in the last convolution",
    "all-convs": "eigenfilters of each channel in every convolution",
    "probe": "eigenfilters of the probe",
}
# Any other target is a layer's name, and is of one of these kinds.
LAYER_FILTERS, LAYER_COMPONENTS = "layer-filters", "layer-components"
COUNTED = TARGETS | {
    LAYER_FILTERS: "eigenfilters of each channel",
    LAYER_COMPONENTS: "principal components of the channels",
}
COUNTS = {
    "actions": (0, 1, 2, 4, 8, 16, 64),
    "last-conv": (0, 1, 2),
    "all-convs": (0, 1, 2),
    "probe": (0, 1, 2, 8, 32),
    LAYER_FILTERS: (0, 1, 2),
    LAYER_COMPONENTS: (0, 1, 2, 4, 8, 16, 64),
}
PROBE_LAYER = "conv_seqs.0.res_block1"
# Of the 16-level sweep in docs/sweeps.md.
SHIPPED_CURVES = Path(__file__).with_name("maze16-curves.json")
HELD_OUT = ("layouts", "seeds")
MOST_LEVELS = 100_000
# A probe holds all its frames' activations: about 3 MB for each maze, in Bimpala.
MOST_PROBE_MAZES = 20_000
# Rises when a measure is redefined, so that results of the two kinds are never mixed. Protocol 1,
# of release 0.2.0, took logits and channels as they stood, and set removed filters to zero.
PROTOCOL = 2


@dataclass(frozen=True)
class StudyPlan:
    """The settings of :func:`run_study`. The defaults are those of `bconv study`.

    Args:
        levels: mazes in each condition, up to 100,000.
        probe_mazes: mazes for each probe, at two frames each; 40 to 20,000.
        held_out: whether the ablations play unseen "layouts" or unseen "seeds".
        layer: that of the cheese probe that is decomposed.
        cell: that probe's, as row and column.
        greedy: take the likeliest action instead of drawing one.
        seed: for the examples, the actions and the controls.
        action_levels: the fewest unseen seeds for the actions' ablation, whose verdict needs
            hundreds.

    Example:
        >>> from bconv import study
        >>> study.StudyPlan(levels=40, held_out="seeds").layer
        'conv_seqs.0.res_block1'
    """

    levels: int = 500
    probe_mazes: int = 800
    held_out: str = "layouts"
    layer: str = PROBE_LAYER
    cell: tuple[int, int] = (8, 14)
    greedy: bool = False
    seed: int = 0
    action_levels: int = 0

    def __post_init__(self) -> None:
        check_size("levels", self.levels, MOST_LEVELS)
        check_size("action_levels", self.action_levels, MOST_LEVELS, least=0)
        check_size("probe_mazes", self.probe_mazes, MOST_PROBE_MAZES, least=40)
        if not 0 <= self.seed <= LARGEST_SEED:
            raise ValueError(f"seed must be 0 to {LARGEST_SEED}; got {self.seed}")


# Unseen layouts would first need the training levels listed, which takes up to a minute.
QUICK = StudyPlan(levels=40, probe_mazes=120, held_out="seeds", action_levels=500)
