"""Scout and Pinner, which need no training, and the frozen encoders that they share with the Curator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_agentdet.blackboard import Blackboard, ImageFeatures, References
from petdino_agentdet.knowledge_base import NO_ATTRIBUTE, Entries, Header, KnowledgeBase
from petdino_agentdet.pretrained import Clip, VisionEncoder
from petdino_agentdet.regions import RegionProposer, SamProposer, SlicProposer, pool_regions
from petdino_core.runtime import Runtime

CLIP_THRESHOLD = 0.22
"""The paper's threshold on CLIP's similarity."""
_CLASS_MEAN_THRESHOLD = 0.5
"""The threshold on DINOv2's similarity to a class mean. It is not from the paper."""
_REFERENCE_COUNT = 3


@dataclass(frozen=True, eq=False)
class FrozenEncoders:
    dino: VisionEncoder
    clip: Clip | None
    proposer: RegionProposer

    @classmethod
    def load(cls, header: Header, runtime: Runtime) -> FrozenEncoders:
        clip = Clip(header.clip, runtime) if header.clip else None
        proposer = SamProposer(header.sam, runtime) if header.sam else SlicProposer()
        return cls(VisionEncoder(header.dino, header.side, runtime), clip, proposer)

    def load_judge_encoder(self, source: str, input_size: int, runtime: Runtime) -> VisionEncoder:
        """Reuse `dino` if it has this `source` and `input_size`, so that an image is encoded once."""
        if source == self.dino.source and input_size == self.dino.input_size:
            return self.dino
        return VisionEncoder(source, input_size, runtime)


@dataclass(frozen=True, eq=False)
class Scout:
    knowledge_base: KnowledgeBase
    encoders: FrozenEncoders
    threshold: float

    def __call__(self, blackboard: Blackboard) -> dict[str, float]:
        scores = self.score_classes(blackboard.features, blackboard.names)
        return {name: score for name, score in zip(blackboard.names, scores, strict=True) if score >= self.threshold}

    def score_classes(self, features: ImageFeatures, names: Sequence[str]) -> list[float]:
        """Return each name's probability in its best crop. An unknown name gets 1, so that the Judge decides."""
        if clip := self.encoders.clip:
            phrase_embeddings = clip.embed_phrases([make_global_phrase(name) for name in names])
            similarities = clip.embed_regions(features.image, _make_crop_boxes(2)) @ phrase_embeddings.T
            return _compute_max_probabilities(similarities, CLIP_THRESHOLD, logit_scale=100)
        crop_embeddings = pool_regions(features.get_patches(self.encoders.dino), _make_crop_boxes(3))
        similarities = crop_embeddings @ self.knowledge_base.class_means.T
        probabilities = _compute_max_probabilities(similarities, _CLASS_MEAN_THRESHOLD, logit_scale=20)
        return [1.0 if label is None else probabilities[label] for label in map(self.knowledge_base.get_label, names)]


def make_global_phrase(name: str) -> str:
    return f"a photo of a {name}"


@cache
def _make_crop_boxes(scale_count: int) -> Tensor:
    """Return crops with sides of 1, 1/2, 1/4 and so on, at several offsets, and aspect ratios from 1/2 to 2."""
    spans = []
    for scale in range(scale_count):
        length = 0.5**scale
        spans += [(float(start), length) for start in torch.linspace(0, 1 - length, 2 * scale + 1)]
    return torch.tensor([(x, y, x + w, y + h) for x, w in spans for y, h in spans if 0.5 <= w / h <= 2])


def _compute_max_probabilities(similarities: Tensor, background_similarity: float, logit_scale: float) -> list[float]:
    """Take a softmax over the classes and a background class in each crop, then each class's maximum over crops."""
    logits = logit_scale * F.pad(similarities, (0, 1), value=background_similarity)
    return logits.softmax(1).amax(0)[:-1].tolist()


@dataclass(frozen=True, eq=False)
class Pinner:
    knowledge_base: KnowledgeBase
    encoders: FrozenEncoders

    def __call__(self, blackboard: Blackboard) -> dict[str, References]:
        return self.retrieve_references(blackboard.features, blackboard.names, self.knowledge_base.entries)

    def retrieve_references(
        self, features: ImageFeatures, names: Sequence[str], entries: Entries
    ) -> dict[str, References]:
        """Return references for each name that has at least one of `entries`."""
        regions = features.get_regions(self.encoders.proposer)
        patches = features.get_patches(self.encoders.dino)
        region_similarities, nearest_regions = (entries.embeddings @ pool_regions(patches, regions).T).max(1)
        unit_patches = F.normalize(patches.flatten(1), dim=0)
        entry_maps = entries.embeddings @ unit_patches
        class_maps = entry_maps.new_zeros(len(self.knowledge_base.class_means) + 1, entry_maps.shape[1])
        class_maps.scatter_reduce_(0, entries.labels[:, None].expand_as(entry_maps), entry_maps, "amax")
        best_map, second_best_map = class_maps.topk(2, dim=0).values
        phrase_embeddings = F.pad(self.knowledge_base.phrase_embeddings, (0, 0, 0, 1))  # NO_ATTRIBUTE selects zeros.
        references = {}
        for name in names:
            label = self.knowledge_base.get_label(name)
            if label is None or not len(rows := (entries.labels == label).nonzero()[:, 0]):
                continue
            nearest_map = class_maps[label]
            mean_map = F.normalize(entries.embeddings[rows].mean(0), dim=0) @ unit_patches
            margin_map = nearest_map - torch.where(nearest_map < best_map, best_map, second_best_map)
            similarity_maps = torch.stack([nearest_map, mean_map, margin_map]).unflatten(1, patches.shape[1:])
            rows = rows[region_similarities[rows].argsort(descending=True)]
            rows = _deduplicate_attributes(rows, entries.attribute_indices[rows])[:_REFERENCE_COUNT]
            attribute_embeddings = phrase_embeddings[entries.attribute_indices[rows]]
            vectors = torch.cat([entries.embeddings[rows], attribute_embeddings, region_similarities[rows, None]], 1)
            references[name] = References(vectors, regions[nearest_regions[rows]], similarity_maps)
        return references


def _deduplicate_attributes(rows: Tensor, attribute_indices: Tensor) -> Tensor:
    """Keep the first of `rows` for each attribute, and every row that has none."""
    is_duplicate = (attribute_indices[:, None] == attribute_indices).tril(-1).any(1)
    return rows[~is_duplicate | (attribute_indices == NO_ATTRIBUTE)]
