"""The named cases for a GPU. In Triton's interpreter they shrink, to rehearse the commands."""

import functools
from dataclasses import replace

from bconv.benchmark.cases import Case, ModelCase, bimpala, layer_case
from bconv.benchmark.flags import runs_triton
from bconv.benchmark.layer_shape import LayerShape
from bconv.benchmark.named_layers import named_layers
from bconv.benchmark.plain import BCONV, NAIVE, PLAIN, candidate
from bconv.benchmark.ppo_case import PPOCase
from bconv.benchmark.setting import Setting
from bconv.benchmark.spectra_cases import EigensolverCase, spectra_cases
from bconv.train.config import TrainConfig

# A minibatch of PPO.
BATCH = 2048
FAMILIES = ("direct", "spectral", "stacked")
# cuDNN wants channels-last, and compiling a whole network takes minutes for each variant.
NETWORK_BASELINES = (NAIVE, *(each for each in PLAIN if each.channels_last and each.stacked))

_TINY_RUN = TrainConfig(
    kernel_size=1, width=2, hidden=2, envs=1, rollout=2, epochs=1, minibatches=1
)


def gpu_cases(setting: Setting) -> dict[str, Case]:
    tiny = not setting.on_gpu
    config = _TINY_RUN if tiny else TrainConfig()
    ours = (BCONV, *map(candidate, FAMILIES if runs_triton(setting) and not tiny else ()))

    def network(batch: int, backward: bool) -> ModelCase:
        batch = 1 if tiny else batch
        make = functools.partial(bimpala, batch, config.kernel_size, config.width, config.hidden)
        description = (
            f"Bimpala, batch {batch:,}, {'forward + backward' if backward else 'inference'}"
        )
        return ModelCase(description, make, backward, (*ours, *NETWORK_BASELINES), setting)

    models: dict[str, ModelCase | PPOCase] = {
        **{
            name: layer_case(_shrunk(shape) if tiny else shape, setting)
            for name, shape in named_layers(BATCH, 256).items()
        },
        "bimpala": network(BATCH, backward=True),
        "inference64": network(64, backward=False),
        "ppo": PPOCase(
            f"PPO on Maze, {config.steps_per_update:,} steps, end to end",
            config,
            plays=True,
            implementations=(BCONV, *NETWORK_BASELINES),
            setting=setting,
        ),
    }
    if not tiny:
        return {**models, **spectra_cases(setting.device)}
    eager = {
        name: replace(case, implementations=[i for i in case.implementations if not i.compiled])
        for name, case in models.items()
    }
    return {**eager, "jacobi": EigensolverCase("2 eigenproblems of 4×4", 2, 4, setting.device)}


def _shrunk(shape: LayerShape) -> LayerShape:
    sizes = (1, 2, 2, 2, 3, min(shape.kernel, 5), shape.stride)
    return LayerShape(*sizes, groups=min(shape.groups, 2), gate=shape.gate)
