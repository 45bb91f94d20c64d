"""Describes each image by the appearance of a few regions: its best candidates, or else the cells of a grid."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from petdino_core import Detections, Detector, Example, Mark, PetDinoError, Promptable
from petdino_core.extraction import EmbeddingProcessor
from petdino_core.files import compute_file_digest, get_cache_directory
from petdino_core.inference import Completed, Database, ImageHandle, ResultStore, Skipped, run_pipeline
from petdino_core.labelling import BORDERLINE_ODDS_RATIO
from petdino_core.progress import ProgressTracker, no_progress

GRID_SIZE = 4
REGION_COUNT = GRID_SIZE**2
DESCRIPTOR_WIDTH = 128
"""Embeddings are randomly projected to this width, so that an image takes 4 kB whatever the model."""
METHOD_VERSION = 1
"""Enters the cache key. Increment it when the meaning of a descriptor changes."""
_THUMBNAIL_SIZE = 4


@dataclass(frozen=True, eq=False)
class ImageRegions:
    path: Path
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    """[up to REGION_COUNT, 4] x1, y1, x2, y2 in pixels. If there are none, the regions are the cells of a grid."""
    digest: str | None = None
    """The SHA-256 of the file in which `boxes` were detected."""


def choose_regions(candidates: Detections) -> np.ndarray:
    """Return the boxes of the best candidates, whatever their scores: an object of an unknown class scores low."""
    boxes = candidates.boxes
    return boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) >= 1][:REGION_COUNT]


def find_classes(candidates: Detections, thresholds: np.ndarray) -> np.ndarray:
    """Return a boolean for each class of `thresholds`: whether it has a confident or borderline candidate."""
    scores = candidates.scores
    own_thresholds = thresholds[candidates.labels]
    is_plausible = BORDERLINE_ODDS_RATIO * scores * (1 - own_thresholds) > own_thresholds * (1 - scores)
    return np.isin(np.arange(len(thresholds)), candidates.labels[is_plausible])


def can_embed_boxes(detector: Detector) -> bool:
    return isinstance(detector, Promptable) and "visual" in detector.prompt_kinds


@dataclass(frozen=True)
class DescriptorProcessor:
    """Computes descriptors [REGION_COUNT, DESCRIPTOR_WIDTH], padded with rows of zeros.

    They are the regions' visual prompts, or their colours if the model takes no boxes.
    """

    predictor: Detector
    tile_size = 0
    """Whole images: describing one costs a single encoding, even if its detections came from many tiles."""

    def open_image(self, item: ImageRegions) -> ImageHandle:
        return ImageHandle(self.predictor, item.path, cache_size=0)

    def process_batch(self, items: Sequence[ImageRegions], images: Sequence[ImageHandle]) -> list[np.ndarray]:
        examples = []
        for item, image in zip(items, images, strict=True):
            boxes = item.boxes if len(item.boxes) else _make_grid(*image.size)
            marks = [Mark(None, tuple(box)) for box in boxes.tolist()]  # Each unnamed mark is embedded on its own.
            examples.append(Example(image, marks))
        if can_embed_boxes(self.predictor):
            embedder = EmbeddingProcessor(self.predictor.require_promptable(), self.tile_size, cache_size=0)
            vectors = [embeddings.vectors.numpy() for embeddings in embedder.process_batch(examples, images)]
        else:
            vectors = [_sample_colours(image, example.marks) for image, example in zip(images, examples, strict=True)]
        return [_project_vectors(image_vectors) for image_vectors in vectors]

    def compute_cache_key(self, item: ImageRegions) -> str:
        """Raise an error, which skips the item, if its boxes are from other pixels."""
        digest = compute_file_digest(item.path)
        if item.digest not in (None, digest):
            raise PetDinoError(f"{item.path} has changed since the run; repeat its `petdino detect` command.")
        detector = self.predictor
        settings = METHOD_VERSION, detector.fingerprint, detector.configuration, detector.runtime.precision
        parts = settings, digest, item.boxes.tolist()
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def describe_images(
        self, items: Sequence[ImageRegions], directory: Path, progress: ProgressTracker = no_progress
    ) -> Iterator[Completed[ImageRegions, np.ndarray] | Skipped[ImageRegions]]:
        """Yield each item's outcome in order. Results are cached as they finish, in one file for each `directory`."""
        name = hashlib.sha256(bytes(directory.resolve())).hexdigest()[:24]
        path = get_cache_directory() / "descriptors" / f"{name}.sqlite"
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(Database(path)) as database:
            table = database.open_table("descriptors")
            store = ResultStore(table, self.compute_cache_key, _encode_descriptors, _decode_descriptors)
            yield from run_pipeline(items, self, store, progress, "Describing images")


def _make_grid(width: int, height: int) -> np.ndarray:
    """Every cell is at least one pixel in size, so a tiny image has fewer."""
    xs, ys = (np.linspace(0, length, min(GRID_SIZE, length) + 1).round().tolist() for length in (width, height))
    return np.array([[x1, y1, x2, y2] for y1, y2 in pairwise(ys) for x1, x2 in pairwise(xs)])


def _sample_colours(image: ImageHandle, marks: Sequence[Mark]) -> np.ndarray:
    """Return a flattened thumbnail of each mark, from -0.5 to 0.5 so that black differs from padding."""
    size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
    thumbnails = [image.load_pixels().resize(size, Image.Resampling.BOX, mark.box) for mark in marks]
    return np.array(thumbnails, np.float32).reshape(len(marks), -1) / 255 - 0.5


def _project_vectors(vectors: np.ndarray) -> np.ndarray:
    descriptors = np.zeros((REGION_COUNT, DESCRIPTOR_WIDTH), np.float16)
    descriptors[: len(vectors)] = vectors @ _make_projection(vectors.shape[1])
    return descriptors


@cache
def _make_projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, DESCRIPTOR_WIDTH), np.float32) / DESCRIPTOR_WIDTH**0.5


def _encode_descriptors(descriptors: np.ndarray) -> str:
    return base64.b64encode(descriptors.astype("<f2").tobytes()).decode()


def _decode_descriptors(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2").reshape(REGION_COUNT, DESCRIPTOR_WIDTH)
