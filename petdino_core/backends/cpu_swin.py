"""Swin on a CPU. Padding, shifting and windowing are one cached gather, and padding skips the matmuls."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_core.backends.chunking import apply_in_chunks, count_chunks
from petdino_core.backends.worker_pool import parallel_map
from petdino_core.model.swin import Swin, SwinBlock, SwinStage, label_window_regions, partition_windows


@dataclass(frozen=True, eq=False)
class _WindowChunk:
    """Some whole windows. Each of their cells holds a token or, beyond the map's edge, padding."""

    token_indices: Tensor
    cell_of_token: Tensor | None
    """None if there is no padding."""
    token_of_cell: Tensor | None
    """Indices into `token_indices`, with its length for padding."""
    regions: Tensor | None
    """None if no window wraps around the map."""


@lru_cache(maxsize=64)
def _plan_chunks(shape: torch.Size, window: int, shift: int, chunk_count: int) -> list[_WindowChunk]:
    token_numbers = torch.arange(1, shape[:3].numel() + 1).view(*shape[:3], 1)
    indices = partition_windows(token_numbers, window, shift)[..., 0] - 1  # -1 for padding
    regions = label_window_regions(shape, window, shift, indices.device)
    # With the edge windows last, most chunks need neither padding nor a mask.
    order = ((indices < 0) | (regions > 0)).any(1).argsort(stable=True)
    # Chunks get equal numbers of tokens, not of windows, since padding takes almost no time.
    token_ends = (indices[order] >= 0).sum(1).cumsum(0)
    chunk_indices = (token_ends - 1) * chunk_count // token_ends[-1]
    chunks = []
    for windows in order.split(chunk_indices.unique(return_counts=True)[1].tolist()):
        cells = indices[windows].flatten()
        is_token = cells >= 0
        is_padded = not is_token.all()
        chunks.append(
            _WindowChunk(
                token_indices=cells[is_token],
                cell_of_token=is_token.nonzero()[:, 0] if is_padded else None,
                token_of_cell=torch.where(is_token, is_token.cumsum(0) - 1, is_token.sum()) if is_padded else None,
                regions=regions[windows] if regions[windows].any() else None,
            )
        )
    return chunks


class CpuSwinBlock(SwinBlock):
    def forward(self, maps: Tensor) -> Tensor:
        """Overwrites `maps` unless gradients are enabled: no window reads the tokens of another."""
        _, height, width, _ = maps.shape
        tokens = maps.flatten(0, 2)
        output = tokens.clone() if torch.is_grad_enabled() else tokens
        bias = self.gather_position_bias()
        image_scales = self.draw_drop_path_scales(maps)

        def update_chunk(chunk: _WindowChunk) -> None:
            x = tokens.index_select(0, chunk.token_indices)
            if chunk.token_of_cell is None:
                qkv = self.qkv(self.attention_norm(x))
            else:
                qkv = self.qkv(F.pad(self.attention_norm(x), (0, 0, 0, 1))).index_select(0, chunk.token_of_cell)
            attended = self.attend_windows(qkv.unflatten(0, (-1, self.window**2)), bias, chunk.regions).flatten(0, 1)
            if chunk.cell_of_token is not None:
                attended = attended.index_select(0, chunk.cell_of_token)
            scales = None if image_scales is None else image_scales[:, chunk.token_indices // (height * width), 0, 0]
            output.index_copy_(0, chunk.token_indices, self.update_tokens(x, attended, scales))

        parallel_map(update_chunk, _plan_chunks(maps.shape, self.window, self.shift, count_chunks(len(tokens))))
        return output.view_as(maps)


class CpuSwinStage(SwinStage):
    def embed_patches(self, patches: Tensor) -> Tensor:
        return apply_in_chunks(super().embed_patches, patches, out=patches.new_empty(*patches.shape[:3], self.width))

    def normalize_output(self, maps: Tensor) -> Tensor:
        return apply_in_chunks(super().normalize_output, maps, out=torch.empty_like(maps))


class CpuSwin(Swin):
    def forward(self, maps: Tensor) -> list[Tensor]:
        """A frozen backbone takes the faster inference path in training too."""
        is_trained = maps.requires_grad or any(parameter.requires_grad for parameter in self.parameters())
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_trained):
            return super().forward(maps)
