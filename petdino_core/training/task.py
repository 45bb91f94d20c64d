"""The interface between the training loop and the model that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from petdino_core.training.schedule import MicroBatchIndices


class Batch(Protocol):
    @property
    def weight(self) -> float:
        """This batch's contribution to the divisor of the step's loss, such as its box count."""

    @property
    def skipped(self) -> Sequence[str]:
        """An error message for each unreadable image."""


class Task(nn.Module, ABC):
    """Batches, a loss and its state. Checkpoints hold only the parameters that require gradients."""

    loads_in_processes: ClassVar[bool] = False
    """Whether `load_batch` may run in a forked process: it uses no GPU, and its batches have a `pin_memory` method."""

    @abstractmethod
    def load_batch(self, micro_batch: MicroBatchIndices, /) -> Batch:
        """Read and preprocess images. This runs in a worker, so it must use `micro_batch.seed` alone."""

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return the summed loss terms by name, not divided by `batch.weight`. Torch's generator has been seeded."""

    def get_lr_multipliers(self) -> dict[str, float]:
        """Return learning rate multipliers by parameter name. The default is 1."""
        return {}

    def begin_step(self, progress: float) -> None:
        """Prepare the step that follows the fraction `progress` of the run, as by freezing some trained parameters."""

    def get_rank_state(self) -> dict[str, Any]:
        """Return the tensors and plain values that this rank needs in order to resume."""
        return {}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_rank_state`."""

    def validate(self) -> dict[str, float]:
        """Return metrics by name. Every rank calls this at the same step."""
        return {}
