"""Converting labelled images to augmented prompts for the Judge, with their target boxes."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_agentdet.agents import FrozenEncoders, Pinner, Scout
from petdino_agentdet.blackboard import ImageFeatures, References
from petdino_agentdet.box_tokens import END, compute_frame, encode_boxes
from petdino_agentdet.knowledge_base import KnowledgeBase
from petdino_agentdet.network import JudgePrompt
from petdino_agentdet.pretrained import VisionEncoder
from petdino_agentdet.recipe import Recipe
from petdino_agentdet.regions import FULL_IMAGE_BOX, compute_coverage, get_normalized_boxes
from petdino_core.data import Dataset
from petdino_core.errors import PetDinoError
from petdino_core.structures import compute_area, make_distinct_phrases
from petdino_core.training import MicroBatchIndices

_HARD_NEGATIVE_COUNT = 4
_MIN_VISIBLE_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class TrainingSample:
    prompt: JudgePrompt
    boxes: Tensor
    """[N, 4] the target boxes, largest first."""

    def make_target_tokens(self, max_box_count: int) -> Tensor:
        """A refinement has no END token, and neither does a sequence with more than `max_box_count` boxes."""
        tokens = F.pad(encode_boxes(self.boxes, self.prompt.frame).flatten(), (0, 1), value=END)
        max_length = 4 if self.prompt.draft_box is not None else 4 * max_box_count + 1
        return tokens[:max_length]

    def make_target_mask(self) -> Tensor:
        """Return [G, G]: the fraction of each patch that the target boxes cover."""
        return compute_coverage(self.boxes, self.prompt.patches.shape[1]).sum(0).clamp(max=1)


@dataclass
class SampleBatch:
    samples: list[TrainingSample] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def weight(self) -> float:
        return len(self.samples)


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """The frozen models' outputs for a training image, with its annotations."""

    patches: Tensor
    frame: Tensor
    boxes_by_name: dict[str, Tensor]
    hard_negatives: list[str]
    """The absent classes with Scout's highest scores, in ascending order."""
    references: dict[str, References]


class SampleBuilder:
    """Makes a prompt for every base class in an image, and for a novel class only in the images of its shots."""

    def __init__(
        self,
        dataset: Dataset,
        knowledge_base: KnowledgeBase,
        encoders: FrozenEncoders,
        judge_encoder: VisionEncoder,
        recipe: Recipe,
    ) -> None:
        self.dataset = dataset
        self.judge_encoder = judge_encoder
        self.recipe = recipe
        self.scout = Scout(knowledge_base, encoders, threshold=0)
        self.pinner = Pinner(knowledge_base, encoders)
        self.names = make_distinct_phrases(dataset.class_names)
        self.shots = knowledge_base.header.few_shot.sample_boxes(dataset)
        self.base_labels = [label for label, name in enumerate(self.names) if label not in self.shots and name.strip()]
        images_by_class = dataset.group_images_by_class()
        base_images = {index for label in self.base_labels for index in images_by_class[label].tolist()}
        self.image_indices = sorted(base_images.union(*self.shots.values()))
        if not self.image_indices:
            raise PetDinoError(f"{dataset.name} ({dataset.split}) has no boxes to train on.")
        self._cache: dict[int, EncodedImage] = {}

    def load_batch(self, micro_batch: MicroBatchIndices) -> SampleBatch:
        batch = SampleBatch()
        rng = np.random.default_rng(micro_batch.seed)
        for index in micro_batch.indices:
            try:
                batch.samples += self._make_samples(self.encode_image(self.image_indices[index]), rng)
            except PetDinoError as error:
                batch.skipped.append(str(error))
        return batch

    def encode_image(self, image_index: int) -> EncodedImage:
        if cached := self._cache.get(image_index):
            return cached
        sample = self.dataset[image_index]
        labelled = sample.load()
        features = ImageFeatures(labelled.image)
        boxes = get_normalized_boxes(labelled)
        present_labels = set(sample.labels.tolist())
        rows_by_label = {
            label: np.flatnonzero((sample.labels == label) & ~sample.crowd)
            for label in self.base_labels
            if label in present_labels
        }
        rows_by_label |= {label: shots[image_index] for label, shots in self.shots.items() if image_index in shots}
        boxes_by_name = {self.names[label]: boxes[rows.tolist()] for label, rows in rows_by_label.items() if len(rows)}

        absent_labels = set(sample.negatives.tolist() if self.dataset.federated else self.base_labels) - present_labels
        absent_names = [self.names[label] for label in self.base_labels if label in absent_labels]
        scout_scores = dict(zip(self.names, self.scout.score_classes(features, self.names), strict=True))
        hard_negatives = sorted(absent_names, key=scout_scores.__getitem__)[-_HARD_NEGATIVE_COUNT:]

        # Entries from this image would leak its targets.
        entries = self.pinner.knowledge_base.entries
        entries = entries[entries.image_digests != features.digest]
        references = self.pinner.retrieve_references(features, [*boxes_by_name, *hard_negatives], entries)

        patches = features.get_patches(self.judge_encoder).half()
        encoded = EncodedImage(patches, compute_frame(labelled.image.size), boxes_by_name, hard_negatives, references)
        if len(self._cache) * patches.nbytes < self.recipe.cache_gigabytes * 1e9:
            self._cache[image_index] = encoded
        return encoded

    def _make_samples(self, encoded: EncodedImage, rng: np.random.Generator) -> list[TrainingSample]:
        window = sample_window(rng)
        patches = crop_maps(encoded.patches.float(), window)
        frame = encoded.frame * (window[2:] - window[:2]).abs().repeat(2)
        targets = {name: crop_boxes(boxes, window) for name, boxes in encoded.boxes_by_name.items()}
        targets = {name: boxes for name, boxes in targets.items() if len(boxes)}
        if negatives := encoded.hard_negatives:
            negative_index = int(len(negatives) * rng.random() ** 0.5)  # The square root favours the hardest.
            targets[negatives[negative_index]] = torch.zeros(0, 4)
        samples = []
        for name, boxes in targets.items():
            prompt = JudgePrompt(name, patches, frame / frame.max())
            if len(boxes) and rng.random() < self.recipe.refinements:
                box = boxes[rng.integers(min(len(boxes), self.recipe.most_boxes))]
                samples.append(TrainingSample(replace(prompt, draft_box=_jitter_box(box, rng)), box[None]))
            if rng.random() >= self.recipe.references_dropped and name in encoded.references:
                prompt = replace(prompt, references=_crop_references(encoded.references[name], window))
            samples.append(TrainingSample(prompt, boxes))
        return samples


def sample_window(rng: np.random.Generator) -> Tensor:
    """Return a scaled and shifted crop [4], flipped if x2 < x1. It applies to cached patches, without re-encoding."""
    size_wh = np.ones(2)
    if rng.random() < 0.7:
        size_wh = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-0.12, 0.12, 2))
    top_left = (1 - size_wh) * rng.random(2)
    window = torch.tensor([*top_left, *(top_left + size_wh)], dtype=torch.float32)
    return window[[2, 1, 0, 3]] if rng.random() < 0.5 else window


def crop_maps(maps: Tensor, window: Tensor) -> Tensor:
    """Resample `maps` with zero padding, by nearest neighbour: interpolated features would be out of distribution."""
    grid_size = maps.shape[1]
    centres = window[:2, None] + (window[2:] - window[:2])[:, None] * (torch.arange(grid_size) + 0.5) / grid_size
    columns, rows = (centres * grid_size).floor().long().clamp(-1, grid_size)
    return F.pad(maps, (0, 1, 0, 1))[:, rows[:, None], columns]


def crop_boxes(boxes: Tensor, window: Tensor) -> Tensor:
    """Return the boxes that remain visible in `window`, clipped to it, largest first."""
    transformed = _transform_boxes(boxes, window)
    clipped = transformed.clamp(0, 1)
    visible = clipped[compute_area(clipped) >= _MIN_VISIBLE_FRACTION * compute_area(transformed)]
    return visible[compute_area(visible).argsort(descending=True)]


def _crop_references(references: References, window: Tensor) -> References:
    boxes = _transform_boxes(references.boxes, window).clamp(0, 1)
    return References(references.vectors, boxes, crop_maps(references.similarity_maps, window))


def _transform_boxes(boxes: Tensor, window: Tensor) -> Tensor:
    """Normalize `boxes` to `window`, with sorted corners."""
    corners = (boxes.view(-1, 2, 2) - window[:2]) / (window[2:] - window[:2])
    return corners.sort(1).values.flatten(1)


def _jitter_box(box: Tensor, rng: np.random.Generator) -> Tensor:
    noise_std = 0.03 + 0.15 * (box[2:] - box[:2]).repeat(2)
    noisy_box = box + noise_std * torch.from_numpy(rng.normal(size=4)).float()
    return _transform_boxes(noisy_box, FULL_IMAGE_BOX)[0].clamp(0, 1)
