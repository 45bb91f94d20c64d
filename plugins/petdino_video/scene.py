"""The objects of a video: their positions, also while they are out of view."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from petdino_core.structures import compute_iou
from petdino_video.camera import Motion
from petdino_video.evidence import Evidence
from petdino_video.settings import TrackerSettings

_OUTWARD = np.array([-1, -1, 1, 1])
_BORDER_FRACTION = 0.005
"""A side that is within this fraction of the frame's longer side from its border may be truncated."""
_MAX_GAP_FRACTION = 0.25
"""Two parts of one object may be apart, beyond a truncated side, by this fraction of that part's longer side."""
_MAX_DISTANCE_FRAMES = 4
"""An object that the camera has left further behind than this many frame sizes is forgotten."""


@dataclass(eq=False, slots=True)
class SceneObject:
    id: int
    extents: np.ndarray
    """[2, 4] in pixels of the current frame: its latest box, and its box when it last moved."""
    is_truncated: np.ndarray
    """[2, 4] the sides of `extents` that have been seen only at the frame's border, and may lie further out."""
    evidence: Evidence
    seen_at: float = 0
    moved_at: float = -math.inf
    missed_seconds: float = 0
    """The time in view since the latest detection."""
    label_weights: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


class Scene:
    """Gives ids to objects, recognises stationary ones by their position, and decides which are counted."""

    def __init__(self, size: tuple[int, int], settings: TrackerSettings) -> None:
        self.objects: dict[int, SceneObject] = {}
        self._settings = settings
        self._bounds = np.array([0, 0, *size], float)
        self._margin = _BORDER_FRACTION * max(size)
        self._time = 0.0
        self._elapsed_seconds = 0.0
        self._views = np.zeros((0, 4))
        """The bounds of the recent frames, the current one last."""
        self._view_times = np.zeros(0)
        self._ids = count()
        self._counted_labels: dict[int, int] = {}

    def start_frame(self, time: float, elapsed_seconds: float, motion: Motion) -> None:
        """Convert every position to the pixels of the next frame."""
        is_recent = self._view_times >= time - self._settings.stationary_timeout_seconds
        self._views = np.vstack([motion.warp_boxes(self._views[is_recent]), self._bounds])
        self._view_times = np.append(self._view_times[is_recent], time)
        self._time = time
        self._elapsed_seconds = elapsed_seconds
        extents = motion.warp_boxes(np.reshape([item.extents for item in self.objects.values()], (-1, 2, 4)))
        for item, item_extents in zip(self.objects.values(), extents, strict=True):
            item.extents = item_extents

    def identify_boxes(self, boxes: np.ndarray, visible_ids: set[int]) -> list[int]:
        """Return for each box [N, 4] the id of a stationary object at its position, or else of a new object."""
        is_truncated = self._find_truncated_sides(boxes)
        candidates = [
            item for item in self.objects.values() if item.id not in visible_ids and self._is_stationary(item)
        ]
        known_boxes = np.reshape([item.extents[0] for item in candidates], (-1, 4))
        known_sides = np.array([item.is_truncated[0] for item in candidates], bool).reshape(-1, 4)
        overlaps = self._compare_boxes(boxes[:, None], is_truncated[:, None], known_boxes, known_sides)
        overlaps[overlaps < self._settings.min_stationary_iou] = 0
        pairs = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
        ids = {row: candidates[column].id for row, column in pairs if overlaps[row, column]}
        for row in range(len(boxes)):
            if row not in ids:
                ids[row] = next(self._ids)
                miss_count = int((_compute_overhangs(boxes[row], self._views[:-1]) < 1).sum())
                is_entering = is_truncated[row].any()  # It may have been outside the view until now.
                evidence = Evidence(self._settings, 0 if is_entering else miss_count)
                self.objects[ids[row]] = SceneObject(ids[row], boxes[[row, row]], is_truncated[[row, row]], evidence)
        return [ids[row] for row in range(len(boxes))]

    def record_detections(
        self, ids: np.ndarray, boxes: np.ndarray, labels: np.ndarray, odds_ratios: np.ndarray
    ) -> None:
        """Update the objects `ids` with this frame's detections of them."""
        items = [self.objects[object_id] for object_id in ids]
        extents = np.reshape([item.extents for item in items], (-1, 2, 4))
        were_truncated = np.array([item.is_truncated for item in items], bool).reshape(-1, 2, 4)
        is_truncated = self._find_truncated_sides(boxes)
        completed_boxes = np.where(is_truncated, _get_outer_sides(boxes, extents[:, 0]), boxes)
        is_truncated &= were_truncated[:, 0]
        overlaps = self._compare_boxes(completed_boxes, is_truncated, extents[:, 1], were_truncated[:, 1])
        for row, item in enumerate(items):
            item.extents[0] = completed_boxes[row]
            item.is_truncated[0] = is_truncated[row]
            if overlaps[row] < self._settings.min_stationary_iou:
                item.extents[1] = item.extents[0]
                item.is_truncated[1] = item.is_truncated[0]
                item.moved_at = self._time
            item.seen_at = self._time
            item.missed_seconds = 0
            item.evidence.add_detection(odds_ratios[row], self._elapsed_seconds)
            item.label_weights[int(labels[row])] += odds_ratios[row] / (1 + odds_ratios[row])

    def record_misses(self, tracked_ids: set[int]) -> None:
        """Update the objects that this frame has no detection of, and forget expired ones outside `tracked_ids`."""
        items = [item for item in self.objects.values() if item.seen_at < self._time]
        boxes = np.reshape([item.extents[0] for item in items], (-1, 4))
        distances = _compute_overhangs(boxes, self._bounds)
        expired = []
        for item, distance in zip(items, distances.tolist(), strict=True):
            if distance < 1:
                item.missed_seconds += self._elapsed_seconds
                item.evidence.add_miss(self._elapsed_seconds)
            is_timed_out = item.missed_seconds > self._settings.stationary_timeout_seconds
            is_distant = distance > _MAX_DISTANCE_FRAMES * self._bounds.max()
            if item.id not in tracked_ids and (is_timed_out or is_distant or not self._is_stationary(item)):
                expired.append(item)
        self._forget_objects(expired)

    def finish_counting(self) -> dict[int, int]:
        """Return the label of each object that is counted, by id."""
        self._forget_objects(list(self.objects.values()))
        return self._counted_labels

    def _forget_objects(self, items: Iterable[SceneObject]) -> None:
        for item in items:
            del self.objects[item.id]
            if item.evidence.is_sufficient(has_moved=math.isfinite(item.moved_at)):
                self._counted_labels[item.id] = max(item.label_weights, key=item.label_weights.__getitem__)

    def _is_stationary(self, item: SceneObject) -> bool:
        return item.seen_at - item.moved_at > self._settings.moving_timeout_seconds

    def _find_truncated_sides(self, boxes: np.ndarray) -> np.ndarray:
        return (self._bounds - boxes) * _OUTWARD <= self._margin

    def _compare_boxes(
        self, first: np.ndarray, first_truncated: np.ndarray, second: np.ndarray, second_truncated: np.ndarray
    ) -> np.ndarray:
        """Return the IoU of adjacent boxes, after extending each truncated side as far as the other box's."""
        first = first + self._margin * _OUTWARD
        second = second + self._margin * _OUTWARD
        outer = _get_outer_sides(first, second)
        overlaps = compute_overlaps(np.where(first_truncated, outer, first), np.where(second_truncated, outer, second))
        is_adjacent = (
            compute_overlaps(_extend_sides(first, first_truncated), _extend_sides(second, second_truncated)) > 0
        )
        return overlaps * is_adjacent


def compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of boxes [..., 4], which broadcast."""
    return compute_iou(torch.from_numpy(first), torch.from_numpy(second)).numpy()


def _compute_overhangs(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return how many pixels each box extends beyond its bounds, on the side where that is largest."""
    return ((boxes - bounds) * _OUTWARD).max(-1)


def _extend_sides(boxes: np.ndarray, is_truncated: np.ndarray) -> np.ndarray:
    lengths = (boxes[..., 2:] - boxes[..., :2]).max(-1, keepdims=True)
    return boxes + _MAX_GAP_FRACTION * lengths * is_truncated * _OUTWARD


def _get_outer_sides(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first * _OUTWARD, second * _OUTWARD) * _OUTWARD
