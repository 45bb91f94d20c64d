"""Substitutes for the network's modules that trace with symbolic image sizes, into operators that runtimes fuse.

They take one image, without padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.model import (
    DeformableAttention,
    DotProductAttention,
    Neck,
    Network,
    SwinBlock,
    SwinStage,
    TableLayout,
    label_window_regions,
    merge_windows,
    pad_maps,
    partition_windows,
    split_patches,
)

_MASKED_LOGIT = -1e9


class OnnxDotProductAttention(DotProductAttention):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The exporter's own translation adds reshapes and NaN checks, which prevent fusion."""
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if mask is not None:
            logits = logits + (torch.where(mask, 0.0, _MASKED_LOGIT) if mask.dtype == torch.bool else mask)
        return logits.softmax(-1) @ values


class OnnxSwinStage(SwinStage):
    """Padding, shifting and partitioning are one Gather, and so is their inverse. Blocks share the indices."""

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor | None]:
        maps = self.embed_patches(split_patches(pad_maps(maps, self.patch_size), self.patch_size))
        window_layouts = {}
        for block in self.blocks:
            assert isinstance(block, SwinBlock)
            if block.shift not in window_layouts:
                window_layouts[block.shift] = _make_window_layout(maps.shape, block.window, block.shift)
            token_indices, cell_indices, regions = window_layouts[block.shift]
            tokens = F.pad(block.attention_norm(maps).flatten(0, 2), (0, 0, 1, 0))
            qkv = block.qkv(F.embedding(token_indices, tokens))
            attended = block.attend_windows(qkv, block.gather_position_bias(), regions)
            maps = block.update_tokens(maps, F.embedding(cell_indices, attended.flatten(0, 1)), None)
        return maps, None if self.output_norm is None else self.normalize_output(maps)


def _make_window_layout(shape: torch.Size, side: int, shift: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each window cell's token (from 1, and 0 for padding), each token's window cell, and the region ids."""
    _, height, width, _ = shape
    token_numbers = torch.arange(1, height * width + 1).view(1, height, width, 1)
    token_indices = partition_windows(token_numbers, side, shift)
    cell_numbers = torch.arange(token_indices.numel()).view_as(token_indices)
    cell_indices = merge_windows(cell_numbers, token_numbers.shape, side, shift).view(1, height, width)
    if not shift:
        return token_indices[..., 0], cell_indices, None
    return token_indices[..., 0], cell_indices, label_window_regions(shape, side, shift, token_indices.device)


class OnnxNeck(Neck):
    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """The coarsest level is a Conv, since `unfold` does not trace with symbolic sizes."""
        kernel = self.coarsest.weight.unflatten(1, (-1, 3, 3))
        coarsest = F.conv2d(maps[-1].movedim(3, 1), kernel, self.coarsest.bias, stride=2, padding=1).movedim(1, 3)
        projections = [*self.projections, nn.Identity()]
        return self.project_levels([*maps, coarsest], projections, [*self.norms, self.coarsest_norm])


class OnnxDeformableAttention(DeformableAttention):
    """One GridSample for each level, since ONNX has no operator for `embedding_bag`."""

    def project_values(self, tokens: Tensor, layout: TableLayout) -> Tensor:
        """Return [H, E, N]."""
        return self.value(tokens)[0].T.unflatten(0, (self.head_count, -1))

    def sample_values(self, table: Tensor, points: Tensor, weights: Tensor, layout: TableLayout) -> Tensor:
        """Return [1, Q, H * E]. With four dimensions, the tracer would test a symbolic Q for channels-last strides."""
        grid = layout.grid
        sample_shape = self.head_count, len(grid.shapes_hw), -1
        points = (points - 0.5) * (2 / layout.extents) - 1
        points_by_level = points[0].unflatten(2, sample_shape).permute(3, 2, 4, 0, 1)  # [L, H, points, Q, 2]
        weights_by_level = weights.unflatten(2, sample_shape).permute(3, 2, 0, 4, 1)  # [L, H, 1, points, Q]
        sums = []
        for level, values in enumerate(table.split(grid.token_counts, dim=2)):
            maps = values.unflatten(2, grid.shapes_hw[level])
            samples = F.grid_sample(maps, points_by_level[level], align_corners=False)
            sums.append((samples * weights_by_level[level]).sum(2))
        return sum(sums[1:], sums[0]).flatten(0, 1).T[None]


_SUBSTITUTES: dict[type, type[nn.Module]] = {
    DeformableAttention: OnnxDeformableAttention,
    DotProductAttention: OnnxDotProductAttention,
    Neck: OnnxNeck,
    SwinStage: OnnxSwinStage,
}


def substitute_modules(network: Network) -> None:
    """Change the classes of the modules in place."""
    for module in network.modules():
        module.__class__ = _SUBSTITUTES.get(type(module), type(module))
