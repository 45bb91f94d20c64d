"""Reduces a batch's scores [B, Q, P] on its device, so that one small tensor is copied to the CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from petdino_core.inference.interface import CandidateBatch
from petdino_core.structures.tensor_table import TensorTable

TOP_K = 300
"""The number of (query, prompt) pairs that the paper's evaluation keeps."""


@dataclass(frozen=True, eq=False)
class SelectedCandidates(TensorTable):
    """(Query, prompt) pairs, best first: [B, K] of them for a batch, or [K] for one image."""

    boxes: Tensor
    scores: Tensor
    """A model withdraws a pair by scoring it 0."""
    labels: Tensor
    """As in `CandidateBatch.labels`."""
    query_indices: Tensor


def select_top_k(batch: CandidateBatch, count: int) -> list[SelectedCandidates]:
    """Return each image's `count` best pairs on the CPU. A query may appear with several prompts."""
    return copy_to_host(select_best_pairs(batch, count))


def select_best_pairs(batch: CandidateBatch, count: int) -> SelectedCandidates:
    _, query_count, prompt_count = batch.scores.shape
    scores, pairs = batch.scores.flatten(1).topk(min(count, query_count * prompt_count))
    return _gather_pairs(batch, scores, pairs // prompt_count, pairs % prompt_count)


def select_best_prompts(batch: CandidateBatch) -> SelectedCandidates:
    """Select every query once, with its best prompt."""
    scores, prompt_indices = batch.scores.max(2)
    scores, query_indices = scores.sort(descending=True, stable=True)
    return _gather_pairs(batch, scores, query_indices, prompt_indices.gather(1, query_indices))


def copy_to_host(selected: SelectedCandidates) -> list[SelectedCandidates]:
    """Split a batch into each image's pairs with a positive score, in one device-to-host copy."""
    columns = torch.stack([selected.scores, selected.labels, selected.query_indices], dim=2)
    tables = (rows[rows[:, 4] > 0] for rows in torch.cat([selected.boxes, columns], dim=2).cpu())
    return [SelectedCandidates(rows[:, :4], rows[:, 4], rows[:, 5].long(), rows[:, 6].long()) for rows in tables]


def _gather_pairs(
    batch: CandidateBatch, scores: Tensor, query_indices: Tensor, prompt_indices: Tensor
) -> SelectedCandidates:
    boxes = batch.boxes.take_along_dim(query_indices[..., None], dim=1)
    return SelectedCandidates(boxes, scores, batch.labels.gather(1, prompt_indices), query_indices)
