"""The classes to detect: names, a bank, or both, each class by its own route."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from petdino_core.bank import Bank
from petdino_core.errors import UsageError
from petdino_core.inference.adaptation import LoadedAdaptation
from petdino_core.inference.interface import Predictor, PromptInput, PromptKind
from petdino_core.inference.tiling import check_tile_size
from petdino_core.structures.phrases import make_distinct_phrases


@dataclass(frozen=True, eq=False)
class Route:
    """The prompts of one kind, sorted by class name so that results do not depend on the order given."""

    kind: PromptKind
    prompts: PromptInput
    labels: Tensor
    """[P] each prompt's index in `Prompts.class_names`."""
    bank: Bank | None = None
    adaptation: LoadedAdaptation | None = None


@dataclass(frozen=True, eq=False)
class Prompts:
    """Validated for one detector, and reusable for any number of images. `Detector.prepare` creates them."""

    predictor: Predictor
    names: Sequence[str] = ()
    bank: Bank | None = None
    forced_tile_size: int | None = None
    """A tile's side in pixels, or 0 for no tiles. Default: the bank's."""

    def __post_init__(self) -> None:
        check_tile_size(self.forced_tile_size)
        if not self.names and self.bank is None:
            raise UsageError("Nothing to look for; give class names, a bank or example boxes.")
        if self.names and "text" not in self.predictor.prompt_kinds:
            raise UsageError(f"The model {self.predictor.name} reads no names; give example boxes or a bank.")
        if not all(isinstance(name, str) and name.strip() for name in self.names):
            raise UsageError("A class name is blank, or is not a string.")
        counts = Counter(self.names)
        if self.bank is not None:
            self.bank.check_fingerprint(self.predictor.fingerprint, self.predictor.name)
            counts.update(self.bank.class_names[label] for label in self.bank.prompted_labels.tolist())
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise UsageError(f"The class {duplicates[0]!r} is given twice; give it once, by name or by examples.")

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The bank's classes, followed by `names`."""
        return tuple(dict.fromkeys([*(self.bank.class_names if self.bank else ()), *self.names]))

    @property
    def tile_size(self) -> int:
        if self.forced_tile_size is not None:
            return self.forced_tile_size
        return self.bank.tile if self.bank else 0

    @cached_property
    def thresholds(self) -> np.ndarray:
        """[C] the lowest score of each class: the bank's, or else the model's default."""
        stored = self.bank.thresholds if self.bank else {}
        return np.array([stored.get(name, self.predictor.threshold) for name in self.class_names])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what determines the candidates, which excludes thresholds and the order of names. Runs store it."""
        parts: list[object] = [sorted(self.names), self.tile_size, self.forced_tile_size == 0]
        if bank := self.bank:
            # The marks stand for their vectors, whose last digits change with the number of threads.
            parts += [bank.fingerprint, bank.class_names, bank.kind, bank.tile, bank.labels.tolist()]
            parts += [bank.sources.tolist(), [(origin.digest, repr(origin.marks)) for origin in bank.origins]]
            if bank.fitted is not None:
                parts.append(hashlib.sha256(bank.fitted.numpy().tobytes()).hexdigest())
            if bank.adaptation:
                parts.append(bank.adaptation.compute_digest())
            if variant := self.predictor.get_scoring_variant(bank.prompts):
                parts.append(variant)
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @cached_property
    def routes(self) -> list[Route]:
        routes = []
        if self.names:
            names = sorted(self.names)
            label_by_name = {name: label for label, name in enumerate(self.class_names)}
            routes.append(Route("text", make_distinct_phrases(names), torch.tensor([label_by_name[n] for n in names])))
        if self.bank:
            labels = self.bank.prompted_labels.tolist()
            order = sorted(range(len(labels)), key=lambda index: self.class_names[labels[index]])
            stored = self.bank.adaptation
            adaptation = LoadedAdaptation(stored, self.predictor.runtime) if stored else None
            prompts = self.bank.prompts[order]
            routes.append(Route("visual", prompts, self.bank.prompted_labels[order], self.bank, adaptation))
        return routes
