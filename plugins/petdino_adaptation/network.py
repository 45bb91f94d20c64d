"""Chains the heads: the probe, proposals, coarse and fine box regression, ranking and classification."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from petdino_adaptation.box_head import BoxHead
from petdino_adaptation.classifier import Classifier
from petdino_adaptation.edge_head import EdgeHead
from petdino_adaptation.features import TrainingView, ViewFeatures
from petdino_adaptation.pooling import clip_to_map, get_sizes
from petdino_adaptation.probe import Probe, ProbedView
from petdino_adaptation.proposals import propose_boxes
from petdino_adaptation.ranking import Ranker, RefinedBoxes, collect_cues
from petdino_core.inference import ScoredBoxes
from petdino_core.structures import apply_nms, compute_iou

_MIN_CANDIDATES = 50
_STRONG_SCORE = 0.3
"""Beyond `_MIN_CANDIDATES`, the model's boxes with this fraction of its best score are kept, for crowds."""
_COARSE_CANDIDATES = 15
"""This many of the model's boxes are also corrected coarsely."""
_TRAINING_PROPOSALS = 30
_VOTING_IOU = 0.7


class Network(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.aspect_ratio: Tensor = nn.Buffer(torch.ones(1))
        self.probe = Probe()
        self.box_head = BoxHead()
        self.edge_head = EdgeHead()
        self.ranker = Ranker()
        self.classifier = Classifier(class_count)

    @torch.no_grad()
    def forward(self, features: ViewFeatures, detections: ScoredBoxes) -> tuple[Tensor, Tensor]:
        """Return boxes [N, 4], with duplicates, and their scores [N, C]."""
        view = self.probe(features, detections)
        refined = self._refine_boxes(view)
        qualities = self.ranker(refined)
        votes = (compute_iou(refined.boxes[:, None], refined.boxes) > _VOTING_IOU) * qualities.clamp(min=1e-4) ** 4
        boxes = votes @ refined.boxes / votes.sum(1, keepdim=True)
        probabilities = (self.classifier(view, boxes) + refined.model_log_scores / 2).softmax(1)
        return boxes, qualities[:, None] * probabilities.sqrt()

    @torch.no_grad()
    def fit(self, views: Sequence[TrainingView], step_count: int) -> None:
        """At least one view has a box. The result depends only on the arguments."""
        generator = torch.Generator().manual_seed(0)
        widths, heights = get_sizes(torch.cat([view.boxes for view in views])).T
        self.aspect_ratio = (widths / heights).median()[None]
        probed_views = self.probe.fit(views, generator)
        proposals = []
        for view in probed_views:
            proposed = propose_boxes(view.maps, self.aspect_ratio)
            proposals.append(torch.cat([view.candidates.boxes[:_TRAINING_PROPOSALS], proposed[:_TRAINING_PROPOSALS]]))
        self.box_head.fit(views, probed_views, proposals, step_count, generator)
        self.edge_head.fit(views, probed_views, step_count, generator)
        self.ranker.fit(views, [self._refine_boxes(view) for view in probed_views])
        self.classifier.fit(views, probed_views, generator)

    def _refine_boxes(self, view: ProbedView) -> RefinedBoxes:
        scores = view.candidates.scores
        is_kept = (torch.arange(len(scores)) < _MIN_CANDIDATES) | (scores > _STRONG_SCORE * scores[:1])
        candidates = clip_to_map(view.candidates.boxes[is_kept], view.maps)
        boxes = torch.cat([candidates[:_COARSE_CANDIDATES], propose_boxes(view.maps, self.aspect_ratio)])
        for _ in range(2):
            boxes, ious = self.box_head(view, boxes)
        boxes = torch.cat([candidates, boxes[apply_nms(boxes, ious, torch.zeros(len(boxes)), 0.8, 0.8)]])
        for _ in range(2):
            boxes, edge_errors = self.edge_head(view, boxes)
        return collect_cues(view, boxes, self.box_head(view, boxes)[1], edge_errors, self.class_count)
