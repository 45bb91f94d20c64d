"""The CPU substitutes for the network's modules: oneDNN matmuls, and per-token work in chunks on the worker pool."""

from functools import partial
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.backends.chunking import apply_in_chunks, count_cache_chunks, count_chunks, split_chunks
from petdino_core.backends.cpu_swin import CpuSwin, CpuSwinBlock, CpuSwinStage
from petdino_core.backends.onednn import apply_linear, supports_dtype
from petdino_core.backends.sparse_gradient import TableGradient
from petdino_core.backends.worker_pool import parallel_map
from petdino_core.model.decoder import DecoderContext, DecoderLayer
from petdino_core.model.deformable import DeformableAttention, TableLayout
from petdino_core.model.enhancer import Enhancer, FoldedText, Fusion, ImageLayer
from petdino_core.model.grid import Grid
from petdino_core.model.heads import PromptEmbeddings, QuerySelection
from petdino_core.model.layers import BatchedLinear, BoxEmbedding, DotProductAttention, Float32Linear, Linear, Mlp
from petdino_core.model.neck import Neck, project_level
from petdino_core.model.text import Captions

_value_tables: WeakKeyDictionary[TableLayout, Tensor] = WeakKeyDictionary()
"""The buffer that a stack of layers reuses. It is freed with the layout, at the end of that stack's forward pass."""


class CpuLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias, self.activation)


class CpuFloat32Linear(Float32Linear, CpuLinear):
    pass


class CpuBatchedLinear(BatchedLinear):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(x) > 1:
            return super().forward(x, weight, bias)
        return apply_linear(x, weight[0], None if bias is None else bias[0])


class CpuDotProductAttention(DotProductAttention):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The fused kernel gains nothing from bfloat16. Plain matmuls do, most of all with a multiple of 16 keys."""
        if queries.requires_grad or queries.dtype != torch.bfloat16 or not supports_dtype(queries.dtype):
            return super().forward(queries, keys, values, mask)
        padding = -keys.shape[2] % 16
        if mask is None:
            mask = keys.new_zeros(keys.shape[2])
        elif mask.dtype == torch.bool:
            mask = torch.where(mask, 0, -torch.inf)
        logits = queries @ F.pad(keys, (0, 0, 0, padding)).mT
        mask = F.pad(mask.to(logits.dtype), (0, padding), value=-torch.inf)
        return torch.add(mask, logits, alpha=keys.shape[3] ** -0.5).softmax(-1) @ F.pad(values, (0, 0, 0, padding))


class CpuMlp(Mlp):
    def forward(self, x: Tensor) -> Tensor:
        """With gradients, the enclosing layer is not chunked, but the wide hidden activations still gain from it."""
        chunk_count = count_cache_chunks(x.shape[:-1].numel()) if x.requires_grad else 1
        if chunk_count == 1:
            return super().forward(x)
        chunks = map(super().forward, x.flatten(0, -2).chunk(chunk_count))
        return torch.cat(list(chunks)).unflatten(0, x.shape[:-1])


class CpuBoxEmbedding(BoxEmbedding):
    def forward(self, boxes: Tensor, valid_ratio: Tensor) -> Tensor:
        embed = partial(super().forward, valid_ratio=valid_ratio)
        return apply_in_chunks(embed, boxes, out=boxes.new_empty(*boxes.shape[:2], self.width))


class CpuNeck(Neck):
    def project_levels(self, maps: list[Tensor], projections: list[nn.Module], norms: list[nn.Module]) -> list[Tensor]:
        return parallel_map(project_level, maps, projections, norms)


class CpuDeformableAttention(DeformableAttention):
    def project_values(self, tokens: Tensor, layout: TableLayout) -> Tensor:
        """Write bands of rows directly into the table. Without gradients, it overwrites the previous layer's."""
        batch_size, _, width = tokens.shape
        grid = layout.grid
        table = None if torch.is_grad_enabled() else _value_tables.get(layout)
        if table is None:
            table = tokens.new_zeros(batch_size, self.head_count, layout.level_starts[-1], width // self.head_count)
        if not torch.is_grad_enabled():
            _value_tables[layout] = table
        first_tokens = [0, *accumulate(grid.token_counts)]

        def project_band(level: int, top: int, bottom: int) -> None:
            columns = grid.shapes_hw[level][1]
            band = slice(first_tokens[level] + top * columns, first_tokens[level] + bottom * columns)
            values = self.value(tokens[:, band])
            if grid.padding_mask is not None:
                values = values * ~grid.padding_mask[:, band, None]
            values = values.view(batch_size, bottom - top, columns, self.head_count, -1)
            cells = table[:, :, layout.level_starts[level] : layout.level_starts[level + 1]]
            cells.unflatten(2, (-1, columns + 1))[:, :, 1 + top : 1 + bottom, 1:] = values.movedim(3, 1)

        bands = []
        for level, (rows, columns) in enumerate(grid.shapes_hw):
            count = min(rows, count_chunks(batch_size * rows * columns))
            bands += [(level, rows * index // count, rows * (index + 1) // count) for index in range(count)]
        parallel_map(project_band, *zip(*bands, strict=True))
        return table

    def sum_rows(self, tables: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        sums = super().sum_rows(tables.detach(), indices, weights)
        return TableGradient.apply(sums, tables, indices, weights.detach()) if tables.requires_grad else sums


class CpuFusion(Fusion):
    def update_tokens(
        self, image: Tensor, padding_mask: Tensor | None, text: FoldedText
    ) -> tuple[Tensor, Tensor, Tensor]:
        update = partial(super().update_tokens, text=text)
        chunk_count = min(image.shape[1], count_chunks(image.shape[:2].numel()))
        if chunk_count == 1:
            return update(image, padding_mask)

        def update_chunk(chunk: Tensor, chunk_padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
            tokens, pooled, log_sum = update(chunk, chunk_padding_mask)
            chunk.copy_(tokens)
            return pooled, log_sum

        results = parallel_map(update_chunk, *split_chunks((image, padding_mask), chunk_count))
        pooled, log_sums = map(torch.stack, zip(*results, strict=True))
        return image, (pooled * log_sums.softmax(0)).sum(0), log_sums.logsumexp(0)


class CpuImageLayer(ImageLayer):
    def update_tokens(
        self, x: Tensor, positions: Tensor, centres: Tensor, table: Tensor, layout: TableLayout
    ) -> Tensor:
        return apply_in_chunks(partial(super().update_tokens, table=table, layout=layout), x, positions, centres, out=x)


class CpuEnhancer(Enhancer):
    """Its layers overwrite the image tokens, so each route starts from a copy."""

    def run_visual_route(self, tokens: Tensor, grid: Grid) -> Tensor:
        return super().run_visual_route(tokens.clone(), grid)

    def run_text_route(self, tokens: Tensor, grid: Grid, words: Tensor, captions: Captions) -> tuple[Tensor, Tensor]:
        return super().run_text_route(tokens.clone(), grid, words, captions)


class CpuQuerySelection(QuerySelection):
    def score_tokens(self, tokens: Tensor, anchors: Tensor, prompts: PromptEmbeddings) -> Tensor:
        score = partial(super().score_tokens, prompts=prompts)
        chunk_count = min(tokens.shape[1], count_chunks(tokens.shape[:2].numel()))
        return torch.cat(parallel_map(score, *split_chunks((tokens, anchors), chunk_count)), dim=1)


class CpuDecoderLayer(DecoderLayer):
    def update_tokens(
        self, x: Tensor, positions: Tensor, boxes: Tensor, attention_mask: Tensor | None, context: DecoderContext
    ) -> Tensor:
        update = partial(super().update_tokens, context=context)
        return apply_in_chunks(update, x, positions, boxes, attention_mask, out=x.new_empty(x.shape))


SUBSTITUTES: dict[type, type[nn.Module]] = {
    substitute.__bases__[0]: substitute
    for substitute in (
        *(CpuLinear, CpuFloat32Linear, CpuBatchedLinear, CpuDotProductAttention, CpuMlp, CpuBoxEmbedding),
        *(CpuSwin, CpuSwinStage, CpuSwinBlock, CpuNeck),
        *(CpuDeformableAttention, CpuFusion, CpuImageLayer, CpuEnhancer, CpuQuerySelection, CpuDecoderLayer),
    )
}
"""By the class that each replaces."""
