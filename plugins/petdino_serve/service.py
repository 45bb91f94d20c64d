"""Detection for one request, whatever its protocol: the limits, the prompts, the queue and the thresholds."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import numpy as np
import torch

from petdino_cli.prompts import expand_thresholds
from petdino_core import Detections, Detector, Prompts
from petdino_core.data import UnreadableImageError
from petdino_core.errors import UsageError
from petdino_core.inference import ImageHandle, check_tile_size, choose_tile_size
from petdino_core.labelling import resolve_thresholds
from petdino_core.structures import make_marks, validate_mark
from petdino_serve.image_files import receive_image
from petdino_serve.limits import Limits, RequestError, check_limit
from petdino_serve.scheduler import Job, Scheduler

_CACHED_IMAGE_COUNT = 2
"""The last images with example boxes keep their encodings, since the next box is usually on the same image."""
_CACHE_BYTES_PER_IMAGE = 400_000_000

type Corners = Sequence[float]


@dataclass(frozen=True, kw_only=True)
class Query:
    """A request's prompts. `names` and `boxes` replace the server's, and `negatives` alone refine its bank."""

    names: Sequence[str] = ()
    boxes: Mapping[str, Sequence[Corners]] = field(default_factory=dict)
    negatives: Sequence[Corners] = ()
    is_percent: bool = False
    """Whether `boxes` are in percent of the image's sides, and not in pixels."""
    tile_size: int | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """By class name. The empty name stands for all classes."""

    @property
    def box_count(self) -> int:
        return sum(map(len, self.boxes.values())) + len(self.negatives)


@dataclass(frozen=True, eq=False)
class Result:
    size: tuple[int, int]
    """Width and height of the upright image."""
    detections: Detections


class DetectionService:
    """`detect_image` must be called on one event loop."""

    def __init__(
        self, detector: Detector, prompts: Prompts | None, thresholds: Mapping[str, float], limits: Limits
    ) -> None:
        """`prompts` serve the requests that give none. `thresholds` are as in `Query`, which overrides them."""
        self.detector = detector
        self.prompts = prompts
        self.thresholds = thresholds
        self.limits = limits
        self.queue_length = 0
        if prompts:
            self.compute_thresholds(prompts, thresholds)  # Rejects an unknown class name at start-up.
        self._cached_images: OrderedDict[bytes, ImageHandle] = OrderedDict()
        self._scheduler = Scheduler(detector, prompts.tile_size if prompts else 0)

    def close(self) -> None:
        self._scheduler.close()

    def compute_thresholds(self, prompts: Prompts, overrides: Mapping[str, float]) -> np.ndarray:
        """Return the minimum score of each class: from `overrides`, or else the server's, the bank's or the model's."""
        names = prompts.class_names
        defaults = {name: value for name, value in expand_thresholds(self.thresholds, names).items() if name in names}
        return resolve_thresholds(prompts, defaults | expand_thresholds(overrides, names))

    async def detect_image(self, chunks: AsyncIterable[bytes], query: Query) -> Result:
        """Detect in the image file that `chunks` yields. Checks that need no image come before it is read."""
        self._check_query(query)
        prompts = self._resolve_prompts(query)
        if self.queue_length >= self.limits.max_queue:
            message = f"The queue is at its limit of {self.limits.max_queue} images (--max-queue); retry later."
            raise RequestError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        self.queue_length += 1
        try:
            async with receive_image(chunks, self.limits) as path:
                return await self._detect_file(path, query, prompts)
        except UnreadableImageError as error:  # Its own message names the temporary file.
            status = HTTPStatus.CONTENT_TOO_LARGE if "megapixels" in error.reason else HTTPStatus.BAD_REQUEST
            raise RequestError(status, f"Cannot read the image: {error.reason}.") from error
        finally:
            self.queue_length -= 1

    def _check_query(self, query: Query) -> None:
        check_limit(len(query.names), self.limits.max_names, "The request", "names")
        check_limit(query.box_count, self.limits.max_boxes, "The request", "boxes")
        for name in (*query.names, *query.boxes):
            check_limit(len(name), self.limits.max_name_length, f"The name {name[:20]!r}...", "characters")
        check_tile_size(query.tile_size)
        if query.box_count:
            self.detector.require_promptable()

    def _resolve_prompts(self, query: Query) -> Prompts | None:
        """Return the prompts without the request's boxes and negatives, or None if that leaves none."""
        if query.names:
            prompts = self.detector.prepare(query.names, tile=query.tile_size)
        elif query.boxes:
            return None
        elif self.prompts is None:
            raise UsageError("No prompt; give text or box in the request, or start the server with --bank or --text.")
        elif query.tile_size is None:
            prompts = self.prompts
        else:
            prompts = self.detector.prepare(self.prompts.names, self.prompts.bank, tile=query.tile_size)
        if not query.boxes:
            self.compute_thresholds(prompts, query.thresholds)  # Rejects an unknown class name.
        return prompts

    async def _detect_file(self, path: Path, query: Query, prompts: Prompts | None) -> Result:
        digest = await asyncio.to_thread(_hash_file, path) if query.box_count else None
        cached_image = self._cached_images.get(digest) if digest else None
        job = await asyncio.to_thread(self._make_job, cached_image or path, query, prompts)
        prompts, detections = await asyncio.wrap_future(self._scheduler.submit_job(job))
        if digest:  # Only now are its pixels in memory, so that it outlives the file.
            self._cached_images[digest] = job.image
            self._cached_images.move_to_end(digest)
            if len(self._cached_images) > _CACHED_IMAGE_COUNT:
                self._cached_images.popitem(last=False)
        thresholds = self.compute_thresholds(prompts, query.thresholds)
        return Result(job.image.size, detections[detections.scores >= thresholds[detections.labels]])

    def _make_job(self, image: Path | ImageHandle, query: Query, prompts: Prompts | None) -> Job:
        if isinstance(image, Path):
            cache_size = max(1, _CACHE_BYTES_PER_IMAGE // self.detector.encoding_bytes) if query.box_count else 0
            image = ImageHandle(self.detector, image, cache_size)
        if prompts and not query.box_count:
            self._check_tile_count(image, prompts.tile_size)
            return Job(image, lambda: prompts)
        return Job(image, self._bind_boxes(image, query, prompts))

    def _bind_boxes(self, image: ImageHandle, query: Query, prompts: Prompts | None) -> Callable[[], Prompts]:
        """Validate the request's boxes, and return a function that adds them to `prompts`."""
        boxes = convert_to_pixels(query.boxes, image.size) if query.is_percent else query.boxes
        marks = [validate_mark(mark, image.size) for mark in make_marks(boxes, query.negatives)]
        names = prompts.names if prompts else ()
        bank = prompts.bank if prompts else None
        forced_tile_size = prompts.forced_tile_size if prompts else query.tile_size
        if forced_tile_size is not None:
            self._check_tile_count(image, forced_tile_size)
        elif bank:
            self._check_tile_count(image, bank.tile)
        elif examples := [mark for mark in marks if mark.name]:
            labels = torch.tensor([list(boxes).index(str(mark.name)) for mark in examples])
            image_sides = torch.full([len(examples)], (image.size[0] * image.size[1]) ** 0.5)
            corners = torch.tensor([mark.box for mark in examples], dtype=torch.float32)
            self._check_tile_count(image, choose_tile_size(corners, labels, image_sides))

        def make_prompts() -> Prompts:
            image.prompt_cache.clear()  # It would grow with every request for a cached image.
            return self.detector.prepare(names, bank, boxes, image, query.negatives, forced_tile_size)

        return make_prompts

    def _check_tile_count(self, image: ImageHandle, tile_size: int) -> None:
        """A tile is a square image of its own, even where it extends beyond the image."""
        subject = f"A tile of {tile_size}x{tile_size} pixels"
        check_limit(tile_size**2 / 1e6, self.limits.max_megapixels, subject, "megapixels", "--max-megapixels")
        subject = f"The image of {image.size[0]}x{image.size[1]} pixels, in tiles of {tile_size},"
        check_limit(len(image.make_views(tile_size)), self.limits.max_tiles, subject, "tiles", "--max-tiles")


def convert_to_pixels(boxes: Mapping[str, Sequence[Corners]], size: tuple[int, int]) -> dict[str, list[list[float]]]:
    """Convert boxes from percent of the image's sides."""
    scales = [side / 100 for side in size * 2]
    return {
        name: [[value * scale for value, scale in zip(corners, scales, strict=True)] for corners in class_boxes]
        for name, class_boxes in boxes.items()
    }


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
