"""Averages maps [H, W, C] over parts of boxes, as separable matrix products."""

import torch
from torch import Tensor

from petdino_core.backends import apply_linear

_MIN_SIDE = 0.3


def get_sizes(boxes: Tensor) -> Tensor:
    """Return [N, 2]: width and height."""
    return boxes[:, 2:] - boxes[:, :2]


def clip_to_map(boxes: Tensor, maps: Tensor) -> Tensor:
    """Clip boxes to `maps`, keeping a positive width and height."""
    size_wh = torch.tensor([maps.shape[1], maps.shape[0]])
    top_left = boxes[:, :2].clamp(min=0).minimum(size_wh - _MIN_SIDE)
    return torch.cat([top_left, boxes[:, 2:].minimum(size_wh).maximum(top_left + _MIN_SIDE)], 1)


def compute_coverage(starts: Tensor, stops: Tensor, cell_count: int) -> Tensor:
    """Return [..., cell_count]: the fraction of each unit cell that lies between `starts` and `stops` [...]."""
    cells = torch.arange(cell_count)
    return (stops[..., None].minimum(cells + 1) - starts[..., None].maximum(cells)).clamp(min=0)


def make_bins(starts: Tensor, stops: Tensor, bin_count: int, cell_count: int) -> Tensor:
    """Return [N, bin_count, cell_count]: averaging weights of equal bins. A bin under one cell wide interpolates."""
    steps = ((stops - starts) / bin_count)[:, None]
    centres = starts[:, None] + steps * (torch.arange(bin_count) + 0.5)
    widths = steps.clamp(min=1)
    return compute_coverage(centres - widths / 2, centres + widths / 2, cell_count) / widths[..., None]


def make_grid_weights(maps: Tensor, boxes: Tensor, bin_count: int, scale: float) -> tuple[Tensor, Tensor]:
    """Return the row and the column weights of a square grid over each box, scaled about its centre."""
    margins = get_sizes(boxes) * (scale - 1) / 2
    x1, y1 = (boxes[:, :2] - margins).T
    x2, y2 = (boxes[:, 2:] + margins).T
    return make_bins(y1, y2, bin_count, maps.shape[0]), make_bins(x1, x2, bin_count, maps.shape[1])


def pool_grid(maps: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Return [N, Y, X, C] for weights [N, Y, H] and [N, X, W]. Cells beyond the map count as zero."""
    rows = apply_linear(row_weights, maps.flatten(1).T)
    return column_weights[:, None] @ rows.unflatten(2, maps.shape[1:])


def pool_mean(maps: Tensor, boxes: Tensor, scale: float) -> Tensor:
    """Return [N, C]: the mean over each box, scaled about its centre."""
    row_weights, column_weights = make_grid_weights(maps, boxes, 1, scale)
    weights = (row_weights.mT * column_weights).flatten(1)
    return apply_linear(weights / weights.sum(1, keepdim=True).clamp(min=1e-6), maps.flatten(0, 1).T)
