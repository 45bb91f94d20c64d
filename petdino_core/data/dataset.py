"""One split of a labelled data set, read from its index."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from petdino_core.data.adapter import AbsentSplitError, Category, Id, match_split
from petdino_core.data.images import read_header, read_image
from petdino_core.data.index import Index
from petdino_core.errors import PetDinoError
from petdino_core.files import get_file_signature
from petdino_core.progress import ProgressTracker, no_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LabelledImage:
    image: Image.Image
    """Upright, RGB."""
    boxes: np.ndarray
    """[N, 4] x1, y1, x2, y2 in its pixels."""
    labels: np.ndarray
    crowd: np.ndarray


@dataclass(frozen=True, eq=False)
class Annotations:
    """An image's ground truth for scoring, in pixels of the upright image."""

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray


@dataclass(frozen=True, eq=False)
class Sample:
    id: Id
    """The image id in the annotation file."""
    name: str
    path: Path
    labels: np.ndarray
    """[N] each box's class."""
    crowd: np.ndarray
    negatives: np.ndarray
    """In a federated set, the labels known to be absent."""
    not_exhaustive: np.ndarray
    """In a federated set, the labels of which only some objects are annotated."""
    _boxes: np.ndarray = field(repr=False)
    _areas: np.ndarray = field(repr=False)
    _declared_size: tuple[int, int] = field(repr=False)

    def load(self) -> LabelledImage:
        image = read_image(self.path)
        return LabelledImage(image, self._transform_boxes(image.size), self.labels, self.crowd)

    def annotations(self) -> Annotations:
        """Return the ground truth without decoding the image."""
        size = read_header(self.path).size
        boxes = self._transform_boxes(size)
        declared_areas = self._areas * (np.prod(size) / np.prod(self._declared_size))
        areas = np.where(declared_areas > 0, declared_areas, (boxes[:, 2:] - boxes[:, :2]).prod(1))
        return Annotations(boxes, self.labels, self.crowd, areas)

    def _transform_boxes(self, size: tuple[int, int]) -> np.ndarray:
        """Scale and rotate the boxes from the declared image size to `size`, that of the upright image."""
        if size == self._declared_size or not len(self._boxes):
            return self._boxes.copy()
        normalized = self._boxes.astype(float) / np.tile(self._declared_size, 2)
        if self._declared_size != (1, 1) and not _has_same_aspect_ratio(size, self._declared_size):
            orientation = read_header(self.path).orientation
            if orientation < 5 or not _has_same_aspect_ratio(size[::-1], self._declared_size):
                declared = f"{self._declared_size[0]}x{self._declared_size[1]}"
                raise PetDinoError(f"{self.path} is {size[0]}x{size[1]}, but its labels are for {declared}.")
            normalized = normalized[:, [1, 0, 3, 2]]
            if orientation in (6, 7):
                normalized[:, [0, 2]] = 1 - normalized[:, [2, 0]]
            if orientation in (7, 8):
                normalized[:, [1, 3]] = 1 - normalized[:, [3, 1]]
        return (normalized * np.tile(size, 2)).astype(np.float32)


def _has_same_aspect_ratio(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Compare two sizes with a tolerance of one pixel of rounding."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A sequence of samples. Cheap to pickle, since every process memory-maps the same index file."""

    name: str
    adapter: str
    split: str
    splits: tuple[str, ...]
    _index: Index = field(repr=False)
    _open_split: Callable[[str, ProgressTracker], Dataset | None] = field(repr=False)
    _subset_rows: np.ndarray | None = field(default=None, repr=False)
    is_reviewed: bool = False
    """Whether a person has reviewed every image, so that one without a box is background."""

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: int) -> Sample:
        row = {name: column[self._row_indices[index]].as_py() for name, column in self._columns.items()}
        return Sample(
            id=int(row["id"]) if self._index.numbered else row["id"],
            name=row["name"],
            path=Path(os.fsdecode(row["path"])),
            labels=np.array(row["labels"], np.int64),
            crowd=np.array(row["crowd"], bool),
            negatives=np.array(row["negatives"], np.int64),
            not_exhaustive=np.array(row["not_exhaustive"], np.int64),
            _boxes=np.array(row["boxes"], np.float32).reshape(-1, 4),
            _areas=np.array(row["areas"], float),
            _declared_size=tuple(row["size"]),
        )

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def categories(self) -> Sequence[Category]:
        return self._index.categories

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(category.name for category in self.categories)

    @property
    def federated(self) -> bool:
        """Whether each image lists the classes that it was annotated for, as in LVIS."""
        return self._index.federated

    @property
    def missing(self) -> Sequence[str]:
        """The names of the listed images that are not on disk."""
        return self._index.missing

    @property
    def dropped(self) -> dict[str, int]:
        """The number of other omitted items, by reason."""
        return self._index.dropped

    @property
    def left_out(self) -> list[str]:
        """`missing` and `dropped` as messages."""
        missing = {f"images not on disk, such as {self.missing[0]}": len(self.missing)} if self.missing else {}
        return [f"{reason}: {count:,}" for reason, count in (missing | self.dropped).items()]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the classes, image names and boxes, independent of the data set's location."""
        if self._subset_rows is None:
            return self._index.fingerprint
        return sha256(self._index.fingerprint.encode() + self._subset_rows.tobytes()).hexdigest()[:24]

    def compute_image_signature(self) -> str:
        """Return a digest of the image files' current sizes and modification times, which a move leaves unchanged."""
        digest = sha256()
        for path in self._columns["path"].take(self._row_indices):
            signature = get_file_signature(os.fsdecode(path.as_py()))
            digest.update(repr(signature and signature[:2]).encode())
        return digest.hexdigest()[:24]

    @cached_property
    def box_counts(self) -> np.ndarray:
        """The number of boxes in each image."""
        return np.diff(np.from_dlpack(self._columns["labels"].offsets))[self._row_indices]

    @cached_property
    def image_ids(self) -> np.ndarray:
        """An integer id per image, for scoring: the source's if they are integers, otherwise the row number from 1."""
        if not self._index.numbered:
            return self._row_indices + 1
        return np.array(self._columns["id"].to_pylist(), np.int64)[self._row_indices]

    def count_boxes_by_class(self) -> np.ndarray:
        """Return the number of boxes of each class."""
        return np.bincount(self._get_box_labels(), minlength=len(self.categories))

    def group_images_by_class(self) -> list[np.ndarray]:
        """Return, for each class, the sorted indices of the images that have a box of it."""
        box_image_indices = np.repeat(np.arange(len(self)), self.box_counts)
        keys = np.sort(self._get_box_labels().astype(np.int64) * len(self) + box_image_indices)
        labels, image_indices = np.divmod(keys[np.diff(keys, prepend=-1) > 0], len(self))
        return np.split(image_indices, np.searchsorted(labels, np.arange(1, len(self.categories) + 1)))[:-1]

    def subset(self, indices: Sequence[int] | np.ndarray) -> Dataset:
        return replace(self, _subset_rows=self._row_indices[np.asarray(indices, np.int64)])

    def select_reviewed(self, indices: Sequence[int]) -> Dataset:
        """Return the subset that a person has reviewed, with the other images counted in `dropped`."""
        unreviewed = (
            {"images with unreviewed predictions": len(self) - len(indices)} if len(indices) < len(self) else {}
        )
        return replace(
            self.subset(indices), _index=replace(self._index, dropped=unreviewed | self.dropped), is_reviewed=True
        )

    def open_split(self, name: str, progress: ProgressTracker = no_progress) -> Dataset | None:
        """Open another split of the source, or return None if it is absent. `train`, `val` and `test` match aliases."""
        split = match_split(name, self.splits)
        if split is None or split == self.split:
            return None
        try:
            return self._open_split(split, progress)
        except AbsentSplitError as error:
            logger.warning("Skipped the split %s: %s", split, error)
            return None

    def _get_box_labels(self) -> np.ndarray:
        labels = self._columns["labels"]
        return np.from_dlpack((labels if self._subset_rows is None else labels.take(self._subset_rows)).flatten())

    @cached_property
    def _columns(self) -> dict[str, pa.Array]:
        table = self._index.map_table()
        return {name: table[name].chunk(0) for name in table.column_names}

    @cached_property
    def _row_indices(self) -> np.ndarray:
        return np.arange(len(self._columns["id"])) if self._subset_rows is None else self._subset_rows
