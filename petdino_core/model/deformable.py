"""Multi-scale deformable attention, as one weighted lookup.

The levels are laid out in a table with a border of zeros, so a sample outside the map needs only a clamp. Each head's
output is then a weighted sum of table rows, four for each sampling point, which is what `embedding_bag` computes.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from petdino_core.model.grid import Grid
from petdino_core.model.layers import Linear, get_compute_dtype, make_constant, split_heads

POINT_COUNT = 4
"""For each head and level. S below is H * L * POINT_COUNT: all the sampling points of one query."""


@dataclass(frozen=True, eq=False)
class TableLayout:
    """The layout of one grid's value table, shared by a stack of layers.

    A level takes rows of width + 1 cells, since the zero that starts a row also ends the previous one. One row of
    zeros lies above it and three below, since a point on the far border still looks up its zero-weight neighbours.
    """

    grid: Grid
    level_starts: list[int]
    """The index of each level's first cell, followed by the number of cells."""
    corner_offsets: Tensor
    """[4, L * POINT_COUNT] the indices of the four cells at each level's origin."""
    limits: Tensor
    """[2, S] the x and y of the far borders."""
    extents: Tensor
    """[B, 1, 2, S] the unpadded width and height of each point's level."""


def make_table_layout(grid: Grid, head_count: int) -> TableLayout:
    def repeat_per_point(per_level: Tensor) -> Tensor:
        return per_level[..., None].expand(*per_level.shape, POINT_COUNT).flatten(-2)

    device = grid.extents.device
    level_starts = [0, *accumulate((height + 4) * (width + 1) for height, width in grid.shapes_hw)]
    origins = make_constant(level_starts[:-1], device, torch.int32)
    strides = make_constant([width + 1 for _, width in grid.shapes_hw], device, torch.int32)
    bottoms = make_constant([height + 1 for height, _ in grid.shapes_hw], device, torch.int32)
    corner_offsets = repeat_per_point(torch.stack([origins, origins + 1, origins + strides, origins + strides + 1]))
    limits = repeat_per_point(torch.stack([strides, bottoms])).repeat(1, head_count).float()
    extents = repeat_per_point(grid.extents.mT).repeat(1, 1, head_count)[:, None]
    return TableLayout(grid, level_starts, corner_offsets, limits, extents)


class DeformableAttention(nn.Module):
    def __init__(self, width: int, head_count: int, level_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.offsets = Linear(width, 2 * head_count * level_count * POINT_COUNT)  # every x, then every y
        self.weights = Linear(width, head_count * level_count * POINT_COUNT)
        self.value = Linear(width, width)
        self.out = Linear(width, width)

    def project_values(self, tokens: Tensor, layout: TableLayout) -> Tensor:
        """Project image tokens [B, N, D] into the value table [B, H, cells, E] that `forward` samples."""
        grid = layout.grid
        values = self.value(tokens)
        if grid.padding_mask is not None:
            values = values * ~grid.padding_mask[..., None]
        levels = split_heads(values, self.head_count).split(grid.token_counts, dim=2)
        bordered = [
            F.pad(level.unflatten(2, shape_hw), (0, 0, 1, 0, 1, 3)).flatten(2, 3)
            for level, shape_hw in zip(levels, grid.shapes_hw, strict=True)
        ]
        return torch.cat(bordered, dim=2).float()

    def forward(self, queries: Tensor, references: Tensor, table: Tensor, layout: TableLayout) -> Tensor:
        """Attend from queries [B, Q, D] around reference points [B, Q, 2] or boxes [B, Q, 4]."""
        queries = queries.to(get_compute_dtype(queries))
        offsets = self.offsets(queries).float().unflatten(-1, (2, -1))  # [B, Q, 2, S]
        if references.shape[-1] == 4:
            offsets = offsets * (references[..., 2:, None] / (2 * POINT_COUNT)) * layout.extents
        # Cell centres lie at half-integers, and the border shifts them by one.
        points = offsets.add_(0.5).addcmul_(references[..., :2, None], layout.extents)
        weights = self.weights(queries).unflatten(-1, (self.head_count, -1)).softmax(-1, dtype=torch.float32)
        sums = self.sample_values(table, points, weights.flatten(-2), layout)
        return self.out(sums.to(queries.dtype, memory_format=torch.contiguous_format).flatten(2))

    def sample_values(self, table: Tensor, points: Tensor, weights: Tensor, layout: TableLayout) -> Tensor:
        """Sum each head's bilinear samples at points [B, Q, 2, S] with weights [B, Q, S], giving [B, Q, H, E]."""
        if points.requires_grad:  # The lookup's operands are cheap to recompute, and most of a layer's memory.
            return checkpoint(
                self._look_up_points, table, points, weights, layout, use_reentrant=False, preserve_rng_state=False
            )
        return self._look_up_points(table, points, weights, layout)

    def sum_rows(self, tables: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """Sum rows of M tables [M, cells, E] by indices [M, Q, K], which count through all of them, into [M, Q, E]."""
        sums = F.embedding_bag(
            indices.flatten(0, 1), tables.flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1)
        )
        return sums.unflatten(0, indices.shape[:2])

    def _look_up_points(self, table: Tensor, points: Tensor, weights: Tensor, layout: TableLayout) -> Tensor:
        batch_size, head_count, cell_count, _ = table.shape
        points = points.clamp_min(0).clamp_max_(layout.limits)
        origins = points.detach().floor()
        x_fraction, y_fraction = (points - origins).unbind(2)
        lower = weights * y_fraction
        upper = weights - lower
        upper_right = upper * x_fraction
        lower_right = lower * x_fraction
        by_corner = upper - upper_right, upper_right, lower - lower_right, lower_right
        corner_weights = torch.stack([split_heads(weight, head_count) for weight in by_corner], dim=3)

        # A diverged network gives NaN, which must reach the loss and not the indices.
        cells = torch.addcmul(origins[:, :, 0], origins[:, :, 1], layout.limits[0]).nan_to_num_()
        cells = split_heads(cells, head_count).to(torch.int32, memory_format=torch.contiguous_format)
        table_starts = torch.arange(batch_size * head_count, dtype=torch.int32, device=table.device) * cell_count
        corner_offsets = table_starts.view(batch_size, head_count, 1, 1, 1) + layout.corner_offsets
        indices = corner_offsets + cells[:, :, :, None]  # [B, H, Q, 4, L * POINT_COUNT], like corner_weights
        sums = self.sum_rows(*(x.flatten(3).flatten(0, 1) for x in (table, indices, corner_weights)))
        return sums.unflatten(0, (batch_size, head_count)).transpose(1, 2)
