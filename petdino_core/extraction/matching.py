"""Matches detections with an example image's marks, as COCO's scorer does."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from petdino_core.bank import ExampleRecord
from petdino_core.structures.boxes import compute_area, compute_intersection, compute_iou
from petdino_core.structures.detections import Detections
from petdino_core.structures.marks import stack_boxes

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_POINTS = np.linspace(0, 1, 101)


@dataclass(frozen=True, eq=False)
class ImageMatches:
    image_name: str
    detections: Detections
    is_correct: np.ndarray
    """[N, 10] whether each detection is a true positive, at each of `IOU_THRESHOLDS`."""
    target_labels: np.ndarray
    """[M] the class of each scored mark."""
    target_boxes: np.ndarray
    ious: np.ndarray
    """[N, M] regardless of class."""


def match_detections(detections: Detections, record: ExampleRecord, is_scored: np.ndarray) -> ImageMatches:
    """Score the classes of `is_scored` [C]. A false positive inside a crowd or an unscored mark is ignored."""
    marks = [mark for mark in record.marks if mark.name is not None]
    labels = np.array([detections.class_names.index(mark.name or "") for mark in marks], int)
    is_target = is_scored[labels] & ~np.array([mark.crowd for mark in marks], bool)
    boxes = torch.from_numpy(detections.boxes)[:, None]
    mark_boxes = stack_boxes(marks)
    ious = compute_iou(boxes, mark_boxes[is_target]).numpy()
    is_ignored = (compute_intersection(boxes, mark_boxes[~is_target]) > compute_area(boxes) / 2).any(1).numpy()
    is_correct = _match_greedily(ious * (detections.labels[:, None] == labels[is_target]))
    rows = is_scored[detections.labels] & (is_correct[:, 0] | ~is_ignored)
    target_boxes = mark_boxes[is_target].numpy()
    return ImageMatches(record.name, detections[rows], is_correct[rows], labels[is_target], target_boxes, ious[rows])


class RankedMatches:
    """The matches of several images, by descending score."""

    def __init__(self, images: Sequence[ImageMatches]) -> None:
        scores = np.concatenate([image.detections.scores for image in images])
        order = np.argsort(-scores, kind="stable")
        self.scores = scores[order]
        self.labels = np.concatenate([image.detections.labels for image in images])[order]
        self.is_correct = np.concatenate([image.is_correct for image in images])[order]
        self.image_indices = np.repeat(np.arange(len(images)), [len(image.detections) for image in images])[order]
        class_count = len(images[0].detections.class_names)
        self.target_counts = np.array([np.bincount(image.target_labels, minlength=class_count) for image in images])
        """[images, C]"""
        self.scored_labels = np.flatnonzero(self.target_counts.sum(0))
        self.ranks_by_label = np.split(
            np.argsort(self.labels, kind="stable"), np.bincount(self.labels, minlength=class_count).cumsum()[:-1]
        )
        """For each class, the ascending indices of its detections."""

    def compute_aps(self) -> np.ndarray:
        """Return [len(scored_labels), 10]: the average precision at each of `IOU_THRESHOLDS`."""
        aps = np.zeros((len(self.scored_labels), len(IOU_THRESHOLDS)))
        for row, label in zip(aps, self.scored_labels, strict=True):
            ranks = self.ranks_by_label[label]
            ranks = ranks[: np.flatnonzero(self.is_correct[ranks, 0]).max(initial=0) + 1]
            true_positives = self.is_correct[ranks].cumsum(0)
            precision = true_positives / np.arange(1, len(ranks) + 1)[:, None]
            precision = np.maximum.accumulate(np.vstack([np.zeros(len(row)), precision[::-1]]))[::-1]
            recall = true_positives / self.target_counts[:, label].sum() + 1e-9
            row[:] = [p[np.searchsorted(r, _RECALL_POINTS)].mean() for p, r in zip(precision.T, recall.T, strict=True)]
        return aps

    def count_detections(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return two counts [images, C]: detections that reach their class's threshold, and true positives."""
        detected, correct = np.zeros((2, *self.target_counts.shape))
        is_detected = self.scores >= thresholds[self.labels]
        np.add.at(detected, (self.image_indices, self.labels), is_detected)
        np.add.at(correct, (self.image_indices, self.labels), is_detected & self.is_correct[:, 0])
        return detected, correct


def _match_greedily(ious: np.ndarray) -> np.ndarray:
    """In order of score, each detection takes the unmatched mark that it overlaps most."""
    is_correct = np.zeros((len(ious), len(IOU_THRESHOLDS)), bool)
    is_matched = np.zeros((len(IOU_THRESHOLDS), ious.shape[1]), bool)
    for row in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(1)):
        available = ious[row] * ~is_matched
        is_correct[row] = available.max(1) >= IOU_THRESHOLDS
        is_matched[is_correct[row], available.argmax(1)[is_correct[row]]] = True
    return is_correct
