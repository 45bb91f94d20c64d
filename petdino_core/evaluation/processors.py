"""The pipeline processors of the protocols: which prompts each image gets, and which predictions it keeps."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from petdino_core.data import Dataset, Sample
from petdino_core.evaluation.results import DETECTION_DTYPE, make_detection_rows
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle, encode_in_batches
from petdino_core.inference.interface import Predictor, PromptInput, VisualPredictor
from petdino_core.inference.postprocessing import select_top_k
from petdino_core.inference.prompts import Prompts
from petdino_core.structures.phrases import Caption, clean_class_name

CLASSES_PER_CHUNK = 40
"""The number of a federated dataset's classes that share a forward pass and a top-k selection."""


class ImagePredictions(NamedTuple):
    rows: np.ndarray
    """[N] of `DETECTION_DTYPE`, with `image` set to 0."""
    example_indices: Sequence[int] = ()
    """The indices of the image's boxes that were its prompts."""
    is_example_image: bool = False
    """Whether Visual-G's prompts come from this image, which is then not scored."""


class LabelledPrompts(NamedTuple):
    prompts: PromptInput
    labels: Sequence[int]
    """Each prompt's label in the dataset."""


@dataclass(frozen=True)
class SampleProcessor(ABC):
    predictor: Predictor

    @property
    def tile_size(self) -> int:
        return 0

    def open_image(self, item: Sample) -> ImageHandle:
        item.annotations()  # Raises if the annotations are for an image of another shape.
        return ImageHandle(self.predictor, item.path, cache_size=0)

    @abstractmethod
    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[ImagePredictions]: ...


@dataclass(frozen=True)
class AllClassesProcessor(SampleProcessor):
    """Text and Visual-G: every image gets the same prompts, and is encoded once for all chunks."""

    chunks: Sequence[LabelledPrompts]
    top_k: int

    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[ImagePredictions]:
        views = [view for image in images for view in image.make_views(0)]
        is_visual = isinstance(self.chunks[0].prompts, Tensor)
        parts: list[list[np.ndarray]] = [[] for _ in images]
        for indices, encodings in encode_in_batches(views, {"visual" if is_visual else "text"}):
            for chunk in self.chunks:
                selections = _predict_top_k(self.predictor, encodings, [chunk] * len(indices), self.top_k)
                for index, rows in zip(indices, selections, strict=True):
                    parts[index].append(rows)
        return [ImagePredictions(np.concatenate(image_parts)) for image_parts in parts]


@dataclass(frozen=True)
class VisualIProcessor(SampleProcessor):
    """Visual-I: the prompts are one box of each class in the image itself."""

    predictor: VisualPredictor
    seed: int
    top_k: int

    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[ImagePredictions]:
        boxes = [sample.annotations().boxes for sample in items]
        examples = list(map(self._sample_examples, items, boxes, strict=True))
        predictions = [ImagePredictions(np.empty(0, DETECTION_DTYPE)) for _ in items]
        prompted = [index for index in range(len(items)) if examples[index]]
        views = [view for index in prompted for view in images[index].make_views(0)]
        for view_indices, encodings in encode_in_batches(views, {"visual"}):
            indices = [prompted[view_index] for view_index in view_indices]
            example_boxes = [torch.from_numpy(boxes[index][examples[index]]).split(1) for index in indices]
            labels = [items[index].labels[examples[index]].tolist() for index in indices]
            vectors = self.predictor.embed_batch(encodings, example_boxes)
            prompts = list(map(LabelledPrompts, vectors, labels, strict=True))
            selections = _predict_top_k(self.predictor, encodings, prompts, self.top_k)
            for index, rows in zip(indices, selections, strict=True):
                predictions[index] = ImagePredictions(rows, examples[index])
        return predictions

    def _sample_examples(self, sample: Sample, boxes: np.ndarray) -> list[int]:
        """Return one box index for each class. It depends on the seed and the image's name, not on its batch."""
        rng = np.random.default_rng([self.seed, zlib.crc32(ascii(sample.name).encode())])
        is_usable = (boxes[:, 2:] - boxes[:, :2]).min(1) >= 1
        labels = np.unique(sample.labels[is_usable])
        return [int(rng.choice(np.flatnonzero(is_usable & (sample.labels == label)))) for label in labels]


@dataclass(frozen=True)
class BankProcessor(SampleProcessor):
    """Visual-G with a bank that is fitted, tiled or has negatives: `detect`'s post-processing, with no threshold."""

    prompts: Prompts
    class_names: Sequence[str]

    @property
    def tile_size(self) -> int:
        return self.prompts.tile_size

    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[ImagePredictions]:
        results = detect_batch(images, self.prompts, multi_label=True)
        return [ImagePredictions(make_detection_rows(detections, 0, self.class_names)) for detections in results]


@dataclass(frozen=True)
class HeldOutProcessor(SampleProcessor):
    """Visual-G: applies `inner` to the images whose pixels are not among the bank's examples."""

    inner: SampleProcessor
    example_digests: Container[str]

    @property
    def tile_size(self) -> int:
        return self.inner.tile_size

    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[ImagePredictions]:
        predictions = [ImagePredictions(np.empty(0, DETECTION_DTYPE), is_example_image=True)] * len(items)
        if indices := [index for index, image in enumerate(images) if image.digest not in self.example_digests]:
            results = self.inner.process_batch([items[i] for i in indices], [images[i] for i in indices])
            for index, result in zip(indices, results, strict=True):
                predictions[index] = result
        return predictions


def make_text_chunks(dataset: Dataset) -> list[LabelledPrompts]:
    phrases = [
        Caption(c.caption[1], c.caption[0], c.caption[2]) if c.caption else clean_class_name(c.name)
        for c in dataset.categories
    ]
    chunks = _split_labels(dataset, range(len(phrases)))
    return [LabelledPrompts([phrases[label] for label in labels], labels) for labels in chunks]


def make_visual_chunks(dataset: Dataset, vector_by_label: Mapping[int, Tensor]) -> list[LabelledPrompts]:
    chunks = _split_labels(dataset, sorted(vector_by_label))
    return [LabelledPrompts(torch.stack([vector_by_label[label] for label in labels]), labels) for labels in chunks]


def _split_labels(dataset: Dataset, labels: Sequence[int]) -> list[list[int]]:
    """A class without a prompt shortens its chunk, and moves no other class."""
    if not dataset.federated:
        return [list(labels)]
    return [list(chunk) for _, chunk in groupby(labels, lambda label: label // CLASSES_PER_CHUNK)]


def _predict_top_k(
    predictor: Predictor, encodings: Sequence[Any], prompts: Sequence[LabelledPrompts], top_k: int
) -> list[np.ndarray]:
    """Return each image's `top_k` (query, class) pairs over all of its forward passes, best first."""
    parts = [[np.empty(0, DETECTION_DTYPE)] for _ in encodings]
    for batch in predictor.predict_batch(encodings, [image_prompts.prompts for image_prompts in prompts]):
        for index, selected in zip(batch.image_indices, select_top_k(batch, top_k), strict=True):
            rows = np.zeros(len(selected.scores), DETECTION_DTYPE)
            rows["label"] = np.take(prompts[index].labels, selected.labels.numpy())
            rows["score"] = selected.scores.numpy()
            rows["box"] = selected.boxes.numpy()
            parts[index].append(rows)
    return [rows[np.argsort(-rows["score"], kind="stable")[:top_k]] for rows in map(np.concatenate, parts)]
