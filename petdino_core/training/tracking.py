"""Logs a run's scalars to its experiment trackers."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import Accelerator
lazy from tensorboard.compat.proto.event_pb2 import Event
lazy from tensorboard.compat.proto.summary_pb2 import Summary
lazy from tensorboard.summary.writer.record_writer import RecordWriter

from petdino_core.training.run_directory import report_write_errors

type LogFunction = Callable[[Mapping[str, float], int], None]


@contextmanager
def open_trackers(accelerator: Accelerator, names: Sequence[str], directory: Path) -> Iterator[LogFunction]:
    """Yield `log_scalars(scalars, step)`, which logs only on the main process."""
    log_directory = directory / "logs"
    event_path = log_directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
    writes_events = "tensorboard" in names and accelerator.is_main_process

    def log_scalars(scalars: Mapping[str, float], step: int) -> None:
        with report_write_errors(log_directory):
            accelerator.log(dict(scalars), step=step)
            if writes_events:
                values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
                _append_event(event_path, Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    with ExitStack() as stack:
        with report_write_errors(log_directory):
            accelerator.log_with = [name for name in names if name != "tensorboard"]
            accelerator.project_configuration.set_directories(str(directory))
            accelerator.init_trackers(log_directory.name)
            if writes_events:
                log_directory.mkdir(parents=True, exist_ok=True)
                _append_event(event_path, Event(wall_time=time.time(), file_version="brain.Event:2"))
        for tracker in accelerator.trackers:
            stack.callback(tracker.finish)
        yield log_scalars


def _append_event(path: Path, event: Event) -> None:
    """TensorBoard's own writer runs in a thread, which prints a traceback when the disk is full."""
    with path.open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())
