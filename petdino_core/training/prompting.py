"""Prompt-enriched training: Intra-Batch Parallel Prompting (IBP) and Dynamic Memory-Driven Prompting (DMD)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.training.recipe import Recipe


@dataclass(frozen=True, eq=False)
class ClassPrompts:
    labels: list[int]
    vectors: Tensor
    """[len(labels), D]"""

    @classmethod
    def concatenate(cls, parts: Sequence[ClassPrompts]) -> ClassPrompts:
        return cls([label for part in parts for label in part.labels], torch.cat([part.vectors for part in parts]))


class CueBank(nn.Module):
    """The Visual Cues Bank of one dataset: a ring buffer of each class's latest prompts.

    The prompts stay on the module's device. The host keeps only the counts, from which it computes the row indices.
    """

    table: Tensor
    """[1 + classes * queue_length, D] row 0 stays zero, and pads the queues that are not full."""

    def __init__(self, class_count: int, queue_length: int, width: int) -> None:
        super().__init__()
        self.queue_length = queue_length
        self.push_counts: Counter[int] = Counter()
        self.register_buffer("table", torch.zeros(1 + class_count * queue_length, width), persistent=False)

    def push(self, prompts: ClassPrompts) -> None:
        source_by_row = {}  # If a queue wraps around within this call, the later prompt replaces the earlier.
        for source, label in enumerate(prompts.labels):
            source_by_row[self._get_row(label, self.push_counts[label])] = source
            self.push_counts[label] += 1
        rows, sources = self._upload_indices([list(source_by_row), list(source_by_row.values())])
        self.table.index_copy_(0, rows, prompts.vectors.detach().index_select(0, sources).float())

    def sample_prompts(self, class_count: int, image_count: int) -> list[ClassPrompts]:
        """For each image, return the mean prompts of up to `class_count` random classes."""
        known_labels = torch.tensor(sorted(self.push_counts), dtype=torch.int64)
        labels = [known_labels[torch.randperm(len(known_labels))[:class_count]].tolist() for _ in range(image_count)]
        queues = [self._list_rows(label) for image_labels in labels for label in image_labels]
        rows = self._upload_indices([queue + [0] * (self.queue_length - len(queue)) for queue in queues])
        rows = rows.view(image_count, len(labels[0]), self.queue_length)
        means = F.embedding(rows, self.table).sum(2) / (rows > 0).sum(2, keepdim=True)
        return list(map(ClassPrompts, labels, means, strict=True))

    def get_queues(self) -> dict[int, Tensor]:
        """Return each class's prompts on the CPU, oldest first."""
        table = self.table.cpu()
        return {label: table[self._list_rows(label)] for label in self.push_counts}

    def load_queues(self, queues: dict[int, Tensor]) -> None:
        if queues:
            prompts = ClassPrompts.concatenate([ClassPrompts([label] * len(x), x) for label, x in queues.items()])
            self.push(ClassPrompts(prompts.labels, prompts.vectors.to(self.table.device)))

    def _get_row(self, label: int, push_index: int) -> int:
        return 1 + label * self.queue_length + push_index % self.queue_length

    def _list_rows(self, label: int) -> list[int]:
        """Oldest first, so that a sum's rounding does not depend on the ring's offset, which resuming changes."""
        count = self.push_counts[label]
        return [self._get_row(label, index) for index in range(max(0, count - self.queue_length), count)]

    def _upload_indices(self, indices: list[list[int]]) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64).to(self.table.device, non_blocking=True)


def enrich_prompts(
    images: list[ClassPrompts], recipe: Recipe, cue_bank: CueBank
) -> tuple[list[ClassPrompts], list[ClassPrompts]]:
    """Return each image's prompts extended by IBP and DMD, and the prompts to push to `cue_bank` afterwards."""
    batch_prompts = _average_other_images(images) if recipe.ibp else []
    cues = cue_bank.sample_prompts(recipe.cue_classes, len(images)) if recipe.dmd else []
    sources = filter(None, [images, batch_prompts, cues])
    enriched = [ClassPrompts.concatenate(parts) for parts in zip(*sources, strict=True)]
    new_cues = images + batch_prompts if recipe.bank_batch_prompts else images
    return enriched, new_cues if recipe.dmd else []


def _average_other_images(images: Sequence[ClassPrompts]) -> list[ClassPrompts]:
    """For each image, return each class's mean prompt over the other images. Gradients flow through it."""
    merged = ClassPrompts.concatenate(images)
    labels = torch.tensor(merged.labels, dtype=torch.int64)
    image_indices = torch.arange(len(images)).repeat_interleave(torch.tensor([len(image.labels) for image in images]))
    other_labels = []
    member_masks = []
    for index in range(len(images)):
        is_other = image_indices != index
        unique_labels = labels[is_other].unique()
        other_labels.append(unique_labels.tolist())
        member_masks.append((unique_labels[:, None] == labels) & is_other)
    members = torch.cat(member_masks).to(merged.vectors.dtype).to(merged.vectors.device, non_blocking=True)
    with torch.autocast(members.device.type, enabled=False):
        means = members @ merged.vectors / members.sum(1, keepdim=True)
    return list(map(ClassPrompts, other_labels, means.split(list(map(len, other_labels))), strict=True))
