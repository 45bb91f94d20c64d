"""Few-shot protocols: which classes are novel, and which of their boxes may be used for training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from petdino_core.data import Dataset
from petdino_core.errors import UsageError

NOVEL_SPLITS = {
    "voc1": "bird,bus,cow,motorbike,sofa",
    "voc2": "aeroplane,bottle,cow,horse,sofa",
    "voc3": "boat,cat,motorbike,sheep,sofa",
    "coco": "airplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,dining table,dog,horse,motorcycle,person,"
    "potted plant,sheep,couch,train,tv",
}

type BoxSelection = dict[int, np.ndarray]
"""Maps an image's index to the indices of its selected boxes."""


class FewShotSplit(BaseModel, frozen=True):
    """The field names are keys of the knowledge base file."""

    novel: tuple[str, ...] = ()
    shots: NonNegativeInt = 0
    """The number of boxes of each novel class."""
    seed: NonNegativeInt = 0

    @classmethod
    def from_name(cls, novel: str, shots: int, seed: int = 0) -> FewShotSplit:
        """`novel` is a key of `NOVEL_SPLITS`, or comma-separated class names."""
        names = [name.strip() for name in NOVEL_SPLITS.get(novel, novel).split(",")]
        return cls(novel=tuple(filter(None, names)), shots=shots, seed=seed)

    def sample_boxes(self, dataset: Dataset, base_box_count: int | None = None) -> dict[int, BoxSelection]:
        """Select, by label, the shots of each novel class and any `base_box_count` boxes of every other class."""
        if unknown_names := [name for name in self.novel if name not in dataset.class_names]:
            raise UsageError(
                f"{dataset.name} has no class {unknown_names[0]!r}; "
                f"--novel takes {', '.join(NOVEL_SPLITS)} or comma-separated class names."
            )
        selections = {}
        for label, image_indices in enumerate(dataset.group_images_by_class()):
            box_count = self.shots if dataset.class_names[label] in self.novel else base_box_count
            if box_count is not None:
                shuffled_indices = np.random.default_rng([self.seed, label]).permutation(image_indices)
                selections[label] = _select_boxes(dataset, label, shuffled_indices.tolist(), box_count)
        return selections

    def summarize_metrics(self, per_class: Mapping[str, Any]) -> dict[str, tuple[float, ...]]:
        """Average an evaluation's `per_class` AP and AP50 over each group of classes that has a box."""
        metrics = {name: (row["AP"], row["AP50"]) for name, row in per_class.items() if row["AP"] is not None}
        groups = {"all": set(metrics)}
        if self.novel:
            groups["base"] = set(metrics) - set(self.novel)
            groups[f"novel, {self.shots}-shot"] = set(metrics) & set(self.novel)
        return {group: tuple(np.mean([metrics[name] for name in names], 0)) for group, names in groups.items() if names}


def _select_boxes(dataset: Dataset, label: int, image_indices: list[int], box_count: int) -> BoxSelection:
    """Prefer images whose boxes of `label` can all be selected, so that few objects of the class are unlabelled."""
    selection: BoxSelection = {}
    oversized: BoxSelection = {}
    remaining_count = box_count
    for image_index in image_indices:
        if not remaining_count:
            break
        sample = dataset[image_index]
        box_indices = np.flatnonzero((sample.labels == label) & ~sample.crowd)
        if len(box_indices) > remaining_count:
            oversized[image_index] = box_indices
        elif len(box_indices):
            selection[image_index] = box_indices
            remaining_count -= len(box_indices)
    if remaining_count and oversized:
        image_index, box_indices = next(iter(oversized.items()))
        selection[image_index] = box_indices[:remaining_count]
    return selection
