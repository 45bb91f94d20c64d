"""Runs one long job at a time in a background thread, with progress and cancellation."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from petdino_core.errors import PetDinoError
from petdino_core.progress import ProgressTracker

logger = logging.getLogger(__name__)

type Job = Callable[[ProgressTracker], Any]


class _JobCancelledError(Exception):
    pass


class JobRunner:
    def __init__(self) -> None:
        self.status: dict[str, Any] = {"state": "idle"}
        """`state` is idle, running, done (with a `result`), cancelled or failed (with an `error`)."""
        self._cancel_requested = threading.Event()
        self._start_lock = threading.Lock()

    def start(self, job: Job) -> None:
        with self._start_lock:
            if self.status["state"] == "running":
                raise PetDinoError("Another job is still running; wait for it, or stop it.")
            self._cancel_requested.clear()
            self._set_progress("Starting", 0, None)
        threading.Thread(target=self._run_job, args=[job], name="studio-job").start()

    def cancel(self) -> None:
        """End the running job when it next reports progress."""
        self._cancel_requested.set()

    def _run_job(self, job: Job) -> None:
        try:
            self.status = {"state": "done", "result": job(self._track_progress)}
        except _JobCancelledError:
            self.status = {"state": "cancelled"}
        except Exception as error:
            if not isinstance(error, PetDinoError | OSError):
                logger.exception("A job failed.")
            self.status = {"state": "failed", "error": str(error)}

    def _track_progress[T](self, items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
        self._set_progress(description, 0, total)
        for completed_count, item in enumerate(items, 1):
            if self._cancel_requested.is_set():
                raise _JobCancelledError
            yield item
            self._set_progress(description, completed_count, total)

    def _set_progress(self, description: str, completed_count: int, total: int | None) -> None:
        self.status = {"state": "running", "description": description, "completed": completed_count, "total": total}
