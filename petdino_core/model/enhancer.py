"""The feature enhancer: deformable self-attention on both routes, and fusion with the text on the text route."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from petdino_core.model.config import NetworkConfig
from petdino_core.model.deformable import DeformableAttention, TableLayout, make_table_layout
from petdino_core.model.grid import Grid
from petdino_core.model.layers import (
    BatchedLinear,
    Layer,
    Linear,
    Mlp,
    SelfAttentionLayer,
    embed_sine,
    get_compute_dtype,
    make_parameter,
    merge_heads,
    split_heads,
)
from petdino_core.model.text import Captions

_MASKED_LOGIT = -1e4
"""Softmax maps it to zero. It is finite, so that a fully masked row does not give NaN."""


class FoldedText(NamedTuple):
    """The text's keys and values, with the image side's projections multiplied into them."""

    keys: Tensor
    """[B, H * T, D] their dot product with an image token, plus `key_bias`, is an attention logit."""
    key_bias: Tensor
    """[B, H * T, 1]"""
    values: Tensor
    """[B, D, H * T]"""
    value_bias: Tensor
    """[B, D]"""


class Fusion(Layer):
    """Attention from image to text and from text to image.

    There are thousands of image tokens and few text tokens, so the image side's projections are never applied to the
    image. They are folded into the text side, which gives the same result for a fraction of the arithmetic.
    """

    def __init__(self, width: int, inner_width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.image_norm, self.text_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.image_key, self.text_key = Linear(width, inner_width), Linear(width, inner_width)
        self.image_value, self.text_value = Linear(width, inner_width), Linear(width, inner_width)
        self.image_out, self.text_out = Linear(inner_width, width), Linear(inner_width, width)
        self.image_gain, self.text_gain = make_parameter(width), make_parameter(width)
        self.matmul = BatchedLinear()

    def forward(
        self, image: Tensor, text: Tensor, image_padding_mask: Tensor | None, text_padding_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        text = self.text_norm(text)
        image, pooled, _ = self.update_tokens(image, image_padding_mask, self._fold_text(text, text_padding_mask))
        weight, bias = self._split_projection(self.image_value)
        attended = pooled.unflatten(1, (self.head_count, -1)) @ weight.mT + bias
        return image, text + self.text_gain * self.text_out(merge_heads(attended))

    def update_tokens(
        self, image: Tensor, padding_mask: Tensor | None, text: FoldedText
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated image tokens, their mean [B, H * T, D] under the text's attention, and its log-sum-exp."""
        tokens = self.image_norm(image)
        operands = tokens.to(get_compute_dtype(tokens))
        logits = self.matmul(text.keys, operands).add_(text.key_bias)  # [B, H * T, N], since long rows reduce faster

        masked = logits if padding_mask is None else logits.masked_fill(padding_mask[:, None], -torch.inf)
        maxima = masked.detach().amax(2, keepdim=True).clamp_min(2 * _MASKED_LOGIT)
        exponentials = (masked - maxima).exp()
        sums = exponentials.sum(2, keepdim=True).clamp_min(1)
        pooled = (exponentials / sums) @ operands

        image_to_text_attention = logits.unflatten(1, (self.head_count, -1)).softmax(2).flatten(1, 2)
        tokens = tokens + self.matmul(image_to_text_attention.mT, text.values, text.value_bias)
        return tokens, pooled, maxima.float() + sums.float().log()

    def _fold_text(self, text: Tensor, padding_mask: Tensor) -> FoldedText:
        keys = split_heads(self.text_key(text), self.head_count)
        keys = keys * keys.shape[-1] ** -0.5
        weight, bias = self._split_projection(self.image_key)
        key_bias = (keys @ bias.mT).masked_fill(padding_mask[:, None, :, None], _MASKED_LOGIT)
        output_weight = (self.image_out.weight * self.image_gain[:, None]).T.unflatten(0, (self.head_count, -1))
        values = split_heads(self.text_value(text), self.head_count) @ output_weight
        assert self.image_out.bias is not None
        value_bias = (self.image_gain * self.image_out.bias).expand(text.shape[0], -1)
        return FoldedText(
            (keys @ weight).flatten(1, 2), key_bias.flatten(1, 2), values.flatten(1, 2).mT.contiguous(), value_bias
        )

    def _split_projection(self, projection: Linear) -> tuple[Tensor, Tensor]:
        """Return its weight as [H, E, D] and its bias as [H, 1, E]."""
        assert projection.bias is not None
        return projection.weight.unflatten(0, (self.head_count, -1)), projection.bias.view(self.head_count, 1, -1)


class ImageLayer(Layer):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.deformable = DeformableAttention(config.width, config.heads, config.levels)
        self.deformable_norm = nn.LayerNorm(config.width)
        self.ffn = Mlp(config.width, config.ffn_width, config.width)
        self.ffn_norm = nn.LayerNorm(config.width)

    def forward(self, tokens: Tensor, positions: Tensor, layout: TableLayout) -> Tensor:
        table = self.deformable.project_values(tokens, layout)
        return self.update_tokens(tokens, positions, layout.grid.anchors[..., :2], table, layout)

    def update_tokens(
        self, x: Tensor, positions: Tensor, centres: Tensor, table: Tensor, layout: TableLayout
    ) -> Tensor:
        x = self.deformable_norm(x + self.deformable(x + positions, centres, table, layout))
        return self.ffn_norm(x + self.ffn(x))


class Enhancer(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        layers = range(config.enhancer_layers)
        text_sizes = config.width, config.ffn_width // 2, config.heads // 2
        self.head_count = config.heads
        self.level_embedding = make_parameter(config.levels, config.width)
        self.image_layers = nn.ModuleList(ImageLayer(config) for _ in layers)
        self.text_projection = Linear(config.bert.width, config.width)
        self.fusions = nn.ModuleList(Fusion(*text_sizes) for _ in layers)
        self.text_layers = nn.ModuleList(SelfAttentionLayer(*text_sizes) for _ in layers)

    def make_geometry(self, grid: Grid) -> tuple[Tensor, TableLayout]:
        """Return the position embeddings [B, N, D] and the table layout that all layers share."""
        return grid.embed_positions(self.level_embedding), make_table_layout(grid, self.head_count)

    def run_visual_route(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Enhance image tokens [B, N, D]. The result does not depend on the prompts."""
        positions, layout = self.make_geometry(grid)
        for layer in self.image_layers:
            tokens = layer(tokens, positions, layout)
        return tokens

    def run_text_route(self, tokens: Tensor, grid: Grid, words: Tensor, captions: Captions) -> tuple[Tensor, Tensor]:
        """Enhance image tokens [B, N, D] together with BERT's output, giving the tokens and text prompts [B, T, D]."""
        positions, layout = self.make_geometry(grid)
        text = self.text_projection(words).float()
        text_positions = embed_sine(captions.positions, text.shape[-1])
        for fusion, text_layer, image_layer in zip(self.fusions, self.text_layers, self.image_layers, strict=True):
            tokens, text = fusion(tokens, text, grid.padding_mask, captions.padding_mask)
            text = text_layer(text, captions.group_ids, text_positions)
            tokens = image_layer(tokens, positions, layout)
        return tokens, text
