"""The named layers that the CPU's and the GPU's cases share, at their own batches."""

from dataclasses import replace

from bconv.benchmark.layer_shape import GATES, LayerShape

# Channels and the map's side, as in the stages of an image classifier.
_STAGES = ((32, 56), (64, 28), (128, 14))
# The kernel, the channels and the map's side, as in NAFNet, StarNet and ConvNeXt.
_DEPTHWISE = {
    "3x3": (3, 128, 64),
    "3x3-small": (3, 192, 16),
    "5x5": (5, 64, 32),
    "7x7": (7, 96, 28),
}


def named_layers(block_batch: int, batch: int) -> dict[str, LayerShape]:
    """Bimpala's blocks at `block_batch`, and all others at `batch`."""

    def square(kernel: int, channels: int, side: int, groups: int = 1) -> LayerShape:
        return LayerShape(batch, channels, channels, side, side, kernel, groups=groups)

    blocks = {f"conv{n}": LayerShape(block_batch, height=n, width=n) for n in (32, 16, 8)}
    dense = {f"3x3-{channels}": square(3, channels, side) for channels, side in _STAGES}
    return {
        **blocks,
        **dense,
        **{f"{name}-{g}": replace(block, gate=g) for name, block in blocks.items() for g in GATES},
        **{f"depthwise-{name}": square(*s, groups=s[1]) for name, s in _DEPTHWISE.items()},
        **{
            f"groups{size}-{k}x{k}": square(k, 64, 28, groups=64 // size)
            for size in (2, 4)
            for k in (3, 5, 7)
        },
        **{f"stride2-{s.in_channels}": replace(s, stride=2) for s in dense.values()},
    }
