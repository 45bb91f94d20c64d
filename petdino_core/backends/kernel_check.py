"""A Triton kernel is used on a device only once it has matched the stock operator there."""

import logging
from collections.abc import Callable
from functools import cache

import torch

logger = logging.getLogger(__name__)


@cache
def check_kernel(compare: Callable[[torch.device], None], device: torch.device) -> bool:
    """Call `compare`, which raises on a mismatch, once for each device. A failure is logged in one line."""
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
            torch.default_generator.manual_seed(0)
            compare(device)
    except Exception as error:  # Triton may be missing, or lack a compiler or support for this GPU.
        reason = " ".join(str(error).split())[:200]
        logger.warning("A Triton kernel failed its check on %s, so a slower stock operator runs: %s", device, reason)
        return False
    return True
