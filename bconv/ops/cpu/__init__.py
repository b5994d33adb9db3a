"""The C++ kernels' plans. Each module's `prepare` gives None where PyTorch should be faster."""

from collections.abc import Sequence
from typing import Any

from bconv.ops.cpu import conv, linear, pool, stem
from bconv.ops.reference.call import Plan

_PREPARE: dict[type, Any] = {
    linear.LinearCall: linear.prepare,
    linear.MatmulCall: linear.prepare_matmul,
    pool.PoolCall: pool.prepare,
    stem.StemCall: stem.prepare,
}


def prepare(call: Any, needs: Sequence[bool], forced: bool, must_save: bool) -> Plan | None:
    """If `forced`, a plan for any call that the kernels can take."""
    if isinstance(call, conv.ConvCall):
        return conv.prepare(call, needs, forced, must_save)
    found = _PREPARE.get(type(call))
    return found and found(call, needs, forced)
