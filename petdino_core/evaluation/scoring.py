"""COCO AP, and LVIS Fixed AP for a federated dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from petdino_core.data import Annotations, Dataset
from petdino_core.errors import UsageError
from petdino_core.evaluation.results import SplitPredictions, make_detection_rows
from petdino_core.evaluation.scorers import Records, score_coco_class, score_lvis_class
from petdino_core.progress import ProgressTracker, no_progress
from petdino_core.structures.detections import Detections

MAX_DETECTIONS = 100
"""COCO's cap on the detections of one class in one image."""
FALSE_POSITIVE = -1
IGNORED = -2
_GROUND_TRUTH_DTYPE = np.dtype([("image", "i4"), ("label", "i4"), ("box", "f4", 4), ("area", float), ("crowd", bool)])


@dataclass(frozen=True, eq=False)
class Scores:
    metrics: dict[str, Any]
    """AP, AP50, AP75, APs, APm, APl, for LVIS APr, APc and APf, and `per_class`: 0 to 100, or None if undefined."""
    precision: np.ndarray
    """[10 IoU thresholds, 101 recalls, classes], NaN for a class without a box."""
    matches: np.ndarray
    """For each row of `detections`, at IoU 0.5: its row in `ground_truth`, FALSE_POSITIVE or IGNORED."""
    ground_truth: np.ndarray
    detections: np.ndarray


def score(
    dataset: Dataset,
    detections: Iterable[Detections],
    max_detections: int = MAX_DETECTIONS,
    progress: ProgressTracker = no_progress,
) -> Scores:
    """Score one `Detections` for each image of a dataset, in its order. Classes are matched by name."""
    predictions = SplitPredictions(dataset)
    count = 0
    for count, image_detections in enumerate(detections, 1):
        predictions.add_rows(make_detection_rows(image_detections, count - 1, dataset.class_names))
    if count != len(dataset):
        raise UsageError(f"{dataset.name} has {len(dataset)} images, but there are detections for {count}.")
    predictions.annotations = {index: sample.annotations() for index, sample in enumerate(dataset)}
    return score_predictions(predictions, max_detections, progress)


def score_predictions(
    predictions: SplitPredictions, cap: int, progress: ProgressTracker = no_progress, *, ignore_examples: bool = False
) -> Scores:
    """With `ignore_examples`, a box that was a prompt is neither missed nor found, and absorbs one detection."""
    dataset = predictions.dataset
    detections = predictions.select_scored_rows()
    ground_truth = _concatenate_annotations(predictions.annotations)
    if ignore_examples:
        image_indices, box_indices = np.array(predictions.examples, int).reshape(-1, 2).T
        example_rows = np.searchsorted(ground_truth["image"], image_indices) + box_indices
        ground_truth["area"][example_rows] = -1  # Both scorers ignore an object outside their range of areas.
    class_count = len(dataset.class_names)
    precision = np.full((10, 101, class_count, 4), -1.0)
    ap_precision = np.full((10, 101, class_count), -1.0)
    matches = np.full(len(detections), IGNORED)
    samples = zip(dataset.image_ids.tolist(), dataset, strict=True) if dataset.federated else ()
    not_exhaustive = {(id, label) for id, sample in samples for label in sample.not_exhaustive.tolist()}
    object_indices = _group_by_label(ground_truth, class_count)
    detection_indices = _group_by_label(detections, class_count)
    for label in progress(np.unique(ground_truth["label"]).tolist(), "Scoring"):
        objects = _make_records(ground_truth, object_indices[label], dataset.image_ids)
        results = _make_records(detections, detection_indices[label], dataset.image_ids)
        images: Records = [{"id": id} for id in sorted({record["image_id"] for record in objects + results})]
        if dataset.federated:
            for image in images:  # Every remaining detection has a class that its image was checked for.
                image["neg_category_ids"] = [1]
                image["not_exhaustive_category_ids"] = [1] if (image["id"], label) in not_exhaustive else []
            class_score = score_lvis_class(images, objects, results)
        else:
            class_score = score_coco_class(images, objects, results, cap)
        precision[:, :, label] = class_score.precision
        ap_precision[:, :, label] = class_score.ap_precision
        for detection_id, object_id in class_score.matches.items():
            matches[detection_id - 1] = object_id - 1
    box_counts = np.bincount(ground_truth["label"][~ground_truth["crowd"]], minlength=class_count)
    metrics = _summarize_precision(dataset, precision, ap_precision, box_counts.tolist())
    return Scores(
        metrics, np.where(precision[..., 0] < 0, np.nan, precision[..., 0]), matches, ground_truth, detections
    )


def convert_to_xywh(boxes_xyxy: np.ndarray) -> np.ndarray:
    return np.hstack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:].astype(float) - boxes_xyxy[:, :2]])


def transpose_columns(columns: Mapping[str, np.ndarray]) -> Records:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _concatenate_annotations(annotations: Mapping[int, Annotations]) -> np.ndarray:
    rows = [
        (index, *values)
        for index, image in sorted(annotations.items())
        for values in zip(image.labels, image.boxes, image.areas, image.crowd, strict=True)
    ]
    return np.array(rows, _GROUND_TRUTH_DTYPE)


def _group_by_label(rows: np.ndarray, class_count: int) -> list[np.ndarray]:
    ends = np.bincount(rows["label"], minlength=class_count).cumsum()
    return np.split(np.argsort(rows["label"], kind="stable"), ends[:-1])


def _make_records(rows: np.ndarray, indices: np.ndarray, image_ids: np.ndarray) -> Records:
    """Ids start at 1, because both scorers treat a match with id 0 as no match."""
    rows = rows[indices]
    boxes = convert_to_xywh(rows["box"])
    columns = {"id": indices + 1, "image_id": image_ids[rows["image"]], "category_id": np.ones_like(indices)}
    if rows.dtype == _GROUND_TRUTH_DTYPE:
        columns |= {"bbox": boxes, "area": rows["area"], "iscrowd": rows["crowd"], "ignore": rows["crowd"]}
    else:
        columns |= {"bbox": boxes, "area": boxes[:, 2] * boxes[:, 3], "score": rows["score"]}
    return transpose_columns(columns)


def _summarize_precision(
    dataset: Dataset, precision: np.ndarray, ap_precision: np.ndarray, box_counts: list[int]
) -> dict[str, Any]:
    curves = {"AP": ap_precision, "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
    curves |= {f"AP{size}": precision[..., column] for column, size in enumerate("sml", 1)}
    if dataset.federated:
        for frequency in "rcf":
            curves[f"AP{frequency}"] = ap_precision[..., [c.frequency == frequency for c in dataset.categories]]
    per_class = {
        name: {metric: _compute_ap(curves[metric][..., label]) for metric in ("AP", "AP50")} | {"boxes": box_count}
        for label, (name, box_count) in enumerate(zip(dataset.class_names, box_counts, strict=True))
    }
    return {metric: _compute_ap(curve) for metric, curve in curves.items()} | {"per_class": per_class}


def _compute_ap(precision: np.ndarray) -> float | None:
    defined = precision[precision > -1]
    return round(100 * float(defined.mean()), 10) if len(defined) else None
