"""Chooses the non-maximum suppression for a batch's device."""

import torch
from torch import Tensor

from petdino_core.backends.kernel_check import check_kernel
from petdino_core.structures.boxes import compute_nms_mask, convert_to_xyxy
lazy from petdino_core.backends.nms_kernel import suppress_boxes

_MAX_KERNEL_BOXES = 4096
"""The kernel keeps an image's boxes in registers."""


def suppress_on_device(
    boxes: Tensor, labels: Tensor, is_valid: Tensor, same_class_iou: float, other_class_iou: float
) -> Tensor:
    """Return the result of `compute_nms_mask`, which on a GPU would synchronize with the host at each iteration."""
    use_kernel = boxes.is_cuda and boxes.shape[1] <= _MAX_KERNEL_BOXES and check_kernel(_compare_nms, boxes.device)
    suppress = suppress_boxes if use_kernel else compute_nms_mask
    return suppress(boxes, labels, is_valid, same_class_iou, other_class_iou)


def _compare_nms(device: torch.device) -> None:
    inputs = convert_to_xyxy(torch.rand(2, 50, 4) + 0.5), torch.randint(3, (2, 50)), torch.rand(2, 50) < 0.9
    actual = suppress_boxes(*(tensor.to(device) for tensor in inputs), 0.5, 0.7)
    torch.testing.assert_close(actual.cpu(), compute_nms_mask(*inputs, 0.5, 0.7))
