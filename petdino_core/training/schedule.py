"""The images and the learning rate of each step.

Both, and all random numbers, follow from the seed and the step, so a checkpoint needs no data position or RNG state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from petdino_core.errors import UsageError
from petdino_core.training.settings import Settings

_ASPECT_RATIO_JITTER = 0.04
"""The most noise added to a log aspect ratio before sorting, so that each epoch has other batches."""


@dataclass(frozen=True, eq=False)
class MicroBatchIndices:
    """The images of one forward pass on one device, and the seed of its random numbers."""

    step: int
    dataset_index: int
    indices: np.ndarray
    seed: int
    progress: float = 0
    """The fraction of the run's steps that precede this one."""


class Schedule:
    def __init__(
        self,
        settings: Settings,
        dataset_sizes: Sequence[int],
        world_size: int,
        aspect_ratios: Sequence[np.ndarray] | None = None,
    ) -> None:
        """With `aspect_ratios`, one for each image of each dataset, a step takes images of similar shape."""
        if settings.batch < world_size:
            raise UsageError(f"batch={settings.batch} is less than the {world_size} ranks; raise it with --set.")
        self.settings = settings
        self.dataset_sizes = dataset_sizes
        self.world_size = world_size
        self.aspect_ratios = aspect_ratios
        self.steps_per_epoch = sum(math.ceil(size / settings.batch) for size in dataset_sizes)
        self.step_count = settings.steps or math.ceil(settings.epochs * self.steps_per_epoch)
        self.micro_batch_count = max(world_size, math.ceil(settings.batch / settings.images_per_device))
        """In one step, over all ranks."""
        self._get_epoch_batches = lru_cache(maxsize=1)(self._shuffle_epoch)

    def get_micro_batches(self, step: int, rank: int) -> list[MicroBatchIndices]:
        """Return one rank's shard of a step. All of a step's images come from one dataset."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        dataset_index, batch = self._get_epoch_batches(epoch)[batch_index]
        seeds = np.random.default_rng([self.settings.seed, 1, step]).integers(2**63, size=self.micro_batch_count)
        parts = zip(np.array_split(batch, self.micro_batch_count), seeds.tolist(), strict=True)
        progress = step / self.step_count
        return [MicroBatchIndices(step, dataset_index, *part, progress) for part in parts][rank :: self.world_size]

    def get_learning_rate(self, step: int) -> float:
        warmup = min(1, 0.1 + 0.9 * step / self.settings.warmup_steps) if self.settings.warmup_steps else 1
        decay_count = sum(step >= round(fraction * self.step_count) for fraction in self.settings.decay_at)
        return self.settings.rate * warmup * 0.1**decay_count

    def is_validation_due(self, steps_done: int) -> bool:
        validation_count = self.settings.validations
        return steps_done * validation_count // self.step_count > (steps_done - 1) * validation_count // self.step_count

    def _shuffle_epoch(self, epoch: int) -> list[tuple[int, np.ndarray]]:
        """Take every image once, repeating some to fill each dataset's last batch."""
        rng = np.random.default_rng([self.settings.seed, 0, epoch])
        batch_size = self.settings.batch
        batches = []
        for dataset_index, size in enumerate(self.dataset_sizes):
            order = np.resize(rng.permutation(size), math.ceil(size / batch_size) * batch_size)
            if self.aspect_ratios is not None and np.ptp(self.aspect_ratios[dataset_index]):
                noise = rng.uniform(-_ASPECT_RATIO_JITTER, _ASPECT_RATIO_JITTER, len(order))
                order = order[np.argsort(np.log(self.aspect_ratios[dataset_index][order]) + noise, kind="stable")]
            batches += [(dataset_index, indices) for indices in order.reshape(-1, batch_size)]
        return [batches[index] for index in rng.permutation(len(batches))]
