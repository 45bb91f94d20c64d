"""Which images of an export a person has reviewed, from the manifest that is written with each export.

A manifest is JSON Lines: a header with the version, then records of the boxes that were written for each image.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from petdino_core.data.images import OUTPUT_MARKER
from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, compute_file_digest, write_atomically
lazy from petdino_core.data.dataset import Dataset, Sample

FORMAT_VERSION = 1
DATABASE_FILE = ".petdino-run.sqlite"
DETECTIONS_FILE = "detections.jsonl"
COCO_FILE = "coco.json"
COCO_DESCRIPTION = "Labelled by petdino"
COCO_RECORD_KEY = "petdino_record"
"""The key of an image's manifest record in a selection's coco.json, which may be copied without its hidden sibling."""
_MANIFEST_SUFFIX = ".predictions.jsonl"
_TOLERANCE_PIXELS = 0.1
VOC_TOLERANCE_PIXELS = 1.5
"""VOC rounds each corner to a whole pixel, and each side to at least one."""

type BoxRow = Sequence[Any]
"""A class name, the corners x1, y1, x2, y2, and optionally more."""
type ManifestRecord = dict[str, Any]
"""The image's `keys` (its name and stem), its `boxes`, and whether it was `reviewed` before or `accepted` since."""


class ReviewState(Enum):
    PREDICTED = auto()
    """Unchanged predictions, which are not labels."""
    EXPORTED = auto()
    """An unchanged copy of labels that had been reviewed before the export."""
    REVIEWED = auto()
    """Edited or accepted since the export."""


@dataclass(frozen=True)
class Manifest:
    path: Path
    records: list[ManifestRecord]
    """An image has several if the export's replacement was interrupted."""
    is_unedited: bool = False
    """Whether the export is known to be as it was written, although `records` may describe a later run."""

    def classify_images(self, dataset: Dataset) -> list[ReviewState]:
        records_by_key = self._group_records()
        # Renaming a class throughout an export reviews no image, so only names that both sides have are compared.
        common_names = {row[0] for record in self.records for row in record["boxes"]} & set(dataset.class_names)
        tolerance = VOC_TOLERANCE_PIXELS if dataset.adapter == "voc" else _TOLERANCE_PIXELS

        def mask_names(rows: Iterable[BoxRow]) -> list[BoxRow]:
            return [(row[0] if row[0] in common_names else "", row[1]) for row in rows]

        def classify_image(sample: Sample) -> ReviewState:
            records = records_by_key.get(sample.name) or records_by_key.get(sample.path.stem, [])
            try:
                annotations = sample.annotations()
            except PetDinoError:
                return ReviewState.PREDICTED  # An unreadable image cannot be compared.
            names = [dataset.class_names[label] for label in annotations.labels]
            rows = mask_names(zip(names, annotations.boxes.tolist(), strict=True))
            matches = [record for record in records if _are_same_boxes(rows, mask_names(record["boxes"]), tolerance)]
            if any(record.get("reviewed") for record in matches):
                return ReviewState.EXPORTED
            if any(record.get("accepted") for record in records):
                return ReviewState.REVIEWED
            is_unchanged = matches or self.is_unedited or not (records or rows)
            return ReviewState.PREDICTED if is_unchanged else ReviewState.REVIEWED

        return [classify_image(sample) for sample in dataset]

    def accept_images(self, samples: Iterable[Sample]) -> None:
        """Record on disk that a person has checked `samples`."""
        known_keys = self._group_records()
        keys = [sample.name if sample.name in known_keys else sample.path.stem for sample in samples]
        write_manifest(self.path, [*self.records, *({"keys": [key], "boxes": [], "accepted": True} for key in keys)])

    def _group_records(self) -> dict[str, list[ManifestRecord]]:
        records_by_key = defaultdict(list)
        for record in self.records:
            for key in record["keys"]:
                records_by_key[key].append(record)
        return dict(records_by_key)


def get_manifest_path(export_path: Path) -> Path:
    """A directory holds its manifest, so that a copy keeps it. A JSON file has a hidden sibling."""
    if export_path.suffix == ".json":
        return export_path.with_name(f".{export_path.name}{_MANIFEST_SUFFIX}")
    return export_path / _MANIFEST_SUFFIX


def write_manifest(path: Path, records: Iterable[ManifestRecord]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w") as file:
        file.write(json.dumps({"version": FORMAT_VERSION}) + "\n")
        file.writelines(json.dumps(record) + "\n" for record in records)


def read_manifest_records(path: Path) -> Iterator[ManifestRecord]:
    try:
        with path.open() as file:
            check_format_version(path, json.loads(file.readline())["version"], FORMAT_VERSION)
            yield from map(json.loads, file)
    except (ValueError, KeyError) as error:
        raise PetDinoError(f"{path} is corrupt; delete it if every image of its export was reviewed.") from error


def read_detection_lines(run_directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a run's detections.jsonl, if any, up to a line that a kill or an edit has damaged."""
    with suppress(OSError, ValueError), (run_directory / DETECTIONS_FILE).open() as file:
        for record in map(json.loads, file):
            if isinstance(record, dict) and {"image", "detections"} <= record.keys():
                yield record


def find_manifest(location: Path, run_directory: Path | None = None) -> Manifest | None:
    """Return the manifest of the export at or around `location`, or None if petdino did not write it.

    A copy of coco.json is compared with the one in `run_directory`, by default its own directory.
    """
    export_path = _find_export(location)
    if export_path is None:
        return None
    path = get_manifest_path(export_path)
    if path.exists():
        return Manifest(path, list(read_manifest_records(path)))
    if export_path.name in (COCO_FILE, "yolo", "voc", "labelme") and (export_path.parent / DATABASE_FILE).exists():
        return Manifest(path, list(_derive_version_1_records(export_path.parent)), _is_as_written(export_path))
    if export_path.is_file():
        return Manifest(path, _derive_coco_records(export_path, run_directory or export_path.parent))
    return None


def match_boxes(first: Sequence[BoxRow], second: Sequence[BoxRow], tolerance: float) -> np.ndarray:
    """Return [N, M] whether two boxes have one class name, and corners within `tolerance` pixels."""
    first_corners, second_corners = (np.reshape([row[1] for row in rows], (-1, 4)) for rows in (first, second))
    first_names, second_names = (np.array([row[0] for row in rows], str) for rows in (first, second))
    is_close = (np.abs(first_corners[:, None] - second_corners) <= tolerance).all(2)
    return is_close & (first_names[:, None] == second_names)


def _are_same_boxes(actual: Sequence[BoxRow], written: Sequence[BoxRow], tolerance: float) -> bool:
    matches = match_boxes(actual, written, tolerance)
    may_be_dropped = np.array([min(x2 - x1, y2 - y1) < _TOLERANCE_PIXELS for _, (x1, y1, x2, y2) in written], bool)
    return bool(matches.any(1).all() and (matches.any(0) | may_be_dropped).all())


def _find_export(location: Path) -> Path | None:
    coco_path = location / COCO_FILE if location.is_dir() else location
    if coco_path.suffix == ".json" and coco_path.is_file():
        with coco_path.open("rb") as file:
            if get_manifest_path(coco_path).exists() or COCO_DESCRIPTION.encode() in file.read(1 << 16):
                return coco_path
    return next((path for path in [location, *location.parents[:3]] if (path / OUTPUT_MARKER).exists()), None)


def _derive_version_1_records(run_directory: Path) -> Iterator[ManifestRecord]:
    """Exports had no manifest, and detections.jsonl held only predictions."""
    for line in read_detection_lines(run_directory):
        flat_name = PurePosixPath(line["image"].replace("/", "_"))
        keys = [line["image"], flat_name.stem, f"{flat_name.stem}_{flat_name.suffix[1:]}"]
        yield {"keys": keys, "boxes": [(row["label"], row["box"]) for row in line["detections"]]}


def _is_as_written(export_path: Path) -> bool:
    """Compare an export's files with the digests in its run's database, which a run in progress may have locked."""
    uri = (export_path.parent / DATABASE_FILE).absolute().as_uri() + "?immutable=1"
    with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(uri, uri=True)) as connection:
        rows = connection.execute("SELECT key, value FROM written")
        digests = {export_path.parent / key.decode(errors="replace"): json.loads(value) for key, value in rows}
        paths = [path for path in digests if path.is_relative_to(export_path)]
        return bool(paths) and all(compute_file_digest(path) == digests[path] for path in paths)
    return False


def _derive_coco_records(path: Path, run_directory: Path) -> list[ManifestRecord]:
    """Use the embedded records, or the run's if the ids and scores agree with them. Else a score marks a prediction."""
    try:
        document = json.loads(path.read_bytes())
        if records := [image[COCO_RECORD_KEY] for image in document["images"] if COCO_RECORD_KEY in image]:
            return records
        image_names = {image["id"]: image["file_name"] for image in document["images"]}
        class_names = {category["id"]: category["name"] for category in document["categories"]}
        scored = [item for item in document["annotations"] if "score" in item and item["image_id"] in image_names]
        run_manifest_path = get_manifest_path(run_directory / COCO_FILE)
        if scored and run_manifest_path.exists():
            records = list(read_manifest_records(run_manifest_path))
            written = dict(enumerate(((record["keys"][0], row[2]) for record in records for row in record["boxes"]), 1))
            if all(written.get(item.get("id")) == (image_names[item["image_id"]], item["score"]) for item in scored):
                return records
        rows_by_id: dict[Any, list[BoxRow]] = {image_id: [] for image_id in image_names}
        for item in scored:
            x, y, width, height = item["bbox"]
            rows_by_id[item["image_id"]].append((class_names.get(item["category_id"]), [x, y, x + width, y + height]))
    except (ValueError, KeyError, TypeError) as error:
        raise PetDinoError(f"{path} is not a valid COCO file: {error!r}.") from error
    return [{"keys": [image_names[image_id]], "boxes": rows} for image_id, rows in rows_by_id.items()]
