"""Runs the waiting requests through the pipeline, on the one thread that uses the model."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain
from queue import Empty, Queue, ShutDown

from petdino_core import Detections, Detector, PetDinoError, Prompts
from petdino_core.inference import ImageHandle, Skipped, detect_batch, run_pipeline

type JobResult = tuple[Prompts, Detections]
"""The detections have no threshold."""


@dataclass(eq=False)
class Job:
    image: ImageHandle
    make_prompts: Callable[[], Prompts]
    """Called on the model's thread, since example boxes need the model."""
    future: Future[JobResult] = field(default_factory=Future)
    """Cancelling it drops the job, unless the model has started on it."""


class Scheduler:
    """A pipeline run reads jobs until the queue is empty, so concurrent jobs share batches and none waits for more."""

    def __init__(self, predictor: Detector, tile_size: int) -> None:
        """`tile_size` is that of most jobs. It affects only prefetching."""
        self.predictor = predictor
        self.tile_size = tile_size
        self._queue: Queue[Job] = Queue()
        self._started_jobs: set[Job] = set()
        self._thread = threading.Thread(target=self._process_queue, name="petdino-scheduler")
        self._thread.start()

    def submit_job(self, job: Job) -> Future[JobResult]:
        self._queue.put(job)
        return job.future

    def close(self) -> None:
        self._queue.shutdown(immediate=True)
        self._thread.join()

    def open_image(self, item: Job) -> ImageHandle:
        return item.image

    def process_batch(self, items: Sequence[Job], images: Sequence[ImageHandle]) -> list[None]:
        """Finish each job here: the pipeline yields in input order, which would delay it behind other batches."""
        groups: dict[object, list[tuple[Job, Prompts]]] = defaultdict(list)
        for job in items:
            if job.future.done():
                self._started_jobs.discard(job)
                continue
            try:
                prompts = job.make_prompts()
                groups[tuple(prompts.names), prompts.bank, prompts.forced_tile_size].append((job, prompts))
            except PetDinoError as error:
                self._finish_job(job, error)
        for group in groups.values():
            self._detect_group([job for job, _ in group], group[0][1])
        return [None] * len(items)

    def _detect_group(self, jobs: Sequence[Job], prompts: Prompts) -> None:
        try:
            for job, detections in zip(jobs, detect_batch([job.image for job in jobs], prompts), strict=True):
                self._finish_job(job, (prompts, detections))
        except PetDinoError as error:
            for job in jobs:
                self._finish_job(job, error)

    def _process_queue(self) -> None:
        with suppress(ShutDown):
            while True:
                self._run_jobs(self._queue.get(), self._read_waiting_jobs())

    def _read_waiting_jobs(self) -> Iterator[Job]:
        with suppress(Empty, ShutDown):
            while True:
                job = self._queue.get_nowait()
                self._started_jobs.add(job)
                yield job

    def _run_jobs(self, first_job: Job, further_jobs: Iterable[Job] = ()) -> None:
        """An unexpected error ends the run. Its unfinished jobs are then run singly, so that only the cause fails."""
        self._started_jobs = {first_job}
        try:
            with closing(run_pipeline(chain([first_job], further_jobs), self)) as outcomes:
                for outcome in outcomes:
                    if isinstance(outcome, Skipped):
                        self._finish_job(outcome.item, outcome.error)
        except Exception as error:
            unfinished_jobs = list(self._started_jobs)
            if len(unfinished_jobs) == 1:
                self._finish_job(unfinished_jobs[0], error)
                return
            for job in unfinished_jobs:
                self._run_jobs(job)

    def _finish_job(self, job: Job, outcome: JobResult | Exception) -> None:
        self._started_jobs.discard(job)
        with suppress(InvalidStateError):  # The client has disconnected.
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)
