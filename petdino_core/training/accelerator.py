"""Selects each rank's device, and joins the ranks that torchrun or `accelerate launch` started."""

from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers

from petdino_core.errors import UsageError
from petdino_core.runtime import Runtime
from petdino_core.training.settings import Settings

_COLLECTIVE_TIMEOUT = timedelta(days=1)
"""Ranks wait while the first one downloads weights or scores a validation, which can exceed NCCL's ten minutes."""


def start_accelerator(settings: Settings, runtime: Runtime) -> Accelerator:
    """`runtime` must have been chosen for the device from `distributed.select_rank_device`."""
    if unknown := set(settings.trackers) - {str(tracker) for tracker in get_available_trackers()}:
        raise UsageError(f"trackers: {unknown.pop()!r} is not installed, or Accelerate does not support it.")
    # Accelerate's state is global, and would keep the device and precision of an earlier run in this process.
    AcceleratorState._reset_state(reset_partial_state=True)
    if runtime.device.type == "cuda":
        torch.cuda.set_device(runtime.device)
    # Each route leaves the other's parameters unused.
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    return Accelerator(
        cpu=runtime.device.type == "cpu",
        mixed_precision="no" if runtime.precision == "fp32" else runtime.precision,
        kwargs_handlers=[ddp_options, InitProcessGroupKwargs(timeout=_COLLECTIVE_TIMEOUT)],
    )
