"""A run's annotated images and thumbnails, which are redrawn only when their content changes."""

import hashlib
from collections.abc import Collection, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from petdino_core.data.images import UnreadableImageError
from petdino_core.files import write_atomically
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.interface import get_batch_size
from petdino_core.inference.pipeline import BUFFER_BYTES, count_image_bytes, map_within_budget
from petdino_core.inference.store import Table
from petdino_core.labelling.processor import DetectionProcessor
from petdino_core.labelling.results import ImageOutcome, ImageResult, SkippedImage
from petdino_core.structures.drawing import DISPLAY_SIDE, downscale_image, draw_boxes

IMAGES_DIRECTORY = "pictures"
THUMBNAIL_SIDE = 480

type _Task = tuple[ImageOutcome, ImageHandle | None]


@dataclass(frozen=True, eq=False)
class AnnotatedImages:
    output_directory: Path
    stems: Mapping[str, str]
    """By input name."""
    content_digests: Table
    """By stem: a hash of what its files show, or None while they are being written."""

    def get_current_paths(self, result: ImageResult) -> list[str]:
        """Return the relative paths of the annotated image and its thumbnail, or none if missing or outdated."""
        stem = self.stems[result.name]
        exist = all((self.output_directory / path).exists() for path in _get_paths(stem))
        return _get_paths(stem) if exist and self.content_digests.get(stem) == _hash_content(result) else []

    def draw_outdated(self, tasks: Iterable[_Task], processor: DetectionProcessor) -> Generator[ImageOutcome]:
        """Yield each outcome once it is drawn. Worker threads draw while the model processes the next batch."""

        def draw_task(task: _Task) -> ImageOutcome:
            outcome, image = task
            try:
                if isinstance(outcome, ImageResult) and not self.get_current_paths(outcome):
                    self._draw_image(outcome, (image or processor.open_image(outcome.name)).load_pixels())
            except UnreadableImageError as error:
                return SkippedImage.from_error(outcome.name, error)
            finally:
                if image:
                    image.release_pixels()
            return outcome

        def draw_if_oversized(task: _Task) -> _Task:
            """An image that exceeds the buffer is drawn and released before the next is decoded."""
            return (draw_task(task), None) if count_bytes(task) > BUFFER_BYTES else task

        def count_bytes(task: _Task) -> int:
            return count_image_bytes(task[0].size) if isinstance(task[0], ImageResult) else 0

        worker_count = processor.predictor.runtime.worker_count
        depth = max(worker_count - 1, get_batch_size(processor.predictor))
        with ThreadPoolExecutor(worker_count, "petdino-drawing") as pool:
            yield from map_within_budget(pool, draw_task, map(draw_if_oversized, tasks), count_bytes, depth)

    def remove_except(self, names: Collection[str]) -> None:
        for stem in set(self.content_digests) - {self.stems[name] for name in names}:
            for path in _get_paths(stem):
                (self.output_directory / path).unlink(missing_ok=True)
            del self.content_digests[stem]

    def _draw_image(self, result: ImageResult, image: Image.Image) -> None:
        stem = self.stems[result.name]
        image_path, thumbnail_path = (self.output_directory / path for path in _get_paths(stem))
        thumbnail_path.parent.mkdir(exist_ok=True)
        self.content_digests[stem] = None
        detections = result.detections
        annotated = detections.draw(image, show_scores=not result.is_reviewed, max_side=DISPLAY_SIDE)
        with write_atomically(image_path) as temporary_path:
            annotated.save(temporary_path, quality=85)
        thumbnail = downscale_image(image, THUMBNAIL_SIDE)
        thumbnail = draw_boxes(thumbnail, detections.boxes, detections.labels, masks=result.masks, size=result.size)
        with write_atomically(thumbnail_path) as temporary_path:
            thumbnail.save(temporary_path)
        self.content_digests[stem] = _hash_content(result)


def _get_paths(stem: str) -> list[str]:
    return [f"{IMAGES_DIRECTORY}/{stem}.jpg", f"{IMAGES_DIRECTORY}/.thumbnails/{stem}.jpg"]


def _hash_content(result: ImageResult) -> str:
    content = result.digest, result.format_line(), result.class_names
    mask_data = b"".join(mask.data for mask in result.masks or ())
    return hashlib.sha256(repr(content).encode() + mask_data).hexdigest()
