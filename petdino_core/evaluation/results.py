"""A split's detections as one flat array, with Fixed AP's cap applied as they arrive."""

from collections.abc import Sequence

import numpy as np

from petdino_core.data import Annotations, Dataset
from petdino_core.errors import PetDinoError
from petdino_core.structures.detections import Detections

DETECTION_DTYPE = np.dtype([("image", np.int32), ("label", np.int32), ("score", np.float32), ("box", np.float32, 4)])
"""`image` is an index into the dataset, and `box` is x1, y1, x2, y2."""
FIXED_AP_CAP = 10_000
"""The number of detections of each class that Fixed AP keeps over a whole split."""


def make_detection_rows(detections: Detections, image_index: int, class_names: Sequence[str]) -> np.ndarray:
    """Classes are matched by name, and those not in `class_names` are dropped."""
    rows = np.empty(len(detections), DETECTION_DTYPE)
    rows["image"] = image_index
    rows["label"] = detections.labels
    rows["score"] = detections.scores
    rows["box"] = np.reshape(detections.boxes, (-1, 4))
    if detections.class_names != class_names:
        label_by_name = {name: label for label, name in enumerate(class_names)}
        rows["label"] = np.array([label_by_name.get(name, -1) for name in detections.class_names], int)[rows["label"]]
    return rows[rows["label"] >= 0]


class SplitPredictions:
    """Accumulates detections. For a federated dataset it keeps a running top `FIXED_AP_CAP`, which bounds memory."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.annotations: dict[int, Annotations] = {}
        """The ground truth of each readable image, by index."""
        self.examples: list[tuple[int, int]] = []
        """The image index and box index of each Visual-I prompt."""
        self.errors: list[str] = []
        """A message for each unreadable image."""
        self.example_image_count = 0
        """The images that are not scored because Visual-G's prompts come from them."""
        self._parts = [np.empty(0, DETECTION_DTYPE)]
        self._row_count = 0
        self._min_scores = np.full(len(dataset.class_names), -np.inf, np.float32)

    @staticmethod
    def merge(shards: list[SplitPredictions]) -> SplitPredictions:
        """Merge every rank's predictions into the first, and remove each from `shards` to free its memory."""
        merged = shards.pop(0)
        while shards:
            shard = shards.pop()
            merged.add_rows(shard._sort_and_cap())
            merged.annotations |= shard.annotations
            merged.examples += shard.examples
            merged.errors += shard.errors
            merged.example_image_count += shard.example_image_count
        if merged.example_image_count and not any(len(image.labels) for image in merged.annotations.values()):
            raise PetDinoError(
                f"Every labelled image of {merged.dataset.name} ({merged.dataset.split}) is an example of the prompts, "
                "so none is left to score; evaluate on other images, or give another --bank or --prompts-from."
            )
        if not merged.annotations:
            raise PetDinoError(f"No image of {merged.dataset.name} could be read. {merged.errors[0]}")
        return merged

    def add_rows(self, rows: np.ndarray) -> None:
        self._parts.append(rows[rows["score"] >= self._min_scores[rows["label"]]])
        self._row_count += len(self._parts[-1])
        if self.dataset.federated and self._row_count > 1.5 * FIXED_AP_CAP * len(self._min_scores):
            self._sort_and_cap()

    def select_scored_rows(self) -> np.ndarray:
        """Federated scoring discards a detection if its image was not checked for its class."""
        rows = self._sort_and_cap()
        if not self.dataset.federated:
            return rows
        is_checked = np.zeros((len(self.dataset), len(self._min_scores)), bool)
        for index, sample in enumerate(self.dataset):
            is_checked[index, sample.labels] = is_checked[index, sample.negatives] = True
        return rows[is_checked[rows["image"], rows["label"]]]

    def _sort_and_cap(self) -> np.ndarray:
        """Sort by class, then by descending score. The lower image id wins a tie, as in the scorers."""
        rows = np.concatenate(self._parts)
        self._parts.clear()
        order = np.lexsort((self.dataset.image_ids[rows["image"]], -rows["score"], rows["label"]))
        if self.dataset.federated:
            counts = np.bincount(rows["label"], minlength=len(self._min_scores))
            starts = counts.cumsum() - counts
            is_full = counts >= FIXED_AP_CAP
            self._min_scores[is_full] = rows["score"][order[starts[is_full] + FIXED_AP_CAP - 1]]
            order = np.concatenate([class_order[:FIXED_AP_CAP] for class_order in np.split(order, starts[1:])])
        self._parts.append(rows[order])
        self._row_count = len(order)
        return self._parts[0]
