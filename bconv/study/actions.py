"""Decomposes the policy's dense layer along each action's centred logit."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bconv.agents.device import device_of
from bconv.envs.maze_engine import Frames
from bconv.records import Record
from bconv.spectra import Spectrum
from bconv.study.interventions import intervene
from bconv.study.layers import as_batch, evaluating, logits_of
from bconv.study.passes import layer_input
from bconv.study.pictures import Image, as_pictures
from bconv.study.readout import Readout
from bconv.study.scales import centred, scaled_spectrum


@dataclass(frozen=True)
class Decision(Record):
    """One frame's centred logits: for each action, its bias plus the sum of its contributions."""

    FORMAT = "bconv-decision"
    NOUN = "a decision's split"

    frame: Image = field(repr=False)
    eigenvalues: list[list[float]] = field(repr=False)  # by action, and falling |λ|
    contributions: list[list[float]] = field(repr=False)
    biases: list[float]
    logits: list[float]
    reconstruction_error: float  # relative to the contributions' sizes


@torch.no_grad()
def action_spectra(agent: nn.Module, frames: Frames | Tensor | None = None) -> Spectrum:
    """The spectrum of the policy's last bilinear dense layer along each centred logit.

    Softmax ignores what the logits share, so each is taken less the mean of all. These directions
    are read from the agent's own `forward`.

    Args:
        agent: a module whose logits are linear in an `FCBilinear` without a gate.
        frames: a few of its inputs, if those are not uint8 [N, 64, 64, 3].

    Returns:
        A :class:`~bconv.Spectrum` with a row for each action, by falling magnitude.

    Example:
        >>> from bconv import study
        >>> study.action_spectra(bconv.Bimpala(3, 4, 8)).eigenvalues.shape
        torch.Size([15, 16])
    """
    return along_actions(agent, Readout.of(agent, frames))


def along_actions(agent: nn.Module, readout: Readout) -> Spectrum:
    return scaled_spectrum(agent, readout.dense, centred(readout.weight, 0))


@torch.no_grad()
def split_decision(agent: nn.Module, frame: Frames | Tensor) -> Decision:
    """Splits the centred logits of one frame among the filters of :func:`action_spectra`.

    Args:
        agent: a module whose logits are linear in an `FCBilinear` without a gate.
        frame: one input without the batch's axis, such as uint8 [64, 64, 3].

    Returns:
        A record of nested lists: `logits` and `biases` [actions], and `eigenvalues` and
        `contributions` [actions, r]. The bias is whatever does not pass through the dense layer.

    Example:
        >>> from bconv import study
        >>> frame = torch.randint(256, (64, 64, 3), dtype=torch.uint8)
        >>> split = study.split_decision(bconv.Bimpala(3, 4, 8), frame)
        >>> np.allclose(np.sum(split.contributions, 1) + split.biases, split.logits, atol=1e-6)
        True
    """
    frames = as_batch(frame[None]).to(device_of(agent))
    readout = Readout.of(agent, frames)
    spectrum, x = along_actions(agent, readout), layer_input(agent, readout.dense, frames)
    with evaluating(agent):
        logits = logits_of(agent(frames))[0]
        with intervene(agent, readout.dense, torch.zeros_like):
            biases = logits_of(agent(frames))[0]
    shares, biases, logits = spectrum.contributions(x)[0], centred(biases, 0), centred(logits, 0)
    size = (shares.abs().sum(1) + biases.abs()).clamp_min(1e-30)
    error = float(((shares.sum(1) + biases - logits).abs() / size).max())
    return Decision(
        as_pictures(frames)[0].tolist(),
        spectrum.eigenvalues.tolist(),
        shares.tolist(),
        biases.tolist(),
        logits.tolist(),
        error,
    )
