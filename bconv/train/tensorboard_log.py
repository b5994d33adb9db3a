"""Writes each update's metrics for TensorBoard."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from bconv.train.metrics import Metrics


@contextmanager
def open_tensorboard(folder: Path, steps: int) -> Iterator[Callable[[Metrics], None]]:
    """Gives the function that logs an update. What was logged past `steps` is hidden."""
    if not find_spec("tensorboard"):
        message = "metrics go to JSON Lines only; for TensorBoard, run: pip install tensorboard"
        warnings.warn(message, stacklevel=1)
        yield lambda metrics: None
        return
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    # SummaryWriter would encode the path as UTF-8, which fails under other locales.
    folder.mkdir(exist_ok=True)
    with (folder / f"events.out.tfevents.{time.time():.6f}").open("xb") as file:

        def write(**fields: object) -> None:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            file.flush()

        def log(metrics: Metrics) -> None:
            scalars = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in asdict(metrics).items()
                if value is not None and name not in ("update", "steps")
            ]
            write(step=metrics.steps, summary=Summary(value=scalars))

        write(file_version="brain.Event:2")
        write(step=steps + 1, session_log=SessionLog(status=SessionLog.START))
        yield log
