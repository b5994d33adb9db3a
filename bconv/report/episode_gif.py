"""The first episodes of an evaluation, side by side in an animated GIF."""

import io
import math

import numpy as np
from PIL import Image

from bconv.envs.maze_engine import Frames
from bconv.storage import FilePath, write_atomically

EPISODES = 9
MOST_FRAMES = 500
SCALE = 3
FRAME_MILLISECONDS, LAST_FRAME_MILLISECONDS = 100, 1500


class Recorder:
    """Collects frames as the `watch` of an evaluation. A tile dims once its episode is over."""

    def __init__(self) -> None:
        self.frames: dict[int, list[Frames]] = {}

    def __call__(self, episode: int, frame: Frames | None) -> None:
        if episode < EPISODES and len(clip := self.frames.setdefault(episode, [])) < MOST_FRAMES:
            clip.append(clip[-1] // np.uint8(3) if frame is None else _in_colour(frame))

    def save(self, path: FilePath) -> None:
        if not self.frames:
            raise ValueError("no episode has been recorded; pass the Recorder as `watch` first")
        length = max(map(len, self.frames.values()))
        first, *rest = (self._picture(step) for step in range(length))
        durations = [FRAME_MILLISECONDS] * (length - 1) + [LAST_FRAME_MILLISECONDS]
        buffer = io.BytesIO()
        first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        write_atomically(path, buffer.getvalue())

    def _picture(self, step: int) -> Image.Image:
        tiles = [clip[min(step, len(clip) - 1)] for _, clip in sorted(self.frames.items())]
        across = math.ceil(math.sqrt(len(tiles)))
        padded = np.pad(tiles, [(0, -len(tiles) % across), (1, 1), (1, 1), (0, 0)])
        sheet = np.vstack([np.hstack(row) for row in padded.reshape(-1, across, *padded.shape[1:])])
        image = Image.fromarray(sheet).quantize(method=Image.Quantize.FASTOCTREE)
        return image.resize((SCALE * image.width, SCALE * image.height), Image.Resampling.NEAREST)


def _in_colour(frame: Frames) -> Frames:
    if frame.dtype != np.uint8 or frame.shape[2:] not in ((1,), (3,)):
        raise ValueError(
            "a GIF needs uint8 frames [height, width, 1 or 3]; "
            f"got {frame.dtype} {list(frame.shape)}"
        )
    return np.broadcast_to(frame, (*frame.shape[:2], 3)).copy()
