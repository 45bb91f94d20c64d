"""Each input's candidates: from the result store if it has them, and otherwise from the model."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from petdino_core.data.images import UnreadableImageError, read_header
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.image_list import PromptProcessor
from petdino_core.inference.pipeline import Skipped, run_pipeline
from petdino_core.inference.store import ResultStore, Table
from petdino_core.labelling.output_directory import get_cached_digest
from petdino_core.labelling.results import (
    ImageOutcome,
    ImageResult,
    PackedCandidates,
    ResultBuilder,
    SkippedImage,
    pack_candidates,
)
from petdino_core.labelling.segmentation import MaskStore


@dataclass(frozen=True, eq=False)
class DetectionProcessor(PromptProcessor):
    """The pipeline's processor for images named relative to `root`."""

    root: Path
    builder: ResultBuilder
    candidates: Table
    """`PackedCandidates` by file digest, so that a renamed or copied image is a cache hit."""
    digests: Table
    masks: MaskStore | None = None

    def open_image(self, item: str) -> ImageHandle:
        return ImageHandle(self.predictor, self.root / item, cache_size=0)

    def process_batch(self, items: Sequence[str], images: Sequence[ImageHandle]) -> list[PackedCandidates]:
        pairs = zip(detect_batch(images, self.prompts), images, strict=True)
        return [pack_candidates(detections, image.size, self.builder.thresholds.min()) for detections, image in pairs]

    def process_images(self, names: Sequence[str]) -> Generator[tuple[ImageOutcome, ImageHandle | None]]:
        """Yield each image's outcome in order, with its handle if the model ran on it."""
        store = ResultStore(self.candidates, self._get_cache_key, encode=dict, decode=self._check_reusable)
        with closing(run_pipeline(names, self, store)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Skipped):
                    yield SkippedImage.from_error(outcome.item, outcome.error), None
                    continue
                try:
                    result: ImageOutcome = self.load_result(outcome.item, outcome.image)
                except UnreadableImageError as error:
                    result = SkippedImage.from_error(outcome.item, error)
                yield result, outcome.image

    def load_result(self, name: str, image: ImageHandle | None = None) -> ImageResult:
        """Return the result of an image whose candidates are stored, computing any mask that is not.

        `image` is its handle if the model has just run on it.
        """
        _, digest = self.digests[str(self.root / name)]
        result = self.builder.build_result(name, digest, self.candidates[digest], is_reused=image is None)
        if self.masks is None:
            return result
        boxes = [box.corners for box in result.boxes]
        masks = self.masks.get_masks(digest, result.size, boxes, lambda: (image or self.open_image(name)).load_pixels())
        return replace(result, masks=masks)

    def _get_cache_key(self, name: str) -> str:
        read_header(self.root / name)  # Rejects a huge or unreadable file before all of it is hashed.
        return get_cached_digest(self.digests, self.root / name)

    def _check_reusable(self, packed: PackedCandidates) -> PackedCandidates | None:
        return packed if packed["dropped"] < self.builder.thresholds.min() else None
