"""The stem's algorithms, best guess first."""

from collections.abc import Callable

from torch import Tensor

from .stem import stem_backward, stem_forward
from .stem_unfused import can_unfuse, unfused_stem_backward, unfused_stem_forward


def stem_candidates(
    frames: Tensor, weight: Tensor, tf32: bool
) -> dict[str, tuple[Callable[..., None], Callable[..., None]]]:
    """Each one's forward and backward launcher, for frames [N, H, W, C] and such a weight.

    forward, backward = stem_candidates(frames, weight, tf32=False)["triton"]
    """
    fused = {"triton": (stem_forward, stem_backward)}
    unfused = {"unfused": (unfused_stem_forward, unfused_stem_backward)}
    return {**unfused, **fused} if can_unfuse(frames, weight, tf32) else {**fused}
