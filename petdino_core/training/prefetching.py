"""Loads micro-batches ahead of the training loop, in threads or in processes, and yields them in order."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from petdino_core.errors import PetDinoError
from petdino_core.training.schedule import MicroBatchIndices
from petdino_core.training.task import Batch, Task

type SeededBatch = tuple[int, Batch]


def prefetch_batches(
    task: Task, micro_batches: Iterable[MicroBatchIndices], device: torch.device, worker_count: int, depth: int
) -> Generator[SeededBatch]:
    """Yield each micro-batch with its seed, loading at least `depth` ahead. Closing the generator ends the workers."""
    if task.loads_in_processes and needs_processes(device):
        yield from _load_in_processes(task, micro_batches, device, worker_count, depth)
        return
    with ThreadPoolExecutor(worker_count, "petdino-loader") as pool:
        buffer_size = max(worker_count, depth)
        yield from pool.map(lambda item: (item.seed, task.load_batch(item)), micro_batches, buffersize=buffer_size)


def needs_processes(device: torch.device) -> bool:
    """Threads would compete for the GIL with the thread that launches a GPU's kernels. Only Linux forks safely."""
    return device.type == "cuda" and sys.platform == "linux"


@contextmanager
def report_worker_failure(worker_count: int) -> Iterator[None]:
    """torch reports a dead worker from a SIGCHLD handler, so the error can arise anywhere in the training loop."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise PetDinoError(
            f"A loader process was killed, probably for lack of memory or of space in /dev/shm, at --workers "
            f"{worker_count}. Any earlier checkpoint is intact; lower --workers, and rerun to resume."
        ) from error


@dataclass(frozen=True)
class _WorkerDataset(Dataset[SeededBatch | Exception]):
    load_batch: Callable[[MicroBatchIndices], Batch]

    def __getitem__(self, micro_batch: MicroBatchIndices) -> SeededBatch | Exception:
        """Return an input error instead of raising it, since torch would put a traceback in its message."""
        try:
            batch = self.load_batch(micro_batch)
            _move_to_shared_memory(batch)
        except (PetDinoError, OSError) as error:
            return error
        return micro_batch.seed, batch


def _load_in_processes(
    task: Task, micro_batches: Iterable[MicroBatchIndices], device: torch.device, worker_count: int, depth: int
) -> Iterator[SeededBatch]:
    loader = DataLoader(
        _WorkerDataset(task.load_batch),
        batch_size=None,
        sampler=micro_batches,
        num_workers=worker_count,
        collate_fn=lambda result: result,
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
        # The other start methods import torch in each worker, and rerun a script that has no `__main__` guard.
        multiprocessing_context="fork",
        prefetch_factor=max(2, -(-depth // worker_count)),
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # Its finalizer would not run while a traceback refers to it.


def _move_to_shared_memory(batch: Batch) -> None:
    """Otherwise the queue's thread does this, where a failure drops the batch and the loop waits for it forever."""
    try:
        for value in vars(batch).values():
            if isinstance(value, torch.Tensor):
                value.share_memory_()
    except RuntimeError as error:
        raise PetDinoError(
            f"A loader process cannot allocate shared memory ({error}); enlarge /dev/shm (Docker's --shm-size), "
            "or lower --workers."
        ) from error


def _initialize_worker(worker_id: int) -> None:
    gc.freeze()  # Collecting an inherited CUDA tensor would call CUDA, which fails after a fork.
    # A terminal or a launcher signals the whole process group, and the parent still has a step to finish.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """torch polls for the parent only between batches, and meanwhile a worker holds the run directory's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
