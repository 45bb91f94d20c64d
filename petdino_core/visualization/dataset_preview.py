"""An HTML page of sample images with their boxes, for checking that a data set was read correctly."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from petdino_core.data import Dataset, Sample
from petdino_core.errors import PetDinoError
from petdino_core.structures.drawing import draw_boxes
from petdino_core.visualization.pages import write_page

IMAGES_PER_SPLIT = 12
MAX_CAPTIONED_BOXES = 25


def write_dataset_preview(path: Path, splits: Sequence[Dataset], seed: int = 0) -> None:
    sections = []
    for split in splits:
        previews = [_render_sample(split[index], split.class_names) for index in _sample_indices(split, seed)]
        sections.append({"dataset": split, "previews": previews})
    write_page(path, "dataset_preview.html", name=splits[0].name, sections=sections)


def _sample_indices(dataset: Dataset, seed: int) -> Sequence[int]:
    """Sample images round-robin over the classes, so that the page covers as many as possible."""
    rng = np.random.default_rng(seed)
    by_class = [
        rng.choice(pool, min(IMAGES_PER_SPLIT, len(pool)), replace=False) for pool in dataset.group_images_by_class()
    ]
    interleaved = chain.from_iterable(zip_longest(*(by_class[label] for label in rng.permutation(len(by_class)))))
    indices = [index for index in dict.fromkeys(interleaved) if index is not None]
    return (indices or range(len(dataset)))[:IMAGES_PER_SPLIT]


def _render_sample(sample: Sample, class_names: Sequence[str]) -> dict[str, Any]:
    try:
        labelled = sample.load()
    except PetDinoError as error:
        return {"caption": str(error), "image": None, "labels_by_name": {}}
    names = [class_names[label] for label in sample.labels]
    captions = None
    if len(names) <= MAX_CAPTIONED_BOXES:
        captions = [f"{name} (not scored)" if crowd else name for name, crowd in zip(names, sample.crowd, strict=True)]
    image = draw_boxes(labelled.image, labelled.boxes, sample.labels, captions, max_side=640)
    return {"caption": sample.name, "image": image, "labels_by_name": dict(zip(names, sample.labels, strict=True))}
