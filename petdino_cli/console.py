"""The terminal: results on standard output, progress and messages on standard error.

Markup is off on both, so that users' file and class names stay text.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import length_hint
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

lazy from petdino_core.training import StepReport

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


_LOG_INTERVAL_SECONDS = 15


@contextmanager
def _open_progress_bar(total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield `update_progress(completed, description)`. It draws a bar on a terminal, and else prints lines."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, TimeRemainingColumn(elapsed_when_finished=True), console=stderr, redirect_stdout=False)
    task = bar.add_task("", total=total, start=False)
    logged_at = time.monotonic()

    def update_progress(completed: int, description: str) -> None:
        nonlocal logged_at
        if not bar.tasks[0].started:  # A resumed job's earlier work must not count towards its speed.
            bar.reset(task, completed=completed, description=description)
            if stderr.is_terminal:
                bar.start()
        bar.update(task, completed=completed, description=description)
        if not stderr.is_terminal and (completed == total or time.monotonic() - logged_at > _LOG_INTERVAL_SECONDS):
            remaining = f"/{total}, {timedelta(seconds=int(bar.tasks[0].time_remaining or 0))} left" if total else ""
            stderr.print(f"{description}: {completed}{remaining}", soft_wrap=True)
            logged_at = time.monotonic()

    try:
        yield update_progress
    finally:
        bar.live.stop()


def show_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """The `ProgressTracker` of the command line."""
    total = total or length_hint(items) or None
    shown_at = 0.0
    completed = 0
    with _open_progress_bar(total) as update_progress:
        for completed, item in enumerate(items, 1):
            if time.monotonic() - shown_at > 0.05:
                update_progress(completed - 1, description)
                shown_at = time.monotonic()
            yield item
        if completed:
            update_progress(completed, description)


@contextmanager
def show_training_progress(steps: int) -> Iterator[Callable[[StepReport], None]]:
    """Show the smoothed loss, the learning rate and the remaining time."""
    losses: deque[float] = deque(maxlen=36)
    with _open_progress_bar(steps) as update_progress:

        def on_step(report: StepReport) -> None:
            losses.append(report.loss)
            update_progress(report.steps_done, f"Training (loss {fmean(losses):.2f}, rate {report.rate:.1e})")

        yield on_step


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else "", soft_wrap=True)


_handler = _ConsoleHandler()
_handler.addFilter(lambda record: record.name.startswith("petdino"))


def enable_logging() -> None:
    """Show what the library and its plugins log, one record to a line."""
    logging.getLogger().addHandler(_handler)
    logging.getLogger().setLevel(logging.INFO)
