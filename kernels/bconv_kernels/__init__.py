"""Triton kernels for bilinear layers, and their launchers.

Launchers write into tensors that the caller allocates. They have no autograd, keep no state and
never wait for the device. The caller checks shapes and handles empty batches.
"""

from .candidates import DTYPES, conv_candidates, linear_candidates, stem_candidates
from .pool import LARGEST_POOL, max_pool_backward, max_pool_forward
from .problem import Candidate, Problem, conv_problem, linear_problem
from .stem import stem_backward, stem_forward
from .stem_unfused import can_unfuse, unfused_stem_backward, unfused_stem_forward

__all__ = [
    "DTYPES",
    "LARGEST_POOL",
    "Candidate",
    "Problem",
    "can_unfuse",
    "conv_candidates",
    "conv_problem",
    "linear_candidates",
    "linear_problem",
    "max_pool_backward",
    "max_pool_forward",
    "stem_backward",
    "stem_candidates",
    "stem_forward",
    "unfused_stem_backward",
    "unfused_stem_forward",
]
