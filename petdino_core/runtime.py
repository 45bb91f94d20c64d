"""How a model runs: its device, the precision of its matmuls, its batch size and its loader threads."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from petdino_core.backends.onednn import supports_dtype
from petdino_core.backends.worker_pool import run_in_worker_pool
from petdino_core.errors import UsageError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
"""The dtype of tensors, by precision. int8 exists only inside linear layers."""
_MAX_AUTOMATIC_WORKERS = 12


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    """A key of `DTYPES`."""
    batch_size: int | None = None
    """Images or tiles in one forward pass. None selects the model's `max_batch_size`."""
    workers: int | None = None
    """Threads that decode and resize images. None selects `worker_count`'s default."""

    @classmethod
    def choose(
        cls,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        workers: int | None = None,
        *,
        supports_int8: bool = False,
    ) -> Runtime:
        """Default to a CUDA GPU if there is one, and to reduced precision only on hardware that supports it.

        `supports_int8` states that the model quantizes its own linear layers, as PET-DINO does for inference.
        """
        try:
            resolved_device = torch.empty(0, device=device or _choose_default_device()).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise UsageError(
                f"The device {device!r} is not available here ({reason}); try cpu, cuda or cuda:N."
            ) from error
        if precision == "auto":
            precision = _get_native_precision(resolved_device)
        elif precision == "int8":
            _check_int8(resolved_device, supports_int8)
        if precision not in DTYPES:
            raise UsageError(f"No precision {precision!r}; choose auto, {', '.join(DTYPES)}.")
        for name, value in ("batch_size", batch_size), ("workers", workers):
            if value is not None and value < 1:
                raise UsageError(f"{name} must be at least 1, not {value}.")
        return cls(resolved_device, precision, batch_size, workers)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def worker_count(self) -> int:
        """By default 2 on a CPU, where the model needs the cores, and otherwise this rank's share of them."""
        if self.workers or self.device.type == "cpu":
            return self.workers or 2
        core_count = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return max(2, min(core_count - 1, _MAX_AUTOMATIC_WORKERS))

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Disable gradients, and autocast to this precision."""
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield

    def run_inference[R](self, function: Callable[[], R]) -> R:
        """Call `function` under `inference`, and on a CPU in the worker pool."""
        if self.device.type == "cpu":
            return run_in_worker_pool(function, self.inference)
        with self.inference():
            return function()


def _choose_default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if shutil.which("nvidia-smi"):  # The machine has a GPU driver, so the user probably expects a GPU.
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            logger.warning("Using the CPU, because CUDA is unavailable: %s", str(error).partition("\n")[0])
    return "cpu"


def _check_int8(device: torch.device, supports_int8: bool) -> None:
    if not supports_int8:
        raise UsageError("The precision 'int8' is only for inference with a PET-DINO checkpoint; choose auto or fp32.")
    if device.type != "cpu":
        raise UsageError(f"The precision 'int8' is only for a CPU, not {device}; choose auto, or the device cpu.")
    if not supports_dtype(torch.int8):
        raise UsageError("The precision 'int8' needs an x86 CPU with AVX2 or later; choose auto or fp32.")


def _get_native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
