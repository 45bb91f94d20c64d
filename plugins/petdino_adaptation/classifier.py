"""A ridge regression from the tokens in a box to its class."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from petdino_adaptation.features import TrainingView
from petdino_adaptation.learning import jitter_boxes, solve_ridge
from petdino_adaptation.pooling import clip_to_map, get_sizes, pool_mean
from petdino_adaptation.probe import ProbedView
from petdino_core.backends import apply_linear
from petdino_lite import TOKEN_WIDTH

_PARTS = torch.tensor([[3, 3, 17, 17], [2, 0, 18, 7], [2, 13, 18, 20], [7, 7, 13, 13]]) / 20
"""The body, the top, the bottom and the middle, as fractions of the box."""
_PART_WEIGHTS = torch.tensor([1, 0.7, 0.7, 0.5])
_SAMPLE_COUNT = 800
_RIDGE_PENALTY = 1
_LOGIT_SCALE = 8


class Classifier(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.weights: Tensor = nn.Buffer(torch.zeros(len(_PARTS) * TOKEN_WIDTH + 1, class_count))

    def forward(self, view: ProbedView, boxes: Tensor) -> Tensor:
        """Return logits [N, C]."""
        return _LOGIT_SCALE * _describe_boxes(view, boxes) @ self.weights

    def fit(self, views: Sequence[TrainingView], probed_views: Sequence[ProbedView], generator: Generator) -> None:
        """Fit to jittered objects. A box of a rare class weighs more."""
        repeat_count = min(max(_SAMPLE_COUNT // sum(len(view.boxes) for view in views), 2), 12)
        labels = torch.cat([view.labels.repeat(repeat_count) for view in views])
        class_weights = labels.bincount().clamp(min=1) ** -0.5
        class_weights /= class_weights[labels].mean()
        gram = torch.zeros(len(self.weights), len(self.weights))
        products = torch.zeros_like(self.weights)
        for view, probed in zip(views, probed_views, strict=True):
            boxes = clip_to_map(jitter_boxes(view.boxes.repeat(repeat_count, 1), 0.2, generator), probed.maps)
            view_labels = view.labels.repeat(repeat_count)
            descriptors = _describe_boxes(probed, boxes).T
            weighted = descriptors * class_weights[view_labels]
            gram += apply_linear(weighted, descriptors)
            products.index_add_(1, view_labels, weighted)
        self.weights = solve_ridge(gram, products, _RIDGE_PENALTY)


def _describe_boxes(view: ProbedView, boxes: Tensor) -> Tensor:
    parts = boxes[:, None, :2].tile(2) + _PARTS * get_sizes(boxes)[:, None].tile(2)
    means = F.normalize(pool_mean(view.tokens, parts.flatten(0, 1), 1)).unflatten(0, parts.shape[:2])
    return F.pad(F.normalize((means * _PART_WEIGHTS[:, None]).flatten(1)), (0, 1), value=0.5)
