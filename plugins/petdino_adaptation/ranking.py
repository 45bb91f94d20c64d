"""A logistic regression that rates each refined box, from the heads' outputs and the model's own score."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_adaptation.features import TrainingView
from petdino_adaptation.pooling import pool_mean
from petdino_adaptation.probe import CENTRE, ProbedView
from petdino_core.structures import apply_nms, compute_area, compute_intersection, compute_iou

_PRIOR_WEIGHTS = torch.tensor([2, -3, 0.25, 3, -1, -3, 1])
"""Of log IoU, edge error, the model's log score, centredness, being a part, being a group, and 1."""
_PRIOR_STRENGTH = 3
_DUPLICATE_IOU = 0.5


@dataclass(frozen=True, eq=False)
class RefinedBoxes:
    boxes: Tensor
    cues: Tensor
    """[N, 7] the inputs of `Ranker`."""
    model_log_scores: Tensor
    """[N, C] from the model's overlapping detections."""
    distinct_indices: Tensor
    """The boxes that survive NMS."""


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights: Tensor = nn.Buffer(_PRIOR_WEIGHTS.clone())

    def forward(self, refined: RefinedBoxes) -> Tensor:
        """Return [N], from 0 for an IoU of 0.45 to 1 for an IoU of 0.9."""
        return (refined.cues @ self.weights).sigmoid()

    def fit(self, views: Sequence[TrainingView], refined_by_view: Sequence[RefinedBoxes]) -> None:
        """Fit by damped Newton steps, with an L2 penalty on the distance from the prior."""
        cue_parts = []
        iou_parts = []
        for view, refined in zip(views, refined_by_view, strict=True):
            rows = refined.distinct_indices[~view.find_ignored(refined.boxes[refined.distinct_indices])]
            cue_parts.append(refined.cues[rows])
            iou_parts.append(view.match_boxes(refined.boxes[rows])[0])
        cues = torch.cat(cue_parts)
        targets = (torch.cat(iou_parts) / 0.45 - 1).clamp(0, 1)
        for _ in range(40):
            scores = (cues @ self.weights).sigmoid()
            gradient = (scores - targets) @ cues + _PRIOR_STRENGTH * (self.weights - _PRIOR_WEIGHTS)
            hessian = (cues.T * scores * (1 - scores)) @ cues + _PRIOR_STRENGTH * torch.eye(len(gradient))
            self.weights = self.weights - F.normalize(torch.linalg.solve(hessian, gradient) / 2, dim=0, eps=1)


def collect_cues(view: ProbedView, boxes: Tensor, ious: Tensor, edge_errors: Tensor, class_count: int) -> RefinedBoxes:
    """`ious` and `edge_errors` [N] are the heads' predictions for `boxes`."""
    detections = view.detections
    shares = detections.scores * (compute_iou(boxes[:, None], detections.boxes) / 0.6).clamp(max=1) ** 2
    model_scores = torch.zeros(len(boxes), class_count)
    model_scores.scatter_reduce_(1, detections.labels.expand_as(shares), shares, "amax")
    log_scores = (model_scores + 0.02).log()
    centredness = pool_mean(view.maps[..., CENTRE, None], boxes, 0.7)[:, 0]
    cues = torch.stack([ious.clamp(min=1e-4).log(), 10 * edge_errors, log_scores.amax(1), centredness], 1)

    logits = cues @ _PRIOR_WEIGHTS[: cues.shape[1]]
    distinct = apply_nms(boxes, logits, torch.zeros(len(boxes)), _DUPLICATE_IOU, _DUPLICATE_IOU)
    is_other = compute_iou(boxes[:, None], boxes[distinct]) < _DUPLICATE_IOU
    deficits = is_other * (1 - (1.5 * (logits[:, None] - logits[distinct])).clamp(max=0).exp())
    intersections = compute_intersection(boxes[:, None], boxes[distinct])
    inside_better = (deficits * (intersections / compute_area(boxes)[:, None]) ** 2).amax(1, keepdim=True)
    around_better = (deficits * (intersections / compute_area(boxes[distinct])) ** 2).amax(1, keepdim=True)
    cues = F.pad(torch.cat([cues, inside_better, around_better], 1), (0, 1), value=1)
    return RefinedBoxes(boxes, cues, log_scores, distinct)
