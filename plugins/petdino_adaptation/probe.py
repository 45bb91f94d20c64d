"""A kernel ridge regression from each token to its position in an object's box, for all classes together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from petdino_adaptation.features import TrainingView, ViewFeatures
from petdino_adaptation.learning import solve_ridge
from petdino_adaptation.pooling import compute_coverage, get_sizes, pool_mean
from petdino_core.backends import apply_linear
from petdino_core.inference import ScoredBoxes
from petdino_core.structures import apply_nms
from petdino_lite import TOKEN_WIDTH

FOREGROUND, CENTRE, OFFSET_X, OFFSET_Y, LEFT, TOP, RIGHT, BOTTOM, IN_IMAGE = range(9)
"""The channels of `ProbedView.maps`. An offset runs from -1 to 1 across a box, and `IN_IMAGE` is always 1."""
_LANDMARK_COUNT = 384
_KERNEL_SHARPNESS = 4
_RIDGE_PENALTY = 3
_BACKGROUND_WEIGHT = 0.15
"""Of a token far from every object."""
_FOLD_COUNT = 5


@dataclass(frozen=True, eq=False)
class ProbedView:
    """The input of every head."""

    tokens: Tensor
    """[H, W, 384] centred on the examples' mean, and of unit length."""
    maps: Tensor
    """[H, W, 9]"""
    gradients: Tensor
    detections: ScoredBoxes
    """The model's own."""

    @cached_property
    def candidates(self) -> ScoredBoxes:
        """The model's distinct boxes, of any class, best first."""
        rows = self.detections
        return rows[apply_nms(rows.boxes, rows.scores, rows.labels, 0.85, 0.85)]

    def compute_similarities(self, boxes: Tensor) -> Tensor:
        """Return [N, H, W]: each token's cosine similarity to the middle of each box."""
        descriptors = F.normalize(pool_mean(self.tokens, boxes, 0.5))
        return apply_linear(descriptors, self.tokens.flatten(0, 1)).unflatten(1, self.tokens.shape[:2])


class Probe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(TOKEN_WIDTH))
        self.landmarks: Tensor = nn.Buffer(torch.zeros(_LANDMARK_COUNT, TOKEN_WIDTH))
        self.weights: Tensor = nn.Buffer(torch.zeros(TOKEN_WIDTH + _LANDMARK_COUNT + 1, IN_IMAGE))

    def forward(self, features: ViewFeatures, detections: ScoredBoxes) -> ProbedView:
        return self._apply_weights(features, detections, self.weights)

    def fit(self, views: Sequence[TrainingView], generator: Generator) -> list[ProbedView]:
        """Fit the probe, and return each view's maps from a fit without its image, so that heads see real errors."""
        targets = [_make_targets(view) for view in views]
        token_weights = [_weigh_tokens(view) for view in views]
        self._choose_basis(views, torch.cat(targets)[:, FOREGROUND], torch.cat(token_weights), generator)
        image_indices = sorted({view.image_index for view in views})
        folds = [image_indices.index(view.image_index) % _FOLD_COUNT for view in views]
        grams = torch.zeros(max(folds) + 1, len(self.weights), len(self.weights))
        products = torch.zeros(len(grams), *self.weights.shape)
        for view, fold, view_targets, weights in zip(views, folds, targets, token_weights, strict=True):
            inputs = self._expand_tokens(self._centre_tokens(view.features.tokens)).flatten(0, 1).T.contiguous()
            grams[fold] += apply_linear(inputs * weights, inputs)
            products[fold] += (inputs * weights) @ view_targets
        self.weights = solve_ridge(grams.sum(0), products.sum(0), _RIDGE_PENALTY)
        held_out = [
            solve_ridge(grams.sum(0) - gram, products.sum(0) - product, _RIDGE_PENALTY)
            for gram, product in zip(grams, products, strict=True)
        ]
        return [
            self._apply_weights(view.features, view.detections, held_out[fold])
            for view, fold in zip(views, folds, strict=True)
        ]

    def _choose_basis(
        self, views: Sequence[TrainingView], foreground: Tensor, weights: Tensor, generator: Generator
    ) -> None:
        tokens = torch.cat([view.features.tokens.flatten(0, 1) for view in views])
        self.mean = weights @ tokens / weights.sum()
        rows = torch.multinomial(weights * (foreground + 0.3), _LANDMARK_COUNT, replacement=True, generator=generator)
        self.landmarks = self._centre_tokens(tokens[rows])

    def _apply_weights(self, features: ViewFeatures, detections: ScoredBoxes, weights: Tensor) -> ProbedView:
        tokens = self._centre_tokens(features.tokens)
        maps = F.pad(self._expand_tokens(tokens) @ weights, (0, 1), value=1)
        return ProbedView(tokens, maps, features.gradients, detections)

    def _centre_tokens(self, tokens: Tensor) -> Tensor:
        return F.normalize(tokens - self.mean, dim=-1)

    def _expand_tokens(self, tokens: Tensor) -> Tensor:
        """Append each token's kernel values for the landmarks, and a constant."""
        kernel = (_KERNEL_SHARPNESS * (apply_linear(tokens, self.landmarks) - 1)).exp()
        return F.pad(torch.cat([tokens, kernel], -1), (0, 1), value=1)


def _make_targets(view: TrainingView) -> Tensor:
    """Return [H W, 8]. A token in several boxes takes its offsets from the one whose centre is nearest."""
    height, width = view.features.tokens.shape[:2]
    if not len(view.boxes):
        return torch.zeros(height * width, IN_IMAGE)
    columns, rows = _cover_axes(view.boxes, height, width)
    coverage = columns * rows
    foreground = coverage.amax(0)
    offsets = torch.stack(_compute_offsets(view.boxes, height, width))
    distances = offsets.square().sum(0).masked_fill(coverage == 0, torch.inf)
    distance, nearest = distances.min(0)
    offset_x, offset_y = offsets.take_along_dim(nearest[None, None], 1)[:, 0].clamp(-1, 1) * foreground
    deviations = (0.07 * get_sizes(view.boxes)).clamp(min=0.6).tile(2)
    positions = [torch.arange(width) + 0.5, torch.arange(height)[:, None] + 0.5]
    edges = []
    for side, extent in enumerate([rows, columns, rows, columns]):
        errors = (positions[side % 2] - view.boxes[:, side, None, None]) / deviations[:, side, None, None]
        edges.append((extent * (-errors.square().clamp(max=50) / 2).exp()).amax(0))
    return torch.stack([foreground, (-1.5 * distance).exp(), offset_x, offset_y, *edges], 2).flatten(0, 1)


def _weigh_tokens(view: TrainingView) -> Tensor:
    """Return [H W]. Tokens in and around an object weigh most, and more so if it is small."""
    height, width = view.features.tokens.shape[:2]
    offset_x, offset_y = _compute_offsets(view.boxes, height, width)
    is_near = offset_x.abs().maximum(offset_y.abs()) < 1.6
    object_weights = 6 / get_sizes(view.boxes).prod(1).sqrt().clamp(min=2)
    weights = F.pad(is_near * object_weights[:, None, None], (0, 0, 0, 0, 0, 1)).amax(0) + _BACKGROUND_WEIGHT
    is_ignored = _find_covered(view.ignored_boxes, height, width) & ~_find_covered(view.boxes, height, width)
    return (weights * ~is_ignored).flatten()


def _cover_axes(boxes: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the fraction of each column [N, 1, W] and of each row [N, H, 1] that each box spans."""
    x1, y1, x2, y2 = boxes.T
    return compute_coverage(x1, x2, width)[:, None], compute_coverage(y1, y2, height)[:, :, None]


def _find_covered(boxes: Tensor, height: int, width: int) -> Tensor:
    columns, rows = _cover_axes(boxes, height, width)
    return (columns * rows > 0).any(0)


def _compute_offsets(boxes: Tensor, height: int, width: int) -> list[Tensor]:
    """Return x and y [N, H, W]: each token's offset from each box's centre, in half sides."""
    centre_x, centre_y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T[..., None, None]
    radius_x, radius_y = (get_sizes(boxes) / 2).clamp(min=0.7).T[..., None, None]
    offset_x = (torch.arange(width) + 0.5 - centre_x) / radius_x
    offset_y = (torch.arange(height)[:, None] + 0.5 - centre_y) / radius_y
    return list(torch.broadcast_tensors(offset_x, offset_y))
