"""Samples a bank's examples from a data set, by the paper's rule."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from petdino_core.bank import Bank, ExampleRecord
from petdino_core.data.images import read_header
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.extraction.example import Example
from petdino_core.files import get_file_signature
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.interface import Predictor
from petdino_core.progress import ProgressTracker
from petdino_core.structures.marks import Mark
lazy from petdino_core.data import Dataset

logger = logging.getLogger(__name__)


class ExampleSampler:
    """For each class, samples `shots` of the images that contain it, uniformly and without replacement."""

    def __init__(self, dataset: Dataset, shots: int, seed: int, negative_classes: Sequence[str], background: bool):
        if shots < 1:
            raise UsageError(f"shots must be at least 1 example image for each class, not {shots}.")
        for name in negative_classes:
            if name not in dataset.class_names:
                raise UsageError(f"{dataset.name} has no class {name!r} to use as a negative.")
        self.dataset = dataset
        self.mark_names = [None if name in negative_classes else name for name in dataset.class_names]
        self.class_names = [name for name in self.mark_names if name is not None]
        self.skipped: list[str] = []
        background = background or dataset.is_reviewed
        self.background = background
        empty_indices = np.flatnonzero(dataset.box_counts == 0)
        self.excluded_count = 0 if background else len(empty_indices)
        random = np.random.default_rng(seed)
        populations = [*dataset.group_images_by_class(), empty_indices if background else empty_indices[:0]]
        samples = [random.choice(indices, min(shots, len(indices)), replace=False).tolist() for indices in populations]
        # Every class's first image, then every class's second, so that any prefix is balanced.
        self.classes_by_index: dict[int, set[str | None]] = {}
        for indices in zip_longest(*samples):
            for class_name, index in zip([*self.mark_names, None], indices, strict=True):
                if index is not None:
                    self.classes_by_index.setdefault(index, set()).add(class_name)

    def read_examples(self, progress: ProgressTracker) -> list[Example]:
        """Read the annotations and headers of the sampled images. No image is decoded."""
        examples = []
        for index, names in progress(self.classes_by_index.items(), "Reading headers", len(self.classes_by_index)):
            sample = self.dataset[index]
            try:
                annotations = sample.annotations()
                boxes = annotations.boxes.clip(0, np.tile(read_header(sample.path).size, 2))
            except PetDinoError as error:
                self.record_skipped(error, sample.path, sample.name)
                continue
            rows = zip(annotations.labels.tolist(), boxes.tolist(), annotations.crowd.tolist(), strict=True)
            marks = [Mark(self.mark_names[label], tuple(box), crowd) for label, box, crowd in rows if _has_area(*box)]
            if marks or not len(boxes):
                examples.append(Example(sample.path, marks, sample.name, frozenset(filter(None, names))))
        return examples

    def find_labelled_digests(
        self, records: Sequence[ExampleRecord], predictor: Predictor, progress: ProgressTracker
    ) -> set[str]:
        """Return the digests of the `records` whose images the data set labels, whether or not they are sampled.

        Only files with the name or the byte count of a record's file are decoded.
        """
        paths = [Path(record.path or record.name) for record in records]
        names = {path.name for path in paths}
        byte_counts = set(map(_get_byte_count, paths)) - {None}
        labelled_paths = (sample.path for sample in self.dataset if self.background or len(sample.labels))
        candidates = [path for path in labelled_paths if path.name in names or _get_byte_count(path) in byte_counts]
        digests = {record.digest for record in records}
        remaining = set(digests)
        for path in progress(sorted(candidates, key=lambda path: path.name not in names), "Matching earlier examples"):
            if remaining:
                with suppress(PetDinoError):
                    remaining.discard(ImageHandle(predictor, path).digest)
        return digests - remaining

    def record_skipped(self, error: Exception, path: object, name: str) -> None:
        logger.warning("Skipped: %s", error)
        self.skipped.append(str(error).replace(str(path), name))  # A bank holds no absolute path.

    def make_notes(self, bank: Bank) -> Iterator[str]:
        if count := self.excluded_count:
            yield f"Images without a box were left out: {count}. Give --background if they hold no object."
        if self.dataset.missing:
            yield f"Labelled images not found on disk: {len(self.dataset.missing)}, such as {self.dataset.missing[0]}."
        if missing := bank.missing:
            suffix = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            yield f"No example, so never found: {', '.join(missing[:10])}{suffix}."


def _get_byte_count(path: Path) -> int | None:
    signature = get_file_signature(path)
    return signature[0] if signature else None


def _has_area(x1: float, y1: float, x2: float, y2: float) -> bool:
    return x2 > x1 and y2 > y1 and max(x2 - x1, y2 - y1) >= 1
