"""The dense layer's spectrum along each action's centred logit."""

from dataclasses import dataclass

import torch

from bconv.agents import Impala
from bconv.envs.maze_engine import Frames
from bconv.records import Record
from bconv.spectra import Spectrum
from bconv.study.layers import DENSE, LOGITS, layer_input, run_layers
from bconv.study.scales import centred, scaled_spectrum


@dataclass(frozen=True)
class Decision(Record):
    """One frame's centred logits: for each action, its bias plus the sum of its contributions."""

    FORMAT = "bconv-decision"
    NOUN = "a decision's split"

    frame: list[list[list[int]]]
    eigenvalues: list[list[float]]  # by action, and falling |λ|
    contributions: list[list[float]]
    biases: list[float]
    logits: list[float]
    reconstruction_error: float  # relative to the contributions' sizes


@torch.no_grad()
def action_spectra(agent: Impala) -> Spectrum:
    """The dense layer's spectrum along each centred logit: the logit less the mean of all 15.

    Softmax ignores what the logits share, so only these directions describe the policy.

        action_spectra(bconv.load("maze")).eigenvalues  # [15, 512], by falling |λ|
    """
    return scaled_spectrum(agent, DENSE, centred(agent.logits_fc.weight, 0))


@torch.no_grad()
def split_decision(agent: Impala, frame: Frames) -> Decision:
    """Splits the centred logits of one uint8 frame, [64, 64, 3], among `action_spectra`'s filters.

    decision = split_decision(agent, frames[0])
    sum(decision.contributions[5]) + decision.biases[5]  # decision.logits[5]
    """
    spectrum, x = action_spectra(agent), layer_input(agent, DENSE, frame[None])
    shares, biases = spectrum.contributions(x)[0], centred(agent.logits_fc.bias, 0)
    logits = centred(run_layers(agent, [DENSE, LOGITS], x)[0], 0)
    size = (shares.abs().sum(1) + biases.abs()).clamp_min(1e-30)
    error = float(((shares.sum(1) + biases - logits).abs() / size).max())
    return Decision(
        frame.tolist(),
        spectrum.eigenvalues.tolist(),
        shares.tolist(),
        biases.tolist(),
        logits.tolist(),
        error,
    )
