"""The base classes of model plugins, which are also the interface that users call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

from PIL import Image
from torch import Tensor

from petdino_core.bank import Bank
from petdino_core.data.images import ImageLike
from petdino_core.errors import UsageError
from petdino_core.extraction import building
from petdino_core.extraction.example import Example
from petdino_core.extraction.sampling import ExampleSampler
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle, open_handle
from petdino_core.inference.image_list import detect_images
from petdino_core.inference.interface import CandidateBatch, PromptInput, PromptKind
from petdino_core.inference.prompts import Prompts
from petdino_core.progress import ProgressTracker, no_progress
from petdino_core.runtime import Runtime
from petdino_core.structures.detections import Detections
from petdino_core.structures.marks import BoxesByName, make_marks
lazy from petdino_core.data import Dataset

type AnyImage = ImageLike | ImageHandle
type AnyPrompts = Prompts | Bank | Path | BoxesByName | Sequence[str]


@dataclass(frozen=True, eq=False)
class Candidates:
    """The unfiltered output of one forward pass on one image, in float32 on the CPU."""

    boxes: Tensor
    """[Q, 4] x1, y1, x2, y2 in pixels, clipped to the image."""
    scores: Tensor
    """[Q, P] from 0 to 1, for the prompts of this pass."""
    labels: Tensor
    """[P] the index of each of those prompts among all that were given."""
    features: Tensor | None = None
    """[Q, F] on the visual route: the input of `Promptable.score`."""


class Detector(ABC):
    """A loaded model. A plugin sets the attributes and implements `encode` and `predict`.

    To process several images at once, it also raises `max_batch_size` and overrides the batched methods.
    """

    name: str
    """The value of `--model` that loads it."""
    fingerprint: str
    """Changes with the weights, and not with their location, the device or the precision."""
    configuration: str = ""
    """Any settings besides the weights that affect results, such as the input size. Cache keys include it."""
    prompt_kinds: frozenset[PromptKind]
    threshold: float
    """The lowest score kept when neither the user nor a bank sets one."""
    runtime: Runtime
    encoding_bytes: int = 150_000_000
    """The approximate size of one fully computed result of `encode`, which bounds caches."""
    max_batch_size: int = 1
    """The batch size when the user sets none."""

    @abstractmethod
    def encode(self, image: Image.Image) -> Any:
        """Encode an upright RGB image. The result is opaque, and may cache what later calls compute."""

    @abstractmethod
    def predict(self, encoded: Any, prompts: PromptInput) -> Iterator[Candidates]:
        """Score phrases, or visual prompts [P, D], in as many passes as the model needs."""

    def remarks(self) -> list[str]:
        """Return warnings about all predictions so far, such as dropped outputs, to show at the end of a run."""
        return []

    def optimize_for_job(self, image_count: int) -> None:  # noqa: B027
        """Called before a run over `image_count` images, or 0 if unknown, so that a long one can compile the model."""

    def get_scoring_variant(self, prompts: Tensor) -> str:
        """Name the method that scores these visual prompts, if it is not the default. Cache keys include it."""
        return ""

    def get_batch_key(self, size_wh: tuple[int, int]) -> Hashable:
        """Only images or tiles with equal keys share a batch."""
        return None

    def preprocess_image(self, image: Image.Image) -> Any:
        """Convert an image to an input of `encode_batch`. This runs in a worker thread."""
        return image

    def encode_batch(self, inputs: Sequence[Any], prompt_kinds: Set[PromptKind]) -> list[Any]:
        """Encode preprocessed images. Work for `prompt_kinds` may be done now, and for other kinds on first use."""
        return [self.encode(image) for image in inputs]

    def predict_batch(self, encodings: Sequence[Any], prompts: Sequence[PromptInput]) -> Iterator[CandidateBatch]:
        """Score each encoding against its own prompts, which are all of one kind."""
        for index, (encoding, image_prompts) in enumerate(zip(encodings, prompts, strict=True)):
            for output in self.predict(encoding, image_prompts):
                features = None if output.features is None else output.features[None]
                yield CandidateBatch([index], output.boxes[None], output.scores[None], output.labels[None], features)

    def open(self, image: AnyImage, cache_size: int | None = None) -> ImageHandle:
        """Decode an image for repeated use. It is encoded on first use, and keeps `cache_size` encodings."""
        handle = open_handle(self, image, cache_size)
        if handle is not image:
            handle.load_pixels()
        return handle

    def prepare(
        self,
        names: Sequence[str] = (),
        bank: Bank | None = None,
        boxes: BoxesByName | None = None,
        example: AnyImage | None = None,
        negatives: Any = (),
        tile: int | None = None,
    ) -> Prompts:
        """Validate and combine prompts once, for many images.

        `boxes` and `negatives` ("not this") are on the image `example`. `tile` is a tile's side in pixels, or 0 for no
        tiles. By default it is chosen from the size of the examples.
        """
        if boxes or len(negatives):
            if bank and boxes:
                raise UsageError("Give a bank or example boxes, not both; extract-prompts --add-to joins them.")
            if not bank and not boxes:
                raise UsageError('A "not this" box needs example boxes or a bank to be told apart from.')
            if example is None:
                raise UsageError("Example boxes need the image that they lie on.")
            examples = [Example(example, make_marks(boxes or {}, negatives))]
            bank = self.require_promptable().make_bank(examples, base=bank, tile=None if bank else tile)
        return Prompts(self, [names] if isinstance(names, str) else list(names), bank, tile)

    def as_prompts(self, prompts: AnyPrompts, example: AnyImage | None = None) -> Prompts:
        """Call `prepare` with prompts of any one kind, or a bank's path. Boxes are on the image `example`."""
        if isinstance(prompts, Prompts):
            return prompts if prompts.predictor is self else replace(prompts, predictor=self)
        if isinstance(prompts, Path) or (isinstance(prompts, str) and prompts.endswith(".safetensors")):
            return self.prepare(bank=Bank.load(prompts))
        if isinstance(prompts, Mapping):
            return self.prepare(boxes=prompts, example=example)
        return self.prepare(bank=prompts) if isinstance(prompts, Bank) else self.prepare(prompts)

    @overload
    def detect(self, image: AnyImage, prompts: AnyPrompts, threshold: float | None = None) -> Detections: ...

    @overload
    def detect(self, image: list[Any], prompts: AnyPrompts, threshold: float | None = None) -> list[Detections]: ...

    def detect(
        self, image: AnyImage | list[Any], prompts: AnyPrompts, threshold: float | None = None
    ) -> Detections | list[Detections]:
        """Detect names, a bank's classes, or objects like the boxes on this image. Each gets one box and one label.

        A list of images gives a list, and any boxes are on its first image. `threshold` defaults to the bank's for each
        class, or else to the model's.
        """
        if threshold is not None and not 0 <= threshold <= 1:
            raise UsageError(f"The threshold must be from 0 to 1, not {threshold}.")
        images = list(image) if isinstance(image, list | tuple) else [image]
        if not images:
            return []
        first = self.open(images[0], cache_size=None if isinstance(prompts, Mapping) else 0)
        prepared = self.as_prompts(prompts, first)

        def apply_thresholds(detections: Detections) -> Detections:
            thresholds = prepared.thresholds[detections.labels] if threshold is None else threshold
            return detections[detections.scores >= thresholds]

        if isinstance(image, list | tuple):
            return list(map(apply_thresholds, detect_images([first, *images[1:]], prepared)))
        return apply_thresholds(detect_batch([first], prepared)[0])

    def rank(self, image: AnyImage, prompts: Prompts | Bank) -> Detections:
        """Return the detections that AP is computed on: no threshold, and an object may have several labels."""
        return detect_batch([self.open(image, cache_size=0)], self.as_prompts(prompts), multi_label=True)[0]

    def require_promptable(self) -> Promptable:
        """Return this detector, or raise `UsageError` if it does not take example boxes."""
        if not isinstance(self, Promptable) or "visual" not in self.prompt_kinds:
            raise UsageError(
                f"The model {self.name} has not been trained to take example boxes; give names, or train it first."
            )
        return self


class Promptable(Detector):
    """A detector that makes visual prompts from example boxes. The mean of several prompts is a prompt."""

    @abstractmethod
    def embed(self, encoded: Any, boxes_by_class: Sequence[Tensor]) -> Tensor:
        """Turn each class's pixel boxes [K, 4] into one prompt, giving [C, D] in float32 on the CPU."""

    @abstractmethod
    def score(self, features: Tensor, prompts: Tensor) -> Tensor:
        """Return differentiable logits [Q, P] of candidates' features [Q, F] for prompts [P, D], on their device."""

    def embed_batch(self, encodings: Sequence[Any], boxes: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """Apply `embed` to each encoding and its own boxes."""
        return [self.embed(encoding, by_class) for encoding, by_class in zip(encodings, boxes, strict=True)]

    def make_bank(
        self,
        examples: Iterable[Example],
        class_names: Sequence[str] = (),
        *,
        base: Bank | None = None,
        fit: bool = False,
        adapt: bool = True,
        tile: int | None = None,
        progress: ProgressTracker = no_progress,
    ) -> Bank:
        """Pool examples by class name, adding to `base` if given. On images already encoded this takes milliseconds.

        With `fit`, also fit the prompts, train an adaptation if `adapt`, set thresholds and estimate the accuracy.
        `tile` is as in `prepare`.
        """
        return building.make_bank(self.require_promptable(), examples, class_names, base, fit, adapt, tile, progress)

    def extract_prompts(
        self,
        dataset: Dataset,
        shots: int = 16,
        seed: int = 0,
        *,
        fit: bool = True,
        adapt: bool = True,
        tile: int | None = None,
        base: Bank | None = None,
        negative_classes: Sequence[str] = (),
        background: bool = False,
        share_ranks: bool = False,
        progress: ProgressTracker = no_progress,
    ) -> Bank:
        """Make a bank from up to `shots` images of each class. Without `fit` it is the paper's mean, untiled.

        Boxes of `negative_classes` mean "not this". Images without a box are left out unless they are `background`.
        `adapt` is as in `make_bank`.
        With `share_ranks`, all ranks must call this, and each receives the same bank. Otherwise it never communicates.
        """
        sampler = ExampleSampler(dataset, shots, seed, negative_classes, background)
        return building.extract_bank(self.require_promptable(), sampler, base, fit, adapt, tile, share_ranks, progress)
