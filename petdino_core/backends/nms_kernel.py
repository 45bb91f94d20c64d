"""Greedy non-maximum suppression as a Triton kernel, which needs no synchronization with the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["box_count"])
def nms_kernel(  # type: ignore[no-untyped-def]
    boxes, labels, is_kept, box_count, same_class_iou, other_class_iou, BLOCK: tl.constexpr
):
    """One program holds all the boxes of one image, and visits them best first."""
    start = tl.program_id(0).to(tl.int64) * box_count
    boxes += 4 * start
    labels += start
    index = tl.arange(0, BLOCK)
    is_box = index < box_count
    left = tl.load(boxes + 4 * index, is_box, 0)
    top = tl.load(boxes + 4 * index + 1, is_box, 0)
    right = tl.load(boxes + 4 * index + 2, is_box, 0)
    bottom = tl.load(boxes + 4 * index + 3, is_box, 0)
    label = tl.load(labels + index, is_box, 0)
    area = (right - left) * (bottom - top)
    kept = tl.load(is_kept + start + index, is_box, 0).to(tl.int32)
    best = tl.min(tl.where(kept != 0, index, BLOCK))
    while best < BLOCK:
        best_left = tl.load(boxes + 4 * best)
        best_top = tl.load(boxes + 4 * best + 1)
        best_right = tl.load(boxes + 4 * best + 2)
        best_bottom = tl.load(boxes + 4 * best + 3)
        width = tl.maximum(tl.minimum(right, best_right) - tl.maximum(left, best_left), 0)
        height = tl.maximum(tl.minimum(bottom, best_bottom) - tl.maximum(top, best_top), 0)
        union = area + (best_right - best_left) * (best_bottom - best_top) - width * height
        iou = tl.div_rn(width * height, tl.maximum(union, 1e-9))
        threshold = tl.where(label == tl.load(labels + best), same_class_iou, other_class_iou)
        kept = tl.where((index > best) & (iou > threshold), 0, kept)
        best = tl.min(tl.where((index > best) & (kept != 0), index, BLOCK))
    tl.store(is_kept + start + index, kept != 0, is_box)


@torch.library.custom_op("petdino::suppress_boxes", mutates_args=())
def suppress_boxes(
    boxes: Tensor, labels: Tensor, is_valid: Tensor, same_class_iou: float, other_class_iou: float
) -> Tensor:
    """The arguments and the result are those of `compute_nms_mask`."""
    is_kept = is_valid.clone(memory_format=torch.contiguous_format)
    batch_size, box_count = is_kept.shape
    block_size = max(1024, triton.next_power_of_2(box_count))
    with torch.cuda.device_of(boxes):
        nms_kernel[batch_size,](
            boxes.contiguous(), labels.contiguous(), is_kept, box_count, same_class_iou, other_class_iou, block_size,
            enable_fp_fusion=False,  # Fused multiply-adds would decide ties differently from the CPU.
        )  # fmt: skip
    return is_kept


suppress_boxes.register_fake(lambda boxes, labels, is_valid, *_: torch.empty_like(is_valid))
