"""Hungarian matching, and the focal, L1 and GIoU losses. S counts stages, and G an image's target boxes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from petdino_core.structures.boxes import compute_area, compute_intersection, compute_union_box, convert_to_xyxy

LOSS_TERMS = ("focal", "l1", "giou")
_FOCAL_ALPHA = 0.25
_FOCAL_GAMMA = 2
_CLASS_COST = 2
_L1_WEIGHT = 5
_GIOU_WEIGHT = 2


@dataclass(frozen=True, eq=False)
class PaddedTargets:
    boxes: Tensor
    """[B, G, 4] with at least one row of padding."""
    positive_map: Tensor
    """[B, G, P] 1 where a prompt has the box's class."""
    box_counts: list[int]


@torch.no_grad()
def match_queries(logits: Tensor, boxes: Tensor, targets: PaddedTargets) -> Tensor:
    """Return [S, B, Q] the index of each query's target box, or -1. All costs reach the CPU in one copy."""
    positive, negative = _compute_focal_terms(logits)
    costs = _CLASS_COST * ((positive - negative) @ targets.positive_map.mT + negative.sum(-1, keepdim=True))
    predicted, expected = boxes[:, :, :, None], targets.boxes[:, None]
    costs += _L1_WEIGHT * (predicted - expected).abs().sum(-1) - _GIOU_WEIGHT * _compute_giou(predicted, expected)
    costs = costs.nan_to_num(0, 0, 0).cpu()  # The loss reports divergence; the solver would raise on it.
    matches = torch.full(costs.shape[:3], -1)
    for stage_costs, stage_matches in zip(costs.numpy(), matches.numpy(), strict=True):
        for image_index, box_count in enumerate(targets.box_counts):
            query_indices, box_indices = linear_sum_assignment(stage_costs[image_index, :, :box_count])
            stage_matches[image_index, query_indices] = box_indices
    return matches.to(logits.device, non_blocking=True)


def compute_losses(
    logits: Tensor, boxes: Tensor, targets: PaddedTargets, matches: Tensor, query_weights: Tensor | float = 1
) -> Tensor:
    """Return [S, 3] each stage's weighted `LOSS_TERMS`, summed over the batch."""
    image_indices = torch.arange(len(targets.box_counts), device=logits.device)[:, None]
    is_matched = matches >= 0
    target_boxes = targets.boxes[image_indices, matches]
    is_positive = targets.positive_map[image_indices, matches].bool() & is_matched[..., None]
    focal = torch.where(is_positive, *_compute_focal_terms(logits)).sum(-1)
    l1 = _L1_WEIGHT * (boxes - target_boxes).abs().sum(-1) * is_matched
    giou = _GIOU_WEIGHT * (1 - _compute_giou(boxes, target_boxes)) * is_matched
    return torch.stack([(term * query_weights).sum((1, 2)) for term in (focal, l1, giou)], dim=1)


def _compute_focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each logit's loss as a positive and as a negative. Padding, at minus infinity, is a free negative."""
    logits = logits.clamp_min(-1e4)
    scores = logits.sigmoid()
    positive = _FOCAL_ALPHA * (1 - scores) ** _FOCAL_GAMMA * F.softplus(-logits)
    return positive, (1 - _FOCAL_ALPHA) * scores**_FOCAL_GAMMA * F.softplus(logits)


def _compute_giou(a_cxcywh: Tensor, b_cxcywh: Tensor) -> Tensor:
    a, b = convert_to_xyxy(a_cxcywh), convert_to_xyxy(b_cxcywh)
    intersection = compute_intersection(a, b)
    enclosing_area = compute_area(compute_union_box(a, b)).clamp_min(1e-12)
    union = (compute_area(a) + compute_area(b) - intersection).clamp_min(1e-12)
    return intersection / union - (enclosing_area - union) / enclosing_area
