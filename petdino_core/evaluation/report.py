"""The HTML report: per-class AP, precision-recall curves, and the images with the most errors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from petdino_core.data import Dataset
from petdino_core.data.images import read_image
from petdino_core.evaluation import formatting
from petdino_core.evaluation.scoring import FALSE_POSITIVE, IGNORED, Scores
from petdino_core.structures.drawing import draw_boxes
from petdino_core.visualization.pages import write_page

_MAX_IMAGES = 12
_MAX_CURVES = 80
_MAX_CAPTIONS = 25
_GREEN, _PINK, _YELLOW = range(3)  # Indices into the palette of `draw_boxes`.


def write_report(directory: Path, metrics: dict[str, Any], **details: Any) -> None:
    """`details` come from `describe_scores`. A suite's report has none."""
    write_page(directory / "evaluation.html", "evaluation.html", formatting=formatting, metrics=metrics, **details)


def describe_scores(dataset: Dataset, scores: Scores) -> dict[str, Any]:
    names, per_class = dataset.class_names, scores.metrics["per_class"]
    labels = [label for label, name in enumerate(names) if per_class[name]["boxes"]]
    most_frequent = sorted(labels, key=lambda label: -per_class[names[label]]["boxes"])[:_MAX_CURVES]
    curves = [(names[label], _format_curves(scores.precision[..., label])) for label in most_frequent]
    if len(labels) > 1:
        curves.insert(0, ("All classes", _format_curves(scores.precision[..., labels].mean(2))))
    threshold = _find_best_f1_threshold(scores)
    return {
        "class_names": sorted((names[label] for label in labels), key=lambda name: per_class[name]["AP"] or 0),
        "curves": curves,
        "threshold": threshold,
        "worst_images": _draw_worst_images(dataset, scores, threshold),
    }


def _format_curves(precision: np.ndarray) -> list[str]:
    """Return SVG points in a 100 x 100 square, at IoU 0.5 and 0.75."""
    return [" ".join(f"{x},{100 * (1 - y):.1f}" for x, y in enumerate(precision[row])) for row in (0, 5)]


def _find_best_f1_threshold(scores: Scores) -> float:
    is_counted = scores.matches != IGNORED
    confidences = scores.detections["score"][is_counted]
    order = np.argsort(-confidences, kind="stable")
    true_positive_counts = (scores.matches[is_counted][order] >= 0).cumsum()
    f1 = 2 * true_positive_counts / (np.arange(1, len(order) + 1) + (~scores.ground_truth["crowd"]).sum())
    return float(confidences[order[f1.argmax()]]) if len(order) else 0.0


def _draw_worst_images(dataset: Dataset, scores: Scores, threshold: float) -> Iterator[dict[str, Any]]:
    matches = np.where(scores.detections["score"] >= threshold, scores.matches, IGNORED)
    is_missed = ~scores.ground_truth["crowd"]
    is_missed[matches[matches >= 0]] = False
    missed = scores.ground_truth[is_missed]
    false_positives = scores.detections[matches == FALSE_POSITIVE]
    true_positives = scores.detections[matches >= 0]
    error_counts = np.bincount(np.concatenate([missed["image"], false_positives["image"]]))
    for index in np.argsort(-error_counts, kind="stable")[: min(_MAX_IMAGES, np.count_nonzero(error_counts))]:
        sample = dataset[int(index)]
        groups = [rows[rows["image"] == index] for rows in (missed, false_positives, true_positives)]
        counts = [len(rows) for rows in groups]
        boxes = np.concatenate([rows["box"] for rows in groups])
        colors = np.repeat([_YELLOW, _PINK, _GREEN], counts)
        error_names = [dataset.class_names[label] for rows in groups[:2] for label in rows["label"]]
        captions = error_names if len(error_names) <= _MAX_CAPTIONS else None
        preview = draw_boxes(read_image(sample.path), boxes, colors, captions, max_side=800)
        yield {"name": sample.name, "preview": preview, "missed": counts[0], "false": counts[1], "found": counts[2]}
