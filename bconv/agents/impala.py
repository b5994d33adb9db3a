"""The IMPALA network: Bimpala with bilinear layers, and its baselines with ReLUs or SwiGLUs."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bconv.limits import check_size
from bconv.nn import BConv2D, FCBilinear, MaxPool, ReluConv2D, Stem
from bconv.ops.pool import Window

FRAME_SHAPE = (64, 64, 3)
ACTIONS = 15
STAGES = 3
BLOCKS = 2
LARGEST_KERNEL = 15
# Even with the other sizes at 1, training would then need over 100 GiB.
MOST_WIDTH, MOST_HIDDEN = 2**16, 2**26
SWIGLU_KEY = "is_swiglu"


class Impala(nn.Module):
    """Maps uint8 frames [N, 64, 64, 3] to action logits [N, 15] and values [N].

    As published, the max-pools' windows are as large as the kernels.
    """

    architecture: str

    def __init__(
        self,
        kernel_size: int,
        width: int,
        hidden: int,
        make_block: Callable[[], nn.Module],
        make_dense: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        if kernel_size not in range(1, LARGEST_KERNEL + 1, 2):
            raise ValueError(f"kernel_size must be odd, 1 to {LARGEST_KERNEL}; got {kernel_size}")
        check_size("width", width, MOST_WIDTH)
        check_size("hidden", hidden, MOST_HIDDEN)
        self.kernel_size, self.width, self.hidden = kernel_size, width, hidden
        pool = Window(kernel_size, stride=2, padding=kernel_size // 2)
        self.conv = Stem(FRAME_SHAPE[2], width, kernel_size, pool)
        self.conv_seqs = nn.Sequential()
        for number in range(STAGES):
            stage = nn.Sequential()
            if number:  # the stem holds the first pool
                stage.add_module("pool", MaxPool(pool))
            for block in range(BLOCKS):
                stage.add_module(f"res_block{block}", make_block())
            self.conv_seqs.append(stage)
        self.hidden_fc = make_dense(width * (FRAME_SHAPE[0] // 2**STAGES) ** 2)
        self.logits_fc = nn.Linear(hidden, ACTIONS)
        self.value_fc = nn.Linear(hidden, 1)
        # The first policy is close to uniform.
        nn.init.orthogonal_(self.logits_fc.weight, gain=0.01)
        nn.init.zeros_(self.logits_fc.bias)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(frames, Tensor) and tuple(frames.shape[1:]) != FRAME_SHAPE:
            raise ValueError(f"frames must have shape [N, 64, 64, 3]; got {list(frames.shape)}")
        hidden = self.hidden_fc(self.conv_seqs(self.conv(frames)).flatten(1))
        return self.logits_fc(hidden), self.value_fc(hidden).squeeze(1)


class Bimpala(Impala):
    """Blocks x + conv_u(x)·conv_v(x), and a bilinear dense layer."""

    def __init__(
        self, kernel_size: int = 7, width: int = 32, hidden: int = 256, *, bias: bool = False
    ) -> None:
        def block() -> nn.Module:
            padding = kernel_size // 2
            return BConv2D(width, width, kernel_size, padding=padding, bias=bias, residual=True)

        super().__init__(kernel_size, width, hidden, block, lambda n: FCBilinear(n, hidden, bias))
        self.architecture = "bimpala-bias" if bias else "bimpala"


class SwigluImpala(Impala):
    """Bimpala with gates: blocks x + silu(conv_u(x))·conv_v(x), and such a dense layer.

    Its weights have Bimpala's names and shapes, so its `state_dict` has one more key, `is_swiglu`.
    No reader of a checkpoint can then take it for a Bimpala.

        logits, values = SwigluImpala()(frames)  # uint8 [N, 64, 64, 3] to [N, 15] and [N]
    """

    architecture = "swiglu"

    def __init__(self, kernel_size: int = 7, width: int = 32, hidden: int = 256) -> None:
        def block() -> nn.Module:
            padding = kernel_size // 2
            return BConv2D(width, width, kernel_size, padding=padding, residual=True, gate="silu")

        def dense(inputs: int) -> nn.Module:
            return FCBilinear(inputs, hidden, gate="silu")

        super().__init__(kernel_size, width, hidden, block, dense)
        self.register_buffer(SWIGLU_KEY, torch.ones(()))


class ReluImpala(Impala):
    """Blocks x + ReLU(conv(x)), and a dense layer with a ReLU."""

    architecture = "relu"

    def __init__(self, kernel_size: int = 7, width: int = 32, hidden: int = 256) -> None:
        def block() -> nn.Module:
            return ReluConv2D(width, width, kernel_size, residual=True)

        super().__init__(kernel_size, width, hidden, block, lambda n: _ReluLinear(n, hidden))


class _ReluLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu()


ARCHITECTURES: dict[str, Callable[[int, int, int], Impala]] = {
    "bimpala": Bimpala,
    "bimpala-bias": lambda *sizes: Bimpala(*sizes, bias=True),
    "relu": ReluImpala,
    "swiglu": SwigluImpala,
}


def make_agent(architecture: str, kernel_size: int, width: int, hidden: int) -> Impala:
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"unknown architecture {architecture!r}; choose one of {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[architecture](kernel_size, width, hidden)
