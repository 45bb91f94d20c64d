"""Reads a data set's reviewed labels for a run's inputs."""

import logging
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from petdino_core.data import Dataset, Sample, detect_adapter, open_dataset
from petdino_core.data.images import read_header
from petdino_core.data.provenance import (
    VOC_TOLERANCE_PIXELS,
    ManifestRecord,
    ReviewState,
    find_manifest,
    match_boxes,
    read_detection_lines,
)
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.labelling.exports import make_voc_names
from petdino_core.labelling.finished_run import is_run_directory, read_run
from petdino_core.labelling.inputs import Inputs
from petdino_core.labelling.label_store import LabelStore
from petdino_core.labelling.matching import ImageMatcher
from petdino_core.labelling.user_annotations import Box, UserAnnotations

logger = logging.getLogger(__name__)

_MIN_PREDICTED_FRACTION = 0.25
"""A data set is a correction of a run's predictions if this fraction of its boxes are those predictions."""
_MAX_LISTED_NAMES = 10
_POLYGON_TOLERANCE_PIXELS = 0.1


@dataclass
class ImportedLabels:
    annotations: dict[str, UserAnnotations] = field(default_factory=dict)
    """By input name."""
    unmatched: list[str] = field(default_factory=list)
    """Labelled images that have an input's name, but other pixels or no readable file."""
    matched_count: int = 0


@dataclass(frozen=True, eq=False)
class _LabelledSample:
    sample: Sample
    class_names: Sequence[str]
    state: ReviewState | None
    """None for an image without a box that may not have been reviewed."""
    record: ManifestRecord | None = None
    """Its manifest record, if it was exported with polygons."""

    def read_boxes(self, size: tuple[int, int]) -> list[Box]:
        """Return the boxes, scaled to a copy of the image with `size`."""
        annotations = self.sample.annotations()
        scale = np.tile(np.divide(size, read_header(self.sample.path).size), 2)
        corners = (self._restore_boxes(annotations.boxes) * scale).round(2).tolist()
        rows = zip(annotations.labels, corners, annotations.crowd.tolist(), strict=True)
        return [Box(self.class_names[label].strip(), box, crowd=is_crowd) for label, box, is_crowd in rows]

    def _restore_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Replace the bounds of each unchanged polygon with its mask's box, so that the box and the mask are kept."""
        if self.record is None:
            return boxes
        written_rows = [("", row[1]) for row in self.record["boxes"]]
        matches = match_boxes([("", box) for box in boxes], written_rows, _POLYGON_TOLERANCE_PIXELS)
        restored = boxes.astype(float)
        for index in np.flatnonzero(matches.any(1)):
            restored[index] = self.record["source_boxes"][matches[index].argmax()]
        return restored


def read_own_labels(dataset: Dataset, inputs: Inputs) -> dict[str, UserAnnotations]:
    """Return the reviewed annotations of every split, by the name of the input that they belong to."""
    samples: list[_LabelledSample] = []
    for name in dataset.splits:
        split = dataset if name == dataset.split else _open_split(dataset.open_split, name)
        samples += _list_samples(split) if split else []
    return _match_samples(dataset.name, samples, inputs, {}).annotations


def read_labels(locations: Sequence[str | Path], inputs: Inputs, run_directory: Path) -> ImportedLabels:
    """Return the labels that data sets add to the run in `run_directory`. A later data set wins an image."""
    labels = ImportedLabels()
    reviewed_names = set(LabelStore(run_directory).find_annotations(inputs))
    predictions = _read_predictions(run_directory)
    for location in locations:
        samples = _read_samples(location, run_directory, inputs.root)
        if not any(sample.state in (ReviewState.REVIEWED, ReviewState.EXPORTED) for sample in samples):
            raise PetDinoError(
                f"{location} has no reviewed image; if you have checked it, run `petdino accept {location}`."
            )
        imported = _match_samples(location, samples, inputs, predictions, reviewed_names | labels.annotations.keys())
        if not (imported.matched_count or imported.unmatched):
            raise PetDinoError(f"No labelled image of {location} is among the inputs; give those files as a PATH too.")
        labels.annotations |= imported.annotations
        labels.unmatched += imported.unmatched
    return labels


@dataclass(frozen=True)
class Acceptance:
    image_count: int
    run_directory: Path | None
    """The run that received the labels."""
    unmatched: list[str]
    """See `ImportedLabels`."""


def accept_labels(
    location: str | Path, image_names: Collection[str] = (), run_directory: Path | None = None
) -> Acceptance:
    """Record that a person has checked a data set's images, or those in `image_names`. One without a box is empty.

    The labels are added to the run in `run_directory`, which defaults to the run that holds the export.
    """
    path = detect_adapter(location)[1].location
    manifest = find_manifest(path, run_directory)
    if is_run_directory(path):
        raise UsageError(f"{location} is a run's directory; give the export that you checked, such as its coco.json.")
    if manifest:
        run_directory = run_directory or next(filter(is_run_directory, manifest.path.parents[:2]), None)
    elif run_directory is None:
        raise UsageError(f"{location} is not in a run's directory; give the run that it corrects as --run.")
    run = read_run(run_directory) if run_directory else None

    def get_aliases(sample: Sample) -> set[str]:
        return {sample.name, PurePosixPath(sample.name).name, PurePosixPath(sample.name).stem}

    samples = _read_samples(location, run_directory, run.inputs.root if run else None)
    if unknown_names := set(image_names).difference(*(get_aliases(item.sample) for item in samples)):
        raise UsageError(f"{location} has no image {min(unknown_names)!r}.")
    accepted = []
    for item in samples:
        if not image_names or get_aliases(item.sample).intersection(image_names):
            state = item.state if item.state is ReviewState.EXPORTED else ReviewState.REVIEWED
            accepted.append(replace(item, state=state))
    labels = ImportedLabels()
    if run:
        store = LabelStore(run.directory)
        reviewed_names = store.find_annotations(run.inputs)
        labels = _match_samples(location, accepted, run.inputs, _read_predictions(run.directory), reviewed_names)
        if not labels.matched_count:
            raise PetDinoError(f"No image of {location} is among the inputs of {run.directory}; give another --run.")
        store.import_labels(run.inputs.root, labels.annotations)
    if manifest:
        manifest.accept_images(item.sample for item in accepted)
    return Acceptance(len(accepted), run_directory, labels.unmatched)


def _read_predictions(run_directory: Path) -> dict[str, list[Box]]:
    lines = (line for line in read_detection_lines(run_directory) if not line.get("reviewed"))
    return {line["image"]: [Box(row["label"], row["box"]) for row in line["detections"]] for line in lines}


def _open_split(open_split: Callable[[str], Dataset | None], name: str) -> Dataset | None:
    """Return None for a split that is listed but has no labelled images. An error in parsing one is raised."""
    try:
        return open_split(name)
    except PetDinoError as error:
        if error.__cause__:
            raise
        logger.warning(f"Skipped the split {name}: {error}")
        return None


def _read_samples(location: str | Path, run_directory: Path | None, image_root: Path | None) -> list[_LabelledSample]:
    """Return the images of every split, unreviewed predictions included. `image_root` is the inputs' directory."""
    adapter = detect_adapter(location)[1]
    manifest = None if adapter.is_reviewed else find_manifest(adapter.location, run_directory)
    open_split = partial(open_dataset, location, image_root=image_root, keep_predictions=True)
    split_names = list(adapter.splits())
    splits = [_open_split(open_split, name) for name in split_names] if len(split_names) > 1 else [open_split()]
    samples: list[_LabelledSample] = []
    for split in filter(None, splits):
        samples += _list_samples(split, manifest.classify_images(split) if manifest else None)
    if manifest:
        records = {record["keys"][-1]: record for record in manifest.records if "source_boxes" in record}
        samples = [replace(item, record=records.get(item.sample.path.stem)) for item in samples]
    if predicted_count := sum(sample.state is ReviewState.PREDICTED for sample in samples):
        logger.info(f"{location} has {predicted_count:,} of {len(samples):,} images with unchanged predictions.")
    return samples


def _list_samples(dataset: Dataset, states: Sequence[ReviewState] | None = None) -> Iterator[_LabelledSample]:
    for index, sample in enumerate(dataset):
        default_state = ReviewState.REVIEWED if len(sample.labels) or dataset.is_reviewed else None
        yield _LabelledSample(sample, dataset.class_names, states[index] if states else default_state)


def _match_samples(
    source: str | Path,
    samples: Sequence[_LabelledSample],
    inputs: Inputs,
    predictions: dict[str, list[Box]],
    reviewed_names: Container[str] = (),
) -> ImportedLabels:
    """An unchanged copy of reviewed labels is skipped for `reviewed_names`, whose own labels may be newer."""
    samples = [item for item in samples if item.state is not ReviewState.PREDICTED]
    if not predictions:
        samples = [item for item in samples if item.state]
    matcher = ImageMatcher(inputs, [item.sample.path for item in samples])
    predicted_classes = sorted({box.name for boxes in predictions.values() for box in boxes})
    original_classes = dict(zip(make_voc_names(predicted_classes), predicted_classes, strict=True))
    labels = ImportedLabels()
    boxless_names = []
    absent_names = []
    for item in samples:
        names = matcher.find_inputs(item.sample.path, item.sample.name)
        if item.state is None:
            boxless_names += names
            continue
        labels.matched_count += bool(names)
        for name in names:
            if item.state is ReviewState.REVIEWED or name not in reviewed_names:
                boxes = item.read_boxes(read_header(inputs.root / name).size)
                boxes = [box._replace(name=original_classes.get(box.name, box.name)) for box in boxes]
                labels.annotations[name] = UserAnnotations(boxes)
        if not names and matcher.list_namesakes(item.sample.name):
            logger.warning(f"Skipped the labels of {item.sample.name} in {source}: that input shows something else.")
            labels.unmatched.append(item.sample.name)
        elif not names:
            absent_names.append(item.sample.name)
    if absent_names and labels.matched_count:
        examples = ", ".join(absent_names[:_MAX_LISTED_NAMES])
        logger.warning(f"{len(absent_names):,} labelled images of {source} are not among the inputs: {examples}.")
    if _is_correction(labels.annotations, predictions):
        labels.annotations = dict.fromkeys(boxless_names, UserAnnotations([])) | labels.annotations
    return labels


def _is_correction(annotations: dict[str, UserAnnotations], predictions: dict[str, list[Box]]) -> bool:
    """Whether labels started from `predictions`, so that an image without a box was emptied, not left unlabelled."""
    is_predicted = []
    for name in annotations.keys() & predictions.keys():
        is_predicted += match_boxes(annotations[name].boxes, predictions[name], VOC_TOLERANCE_PIXELS).any(1).tolist()
    return bool(is_predicted) and sum(is_predicted) >= _MIN_PREDICTED_FRACTION * len(is_predicted)
