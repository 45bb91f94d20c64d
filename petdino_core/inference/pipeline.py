"""The one loop over images. It owns prefetching, batching, result caching, unreadable images and progress."""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from operator import length_hint
from traceback import clear_frames
from typing import Protocol

from petdino_core.errors import PetDinoError
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.interface import Predictor, get_batch_size, retry_with_smaller_batches
from petdino_core.inference.store import ResultStore
from petdino_core.progress import ProgressTracker, no_progress

BUFFER_BYTES = 512_000_000
"""The limit on decoded pixels in each buffer: images being prefetched, and images that wait for a full batch."""
_LOOKAHEAD_BATCHES = 8
"""An image waits for a full batch until this many batches' worth of later items have been read."""


class Processor[T, R](Protocol):
    """Computes a result of type R for each item of type T."""

    @property
    def predictor(self) -> Predictor: ...

    @property
    def tile_size(self) -> int:
        """The size of the tiles that `process_batch` encodes, or 0 for whole images."""

    def open_image(self, item: T) -> ImageHandle:
        """Runs in a worker thread. A `PetDinoError` or `OSError` skips the item."""

    def process_batch(self, items: Sequence[T], images: Sequence[ImageHandle]) -> list[R]: ...


@dataclass(frozen=True, eq=False)
class Completed[T, R]:
    item: T
    result: R
    image: ImageHandle | None
    """None if the result came from the store."""


@dataclass(frozen=True, eq=False)
class Skipped[T]:
    item: T
    error: PetDinoError | OSError


@dataclass(eq=False)
class _Task[T, R]:
    item: T
    cache_key: str = ""
    image: ImageHandle | None = None
    outcome: Completed[T, R] | Skipped[T] | None = None

    def get_byte_count(self) -> int:
        return count_image_bytes(self.image.size) if self.image else 0


def count_image_bytes(size_wh: tuple[int, int]) -> int:
    return 4 * size_wh[0] * size_wh[1]  # Pillow pads RGB to four bytes.


def run_pipeline[T, R](
    items: Iterable[T],
    processor: Processor[T, R],
    store: ResultStore[T, R] | None = None,
    progress: ProgressTracker = no_progress,
    description: str = "Detecting",
) -> Generator[Completed[T, R] | Skipped[T]]:
    """Yield one outcome for each item, in order. Each result is stored as soon as its batch ends."""

    def open_task(item: T) -> _Task[T, R]:
        task = _Task[T, R](item)
        try:
            if store is not None:
                task.cache_key = store.get_key(item)
                task.outcome = _load_outcome(task, store)
            if task.outcome is None:
                task.image = processor.open_image(item)
        except (PetDinoError, OSError) as error:
            task.outcome = Skipped(item, error)
        return task

    def prefetch_image(task: _Task[T, R]) -> _Task[T, R]:
        try:
            if task.image:
                task.image.prefetch(processor.tile_size)
        except (PetDinoError, OSError) as error:
            for raised in filter(None, [error, error.__cause__]):
                clear_frames(raised.__traceback__)  # The decoder's frames hold the partly decoded pixels.
            task.outcome = Skipped(task.item, error)
        return task

    worker_count = processor.predictor.runtime.worker_count
    depth = worker_count + get_batch_size(processor.predictor) - 1
    total = length_hint(items) or None
    processor.predictor.optimize_for_job(total or 0)
    pool = ThreadPoolExecutor(worker_count, "petdino-loader")
    try:
        opened = pool.map(open_task, items, buffersize=depth)
        loaded = map_within_budget(pool, prefetch_image, opened, _Task.get_byte_count, depth)
        with closing(_process_in_batches(loaded, processor, store)) as outcomes:
            yield from progress(outcomes, description, total)
    finally:
        pool.shutdown(cancel_futures=True)


def map_within_budget[T, R](
    pool: Executor, function: Callable[[T], R], items: Iterable[T], get_byte_count: Callable[[T], int], depth: int
) -> Iterator[R]:
    """Like `pool.map(buffersize=depth)`, with at most `BUFFER_BYTES` pending. A larger item runs alone."""
    pending: deque[tuple[Future[R], int]] = deque()
    for item in items:
        byte_count = get_byte_count(item)
        while pending and byte_count + sum(count for _, count in pending) > BUFFER_BYTES:
            yield pending.popleft()[0].result()
        pending.append((pool.submit(function, item), byte_count))
        if len(pending) > depth or byte_count > BUFFER_BYTES:
            yield pending.popleft()[0].result()
    while pending:
        yield pending.popleft()[0].result()


def _process_in_batches[T, R](
    tasks: Iterator[_Task[T, R]], processor: Processor[T, R], store: ResultStore[T, R] | None
) -> Generator[Completed[T, R] | Skipped[T]]:
    """Group tasks by batch key. A group runs when it is full, or when its first task has waited too long."""
    predictor = processor.predictor
    batch_size = get_batch_size(predictor)
    window: deque[_Task[T, R]] = deque()
    groups: dict[Hashable, list[_Task[T, R]]] = {}  # The oldest group comes first.

    def add_task(task: _Task[T, R]) -> None:
        window.append(task)
        if task.outcome is None and store is not None:  # An identical image may have been done since it was opened.
            task.outcome = _load_outcome(task, store)
        if task.outcome is None and task.image:
            key = None if processor.tile_size else predictor.get_batch_key(task.image.size)
            groups.setdefault(key, []).append(task)
            if len(groups[key]) == batch_size:
                process_group(key)

    def process_group(key: Hashable) -> None:
        group = groups.pop(key)
        items = [task.item for task in group]
        images = [task.image for task in group if task.image]
        results = retry_with_smaller_batches(predictor, lambda: processor.process_batch(items, images))
        for task, result in zip(group, results, strict=True):
            task.outcome = Completed(task.item, result, task.image)
            if store is not None:
                store.save(task.cache_key, result)

    def is_window_full() -> bool:
        return len(window) >= _LOOKAHEAD_BATCHES * batch_size or sum(map(_Task.get_byte_count, window)) > BUFFER_BYTES

    def drain_window(is_last: bool) -> Iterator[Completed[T, R] | Skipped[T]]:
        while window and (window[0].outcome or is_last or is_window_full()):
            if window[0].outcome is None:
                process_group(next(iter(groups)))
            outcome = window.popleft().outcome
            assert outcome is not None
            yield outcome

    for _ in map(add_task, tasks):  # No variable keeps the previous image alive while the next is decoded.
        yield from drain_window(is_last=False)
    yield from drain_window(is_last=True)


def _load_outcome[T, R](task: _Task[T, R], store: ResultStore[T, R]) -> Completed[T, R] | None:
    result = store.load(task.cache_key)
    return None if result is None else Completed(task.item, result, None)
