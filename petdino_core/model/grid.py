"""The geometry of the image tokens: the levels of the feature pyramid, flattened and concatenated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.model.layers import embed_sine, make_constant


@dataclass(frozen=True, eq=False)
class Grid:
    """Without padding, B is 1 and the tensors broadcast over a batch of any size."""

    shapes_hw: tuple[tuple[int, int], ...]
    extents: Tensor
    """[B, L, 2] the unpadded width and height of each level, in cells."""
    valid_ratio: Tensor
    """[B, 2] the fraction of the first level's width and height that each image fills."""
    anchors: Tensor
    """[B, N, 4] a box on each cell's centre, whose size doubles with each level."""
    padding_mask: Tensor | None
    """[B, N]"""

    @property
    def token_counts(self) -> list[int]:
        return [height * width for height, width in self.shapes_hw]

    def embed_positions(self, level_embedding: Tensor) -> Tensor:
        """Return [B, N, D]: each token's row in the first half and column in the second, plus its level's embedding."""
        half_width = level_embedding.shape[1] // 2
        levels = []
        for level, (height, width) in enumerate(self.shapes_hw):
            columns, rows = (self.extents[:, level, :, None] + 1e-6).unbind(1)
            y = embed_sine(_number_cells(height, rows.device) / rows, half_width, temperature=20)
            x = embed_sine(_number_cells(width, columns.device) / columns, half_width, temperature=20)
            y = F.pad(y, (0, half_width)) + level_embedding[level]
            levels.append((F.pad(x, (half_width, 0))[:, None] + y[:, :, None]).flatten(1, 2))
        return torch.cat(levels, dim=1)


def make_grid(shapes_hw: Sequence[tuple[int, int]], device: torch.device, padding_mask: Tensor | None = None) -> Grid:
    """`padding_mask` [B, height, width] is that of the pixels, which are padded on the right and at the bottom."""
    sizes_wh = torch.stack([make_constant((width, height), device) for height, width in shapes_hw])
    if padding_mask is None:
        extents = sizes_wh[None]
    else:
        extents = torch.stack([_measure_extent(padding_mask, shape_hw) for shape_hw in shapes_hw], dim=1)
    levels = []
    for level, (height, width) in enumerate(shapes_hw):
        cells = torch.meshgrid(_number_cells(width, device), _number_cells(height, device), indexing="xy")
        centres = (torch.stack(cells, dim=-1).flatten(0, 1) - 0.5) / extents[:, level, None]
        levels.append(F.pad(centres, (0, 2), value=0.05 * 2**level))
    anchors = torch.cat(levels, dim=1)
    token_padding_mask = None if padding_mask is None else (anchors[..., :2] > 1).any(-1)
    return Grid(tuple(shapes_hw), extents, extents[:, 0] / sizes_wh[0], anchors, token_padding_mask)


def _measure_extent(padding_mask: Tensor, shape_hw: tuple[int, int]) -> Tensor:
    valid = F.interpolate((~padding_mask)[:, None].float(), shape_hw)[:, 0]
    return torch.stack([valid[:, 0].sum(1), valid[:, :, 0].sum(1)], dim=-1)


def _number_cells(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device, dtype=torch.float32)
