"""A perceptron that reads the probe's maps around a box, and predicts its IoU and a coarse correction."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from petdino_adaptation.features import TrainingView
from petdino_adaptation.learning import Linear, allocate_samples, jitter_boxes, sample_rows, train_module
from petdino_adaptation.pooling import clip_to_map, get_sizes, make_grid_weights, pool_grid
from petdino_adaptation.probe import CENTRE, FOREGROUND, IN_IMAGE, OFFSET_X, OFFSET_Y, ProbedView
from petdino_core.structures import TensorTable

_GRID_SIZE = 10
_CONTEXT_SCALE = 1.8
_PROBE_CHANNELS = [OFFSET_X, OFFSET_Y, FOREGROUND, CENTRE, IN_IMAGE]
"""A grid has these channels, and then the similarity to the middle of the box."""
_CHANNEL_MEANS = torch.tensor([0, 0, 0.3, 0.15, 1, 0.3])
_GAIN_DEVIATIONS = torch.tensor([0.1, 0.1, 0.1, 0.1, 0, 0.1])
_HIDDEN_WIDTH = 128
_SHIFT_SCALE = 0.3
_OBJECT_SAMPLE_COUNT = 3000
_PROPOSAL_SAMPLE_COUNT = 1000
_MIN_REGRESSED_IOU = 0.3
_BATCH_SIZE = 128


@dataclass(frozen=True, eq=False)
class _Samples(TensorTable):
    grids: Tensor
    """[N, 10, 10, 6]"""
    log_sizes: Tensor
    shifts: Tensor
    """[N, 4] from each side to the object's, as a fraction of the box."""
    ious: Tensor

    def mirror(self) -> _Samples:
        grids = self.grids.flip(2) * torch.tensor([-1, 1, 1, 1, 1, 1])
        return _Samples(grids, self.log_sizes, _mirror_shifts(self.shifts), self.ious)

    def transpose(self) -> _Samples:
        grids = self.grids.transpose(1, 2)[..., [1, 0, 2, 3, 4, 5]]
        return _Samples(grids, self.log_sizes.flip(1), self.shifts[:, [1, 0, 3, 2]], self.ious)


class BoxHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            Linear(len(_CHANNEL_MEANS) * _GRID_SIZE**2 + 2, _HIDDEN_WIDTH),
            nn.GELU(),
            Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.GELU(),
            Linear(_HIDDEN_WIDTH, 5),
        )

    def forward(self, view: ProbedView, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrected boxes, and the predicted IoU [N] of the given ones, averaged over a mirror image."""
        samples = _make_samples(view, boxes, boxes, torch.zeros(len(boxes)))
        shifts, logits = self._predict(samples)
        mirrored_shifts, mirrored_logits = self._predict(samples.mirror())
        shifts = (shifts + _mirror_shifts(mirrored_shifts)) / 2
        corrected = clip_to_map(boxes + shifts * get_sizes(boxes).tile(2), view.maps)
        return corrected, ((logits + mirrored_logits) / 2).sigmoid()

    def fit(
        self,
        views: Sequence[TrainingView],
        probed_views: Sequence[ProbedView],
        proposals: Sequence[Tensor],
        step_count: int,
        generator: Generator,
    ) -> None:
        """Train on jittered objects and `proposals`, in all eight flips and quarter turns."""
        tables = []
        counts = allocate_samples([view.boxes for view in views], _OBJECT_SAMPLE_COUNT)
        for view, probed, proposed, count in zip(views, probed_views, proposals, counts, strict=True):
            near_objects = jitter_boxes(sample_rows(view.boxes, count, generator), 0.4, generator)
            repeated = sample_rows(proposed, _PROPOSAL_SAMPLE_COUNT // len(views), generator)
            boxes = clip_to_map(
                torch.cat([near_objects, proposed, jitter_boxes(repeated, 0.2, generator)]), probed.maps
            )
            boxes = boxes[~view.find_ignored(boxes)]
            ious, targets = view.match_boxes(boxes)
            tables.append(_make_samples(probed, boxes, targets, ious))
        variants = [_Samples.concatenate(tables)]
        for transform in [_Samples.mirror, _Samples.transpose] * 3 + [_Samples.mirror]:
            variants.append(transform(variants[-1]))
        samples = _Samples.concatenate(variants)

        def compute_loss() -> Tensor:
            batch = samples[torch.randint(len(samples), [_BATCH_SIZE], generator=generator)]
            noise = torch.randn(_BATCH_SIZE, 1, 1, len(_GAIN_DEVIATIONS), generator=generator)
            batch.grids.mul_((_GAIN_DEVIATIONS * noise).exp())
            shifts, logits = self._predict(batch)
            is_regressed = batch.ious > _MIN_REGRESSED_IOU
            shift_loss = (shifts - batch.shifts)[is_regressed].abs().mean(1).sum() / is_regressed.sum().clamp(min=1)
            return F.binary_cross_entropy_with_logits(logits, batch.ious) + 2 * shift_loss

        train_module(self, compute_loss, step_count, 3e-3, generator)

    def _predict(self, samples: _Samples) -> tuple[Tensor, Tensor]:
        outputs = self.layers(torch.cat([2 * (samples.grids - _CHANNEL_MEANS).flatten(1), samples.log_sizes - 1.5], 1))
        return _SHIFT_SCALE * outputs[:, :4], outputs[:, 4]


def _make_samples(view: ProbedView, boxes: Tensor, targets: Tensor, ious: Tensor) -> _Samples:
    row_weights, column_weights = make_grid_weights(view.maps, boxes, _GRID_SIZE, _CONTEXT_SCALE)
    similarities = row_weights @ view.compute_similarities(boxes) @ column_weights.mT
    grids = pool_grid(view.maps[..., _PROBE_CHANNELS], row_weights, column_weights)
    sizes = get_sizes(boxes)
    return _Samples(
        torch.cat([grids, similarities[..., None]], 3), sizes.log(), (targets - boxes) / sizes.tile(2), ious
    )


def _mirror_shifts(shifts: Tensor) -> Tensor:
    return shifts[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
