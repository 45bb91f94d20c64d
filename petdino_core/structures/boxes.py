"""Boxes [..., 4]: conversions between xyxy in pixels and the network's normalized cxcywh, and overlaps.

Overlaps take xyxy, and broadcast. torchvision has them too, but importing it would lengthen start-up by half.
"""

import torch
from torch import Tensor

_CPU_NMS_CHUNK_SIZE = 256
_GPU_NMS_CHUNK_SIZE = 1024


def convert_to_xyxy(boxes_cxcywh: Tensor) -> Tensor:
    centres, sizes = boxes_cxcywh.split(2, dim=-1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def convert_to_cxcywh(boxes_xyxy: Tensor) -> Tensor:
    top_left, bottom_right = boxes_xyxy.split(2, dim=-1)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], dim=-1)


def normalize_boxes(boxes_xyxy: Tensor, size_wh: tuple[int, int]) -> Tensor:
    """Convert xyxy in pixels to cxcywh from 0 to 1."""
    return convert_to_cxcywh(boxes_xyxy / boxes_xyxy.new_tensor(size_wh * 2))


def denormalize_boxes(boxes_cxcywh: Tensor, sizes_wh: Tensor) -> Tensor:
    """Convert cxcywh from 0 to 1 to xyxy in pixels, clipped to images of `sizes_wh` [..., 2]."""
    return convert_to_xyxy(boxes_cxcywh).clamp(0, 1) * sizes_wh.tile(2)


def compute_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def clip_boxes(boxes: Tensor, bounds: Tensor) -> Tensor:
    return boxes.maximum(bounds[..., :2].tile(2)).minimum(bounds[..., 2:].tile(2))


def compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    width = first[..., 2].minimum(second[..., 2]) - first[..., 0].maximum(second[..., 0])
    height = first[..., 3].minimum(second[..., 3]) - first[..., 1].maximum(second[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    intersection = compute_intersection(first, second)
    return intersection / (compute_area(first) + compute_area(second) - intersection).clamp(min=1e-9)


def compute_union_box(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])], dim=-1)


def apply_nms(boxes: Tensor, scores: Tensor, labels: Tensor, same_class_iou: float, other_class_iou: float) -> Tensor:
    """Return the indices, best first, that survive greedy non-maximum suppression at these IoU thresholds."""
    order = scores.argsort(descending=True, stable=True)[None]
    is_valid = torch.ones_like(order, dtype=torch.bool)
    return order[compute_nms_mask(boxes[order], labels[order], is_valid, same_class_iou, other_class_iou)]


def compute_nms_mask(
    boxes: Tensor, labels: Tensor, is_valid: Tensor, same_class_iou: float, other_class_iou: float
) -> Tensor:
    """Return [B, N]: which valid boxes, sorted best first in each image, no better surviving box overlaps."""
    images = zip(boxes, labels, is_valid, strict=True)
    return torch.stack([_suppress_in_image(*image, same_class_iou, other_class_iou) for image in images])


def _suppress_in_image(
    boxes: Tensor, labels: Tensor, is_valid: Tensor, same_class_iou: float, other_class_iou: float
) -> Tensor:
    is_kept = is_valid.clone()
    chunk_size = _CPU_NMS_CHUNK_SIZE if boxes.is_cpu else _GPU_NMS_CHUNK_SIZE
    for start in range(0, len(boxes), chunk_size):
        rows = slice(start, start + chunk_size)
        columns = is_kept[: rows.stop].nonzero()[:, 0]
        iou = compute_iou(boxes[rows, None], boxes[columns].T.contiguous().T)  # Contiguous coordinates vectorize.
        pairs = (iou > min(same_class_iou, other_class_iou)).nonzero(as_tuple=True)
        worse = pairs[0] + start
        better = columns[pairs[1]]
        thresholds = torch.where(labels[worse] == labels[better], same_class_iou, other_class_iou)
        is_overlap = (better < worse) & (iou[pairs] > thresholds)
        # Each iteration fixes at least one more row, and the fixed point is the greedy result.
        while True:
            survivors = is_valid.index_fill(0, worse[is_overlap & is_kept[better]], False)[rows]
            if torch.equal(survivors, is_kept[rows]):
                break
            is_kept[rows] = survivors
    return is_kept
