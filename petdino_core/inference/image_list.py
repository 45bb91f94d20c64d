"""Detects in a list of images, through the pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from petdino_core.data.images import ImageLike
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle, open_handle
from petdino_core.inference.interface import Predictor
from petdino_core.inference.pipeline import Skipped, run_pipeline
from petdino_core.inference.prompts import Prompts
from petdino_core.structures.detections import Detections


@dataclass(frozen=True, eq=False)
class PromptProcessor:
    """A base class for processors that apply the same prompts to every image."""

    prompts: Prompts

    @property
    def predictor(self) -> Predictor:
        return self.prompts.predictor

    @property
    def tile_size(self) -> int:
        return self.prompts.tile_size


class _ImageProcessor(PromptProcessor):
    def open_image(self, item: ImageLike | ImageHandle) -> ImageHandle:
        return open_handle(self.predictor, item, cache_size=0)

    def process_batch(self, items: Sequence[object], images: Sequence[ImageHandle]) -> list[Detections]:
        return detect_batch(images, self.prompts)


def detect_images(images: Sequence[ImageLike | ImageHandle], prompts: Prompts) -> Iterator[Detections]:
    """Yield each image's detections with no threshold. An unreadable image raises its error."""
    with closing(run_pipeline(images, _ImageProcessor(prompts))) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Skipped):
                raise outcome.error
            yield outcome.result
