"""Converts a box data set to a segmentation one."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from petdino_core.data import Dataset, LabelledImage, get_split_role
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.files import compute_file_digest, get_cache_directory, write_atomically
from petdino_core.inference import Database
from petdino_core.labelling import (
    AREAS_FILE,
    MASKS_TABLE,
    Box,
    ExportImage,
    MaskStore,
    Segmenter,
    check_export_directory,
    format_areas_csv,
    make_unique_stems,
    write_content,
    write_export,
)
from petdino_core.progress import ProgressTracker, no_progress

logger = logging.getLogger(__name__)

MASK_FORMATS = ("coco", "yolo", "labelme", "label-studio")


@dataclass
class ConversionSummary:
    image_count: int = 0
    mask_count: int = 0
    skipped: list[str] = field(default_factory=list)
    """An error message for each unreadable image."""


class _SegmentedImage(NamedTuple):
    split: str
    name: str
    """Its name in the data set."""
    export: ExportImage


def segment_dataset(
    splits: Sequence[Dataset],
    output_directory: str | Path,
    segmenter: Segmenter,
    format_name: str = "coco",
    progress: ProgressTracker = no_progress,
) -> ConversionSummary:
    """Write a new data set with a mask for each box. Masks are cached, so a repeated call reuses them."""
    output_directory = Path(output_directory)
    if format_name not in MASK_FORMATS:
        raise UsageError(f"The format {format_name!r} holds no masks; choose {', '.join(MASK_FORMATS)}.")
    check_export_directory(output_directory)
    summary = ConversionSummary()
    images = [image for split in splits for image in _segment_split(split, segmenter, summary, progress)]
    if not images:
        raise PetDinoError(f"No image of {splits[0].name} could be read.")
    names = [PurePosixPath(image.name).name for image in images]
    if len(set(names)) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names, 1)]
    stems = make_unique_stems(names)

    subdirectories = make_unique_stems([split.split for split in splits])
    has_subdirectories = len(splits) > 1 and format_name != "yolo"  # YOLO has its own layout for splits.
    exports_by_directory = defaultdict(list)
    for image, name in zip(images, names, strict=True):
        subdirectory = subdirectories[image.split] if has_subdirectories else ""
        exports_by_directory[subdirectory].append(replace(image.export, stem=stems[name]))
    class_names = list(dict.fromkeys(name for split in splits for name in split.class_names))
    with write_atomically(output_directory.resolve()) as staging_directory:
        for subdirectory, exports in exports_by_directory.items():
            write_export(exports, staging_directory / subdirectory, format_name, class_names)
        copies = (replace(export, name=export.flat_name) for export in chain(*exports_by_directory.values()))
        write_content(staging_directory / AREAS_FILE, format_areas_csv(copies))
    return summary


def _segment_split(
    dataset: Dataset, segmenter: Segmenter, summary: ConversionSummary, progress: ProgressTracker
) -> Iterator[_SegmentedImage]:
    database_path = get_cache_directory() / "masks" / f"{dataset.fingerprint}.sqlite"
    database_path.parent.mkdir(parents=True, exist_ok=True)
    with closing(Database(database_path)) as database:
        store = MaskStore(segmenter, database.open_table(MASKS_TABLE))
        for sample in progress(dataset, f"Segmenting {dataset.split}", len(dataset)):
            try:
                labelled = sample.load()
            except PetDinoError as error:
                logger.warning("Skipped: %s", error)
                summary.skipped.append(str(error))
                continue
            export = _make_export(sample.path, labelled, dataset, store)
            summary.image_count += 1
            summary.mask_count += len(export.boxes)
            yield _SegmentedImage(dataset.split, sample.name, export)


def _make_export(path: Path, labelled: LabelledImage, dataset: Dataset, store: MaskStore) -> ExportImage:
    """Its stem is empty, since stems depend on the names of all images."""
    corners = labelled.boxes.astype(float).round(2).tolist()
    rows = zip(labelled.labels, corners, labelled.crowd.tolist(), strict=True)
    boxes = [Box(dataset.class_names[label], box, crowd=is_crowd) for label, box, is_crowd in rows]
    size = labelled.image.size
    masks = store.get_masks(compute_file_digest(path), size, corners, lambda: labelled.image)
    split = get_split_role(dataset.split)
    return ExportImage(path.parent, path.name, "", size, boxes, is_reviewed=True, masks=masks, split=split)
