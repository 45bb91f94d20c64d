"""Locates each side of a box with a 1-D convolution along a profile that crosses it.

The four sides share the weights, so every object gives four examples. A profile runs from outside the box to inside.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from petdino_adaptation.features import GRADIENT_SCALE, TrainingView
from petdino_adaptation.learning import Linear, allocate_samples, sample_rows, train_module
from petdino_adaptation.pooling import clip_to_map, get_sizes, make_bins, pool_grid
from petdino_adaptation.probe import (
    BOTTOM,
    CENTRE,
    FOREGROUND,
    IN_IMAGE,
    LEFT,
    OFFSET_X,
    OFFSET_Y,
    RIGHT,
    TOP,
    ProbedView,
)
from petdino_core.structures import compute_iou

_BIN_COUNT = 20
_POSITIONS = (torch.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT * 2 - 1
"""Of the bins, in radii from the side."""
_RELATIVE_RADIUS = 0.3
_MIN_RADIUS = 0.8
_INWARD = torch.tensor([1, 1, -1, -1])
_BAND_COUNT = 4
"""Parts of a side, over which a profile takes the mean and the maximum."""
_PROBE_CHANNELS = [
    [OFFSET_X, LEFT, FOREGROUND, RIGHT, CENTRE, IN_IMAGE],
    [OFFSET_Y, TOP, FOREGROUND, BOTTOM, CENTRE, IN_IMAGE],
    [OFFSET_X, RIGHT, FOREGROUND, LEFT, CENTRE, IN_IMAGE],
    [OFFSET_Y, BOTTOM, FOREGROUND, TOP, CENTRE, IN_IMAGE],
]
"""For each side."""
_MEASURED_CHANNEL_COUNT = 13
"""A profile also has the bin's position and the box's size."""
_VOTER_COUNT = 4
_KERNEL_SIZE = 5
_DILATION = 3
_HIDDEN_WIDTH = 24
_SAMPLE_COUNT = 1200
_BATCH_SIZE = 96


class EdgeHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input = Linear(_KERNEL_SIZE * (_MEASURED_CHANNEL_COUNT + 2), _HIDDEN_WIDTH)
        self.dilated = Linear(3 * _HIDDEN_WIDTH, _HIDDEN_WIDTH)
        self.output = Linear(_HIDDEN_WIDTH, 1)

    def forward(self, view: ProbedView, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrected boxes, and [N] the expected error of their sides as a fraction of the box."""
        probabilities = self._predict(_make_profiles(view, boxes).flatten(0, 1)).softmax(1).unflatten(0, (-1, 4))
        positions = probabilities @ _POSITIONS
        radii = _compute_radii(boxes)
        errors = (probabilities * (_POSITIONS - positions[..., None]).abs()).sum(2) * radii / get_sizes(boxes).tile(2)
        return clip_to_map(boxes + _INWARD * positions * radii, view.maps), errors.mean(1)

    def fit(
        self, views: Sequence[TrainingView], probed_views: Sequence[ProbedView], step_count: int, generator: Generator
    ) -> None:
        """Train on objects with displaced sides. Channels are dropped at random, so that none is indispensable."""
        profile_parts = []
        position_parts = []
        counts = allocate_samples([view.boxes for view in views], _SAMPLE_COUNT)
        for view, probed, count in zip(views, probed_views, counts, strict=True):
            targets = sample_rows(view.boxes, count, generator)
            noise = (0.12 * torch.randn(targets.shape, generator=generator)).clamp(-0.25, 0.25)
            boxes = clip_to_map(targets + noise * get_sizes(targets).tile(2), probed.maps)
            profile_parts.append(_make_profiles(probed, boxes).flatten(0, 1))
            position_parts.append((_INWARD * (targets - boxes) / _compute_radii(boxes)).flatten())
        profiles = torch.cat(profile_parts)
        positions = torch.cat(position_parts).clamp(-1, 1)
        distributions = (-(((_POSITIONS - positions[:, None]) * _BIN_COUNT / 2).square().clamp(max=30))).softmax(1)

        def compute_loss() -> Tensor:
            rows = torch.randint(len(profiles), [_BATCH_SIZE], generator=generator)
            shape = _BATCH_SIZE, 1, _MEASURED_CHANNEL_COUNT
            gains = (0.15 * torch.randn(shape, generator=generator)).exp()
            gains *= torch.rand(shape, generator=generator) > 0.1
            logits = self._predict(profiles[rows] * F.pad(gains, (0, 2), value=1))
            position_loss = F.l1_loss(logits.softmax(1) @ _POSITIONS, positions[rows])
            return F.cross_entropy(logits, distributions[rows]) + 3 * position_loss

        train_module(self, compute_loss, step_count, 1e-2, generator)

    def _predict(self, profiles: Tensor) -> Tensor:
        """Map profiles [N, 20, 15] to logits [N, 20]. At this size, stacked shifts are faster than `conv1d`."""
        margin = _KERNEL_SIZE // 2
        padded = F.pad(profiles, (0, 0, margin, margin), mode="replicate")
        hidden = self.input(_stack_shifts(padded, 1)).relu()
        padded = F.pad(hidden, (0, 0, _DILATION, _DILATION))
        return self.output(hidden + self.dilated(_stack_shifts(padded, _DILATION)).relu())[..., 0]


def _stack_shifts(padded: Tensor, step: int) -> Tensor:
    starts = range(0, padded.shape[1] - _BIN_COUNT + 1, step)
    return torch.cat([padded[:, start : start + _BIN_COUNT] for start in starts], 2)


def _compute_radii(boxes: Tensor) -> Tensor:
    """Return [N, 4]: how far the profile of each side extends in each direction."""
    return (_RELATIVE_RADIUS * get_sizes(boxes)).clamp(min=_MIN_RADIUS).tile(2)


def _make_profiles(view: ProbedView, boxes: Tensor) -> Tensor:
    """Return [N, 4, 20, 15]: the probe's maps, similarity, colour gradient and the model's boxes across each side."""
    similarities = view.compute_similarities(boxes)
    radii = _compute_radii(boxes)
    bands = torch.stack([_pool_bands(view, similarities, boxes, radii, side) for side in range(4)], 1)
    gradients = bands[..., -1]
    axis_means = gradients.unflatten(1, (2, 2)).mean((1, 3, 4)).tile(2)
    gradients *= 0.4 / (axis_means[..., None, None] + 0.02)
    votes = _compute_votes(view, boxes, radii)
    log_sizes = (get_sizes(boxes).log().tile(2)[..., None] - 1.5) / 2
    geometry = torch.stack([votes, _POSITIONS.expand_as(votes), log_sizes.expand_as(votes)], 3)
    maxima = bands[..., [1, 2, 6, 7]].amax(2)  # This side's edge, the foreground, the similarity and the gradient.
    return torch.cat([bands.mean(2), maxima, geometry], 3)


def _pool_bands(view: ProbedView, similarities: Tensor, boxes: Tensor, radii: Tensor, side: int) -> Tensor:
    """Return [N, 4, 20, 8]: each band of one side, with `_PROBE_CHANNELS`, the similarity and the gradient."""
    axis = side % 2
    maps = view.maps[..., _PROBE_CHANNELS[side]]
    maps[..., 0] *= _INWARD[side]
    gradients = view.gradients[..., axis, None]
    if axis:
        maps = maps.transpose(0, 1)
        gradients = gradients.transpose(0, 1)
        similarities = similarities.mT

    def make_weights(scale: int) -> tuple[Tensor, Tensor]:
        along = make_bins(scale * boxes[:, 1 - axis], scale * boxes[:, 3 - axis], _BAND_COUNT, scale * maps.shape[0])
        starts = scale * (boxes[:, side] - radii[:, side])
        across = make_bins(starts, starts + 2 * scale * radii[:, side], _BIN_COUNT, scale * maps.shape[1])
        return along, across if _INWARD[side] > 0 else across.flip(1)

    along, across = make_weights(1)
    pooled_similarities = (along @ similarities @ across.mT)[..., None]
    pooled_gradients = pool_grid(gradients, *make_weights(GRADIENT_SCALE))
    return torch.cat([pool_grid(maps, along, across), pooled_similarities, pooled_gradients], 3)


def _compute_votes(view: ProbedView, boxes: Tensor, radii: Tensor) -> Tensor:
    """Return [N, 4, 20]: a peak at each side of the model's overlapping boxes, scaled by their score and IoU."""
    candidates = F.pad(view.candidates.boxes, (0, 0, 0, _VOTER_COUNT))
    ious = compute_iou(boxes[:, None], candidates)
    weights = (ious > 0.4) * ious**2 * F.pad(view.candidates.scores, (0, _VOTER_COUNT)).sqrt()
    weights, voters = weights.topk(_VOTER_COUNT)
    positions = _INWARD * (candidates[voters] - boxes[:, None]) / radii[:, None]
    distances = (positions[..., None] - _POSITIONS) * _BIN_COUNT / 2
    return 3 * (weights[..., None, None] * (-distances.square().clamp(max=50) / 2).exp()).amax(1)
