"""Alignment-Friendly Visual Prompt Generation: from the example boxes of a class to one prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from petdino_core.model.config import NetworkConfig
from petdino_core.model.deformable import DeformableAttention, TableLayout, make_table_layout
from petdino_core.model.grid import Grid
from petdino_core.model.layers import BoxEmbedding, Layer, Linear, SelfAttentionLayer, make_constant, make_parameter


class ExampleBoxes(NamedTuple):
    boxes: Tensor
    """[B, K, 4]"""
    group_ids: Tensor
    """[B, K] each box's class among those of its image, or -1 for padding."""
    class_count: int
    """C: the most classes in one image, and at least 1."""


def pad_examples(boxes_by_image: Sequence[Sequence[Tensor]], device: torch.device) -> ExampleBoxes:
    """Batch, for each image, the boxes [K, 4] of each of its classes."""
    boxes = [torch.cat([torch.zeros(0, 4), *by_class]) for by_class in boxes_by_image]
    group_ids = [
        torch.tensor([group_id for group_id, group in enumerate(by_class) for _ in group], dtype=torch.int64)
        for by_class in boxes_by_image
    ]
    return ExampleBoxes(
        pad_sequence(boxes, batch_first=True).to(device, non_blocking=True),
        pad_sequence(group_ids, batch_first=True, padding_value=-1).to(device, non_blocking=True),
        max(1, *map(len, boxes_by_image)),
    )


class PromptLayer(Layer):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.deformable = DeformableAttention(config.width, config.heads // 2, config.levels)
        self.deformable_norm = nn.LayerNorm(config.width)
        self.mix = SelfAttentionLayer(config.width, config.ffn_width // 2, config.heads // 2)

    def forward(
        self, x: Tensor, positions: Tensor, boxes: Tensor, group_ids: Tensor, image: Tensor, layout: TableLayout
    ) -> Tensor:
        table = self.deformable.project_values(image, layout)
        x = self.deformable_norm(x + self.deformable(x + positions, boxes, table, layout))
        return self.mix(x, group_ids, positions)


class PromptEncoder(nn.Module):
    """Each class has a token for each of its boxes, and a universal token on the whole image that aggregates them."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.head_count = config.heads // 2
        self.box_token = make_parameter(1, config.width)
        self.universal_token = make_parameter(1, config.width)
        self.projection = Linear(config.width, config.width)
        self.box_embedding = BoxEmbedding(config.width)
        self.layers = nn.ModuleList(PromptLayer(config) for _ in range(config.prompt_layers))

    def forward(self, image: Tensor, grid: Grid, examples: ExampleBoxes) -> Tensor:
        """Return prompts [B, C, D]. Those beyond an image's own number of classes are padding."""
        batch_size, box_count = examples.group_ids.shape
        class_count = examples.class_count
        whole_image = make_constant((0.5, 0.5, 1, 1), image.device).expand(batch_size, class_count, 4)
        boxes = torch.cat([whole_image, examples.boxes], dim=1)
        class_ids = torch.arange(class_count, device=image.device).expand(batch_size, -1)
        group_ids = torch.cat([class_ids, examples.group_ids], dim=1)
        tokens = torch.cat([self.universal_token.expand(class_count, -1), self.box_token.expand(box_count, -1)])

        x = self.projection(tokens).float().expand(batch_size, -1, -1)
        positions = self.box_embedding(boxes, grid.valid_ratio)
        layout = make_table_layout(grid, self.head_count)
        for layer in self.layers:
            x = layer(x, positions, boxes, group_ids, image, layout)
        return x[:, :class_count]
