"""Loads a micro-batch: augmented and padded images, with their example boxes or captions."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from petdino_core.data import Dataset, LabelledImage
from petdino_core.errors import PetDinoError
from petdino_core.model.config import NetworkConfig
from petdino_core.structures.boxes import normalize_boxes
from petdino_core.structures.phrases import make_distinct_phrases
from petdino_core.tokenization import CaptionTokenizer, TokenizedPhrase
from petdino_core.training.augmentation import (
    augment_image,
    compose_image,
    jitter_colors,
    sample_crop,
    sample_short_side,
)
from petdino_core.training.recipe import Recipe
from petdino_core.training.schedule import MicroBatchIndices

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Target:
    """One image's ground truth and prompts, on the CPU."""

    boxes: Tensor
    """[G, 4] cxcywh, from 0 to 1."""
    labels: Tensor
    """[G] indices into the dataset's classes."""
    prompt_labels: list[int]
    example_indices: Sequence[Sequence[int]] = ()
    """On a visual step, the indices into `boxes` for each of `prompt_labels`."""
    phrases: Sequence[TokenizedPhrase] = ()
    """On a text step, the name of each of `prompt_labels`."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle arrays: each tensor from a loader process would hold a file descriptor of shared memory."""
        return vars(self) | {"boxes": self.boxes.numpy(), "labels": self.labels.numpy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, boxes=torch.from_numpy(state["boxes"]), labels=torch.from_numpy(state["labels"]))


@dataclass(frozen=True, eq=False)
class PromptedBatch:
    pixels: Tensor
    """[B, height, width, 3] uint8"""
    padding_mask: Tensor | None
    targets: list[Target]
    is_text: bool
    dataset_index: int = 0
    skipped: Sequence[str] = ()

    @property
    def weight(self) -> float:
        return sum(len(target.boxes) for target in self.targets)

    def pin_memory(self) -> PromptedBatch:
        """Copy the large tensors to page-locked memory, from which an upload does not block."""
        padding_mask = None if self.padding_mask is None else self.padding_mask.pin_memory()
        return replace(self, pixels=self.pixels.pin_memory(), padding_mask=padding_mask)


def pad_images(images: Sequence[Image.Image]) -> tuple[Tensor, Tensor | None]:
    """Return the stacked pixels and their padding mask, which is None if all sizes are equal."""
    shape = len(images), max(image.height for image in images), max(image.width for image in images)
    pixels = np.zeros((*shape, 3), np.uint8)
    padding_mask = np.ones(shape, bool)
    for index, image in enumerate(images):
        pixels[index, : image.height, : image.width] = np.asarray(image)
        padding_mask[index, : image.height, : image.width] = False
    return torch.from_numpy(pixels), torch.from_numpy(padding_mask) if padding_mask.any() else None


@dataclass(eq=False)
class BatchLoader:
    datasets: Sequence[Dataset]
    recipe: Recipe
    config: NetworkConfig
    tokenizer: CaptionTokenizer
    shares_crop: bool = True
    """Whether a micro-batch's images get crops of one shape, which keeps their aspect ratios similar."""

    def __post_init__(self) -> None:
        self._phrase_tables = []
        for dataset in self.datasets if self.recipe.text_steps else ():
            self._phrase_tables.append(table := self.tokenize_class_names(dataset))
            if omitted := [name for label, name in enumerate(dataset.class_names) if label not in table]:
                logger.warning("Text steps omit %d classes that BERT cannot tokenize: %r", len(omitted), omitted[:3])

    def tokenize_class_names(self, dataset: Dataset) -> dict[int, list[TokenizedPhrase]]:
        """Map each label that BERT can tokenize to its synonyms: "cabinet/shelf" has two."""
        table = {}
        for label, phrase in enumerate(make_distinct_phrases(dataset.class_names)):
            with suppress(PetDinoError):
                table[label] = [self.tokenizer.tokenize_phrase(name) for name in phrase.split("/") if name.strip()]
        return {label: synonyms for label, synonyms in table.items() if synonyms}

    def load_batch(self, micro_batch: MicroBatchIndices) -> PromptedBatch:
        rng = np.random.default_rng(micro_batch.seed)
        # The images of a micro-batch share one short side, which minimizes padding.
        short_side = sample_short_side(rng, self.config.short_side, self.recipe.smallest_scale)
        crop = sample_crop(rng) if self.recipe.crop and self.shares_crop else None
        images = []
        skipped: list[str] = []
        for index in micro_batch.indices:
            if not (sources := self._load_sources(micro_batch, index, rng, skipped)):
                continue
            image = sources[0]
            if len(sources) > 1 or self.recipe.zoom > 1:
                image = compose_image(sources, rng, short_side, self.config.long_side, self.recipe.zoom)
            if self.recipe.crop and not self.shares_crop:
                crop = sample_crop(rng)
            image = augment_image(image, rng, short_side, self.config.long_side, self.recipe.flip, crop)
            images.append(jitter_colors(image, rng, self.recipe.color_jitter) if self.recipe.color_jitter else image)
        if not images:  # The other ranks still wait for this rank's gradients.
            no_annotations = np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool)
            images.append(LabelledImage(Image.new("RGB", (64, 64)), *no_annotations))
        if is_text := self.recipe.is_text_step(micro_batch.step):
            targets = [self._sample_text_target(image, micro_batch.dataset_index, rng) for image in images]
        else:
            targets = [_sample_visual_target(image, rng) for image in images]
        pixels, padding_mask = pad_images([image.image for image in images])
        return PromptedBatch(pixels, padding_mask, targets, is_text, micro_batch.dataset_index, skipped)

    def _load_sources(
        self, micro_batch: MicroBatchIndices, index: int, rng: np.random.Generator, skipped: list[str]
    ) -> list[LabelledImage]:
        """Return the image `index`, with three others for a mosaic. Append each read error to `skipped`."""
        dataset = self.datasets[micro_batch.dataset_index]
        indices = [index]
        allows_mosaic = self.recipe.mosaic > 0 and micro_batch.progress < min(self.recipe.decay_at, default=1)
        if allows_mosaic and rng.random() < self.recipe.mosaic:
            indices += rng.integers(len(dataset), size=3).tolist()
        sources = []
        for source_index in indices:
            try:
                sources.append(dataset[source_index].load())
            except PetDinoError as error:
                skipped.append(str(error))
        return sources if len(sources) == len(indices) else sources[:1]

    def _sample_text_target(self, image: LabelledImage, dataset_index: int, rng: np.random.Generator) -> Target:
        """Caption an image with its classes and some absent ones. Objects outside the caption become background."""
        table = self._phrase_tables[dataset_index]
        present = rng.permutation([label for label in np.unique(image.labels) if label in table]).tolist()
        absent = np.setdiff1d(np.fromiter(table, np.int64), image.labels)
        negative_count = min(len(absent), self.recipe.negative_names)
        if rng.random() < self.recipe.partial_captions:
            present = present[: rng.integers(1, max(1, len(present)) + 1)]
            negative_count = int(rng.integers(negative_count + 1))
        elif negative_count and rng.random() < 0.5:
            negative_count = int(rng.integers(1, negative_count + 1))
        labels = present + rng.choice(absent, negative_count, replace=False).tolist()
        phrases = [table[label][rng.integers(len(table[label]))] for label in labels]
        # Shuffle the phrases that fit in one caption, and drop the rest.
        order = rng.permutation(len(next(self.tokenizer.pack_phrases(phrases), ())))
        target = _make_target(image, [labels[index] for index in order])
        return replace(target, phrases=[phrases[index] for index in order])


def _sample_visual_target(image: LabelledImage, rng: np.random.Generator) -> Target:
    """Prompt each class with a non-empty random subset of its boxes."""
    labels = np.unique(image.labels).tolist()
    box_indices = [np.flatnonzero(image.labels == label) for label in labels]
    subsets = [rng.choice(indices, rng.integers(1, len(indices) + 1), replace=False) for indices in box_indices]
    return replace(_make_target(image, labels), example_indices=[subset.tolist() for subset in subsets])


def _make_target(image: LabelledImage, prompt_labels: list[int]) -> Target:
    is_prompted = np.isin(image.labels, prompt_labels)
    boxes = normalize_boxes(torch.from_numpy(image.boxes[is_prompted]), image.image.size)
    return Target(boxes, torch.from_numpy(image.labels[is_prompted]), prompt_labels)
