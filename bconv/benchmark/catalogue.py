"""The named cases."""

import functools

from bconv.benchmark.cases import Case, ModelCase, bimpala, layer_case
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.named_layers import named_layers
from bconv.benchmark.ppo_case import PPOCase
from bconv.benchmark.setting import Setting
from bconv.benchmark.spectra_cases import spectra_cases
from bconv.train.config import TrainConfig


def _inference(batch: int) -> ModelCase:
    description = f"Bimpala, batch {batch}, inference"
    return ModelCase(description, functools.partial(bimpala, batch), backward=False)


# Where a transform gains little or nothing.
_AWKWARD = {
    "pointwise": LayerShape(32, 256, 64, 14, 14, kernel=1),
    "strided3": LayerShape(32, 64, 128, 28, 28, kernel=3, stride=2),
    "strided7": LayerShape(32, stride=2),
    "dilated": LayerShape(16, kernel=3, dilation=2),
    "grouped": LayerShape(16, 64, 64, 28, 28, groups=2),
    "depthwise": LayerShape(16, 64, 64, 28, 28, groups=64),
    "rgb": LayerShape(64, in_channels=3, kernel=3),
    "grey": LayerShape(128, 1, 16, 28, 28, kernel=5),
    "to-rgb": LayerShape(16, 32, 3, 64, 64, kernel=3),
    "narrow": LayerShape(64, 8, 8, kernel=3),
    "one-channel": LayerShape(1, 1, 1, 256, 256),
    "wide": LayerShape(1, 512, 512, 7, 7, kernel=3),
    "large-map": LayerShape(1, height=512, width=512, kernel=3),
    "bf16-7x7": LayerShape(64, dtype="bfloat16"),
    "bf16-3x3": LayerShape(2, 128, 128, 8, 8, kernel=3, dtype="bfloat16"),
    "f64-3x3": LayerShape(1, 128, 128, 8, 8, kernel=3, dtype="float64"),
}

CASES: dict[str, Case] = {
    **{name: layer_case(shape) for name, shape in named_layers(256, 32).items()},
    "bimpala": ModelCase("Bimpala, batch 256, forward + backward", functools.partial(bimpala, 256)),
    "bimpala-bf16": ModelCase(
        "Bimpala, bfloat16 autocast, batch 256, forward + backward",
        functools.partial(bimpala, 256),
        setting=Setting("cpu", "bfloat16"),
    ),
    "inference64": _inference(64),
    "inference1": _inference(1),
    # A short rollout, with the default run's inference batch, epochs and samples per pass.
    "ppo": PPOCase(
        "PPO on Maze, 512 steps, end to end", TrainConfig(rollout=8, minibatches=2), plays=True
    ),
    "update": PPOCase(
        "PPO update, minibatch 2,048 in one pass",
        TrainConfig(rollout=32, samples_per_pass=2048),
        plays=False,
    ),
    **{name: layer_case(shape) for name, shape in _AWKWARD.items()},
    **spectra_cases("cpu"),
}
