"""The Curator: it builds the knowledge base from labelled boxes, and extends it from unlabelled images."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_agentdet.agents import CLIP_THRESHOLD, FrozenEncoders, Pinner, Scout, make_global_phrase
from petdino_agentdet.blackboard import Blackboard, ImageFeatures
from petdino_agentdet.knowledge_base import NO_ATTRIBUTE, Entries, Header, KnowledgeBase
from petdino_agentdet.regions import get_normalized_boxes, pool_regions
from petdino_core.data import Dataset, read_image
from petdino_core.errors import PetDinoError
from petdino_core.progress import ProgressTracker, no_progress
from petdino_core.runtime import Runtime
from petdino_core.structures import make_distinct_phrases

logger = logging.getLogger(__name__)

_PREFETCH_COUNT = 2


def read_attributes(path: Path, class_names: Sequence[str]) -> tuple[tuple[int, str], ...]:
    """Parse lines like `horse: a long mane, hooves` into (label, phrase) pairs, after each class's global phrase."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise PetDinoError(f"--attributes {path} is not UTF-8 text; save it as UTF-8.") from error
    class_phrases = make_distinct_phrases(class_names)
    labels = {name.casefold(): label for names in (class_phrases, class_names) for label, name in enumerate(names)}
    phrases = [(label, make_global_phrase(name)) for label, name in enumerate(class_phrases)]
    for line_number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, colon, attribute_list = (" ".join(part.split()) for part in line.partition(":"))
        if not colon or (label := labels.get(name.casefold())) is None:
            raise PetDinoError(
                f"{path}, line {line_number}: begin with a class name and a colon, as in '{class_names[0]}: ...'."
            )
        attributes = (part.strip(" .") for part in re.split("[,;]", attribute_list))
        phrases += [(label, f"{class_phrases[label]}: {attribute}") for attribute in attributes if attribute]
    return tuple(dict.fromkeys(phrases))


@dataclass(frozen=True)
class Gate:
    """The thresholds that a region of an unlabelled image must all reach to enter the knowledge base."""

    entry_threshold: float = 0.8
    class_mean_threshold: float = 0.7
    attribute_threshold: float = CLIP_THRESHOLD
    scout_threshold: float = 0.5
    """A class to which Scout gives a lower probability is not updated."""

    def compute_mask(self, entry_scores: Tensor, mean_scores: Tensor, attribute_scores: Tensor | None) -> Tensor:
        """Return which regions pass. `attribute_scores` is None for a knowledge base without phrases."""
        mask = (entry_scores >= self.entry_threshold) & (mean_scores >= self.class_mean_threshold)
        return mask if attribute_scores is None else mask & (attribute_scores >= self.attribute_threshold)


@dataclass(eq=False)
class Curator:
    knowledge_base: KnowledgeBase
    encoders: FrozenEncoders
    gate: Gate = Gate()
    skipped: list[str] = field(default_factory=list)
    """An error message for each unreadable image."""

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        header: Header,
        runtime: Runtime,
        base_box_count: int = 64,
        progress: ProgressTracker = no_progress,
    ) -> Curator:
        """Build a knowledge base from the shots of each novel class, and up to `base_box_count` boxes of each other."""
        boxes_by_image: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for label, selection in header.few_shot.sample_boxes(dataset, base_box_count).items():
            for image_index, box_indices in selection.items():
                boxes_by_image[image_index] += [(label, box_index) for box_index in box_indices]
        encoders = FrozenEncoders.load(header, runtime)
        phrases = [phrase for _, phrase in header.phrases]
        phrase_embeddings = encoders.clip.embed_phrases(phrases) if encoders.clip else torch.zeros(0, 0)
        class_sums = torch.zeros(len(header.class_names), encoders.dino.width)
        no_entries = Entries.make_empty(encoders.dino.width)
        curator = cls(KnowledgeBase(header, no_entries, class_sums, phrase_embeddings), encoders)

        tables = []
        for image_index, labelled in curator._load_images(
            lambda index: dataset[index].load(), sorted(boxes_by_image), progress, "Embedding boxes"
        ):
            features = ImageFeatures(labelled.image)
            boxes = get_normalized_boxes(labelled)
            for label, box_index in boxes_by_image[image_index]:
                regions = encoders.proposer.propose_regions(labelled.image, boxes[box_index])
                tables.append(curator._make_entries(features, regions, label))
                class_sums[label] += tables[-1].embeddings[0]  # The first region is the whole box.
        if not tables:
            raise PetDinoError(f"{dataset.name} ({dataset.split}) has no readable box to build a knowledge base from.")

        entries = Entries.concatenate(tables)
        class_means = F.normalize(class_sums)
        if encoders.clip:
            entries = entries[entries.scores >= CLIP_THRESHOLD]
        else:
            entries = replace(entries, scores=(entries.embeddings * class_means[entries.labels]).sum(1))
        curator.knowledge_base = KnowledgeBase(
            header, entries.keep_top_k(header.capacity), class_means, phrase_embeddings
        )
        return curator

    def add_images(self, paths: Sequence[Path], progress: ProgressTracker = no_progress) -> int:
        """Extend the knowledge base from unlabelled images, and return the number of regions that passed the gate."""
        accepted_count = 0
        for _, image in self._load_images(read_image, paths, progress, "Matching regions"):
            blackboard = Blackboard(ImageFeatures(image), self.knowledge_base.header.class_names)
            scout = Scout(self.knowledge_base, self.encoders, self.gate.scout_threshold)
            pinner = Pinner(self.knowledge_base, self.encoders)
            blackboard.run_agents(cues=scout, references=pinner, accepted_count=self)
            accepted_count += blackboard.accepted_count.result()
        return accepted_count

    def __call__(self, blackboard: Blackboard) -> int:
        """Add the regions that pass the gate, for the classes that both Scout and Pinner posted."""
        names = [name for name in blackboard.cues.result() if name in blackboard.references.result()]
        features = blackboard.features
        header = self.knowledge_base.header
        existing = self.knowledge_base.entries
        if (existing.image_digests == features.digest).any():
            return 0
        accepted = []
        for label in map(header.class_names.index, names):
            candidates = self._make_entries(features, features.get_regions(self.encoders.proposer), label)
            entry_scores = (candidates.embeddings @ existing.embeddings[existing.labels == label].T).amax(1)
            mean_scores = candidates.embeddings @ self.knowledge_base.class_means[label]
            attribute_scores = candidates.scores if self.encoders.clip else None
            accepted.append(candidates[self.gate.compute_mask(entry_scores, mean_scores, attribute_scores)])
        entries = Entries.concatenate([existing, *accepted]).keep_top_k(header.capacity)
        self.knowledge_base = replace(self.knowledge_base, entries=entries)
        return sum(map(len, accepted))

    def _make_entries(self, features: ImageFeatures, regions: Tensor, label: int) -> Entries:
        """Embed `regions`, and assign each to the most similar attribute phrase of the class `label`."""
        embeddings = pool_regions(features.get_patches(self.encoders.dino), regions)
        labels = torch.full((len(regions),), label)
        if clip := self.encoders.clip:
            phrase_labels = torch.tensor([phrase_label for phrase_label, _ in self.knowledge_base.header.phrases])
            similarities = clip.embed_regions(features.image, regions) @ self.knowledge_base.phrase_embeddings.T
            scores, attribute_indices = similarities.masked_fill(phrase_labels != label, -1).max(1)
        else:
            scores = embeddings @ self.knowledge_base.class_means[label]
            attribute_indices = torch.full_like(labels, NO_ATTRIBUTE)
        return Entries(labels, embeddings, attribute_indices, scores, regions, torch.full_like(labels, features.digest))

    def _load_images[T, R](
        self, load_image: Callable[[T], R], items: Sequence[T], progress: ProgressTracker, description: str
    ) -> Iterator[tuple[T, R]]:
        """Yield each item with its image, prefetched in threads. An unreadable image is added to `skipped`."""

        def try_load_image(item: T) -> tuple[T, R | PetDinoError]:
            try:
                return item, load_image(item)
            except PetDinoError as error:
                return item, error

        with ThreadPoolExecutor(_PREFETCH_COUNT) as pool:
            results = pool.map(try_load_image, items, buffersize=_PREFETCH_COUNT)
            for item, result in progress(results, description, len(items)):
                if isinstance(result, PetDinoError):
                    logger.warning("Skipped: %s", result)
                    self.skipped.append(str(result))
                else:
                    yield item, result
