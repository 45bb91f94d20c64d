"""Sharing work among the ranks of torch.distributed. Every function also works in a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain, zip_longest
from typing import Any

lazy import torch
lazy import torch.distributed as dist

from petdino_core.errors import PetDinoError


def select_rank_device(device: str | None) -> str | None:
    """Under a launcher, replace a CUDA or default `device` with this rank's GPU. This creates no CUDA context."""
    if "LOCAL_RANK" in os.environ and (device or "cuda").startswith("cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return device


@contextmanager
def join_process_group(device: str | None) -> Iterator[str | None]:
    """Join the ranks that torchrun or `accelerate launch` started, and yield this rank's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    # Only Python objects pass between ranks, and a rank that resumes may wait hours for another.
    dist.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield select_rank_device(device) if device in (None, "cuda") else device
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def get_shard_indices(count: int) -> range:
    """Return this rank's indices among `count` items."""
    return range(get_rank(), count, get_world_size())


def gather(value: Any) -> list[Any]:
    """Return every rank's value on the main process, and an empty list elsewhere."""
    if get_world_size() == 1:
        return [value]
    values = [None] * get_world_size() if is_main_process() else None
    dist.gather_object(value, values)
    return values or []


def gather_in_order[T](shard: list[T]) -> list[T]:
    """Merge on the main process the ranks' results for `get_shard_indices`, none of which may be None."""
    return [result for result in chain(*zip_longest(*gather(shard))) if result is not None]


def broadcast[T](value: T) -> T:
    """Return the main process's value on every rank."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


@contextmanager
def share_errors() -> Iterator[None]:
    """Wait for every rank to leave the block, then raise the first rank's input error, if any, on all of them."""
    local_error = None
    try:
        yield
    except (PetDinoError, OSError) as error:
        local_error = error
    for shared_error in filter(None, broadcast(gather(local_error))):
        raise shared_error


def run_on_main_process[R](function: Callable[[], R]) -> R:
    """Call `function` on the main process, and return its result, or raise its input error, on every rank."""
    outcome: Any = None
    if is_main_process():
        try:
            outcome = function()
        except (PetDinoError, OSError) as error:
            outcome = error
    outcome = broadcast(outcome)
    if isinstance(outcome, PetDinoError | OSError):
        raise outcome
    return outcome
