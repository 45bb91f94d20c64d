"""The user's annotations of an image, which replace its detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

lazy import torch

lazy from petdino_core.structures.boxes import compute_iou

SAME_OBJECT_IOU = 0.5


class Box(NamedTuple):
    name: str
    corners: list[float]
    """x1, y1, x2, y2 in pixels of the upright image."""
    score: float | None = None
    """None for a box that the user drew."""
    crowd: bool = False


@dataclass(frozen=True)
class UserAnnotations:
    boxes: Sequence[Box]
    removed: Sequence[Sequence[float]] = ()
    """The boxes of detections that the user rejected."""
    complete: bool = True
    """Whether `boxes` covers every object, which makes the image reviewed. If not, other detections are kept."""

    def find_overridden(self, detected_boxes: Sequence[Sequence[float]]) -> list[bool]:
        """Return, for each detected box, whether these annotations override it."""
        user_boxes = torch.tensor([*(box.corners for box in self.boxes), *self.removed]).view(-1, 4).float()
        ious = compute_iou(torch.tensor(detected_boxes).view(-1, 1, 4).float(), user_boxes)
        return ((ious > SAME_OBJECT_IOU).any(1) | self.complete).tolist()

    def merge_detections(self, detections: Sequence[Box]) -> list[Box]:
        pairs = zip(detections, self.find_overridden([box.corners for box in detections]), strict=True)
        return [*self.boxes, *(box for box, is_overridden in pairs if not is_overridden)]
