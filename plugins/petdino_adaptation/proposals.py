"""Proposes boxes where the probe's foreground contrasts with its surroundings, at any size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_adaptation.pooling import clip_to_map, compute_coverage
from petdino_adaptation.probe import CENTRE, FOREGROUND
from petdino_core.structures import apply_nms, convert_to_xyxy

_SIDES = torch.tensor([1.5, 2.2, 3.3, 5, 7.5, 11, 17, 25])
_STRETCHES = torch.tensor([0.7, 1, 1.4])
_PEAK_COUNT = 600
_MIN_PROPOSALS = 35
_STRONG_RESPONSE = 0.6
"""Beyond `_MIN_PROPOSALS`, peaks with this fraction of the best response are kept, so that a crowd is complete."""


def propose_boxes(maps: Tensor, aspect_ratio: Tensor) -> Tensor:
    """Return [N, 4], best first. `aspect_ratio` is the examples' median width over height."""
    sides, stretches = torch.cartesian_prod(_SIDES, _STRETCHES * aspect_ratio.sqrt()).T
    sizes = torch.stack([sides * stretches, sides / stretches], 1)
    foreground = maps[..., FOREGROUND].clamp(0, 1)
    inside = _filter_map(foreground, sizes)
    surround = (2.25 * _filter_map(foreground, 1.5 * sizes) - inside) / 1.25
    responses = inside - 0.8 * surround + 0.3 * _filter_map(maps[..., CENTRE], sizes / 2)
    peaks = responses * (responses == F.max_pool2d(responses, 3, 1, 1))
    scores, indices = peaks.flatten().topk(min(_PEAK_COUNT, peaks.numel()))
    size_indices, rows, columns = torch.unravel_index(indices, peaks.shape)
    boxes = convert_to_xyxy(torch.cat([torch.stack([columns, rows], 1) + 0.5, sizes[size_indices]], 1))
    kept = apply_nms(boxes, scores, size_indices, 0.5, 0.5)
    kept = kept[(torch.arange(len(kept)) < _MIN_PROPOSALS) | (scores[kept] > _STRONG_RESPONSE * scores[0])]
    return clip_to_map(boxes[kept], maps)


def _filter_map(values: Tensor, sizes: Tensor) -> Tensor:
    """Return [S, H, W]: the mean of `values` [H, W] in a box of each of `sizes` [S, 2] around each token."""

    def make_weights(lengths: Tensor, cell_count: int) -> Tensor:
        centres = torch.arange(cell_count) + 0.5
        return compute_coverage(centres - lengths[:, None] / 2, centres + lengths[:, None] / 2, cell_count)

    sums = make_weights(sizes[:, 1], values.shape[0]) @ values @ make_weights(sizes[:, 0], values.shape[1])
    return sums / sizes.prod(1)[:, None, None]
