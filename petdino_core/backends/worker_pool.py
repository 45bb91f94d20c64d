"""CPU inference on two worker threads, each of which takes whole chunks and has half of torch's intra-op threads.

Intra-op threads wait for each other after every operator, and for Python between operators. With two workers, one
computes while the other runs Python, and each keeps its data in its own cache. The calling thread only waits: intra-op
threads spin for milliseconds after each operator, so any that it used would compete with the workers.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch

_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pools: dict[tuple[int, int], list[ThreadPoolExecutor]] = {}
        """By process id and thread count. Each caller has its own workers, which inherit its priority."""
        self.submit_to_second_worker: Callable[..., Future[Any]] | None = None
        """Set in the first worker while the second is idle."""


_state = _ThreadState()
_startup_lock = threading.Lock()
"""While workers start, torch's process-wide thread count is temporarily halved."""


def run_in_worker_pool[R](function: Callable[[], R], make_context: Callable[[], AbstractContextManager[None]]) -> R:
    """Call `function` such that its `parallel_map` calls use two workers, each inside `make_context()`."""

    def run_in_context(task: Callable[[], R]) -> R:
        with make_context():
            return task()

    with _startup_lock:
        thread_count = torch.get_num_threads()
        key = os.getpid(), thread_count
        # Workers with unequal thread counts would round differently, and results would not be reproducible.
        if thread_count % 2 == 0 and key not in _state.pools:
            _state.pools[key] = _start_workers(thread_count)
    if thread_count % 2:
        return run_in_context(function)
    first_worker, second_worker = _state.pools[key]

    def run_on_first_worker() -> R:
        _state.submit_to_second_worker = lambda task: second_worker.submit(run_in_context, task)
        return run_in_context(function)

    return first_worker.submit(run_on_first_worker).result()


def get_worker_count() -> int:
    return 2 if _state.submit_to_second_worker else 1


def parallel_map[R](function: Callable[..., R], *iterables: Iterable[Any]) -> list[R]:
    """Like `map`, with each task going to the worker that is idle first."""
    tasks = list(zip(*iterables, strict=True))
    submit = _state.submit_to_second_worker
    if submit is None or len(tasks) == 1:
        return [function(*arguments) for arguments in tasks]
    queue = enumerate(tasks)
    results = {}

    def drain_queue() -> None:
        for index, arguments in queue:
            results[index] = function(*arguments)

    _state.submit_to_second_worker = None
    second_worker = submit(drain_queue)
    drain_queue()
    second_worker.result()
    _state.submit_to_second_worker = submit
    return [results[index] for index in range(len(tasks))]


def _start_workers(thread_count: int) -> list[ThreadPoolExecutor]:
    workers = [ThreadPoolExecutor(1, "petdino-inference") for _ in range(2)]
    for worker in workers:
        worker.submit(torch.get_num_threads).result()  # A thread's first call resets it to the process-wide count.
        worker.submit(torch.set_num_threads, thread_count // 2).result()
    torch.set_num_threads(thread_count)  # The last count set is also the default of new threads.
    if platform.libc_ver()[0] == "glibc":
        # Otherwise a thread's heap is returned to the system after every chunk, and page-faulted in for the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, 48 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The maximum of the dynamic threshold, which `mallopt` disables.
    return workers
