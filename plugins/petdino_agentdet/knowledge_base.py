"""The knowledge base: embedded object regions, each with the attribute that it matched, in one safetensors file."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from pydantic import BaseModel, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from petdino_agentdet.few_shot import FewShotSplit
from petdino_core.errors import PetDinoError
from petdino_core.files import check_format_version, write_atomically
from petdino_core.structures import TensorTable, clean_class_name

FORMAT_VERSION = 2
"""Version 2 adds `sam`. A knowledge base without it is written as version 1, which keeps its fingerprint."""
NO_ATTRIBUTE = -1
_STORED_KEYS = {
    "labels": "labels",
    "embeddings": "looks",
    "attribute_indices": "attributes",
    "scores": "scores",
    "boxes": "rectangles",
    "image_digests": "sources",
}
"""The file's tensor name for each field of `Entries`."""


@dataclass(frozen=True, eq=False)
class Entries(TensorTable):
    """One row for each region."""

    labels: Tensor
    embeddings: Tensor
    """[N, D] DINOv2's embedding of the region."""
    attribute_indices: Tensor
    """An index into the header's `phrases`, or NO_ATTRIBUTE."""
    scores: Tensor
    """CLIP's similarity to that phrase or, without phrases, DINOv2's similarity to the class mean."""
    boxes: Tensor
    image_digests: Tensor
    """The digest of the source image."""

    @classmethod
    def make_empty(cls, embedding_width: int) -> Entries:
        return cls(
            labels=torch.zeros(0, dtype=torch.long),
            embeddings=torch.zeros(0, embedding_width),
            attribute_indices=torch.zeros(0, dtype=torch.long),
            scores=torch.zeros(0),
            boxes=torch.zeros(0, 4),
            image_digests=torch.zeros(0, dtype=torch.long),
        )

    def keep_top_k(self, capacity: int) -> Entries:
        """Keep each class's `capacity` best entries (the paper's last-place elimination). A tie keeps the earlier."""
        ranked = self[self.scores.argsort(descending=True, stable=True)]
        ranked = ranked[ranked.labels.argsort(stable=True)]
        rank_in_class = torch.arange(len(ranked)) - torch.searchsorted(ranked.labels, ranked.labels)
        return ranked[rank_in_class < capacity]


class Header(BaseModel, frozen=True):
    """The field names are keys of the file's metadata."""

    class_names: tuple[str, ...]
    phrases: tuple[tuple[int, str], ...] = ()
    """Pairs of a class's label and an attribute phrase."""
    dino: str
    clip: str | None = None
    side: PositiveInt = 224
    """The side of DINOv2's square input, in pixels."""
    capacity: PositiveInt = 50
    few_shot: FewShotSplit = FewShotSplit()
    sam: str | None = None
    """The SAM 2 model that proposes regions, or None for SLIC."""


@dataclass(frozen=True, eq=False)
class KnowledgeBase:
    header: Header
    entries: Entries
    class_means: Tensor
    """[C, D] the L2-normalized mean embedding of each class's example boxes, or zeros if it has none."""
    phrase_embeddings: Tensor
    """[A, K] CLIP's embedding of each phrase. Without phrases it is [0, 0]."""

    def get_label(self, name: str) -> int | None:
        """Look up a class that has examples, by its name as typed or as `detect` and `eval` clean it."""
        return self._labels_by_name.get(_normalize_name(name))

    @cached_property
    def _labels_by_name(self) -> dict[str, int]:
        classes = [(label, name) for label, name in enumerate(self.header.class_names) if self.class_means[label].any()]
        cleaned_labels = {clean_class_name(name).strip().casefold(): label for label, name in classes}
        return cleaned_labels | {_normalize_name(name): label for label, name in classes}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._serialize()).hexdigest()[:16]

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self._serialize())

    def _serialize(self) -> bytes:
        tensors = {key: getattr(self.entries, field) for field, key in _STORED_KEYS.items()}
        tensors |= {"means": self.class_means, "keys": self.phrase_embeddings}
        if self.header.sam:
            metadata = {"format_version": FORMAT_VERSION} | self.header.model_dump()
        else:
            metadata = {"format_version": 1} | self.header.model_dump(exclude={"sam"})
        return save({key: tensor.contiguous() for key, tensor in tensors.items()}, {"agentdet": json.dumps(metadata)})

    @classmethod
    def load(cls, path: Path) -> KnowledgeBase:
        try:
            with safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {})["agentdet"])
                check_format_version(path, metadata["format_version"], FORMAT_VERSION)
                entries = Entries(**{field: file.get_tensor(key) for field, key in _STORED_KEYS.items()})
                return cls(Header(**metadata), entries, file.get_tensor("means"), file.get_tensor("keys"))
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise PetDinoError(f"{path} is not a knowledge base; make one with `petdino agentdet build-kb`.") from error


def _normalize_name(name: str) -> str:
    return name.replace("_", " ").strip().casefold()
