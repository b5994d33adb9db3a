"""The process's settings that a GPU plan depends on. Every call reads them, so this stays small."""

import os
from typing import Any

import torch
from torch import Tensor

from bconv import internals
from bconv.ops.gpu import frozen

VARIABLE = "BCONV_GPU_CANDIDATE"
_RAW_VARIABLE = os.environ.encodekey(VARIABLE)


def settings(x: Tensor) -> tuple[Any, ...]:
    """What a choice depends on beside the call. The last says whether a graph will replay it."""
    return (
        internals.raw_variable(_RAW_VARIABLE),
        internals.fp32_precision("cuda", "conv"),
        internals.fp32_precision("cuda", "matmul"),
        internals.is_deterministic() or internals.is_cudnn_deterministic(),
        frozen.current.get() is not None
        or (x.is_cuda and torch.cuda.is_current_stream_capturing()),
    )
