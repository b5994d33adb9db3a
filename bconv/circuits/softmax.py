"""Exact rules for softmax, and for torch's fused attention on the CPU.

With p = softmax(s), and Λ the logarithmic mean of p and p′,

    p − p′ = Λ·((s − s′) − c),    c = Σ Λ·(s − s′) / Σ Λ,

since log p and s differ by one number, and p − p′ sums to zero. Λ is p itself where the runs agree.
"""

import math

import torch
from torch import Tensor

from bconv.circuits.steps import Step

# A score below this is masked out. The difference to it is too large to carry a share.
MASKED = -1e30


def softmax(now: Step, before: Step, given: list[Tensor]) -> dict[int, Tensor]:
    scores = [_widened(step.leaves[0].tensor) for step in (now, before)]
    return {0: _through_softmax(given[0], scores, now.leaves[1])}


def attention(now: Step, before: Step, given: list[Tensor]) -> dict[int, Tensor]:
    """The scores are computed again, so only one layer's are held at a time."""
    runs = [_Attention(*args, **kwargs) for args, kwargs in (now.arguments(), before.arguments())]
    q, k, v = ((a + b) / 2 for a, b in zip(runs[0].qkv, runs[1].qkv, strict=True))
    multiplier = _widened(given[0])
    scores = _through_softmax(multiplier @ v.mT, [run.scores for run in runs], -1)
    weights = (runs[0].weights() + runs[1].weights()) / 2
    shared = (now.leaves[1].shape[1], -1)  # each head of keys serves a group of queries' heads
    found = [
        scores @ k * runs[0].scale,
        (scores.mT @ q * runs[0].scale).unflatten(1, shared).sum(2),
        (weights.mT @ multiplier).unflatten(1, shared).sum(2),
    ]
    # The only other tensor is the mask, which is added to the scores.
    return {i: found[i] if i < 3 else scores.sum_to_size(x.shape) for i, x in now.inputs.items()}


class _Attention:
    """One run's q, k and v, with as many heads each, and its scores."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        scale: float | None = None,
    ) -> None:
        q, k, v = (_widened(x).repeat_interleave(q.size(1) // x.size(1), 1) for x in (q, k, v))
        self.qkv, self.scale = (q, k, v), q.size(-1) ** -0.5 if scale is None else scale
        scores = (q * self.scale) @ k.mT
        if is_causal:
            scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
        self.scores = scores if attn_mask is None else scores + attn_mask

    def weights(self) -> Tensor:
        """Those of a row that is −∞ throughout are zeros."""
        return self.scores.softmax(-1).masked_fill_(self.scores.isneginf(), 0)


def _through_softmax(multiplier: Tensor, scores: list[Tensor], axis: int) -> Tensor:
    logs = [each.log_softmax(axis) for each in scores]
    gap = (logs[0] - logs[1]).abs_().neg_()
    means = torch.maximum(*logs).exp_().mul_((gap.expm1() / gap).where(gap < 0, 1))
    means.masked_fill_(torch.minimum(*scores) < MASKED, 0)
    total = means.sum(axis, keepdim=True).clamp_min_(torch.finfo(means.dtype).tiny)
    return means * (multiplier - (means * multiplier).sum(axis, keepdim=True) / total)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
