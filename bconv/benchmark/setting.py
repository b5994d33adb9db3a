"""Where a case runs, and in what arithmetic."""

from dataclasses import dataclass

PRECISIONS = ("float32", "tf32", "bfloat16")


@dataclass(frozen=True)
class Setting:
    """A device and a precision.

    TF32 turns on both of torch's flags; bfloat16 is autocast, with float32 weights.
    """

    device: str = "cpu"
    precision: str = "float32"

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


CPU = Setting()
