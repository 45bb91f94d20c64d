"""The batched interface that inference needs from a model. `Detector` and `Promptable` implement it."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from PIL import Image
from torch import Tensor

from petdino_core.errors import PetDinoError
from petdino_core.runtime import Runtime

logger = logging.getLogger(__name__)

type PromptKind = Literal["text", "visual"]
type PromptInput = Sequence[str] | Tensor
"""Phrases, or visual prompts [P, D]."""


@dataclass(frozen=True, eq=False)
class CandidateBatch:
    """The unfiltered output of one forward pass, in float32, on any one device."""

    image_indices: Sequence[int]
    """[B] indices into the `encodings` argument."""
    boxes: Tensor
    """[B, Q, 4] x1, y1, x2, y2 in each image's pixels."""
    scores: Tensor
    """[B, Q, P] from 0 to 1, and 0 for a padded prompt."""
    labels: Tensor
    """[B, P] the index of each prompt among those given for its image, or -1 for padding."""
    features: Tensor | None = None
    """[B, Q, F] on the visual route: the input of `VisualPredictor.score`."""


class Predictor(Protocol):
    """`Detector` documents each member."""

    name: str
    fingerprint: str
    configuration: str
    prompt_kinds: frozenset[PromptKind]
    threshold: float
    runtime: Runtime
    encoding_bytes: int
    max_batch_size: int

    def optimize_for_job(self, image_count: int) -> None: ...
    def get_scoring_variant(self, prompts: Tensor) -> str: ...
    def get_batch_key(self, size_wh: tuple[int, int]) -> Hashable: ...
    def preprocess_image(self, image: Image.Image) -> Any: ...
    def encode_batch(self, inputs: Sequence[Any], prompt_kinds: Set[PromptKind]) -> list[Any]: ...
    def predict_batch(self, encodings: Sequence[Any], prompts: Sequence[PromptInput]) -> Iterator[CandidateBatch]: ...
    def remarks(self) -> list[str]: ...


class VisualPredictor(Predictor, Protocol):
    """`Promptable` documents each member."""

    def embed_batch(self, encodings: Sequence[Any], boxes: Sequence[Sequence[Tensor]]) -> list[Tensor]: ...
    def score(self, features: Tensor, prompts: Tensor) -> Tensor: ...


def get_batch_size(predictor: Predictor) -> int:
    return predictor.runtime.batch_size or predictor.max_batch_size


def retry_with_smaller_batches[R](predictor: Predictor, function: Callable[[], R]) -> R:
    """Call `function`, halving the predictor's batch size for good each time the device runs out of memory."""
    while True:
        try:
            return function()
        except torch.OutOfMemoryError as error:
            device, batch_size = predictor.runtime.device, get_batch_size(predictor) // 2
            if not batch_size:
                raise PetDinoError(
                    f"{device} is out of memory at --batch-size 1; free some, or give another --device or --model."
                ) from error
            logger.warning("%s is out of memory; continuing with --batch-size %d.", device, batch_size)
            predictor.runtime = replace(predictor.runtime, batch_size=batch_size)
