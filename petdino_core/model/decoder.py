"""The decoder, which refines the proposals layer by layer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.model.config import NetworkConfig
from petdino_core.model.deformable import DeformableAttention, TableLayout, make_table_layout
from petdino_core.model.grid import Grid
from petdino_core.model.heads import Head, Prediction, PromptEmbeddings, invert_sigmoid
from petdino_core.model.layers import Attention, BoxEmbedding, Layer, Mlp, make_parameter


@dataclass(frozen=True, eq=False)
class NoisedQueries:
    """The denoising queries of training, which precede the selected queries."""

    labels: Tensor
    """[B, R] indices into the label embedding."""
    boxes: Tensor
    """[B, R, 4]"""
    group_ids: Tensor
    """[B, R] a noised query attends to its own group and to the selected queries, which attend to no noised one."""


@dataclass(frozen=True, eq=False)
class DecoderContext:
    """What each query of a decoder layer attends to."""

    keys: Tensor
    values: Tensor
    table: Tensor
    layout: TableLayout
    prompts: PromptEmbeddings


class DecoderLayer(Layer):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.heads)
        self.attention_norm = nn.LayerNorm(config.width)
        self.text_attention = Attention(config.width, config.heads)
        self.text_norm = nn.LayerNorm(config.width)
        self.deformable = DeformableAttention(config.width, config.heads, config.levels)
        self.deformable_norm = nn.LayerNorm(config.width)
        self.ffn = Mlp(config.width, config.ffn_width, config.width)
        self.ffn_norm = nn.LayerNorm(config.width)
        self.head = Head(config.width)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        boxes: Tensor,
        attention_mask: Tensor | None,
        memory: Tensor,
        layout: TableLayout,
        prompts: PromptEmbeddings,
    ) -> Tensor:
        context = DecoderContext(x + positions, x, self.deformable.project_values(memory, layout), layout, prompts)
        return self.update_tokens(x, positions, boxes, attention_mask, context)

    def update_tokens(
        self, x: Tensor, positions: Tensor, boxes: Tensor, attention_mask: Tensor | None, context: DecoderContext
    ) -> Tensor:
        x = self.attention_norm(x + self.attention(x + positions, context.keys, context.values, attention_mask))
        if (prompts := context.prompts).is_text:
            text_mask = None if prompts.padding_mask is None else ~prompts.padding_mask[:, None]
            x = self.text_norm(x + self.text_attention(x + positions, prompts.vectors, prompts.vectors, text_mask))
        x = self.deformable_norm(x + self.deformable(x + positions, boxes, context.table, context.layout))
        return self.ffn_norm(x + self.ffn(x))


class Decoder(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.query_embedding = make_parameter(config.queries, config.width)
        label_count = config.denoising_labels
        self.label_embedding = make_parameter(label_count, config.width) if label_count else None
        self.box_embedding = BoxEmbedding(config.width)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(
        self,
        proposals: Tensor,
        memory: Tensor,
        grid: Grid,
        prompts: PromptEmbeddings,
        noised: NoisedQueries | None = None,
    ) -> list[Prediction]:
        """Refine proposed boxes [B, Q, 4], sorted best first, and return every layer's prediction."""
        batch_size, query_count, _ = proposals.shape
        x = self.query_embedding[:query_count].repeat(batch_size, 1, 1)
        boxes = proposals.detach()
        attention_mask = None
        if noised is not None:
            assert self.label_embedding is not None
            x = torch.cat([F.embedding(noised.labels, self.label_embedding), x], dim=1)
            boxes = torch.cat([noised.boxes, boxes], dim=1)
            group_ids = F.pad(noised.group_ids, (0, query_count), value=-1)
            attention_mask = (group_ids[:, :, None] == group_ids[:, None]) | (group_ids[:, None] == -1)

        layout = self.make_layout(grid)
        predictions = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            references = boxes.detach()
            positions = self.box_embedding(references, grid.valid_ratio)
            x = layer(x, positions, references, attention_mask, memory, layout, prompts)
            # DINO's "look forward twice": a reported box also trains the layer that produced its reference.
            predictions.append(layer.head(self.norm(x), invert_sigmoid(boxes, 1e-5)))
            boxes = layer.head(x, invert_sigmoid(references, 1e-3)).boxes
        return predictions

    def make_layout(self, grid: Grid) -> TableLayout:
        return make_table_layout(grid, self.head_count)
