"""Building one Arrow table from an adapter's records, with the validation and clipping of boxes."""

import hashlib
import json
import os
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from petdino_core.data.adapter import Box, Category, Dropped, Id, Picture, Record
from petdino_core.data.images import read_header
from petdino_core.data.sources import Sources
from petdino_core.errors import PetDinoError
from petdino_core.files import get_file_signature, write_atomically


def _escape_file_name(name: str) -> str:
    """Escape the bytes of a file name that is not UTF-8, which Arrow strings must be."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


class IndexBuilder:
    """Accumulates boxes in flat arrays, 29 bytes each. Ids are interned, since a box may precede its image."""

    def __init__(self, embedded_image_directory: Path, sources: Sources) -> None:
        self.images: dict[Id, Picture] = {}
        self.missing: dict[Id, str] = {}
        self.dropped: Counter[str] = Counter()
        self._embedded_image_directory = embedded_image_directory
        self._sources = sources
        self._categories: dict[Id, Category] = {}
        self._names_by_path: dict[str, str] = {}
        self._image_codes: dict[Id, int] = defaultdict(count().__next__)
        self._category_codes: dict[Id, int] = defaultdict(count().__next__)
        self._box_codes = array("i")  # [N, 2] image, category
        self._box_values = array("f")  # [N, 5] x1, y1, x2, y2, area
        self._box_crowd = array("B")

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, Box):
                image_id, category_id, x1, y1, x2, y2, crowd, area = record
                self._box_codes.fromlist([self._image_codes[image_id], self._category_codes[category_id]])
                self._box_values.fromlist([x1, y1, x2, y2, area])
                self._box_crowd.append(crowd)
            elif isinstance(record, Picture):
                self._add_image(record)
            elif isinstance(record, Dropped):
                self.dropped[record.reason] += 1
            elif self._categories.setdefault(record.id, record).name != record.name:
                raise ValueError(f"two classes have the id {record.id!r}")

    def _add_image(self, image: Picture) -> None:
        if image.id in self.images or image.id in self.missing:
            raise ValueError(f"two images have the id {image.id!r}")
        if image.path is None:
            self.missing[image.id] = _escape_file_name(image.name)
            return
        if isinstance(image.path, bytes):
            path = str(self._embedded_image_directory / hashlib.sha256(image.path).hexdigest()[:24])
            if not Path(path).exists():  # An existing copy keeps its modification time.
                with write_atomically(Path(path)) as temporary_path:
                    temporary_path.write_bytes(image.path)
        else:
            path = str(image.path)
            if self._names_by_path.setdefault(path, image.name) != image.name:
                raise ValueError(f"{self._names_by_path[path]} and {image.name} both resolve to {path}")
        size = image.size if image.size and min(image.size) > 0 else self._read_size(path)
        self.images[image.id] = image._replace(path=path, size=size)

    def _read_size(self, path: str) -> tuple[int, int]:
        """Read an image's size, which makes the index depend on its file."""
        self._sources.signatures[path] = get_file_signature(path)
        try:
            return read_header(path).size
        except PetDinoError:
            return 1, 1  # `Sample.load` raises the same error, which its caller reports.

    def list_categories(self) -> list[Category]:
        """Return the categories without unused placeholders, and with the id appended to duplicate names."""
        categories = [
            category._replace(name=unicodedata.normalize("NFC", category.name))
            for category in self._categories.values()
            if not category.placeholder or category.id in self._category_codes
        ]
        name_counts = Counter(category.name for category in categories)
        for index, category in enumerate(categories):
            if name_counts[category.name] > 1:
                categories[index] = category._replace(name=f"{category.name} (id {category.id})")
        return categories

    def build_table(self) -> tuple[pa.Table, str]:
        """Return the table and a fingerprint of the categories and all columns but `path`. Frees the box arrays."""
        categories = self.list_categories()
        images = self.images.values()
        labels_by_id = {category.id: label for label, category in enumerate(categories)}
        columns = {
            "id": pa.array(_escape_file_name(str(image.id)) for image in images),
            "name": pa.array(_escape_file_name(image.name) for image in images),
            "size": pa.array((image.size for image in images), pa.list_(pa.int32())),
        }
        for field in ("negatives", "not_exhaustive"):
            id_lists = (getattr(image, field) or () for image in images)
            label_lists = ([labels_by_id[id] for id in ids if id in labels_by_id] for ids in id_lists)
            columns[field] = pa.array(label_lists, pa.list_(pa.int32()))
        columns.update(self._build_box_columns(labels_by_id, columns["size"].values.to_numpy().reshape(-1, 2)))
        del self._box_codes, self._box_values, self._box_crowd

        # Training runs store the fingerprint, so the order and types of the columns must not change.
        digest = hashlib.sha256(json.dumps(categories).encode())
        for buffer in filter(None, (buffer for column in columns.values() for buffer in column.buffers())):
            digest.update(buffer)
        columns["path"] = pa.array(os.fsencode(str(image.path)) for image in images)
        return pa.table(columns), digest.hexdigest()[:24]

    def _build_box_columns(self, labels_by_id: dict[Id, int], sizes_wh: np.ndarray) -> Iterator[tuple[str, pa.Array]]:
        rows_by_id = {image_id: row for row, image_id in enumerate(self.images)}
        values = np.frombuffer(self._box_values, np.float32).reshape(-1, 5)
        rows, labels = np.frombuffer(self._box_codes, np.int32).reshape(-1, 2).T  # Decoded in place, to save memory.
        rows[:] = np.array([rows_by_id.get(id, -1) for id in self._image_codes], np.int32)[rows]
        labels[:] = np.array([labels_by_id.get(id, -1) for id in self._category_codes], np.int32)[labels]

        order = np.flatnonzero(self._clip_boxes(values[:, :4], rows, labels, sizes_wh)).astype(np.int32)
        order = order[np.argsort(rows[order], kind="stable")]
        offsets = np.searchsorted(rows[order], np.arange(len(sizes_wh) + 1, dtype=np.int32))
        yield "boxes", pa.ListArray.from_arrays(4 * offsets, values[order, :4].ravel())
        yield "areas", pa.ListArray.from_arrays(offsets, values[order, 4])
        yield "labels", pa.ListArray.from_arrays(offsets, labels[order])
        yield "crowd", pa.ListArray.from_arrays(offsets, np.frombuffer(self._box_crowd, np.uint8)[order])

    def _clip_boxes(self, boxes: np.ndarray, rows: np.ndarray, labels: np.ndarray, sizes_wh: np.ndarray) -> np.ndarray:
        """Clip `boxes` in place and return the mask of valid ones. Each invalid box counts under its first reason."""
        invalid_masks = {
            "boxes of images that are missing": rows < 0,
            "boxes of a class that is not listed": labels < 0,
            "boxes that are not finite": ~np.isfinite(boxes).all(1),
            "boxes without area": (boxes[:, 2:] <= boxes[:, :2]).any(1),
        }
        for corner in (boxes[:, :2], boxes[:, 2:]):
            corner.clip(0, sizes_wh[rows], out=corner)
        invalid_masks["boxes outside their image"] = (boxes[:, 2:] <= boxes[:, :2]).any(1)
        valid_mask = np.ones(len(boxes), bool)
        for reason, invalid_mask in invalid_masks.items():
            self.dropped[reason] += int((valid_mask & invalid_mask).sum())
            valid_mask &= ~invalid_mask
        return valid_mask
