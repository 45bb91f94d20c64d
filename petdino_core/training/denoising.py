"""Contrastive denoising: extra queries that start from noised target boxes, and so need no matching."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from petdino_core.model.decoder import NoisedQueries
from petdino_core.structures.boxes import convert_to_cxcywh, convert_to_xyxy
from petdino_core.training.batches import Target

_LABEL_NOISE_PROBABILITY = 0.25


@dataclass(frozen=True, eq=False)
class Denoising:
    queries: NoisedQueries
    matches: Tensor
    """[B, R] the index of the box that each query must recover, or -1 for a negative."""
    weights: Tensor
    """[B, R] one over the number of groups, and 0 on padding."""


def add_noise(targets: Sequence[Target], query_count: int, label_count: int, device: torch.device) -> Denoising | None:
    """Make groups of a positive and a negative copy of every box, with about `query_count` positives at most."""
    box_counts = torch.tensor([len(target.boxes) for target in targets])
    if not query_count or not (max_box_count := int(box_counts.max())):
        return None
    group_count = max(1, query_count // max_box_count)
    shape = (len(targets), group_count, 2, max_box_count)
    is_negative = torch.arange(2).view(2, 1).bool().expand(shape)
    is_valid = (torch.arange(max_box_count) < box_counts.view(-1, 1, 1, 1)).expand(shape)

    boxes = pad_sequence([target.boxes for target in targets], batch_first=True)[:, None, None]
    # A corner moves by up to half the box's size, or for a negative by half to all of it.
    offsets = (torch.rand(*shape, 4) + is_negative[..., None]) * (torch.randint(2, (*shape, 4)) * 2 - 1)
    corners = convert_to_xyxy(boxes) + offsets * boxes[..., [2, 3, 2, 3]] / 2
    boxes = convert_to_cxcywh(corners.clamp(0, 1)).clamp(1e-3, 1 - 1e-3)

    prompt_indices = [[target.prompt_labels.index(label) for label in target.labels.tolist()] for target in targets]
    labels = pad_sequence([torch.tensor(row).long() for row in prompt_indices], batch_first=True)[:, None, None]
    is_resampled = torch.rand(shape) < _LABEL_NOISE_PROBABILITY
    labels = torch.where(is_resampled, torch.randint(label_count, shape), labels % label_count)

    group_ids = torch.where(is_valid, torch.arange(group_count).view(-1, 1, 1), group_count)
    matches = torch.where(is_valid & ~is_negative, torch.arange(max_box_count), -1)
    columns = labels, boxes, group_ids, matches, is_valid / group_count
    *queries, matches, weights = (column.flatten(1, 3).to(device, non_blocking=True) for column in columns)
    return Denoising(NoisedQueries(*queries), matches, weights)
