"""Splits a large image into overlapping tiles, and merges the detections of those tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from petdino_core.errors import UsageError
from petdino_core.structures.boxes import (
    apply_nms,
    clip_boxes,
    compute_area,
    compute_intersection,
    compute_iou,
    compute_union_box,
)
from petdino_core.structures.tensor_table import TensorTable

type Window = tuple[int, int, int, int]
"""x1, y1, x2, y2 in pixels. It extends beyond an image that is smaller than a tile, which preserves the scale."""

MIN_OVERLAP = 0.2
"""Between neighbouring tiles, as a fraction of the tile size."""
MIN_TILE_SIZE = 64
SMALL_OBJECT_RATIO = 1 / 22
"""Tiles are used if the median example's side is under this fraction of its image's side."""
OBJECTS_PER_TILE_SIDE = 12
SAME_CLASS_IOU = 0.5
OTHER_CLASS_IOU = 0.7


def get_nms_thresholds(multi_label: bool) -> tuple[float, float]:
    """Return the IoU thresholds within a class and across classes, which do not compete if `multi_label`."""
    return SAME_CLASS_IOU, 1.0 if multi_label else OTHER_CLASS_IOU


def check_tile_size(tile_size: int | None) -> None:
    if tile_size and tile_size < MIN_TILE_SIZE:
        raise UsageError(
            f"A tile of {tile_size} pixels is too small; give at least {MIN_TILE_SIZE}, or 0 for no tiles."
        )


def choose_tile_size(boxes: Tensor, labels: Tensor, image_sides: Tensor) -> int:
    """Return a tile size for example boxes [N, 4], or 0. `image_sides` [N] is the square root of each image's area."""
    sides = compute_area(boxes).sqrt()
    if not len(boxes) or (sides / image_sides).median() >= SMALL_OBJECT_RATIO:
        return 0
    lengths = (boxes[:, 2:] - boxes[:, :2]).amax(1)
    longest_class = max(float(lengths[labels == label].median()) for label in labels.unique())
    tile_size = 32 * math.ceil(max(OBJECTS_PER_TILE_SIDE * float(sides.median()), 2 * longest_class, 192) / 32)
    return tile_size if tile_size < 0.75 * image_sides.max() else 0


def make_windows(size_wh: tuple[int, int], tile_size: int) -> list[Window]:
    """Return evenly spaced square tiles that cover an image, or the whole image if `tile_size` is 0."""
    if not tile_size:
        return [(0, 0, *size_wh)]

    def compute_starts(length: int) -> list[int]:
        step_count = max(0, math.ceil((length - tile_size) / (tile_size * (1 - MIN_OVERLAP))))
        return [round(step * (length - tile_size) / max(step_count, 1)) for step in range(step_count + 1)]

    return [
        (x, y, x + tile_size, y + tile_size) for y in compute_starts(size_wh[1]) for x in compute_starts(size_wh[0])
    ]


def assign_windows(boxes: Tensor, windows: Sequence[Window]) -> Tensor:
    """Return [N]: for each box, the index of the window whose centre is nearest."""
    centres = torch.tensor(windows).view(-1, 2, 2).float().mean(1)
    return torch.cdist(boxes.view(-1, 2, 2).mean(1), centres, p=math.inf).argmin(1)


def crop_boxes(boxes: Tensor, window: Window) -> Tensor:
    """Clip boxes to a window, and convert them to its coordinates."""
    bounds = torch.tensor(window)
    return clip_boxes(boxes, bounds) - bounds[:2].repeat(2)


@dataclass(frozen=True, eq=False)
class TileDetections(TensorTable):
    """Detections in pixels of the whole image, each with the region in which it was made."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    windows: Tensor
    """[N, 4]"""

    @classmethod
    def make_empty(cls) -> TileDetections:
        return cls(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.long), torch.zeros(0, 4))

    def find_distinct(self, multi_label: bool) -> Tensor:
        """Return the indices, best first, that survive NMS."""
        return apply_nms(self.boxes, self.scores, self.labels, *get_nms_thresholds(multi_label))

    def find_inner_edges(self, size_wh: tuple[int, int]) -> Tensor:
        """Return [N, 4]: which edges of each window lie inside the image."""
        return torch.cat([self.windows[:, :2] > 0, self.windows[:, 2:] < torch.tensor(size_wh)], 1)

    def find_truncated_sides(self, size_wh: tuple[int, int]) -> Tensor:
        """Return [N, 4]: which sides of each box touch an inner edge of its window."""
        margin = 0.015 * (self.windows[:, 2:] - self.windows[:, :2]).amin(1, keepdim=True)
        return self.find_inner_edges(size_wh) & ((self.boxes - self.windows).abs() <= margin)


def merge_tile(
    merged: TileDetections, new: TileDetections, window: Window, size_wh: tuple[int, int], multi_label: bool
) -> TileDetections:
    """Merge one tile's detections into those of the preceding tiles. Only those that intersect it are compared."""
    overlap = MIN_OVERLAP * (window[2] - window[0])
    lengths = (new.boxes[:, 2:] - new.boxes[:, :2]).repeat(1, 2)
    depths = (new.boxes.roll(2, 1) - new.windows).abs()
    # A neighbouring tile sees more of any object that ends this close to an inner edge.
    is_shallow = new.find_inner_edges(size_wh) & (depths < overlap / 2)
    is_fragment = new.find_truncated_sides(size_wh) & (lengths < 0.9 * overlap)
    is_near = compute_intersection(merged.boxes, torch.tensor(window)) > 0
    joined = _join_truncated(merged[is_near], new[~(is_shallow | is_fragment).any(1)], size_wh)
    return TileDetections.concatenate([merged[~is_near], joined[joined.find_distinct(multi_label)]])


def _join_truncated(merged: TileDetections, new: TileDetections, size_wh: tuple[int, int]) -> TileDetections:
    """Join the parts of an object that a tile's edge truncates: boxes that coincide where both windows overlap."""
    if not merged or not new:
        return TileDetections.concatenate([merged, new])
    ious = compute_iou(clip_boxes(merged.boxes[:, None], new.windows), clip_boxes(new.boxes, merged.windows[:, None]))
    similar_score = (merged.scores[:, None] / new.scores).log().abs() < math.log(2)
    truncated = merged.find_truncated_sides(size_wh).any(1)[:, None] | new.find_truncated_sides(size_wh).any(1)
    best_ious, matches = (ious * (similar_score & truncated & (merged.labels[:, None] == new.labels))).max(1)
    is_matched = best_ious > SAME_CLASS_IOU
    first, second = merged[is_matched], new[matches[is_matched]]
    joined = TileDetections(
        compute_union_box(first.boxes, second.boxes),
        first.scores.maximum(second.scores),
        first.labels,
        compute_union_box(first.windows, second.windows),
    )
    unmatched = new[~torch.isin(torch.arange(len(new)), matches[is_matched])]
    return TileDetections.concatenate([merged[~is_matched], joined, unmatched])
