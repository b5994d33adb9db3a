"""Tests whether a probe's most positive and most negative eigenfilter detect its concept."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from bconv.records import Record
from bconv.stats import Estimate, score_interval
from bconv.study.eigenfilters import probe_filters
from bconv.study.examples import Examples
from bconv.study.layers import bilinear_convolutions
from bconv.study.passes import activations, layer_input
from bconv.study.pictures import Image, Map, as_pictures
from bconv.study.probes import Probe
from bconv.study.scales import scaled_spectrum

# A pair is a detector if its whole interval lies above this.
DETECTOR_AUC = 0.9
RANDOM_PAIRS = 200
PATCHES, PATCH_SIDE = 6, 21


@dataclass(frozen=True)
class PairScore:
    """How well the pair's share of the probe's score, alone, ranks the test frames."""

    concept: str
    layer: str
    auc: Estimate
    random_auc: float  # the median over random pairs along the same direction

    @property
    def is_detector(self) -> bool:
        return bool(self.auc.at_least(DETECTOR_AUC))


@dataclass(frozen=True)
class PairScores(Record):
    """The result of `score_pairs`."""

    FORMAT = "bconv-pair-scores"
    NOUN = "eigenfilter pairs' scores"

    rows: list[PairScore]


@dataclass(frozen=True)
class PairPortrait(Record):
    """One probe's decomposition. The pair's positive filter comes first."""

    FORMAT = "bconv-pair-portrait"
    NOUN = "a probe's decomposition"

    score: PairScore
    singular_values: list[float]
    eigenvalues: list[float]  # along the first singular direction
    channel: int  # the largest in that direction
    channel_eigenvalues: list[float]
    pair_eigenvalues: list[float]
    frames: list[Image] = field(repr=False)  # with the concept, and without
    activations: list[list[Map]] = field(repr=False)  # by frame and filter
    patches: list[list[Image]] = field(repr=False)  # by filter, the strongest first
    reconstruction_error: float  # of the probe's score from its parts, relative to their size


def score_pairs(agent: nn.Module, probes: Sequence[Probe], examples: Examples) -> PairScores:
    """Finds for each concept the layer whose pair of eigenfilters detects it best, and scores that.

    Args:
        agent: any module. Only probes on a `BConv2D` without a gate count.
        probes: such as :func:`probe_layers` gives.
        examples: the probes'. The layer is chosen on one part of them, and scored on another.

    Returns:
        `rows`, with a result of :func:`score_pair` for each concept, or for each class of a concept
        with more than two.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> frames = torch.randint(256, (16, 64, 64, 3), dtype=torch.uint8)
        >>> examples = study.Examples(frames, {"odd": np.arange(16) % 2}, np.arange(16) // 2)
        >>> probe = study.fit_probe(agent, block, examples)
        >>> [(row.concept, row.layer) for row in study.score_pairs(agent, [probe], examples).rows]
        [('odd', 'conv_seqs.0.res_block1')]
    """
    layers = [n for n in bilinear_convolutions(agent) if any(p.layer == n for p in probes)]
    select = examples.rows["select"]
    best: dict[tuple[str, int], tuple[float, Probe]] = {}
    for layer in layers:
        x = layer_input(agent, layer, examples.frames[select])
        for probe in (each for each in probes if each.layer == layer):
            for score in range(len(probe.weights)):
                filters = probe_filters(agent, probe, score)
                shares = filters.contributions(x, filters.pair()).sum(1)
                auc = _auc(shares, _truth(probe, score, examples)[select], np.ones((1, len(x))))[0]
                if auc > best.get((probe.concept, score), (-1,))[0]:
                    best[probe.concept, score] = auc, probe
    return PairScores([score_pair(agent, p, examples, s) for (_, s), (_, p) in best.items()])


def score_pair(agent: nn.Module, probe: Probe, examples: Examples, score: int = 0) -> PairScore:
    """Measures whether a probe's most positive and most negative eigenfilter detect its concept.

    Args:
        agent: a module in which the probe's layer is a `BConv2D` without a gate.
        probe: such as :func:`fit_probe` gives.
        examples: the probe's. Only their test part is used.
        score: with more than two classes, the number of one.

    Returns:
        The `auc`, with an interval, by which the pair's share of the score alone ranks the frames;
        `random_auc`, the median for random pairs; and `is_detector`, if the interval is above 0.9.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> frames = torch.randint(256, (16, 64, 64, 3), dtype=torch.uint8)
        >>> examples = study.Examples(frames, {"odd": np.arange(16) % 2}, np.arange(16) // 2)
        >>> probe = study.fit_probe(agent, block, examples)
        >>> study.score_pair(agent, probe, examples).is_detector  # these labels mean nothing
        False
    """
    filters, test = probe_filters(agent, probe, score), examples.rows["test"]
    truth, rank = _truth(probe, score, examples)[test], filters.importance.shape[1]
    drawn = torch.randint(rank, [RANDOM_PAIRS, 2], generator=torch.Generator().manual_seed(0))
    x = layer_input(agent, probe.layer, examples.frames[test])
    # Every filter along the first direction. Its singular value would not change an AUC.
    maps = (
        filters.spectrum[0].contributions(part).reshape(len(part), rank, -1) for part in x.split(64)
    )
    shares = torch.cat([each @ filters.spatial[0] for each in maps]).cpu()
    own, *others = shares[:, torch.cat([filters.pair()[None].cpu(), drawn])].sum(2).T
    auc = score_interval(lambda weights: _auc(own, truth, weights), examples.groups[test])
    chance = np.median([_auc(other, truth, np.ones((1, len(x)))) for other in others])
    name = probe.concept + (f": {probe.classes[score]}" if len(probe.weights) > 1 else "")
    return PairScore(name, probe.layer, auc, float(chance))


@torch.no_grad()
def portray_pair(
    agent: nn.Module, probe: Probe, examples: Examples, score: int = 0
) -> PairPortrait:
    """Collects what is needed to draw a probe's top pair of eigenfilters.

    Args:
        agent: a module in which the probe's layer is a `BConv2D` without a gate.
        probe: such as :func:`fit_probe` gives.
        examples: the probe's. Only their test part is used.
        score: with more than two classes, the number of one.

    Returns:
        A record with the pair's `score`, the probe's `singular_values` and `eigenvalues`, two
        `frames`, with the concept and without, the pair's `activations` on them, [2, 2, H, W], and
        the `patches` of 21×21 pixels that excite each filter most. All are nested lists.

    Example:
        >>> from bconv import study
        >>> agent, block = bconv.Bimpala(3, [4], 8), "conv_seqs.0.res_block1"
        >>> frames = torch.randint(256, (16, 64, 64, 3), dtype=torch.uint8)
        >>> examples = study.Examples(frames, {"odd": np.arange(16) % 2}, np.arange(16) // 2)
        >>> probe = study.fit_probe(agent, block, examples)
        >>> np.shape(study.portray_pair(agent, probe, examples).activations)
        (2, 2, 32, 32)
    """
    if probe.layer not in bilinear_convolutions(agent):
        raise ValueError(f"{probe.layer} is not a bilinear convolution, so it has no maps to show")
    filters, test = probe_filters(agent, probe, score), examples.rows["test"]
    frames, truth = examples.frames[test], _truth(probe, score, examples)[test]
    shown, pair = [int(truth.argmax()), int(truth.argmin())], filters.chosen(filters.pair())
    x = layer_input(agent, probe.layer, frames)
    maps = pair.activations(x)[:, :, 0].cpu()

    outputs = activations(agent, frames[shown], probe.layer)[probe.layer]
    parts = filters.parts(x[shown])
    size = parts.filters.abs().sum((1, 2)) + parts.skip.abs() + parts.bias.abs()
    error = (parts.total() - probe.scores(outputs)[:, score]).abs() / size.clamp_min(1e-30)
    assert pair.directions is not None
    channel = int((pair.directions[0] * filters.scales).abs().argmax())
    alone = scaled_spectrum(agent, probe.layer).eigenvalues[channel] / filters.scales[channel]
    pictures = as_pictures(frames)
    return PairPortrait(
        score_pair(agent, probe, examples, score),
        filters.singular_values.tolist(),
        filters.spectrum.eigenvalues[0].tolist(),
        channel,
        alone.tolist(),
        pair.eigenvalues[:, 0].tolist(),
        pictures[shown].tolist(),
        maps[shown].tolist(),
        [_top_patches(pictures, each, examples.groups[test]) for each in maps.unbind(1)],
        float(error.max()),
    )


def _top_patches(frames: NDArray[np.uint8], maps: Tensor, groups: NDArray) -> list[Image]:
    """Around the largest |activation|, at most one from each group."""
    peaks, places = maps.abs().flatten(1).max(1)
    order = peaks.argsort(descending=True).numpy()
    firsts = np.sort(np.unique(groups[order], return_index=True)[1])
    strides, margin, patches = np.divide(frames.shape[1:3], maps.shape[1:]), PATCH_SIDE // 2, []
    for number in order[firsts[:PATCHES]]:
        top, left = (strides * divmod(int(places[number]), maps.shape[2])).astype(int)
        padded = F.pad(torch.from_numpy(frames[number]), (0, 0, *[margin] * 4), value=255)
        patches.append(padded[top : top + PATCH_SIDE, left : left + PATCH_SIDE].tolist())
    return patches


def _truth(probe: Probe, score: int, examples: Examples) -> NDArray[np.bool_]:
    return examples.label(probe.concept)[1] == probe.classes[score + (len(probe.weights) == 1)]


def _auc(scores: Tensor, truth: NDArray[np.bool_], weights: NDArray) -> NDArray[np.float64]:
    """For each row of weights, the chance that a positive outscores a negative; a tie is half."""
    values = scores.cpu().numpy()
    order = np.argsort(values[~truth])
    negatives = values[~truth][order]
    below = np.pad(weights[:, ~truth][:, order].cumsum(1), [(0, 0), (1, 0)])
    strictly, loosely = (np.searchsorted(negatives, values[truth], s) for s in ("left", "right"))
    wins = (weights[:, truth] * (below[:, strictly] + below[:, loosely])).sum(1) / 2
    with np.errstate(invalid="ignore"):  # a resample may lack a class
        return wins / (weights[:, truth].sum(1) * below[:, -1])
