"""Which backend serves each of Bimpala's layers on a device, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bconv.agents import Bimpala
from bconv.benchmark.flags import torch_flags
from bconv.benchmark.setting import Setting
from bconv.nn import BConv2D
from bconv.ops.backends import cpu_obstacle, forced_backend, prepare, uses_triton
from bconv.ops.gpu.device import obstacle
from bconv.ops.gpu.selection import decide
from bconv.ops.gpu.work import PLAIN
from bconv.ops.reference.call import Call, split
from bconv.ops.reference.conv import ConvCall
from bconv.ops.reference.linear import LinearCall
from bconv.ops.reference.pool import PoolCall
from bconv.ops.reference.stem import StemCall

# As PPO runs them by default.
ROLLOUT_BATCH = 64
CPU_TRAINING_BATCH, GPU_TRAINING_BATCH = 256, 2048


@dataclass(frozen=True)
class Choice:
    """The backend that serves one layer, and the reason."""

    layer: str
    batch: int
    work: str
    backend: str
    reason: str
    # The Triton backend's findings on each candidate.
    seconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)


def bimpala_choices(setting: Setting) -> list[Choice]:
    """On a GPU this runs the trials, and so spares a later run most of them."""
    training_batch = GPU_TRAINING_BATCH if setting.on_gpu else CPU_TRAINING_BATCH
    with torch_flags(setting):
        return [
            _choice(layer, call, training)
            for batch, training in ((ROLLOUT_BATCH, False), (training_batch, True))
            for layer, call in _calls(batch, setting)
        ]


def _calls(batch: int, setting: Setting) -> Iterator[tuple[str, Call]]:
    """Only shapes matter, so no tensor is ever written."""
    dtype = torch.bfloat16 if setting.precision == "bfloat16" else torch.float32
    with torch.device("meta"):
        agent = Bimpala()
    block = next(module for module in agent.modules() if isinstance(module, BConv2D))

    def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=setting.device)

    frames, pool = empty(batch, 64, 64, 3, dtype=torch.uint8), agent.conv.pool
    weight, bias = empty(*agent.conv.weight.shape), empty(agent.width)
    yield "stem", StemCall(frames, weight, bias, *pool)
    weight, padding = empty(*block.weight_u.shape), (agent.kernel_size // 2,) * 2
    for side in (32, 16, 8):
        x = empty(batch, side, side, agent.width).permute(0, 3, 1, 2)
        call = ConvCall(x, weight, weight, None, None, (1, 1), padding, (1, 1), 1, True)
        yield f"block {side}×{side}", call
        if side > 8:
            yield f"pool {side}×{side}", PoolCall(x, *pool)
    rows, weight = empty(batch, agent.width * 8 * 8), empty(agent.hidden, agent.width * 8 * 8)
    yield "dense", LinearCall(rows, weight, weight, None, None)


def _choice(layer: str, call: Call, training: bool) -> Choice:
    needs = [training and t is not None and t.is_floating_point() for t in split(call)[0]]
    place = layer, len(call.x), "training" if training else "inference"
    served = prepare(call, needs) is not None
    if not uses_triton(call.x.device):
        return Choice(*place, "cpu" if served else "reference", _reason(call, served))
    decision = decide(call, needs)
    eager, in_graphs = decision.candidates
    reason = decision.reason + (f"; {in_graphs} in a CUDA graph" if in_graphs != eager else "")
    seconds = {name: times.wall for name, times in decision.times.items()}
    return Choice(*place, _backend(eager), reason, seconds, decision.dropped)


def _backend(candidate: str) -> str:
    return "reference" if candidate == PLAIN else " ".join(dict.fromkeys(["triton", candidate]))


def _reason(call: Call, served: bool) -> str:
    forced = forced_backend()
    if forced == "reference" or (forced and served):
        return f"BCONV_BACKEND is {forced}"
    if not call.x.is_cpu:
        return obstacle(call.x.device) or "TRITON_INTERPRET is set"
    if reason := cpu_obstacle():
        return reason
    if call.is_left_to_compiler():
        return "the CPU kernels do not take this type"
    return f"{'the kernels are' if served else 'PyTorch is'} expected to be faster at this size"
