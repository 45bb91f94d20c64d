"""Applies per-token functions in chunks that fit a CPU's cache, and in place, since new allocations are slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from petdino_core.backends.worker_pool import get_worker_count, parallel_map

CHUNK_TOKENS = 2048
"""The chunk size for each two intra-op threads."""


def count_cache_chunks(token_count: int) -> int:
    return max(1, round(token_count / (CHUNK_TOKENS * max(1, torch.get_num_threads() // 2))))


def count_chunks(token_count: int) -> int:
    """Return a multiple of the number of workers, or 1 if gradients are enabled or there are very few tokens."""
    if torch.is_grad_enabled():
        return 1
    worker_count = get_worker_count() if token_count > CHUNK_TOKENS // 8 else 1
    return worker_count * count_cache_chunks(token_count // worker_count)


def split_chunks(tensors: tuple[Tensor | None, ...], chunk_count: int) -> list[Any]:
    """Split each tensor [B, N, ...] along N."""
    return [[None] * chunk_count if x is None else x.tensor_split(chunk_count, dim=1) for x in tensors]


def apply_in_chunks(function: Callable[..., Tensor], *tensors: Tensor | None, out: Tensor) -> Tensor:
    """Apply a per-token function to tensors [B, N, ...], where N may count whole rows of a map.

    The result has the shape and dtype of `out`, and may use its memory, which can be that of the first tensor.
    """
    chunk_count = min(out.shape[1], count_chunks(out.shape[:-1].numel()))
    if chunk_count == 1:
        return function(*tensors).to(out.dtype)
    parallel_map(lambda output, *inputs: output.copy_(function(*inputs)), *split_chunks((out, *tensors), chunk_count))
    return out
