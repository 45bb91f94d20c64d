"""Runs a command on the ranks of torchrun or `accelerate launch`, with each message shown once."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from petdino_cli.console import show_progress
from petdino_core import distributed
from petdino_core.errors import PetDinoError
from petdino_core.progress import ProgressTracker, no_progress

_ERROR_DELAY_SECONDS = 30


@contextmanager
def join_ranks(device: str | None, log_level: int) -> Iterator[tuple[str | None, ProgressTracker]]:
    """Yield this rank's device and progress tracker. Ranks other than the main one log only from `log_level` up."""
    with distributed.join_process_group(device) as rank_device, report_on_main_process(log_level) as progress:
        yield rank_device, progress


@contextmanager
def report_on_main_process(log_level: int) -> Iterator[ProgressTracker]:
    """Yield this rank's progress tracker. Only the main process continues after the block, to print the result."""
    if os.environ.get("RANK", "0") == "0":  # Unlike `is_main_process`, this needs no import of torch.
        yield show_progress
        return
    logging.getLogger().setLevel(log_level)
    try:
        yield no_progress
    except PetDinoError, OSError:
        # If the main process has the same error, it reports it and the launcher terminates this rank meanwhile.
        time.sleep(_ERROR_DELAY_SECONDS)
        raise
    raise SystemExit
