"""Training augmentation: DETR's flip, crop and scale, and for few images zooms, mosaics and colour changes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from PIL import Image, ImageEnhance

from petdino_core.data.dataset import LabelledImage
from petdino_core.model.config import compute_resized_size

_SHORT_SIDE_STEP = 32
# Fractions of the model's short side. At 800: a crop of 384 to 600 pixels from an image resized to 400, 500 or 600.
_PRE_CROP_SCALES = (0.5, 0.625, 0.75)
_CROP_SIDE_RANGE = (0.48, 0.75)
_FILL_COLOR = (124, 116, 104)
_MOSAIC_SPLIT_RANGE = (0.3, 0.7)
_MOSAIC_SCALE = 0.75
"""A mosaic's cell then shows about half of an image, so that an object that fills the image is not dropped."""
_MIN_VISIBLE_FRACTION = 0.25


def sample_short_side(rng: np.random.Generator, short_side: int, smallest_scale: float) -> int:
    return int(rng.choice(np.arange(short_side, round(short_side * smallest_scale) - 1, -_SHORT_SIDE_STEP)))


def sample_crop(rng: np.random.Generator) -> np.ndarray | None:
    """Return a crop's width and height in multiples of an image's short side, or half of the time None."""
    return rng.uniform(*_CROP_SIDE_RANGE, size=2) / rng.choice(_PRE_CROP_SCALES) if rng.random() < 0.5 else None


def augment_image(
    labelled: LabelledImage,
    rng: np.random.Generator,
    short_side: int,
    long_side: int,
    flip: bool,
    crop: np.ndarray | None,
) -> LabelledImage:
    """Resample the image once. Drop crowd boxes, and boxes that end up under one pixel wide or high."""
    size_wh = crop_wh = np.array(labelled.image.size, float)
    origin = np.zeros(2)
    if crop is not None:
        crop_wh = np.minimum(crop * size_wh.min(), size_wh)
        origin = rng.uniform(0, size_wh - crop_wh)
    output_wh = compute_resized_size(tuple(crop_wh), short_side, long_side)
    crop_xyxy = (*origin, *np.minimum(origin + crop_wh, size_wh))
    image = labelled.image.resize(output_wh, Image.Resampling.BILINEAR, crop_xyxy)

    boxes = np.clip((labelled.boxes - np.tile(origin, 2)) * np.tile(output_wh / crop_wh, 2), 0, np.tile(output_wh, 2))
    if flip and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes[:, [0, 2]] = image.width - boxes[:, [2, 0]]
    keep = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1) & ~labelled.crowd
    return LabelledImage(image, boxes[keep].astype(np.float32), labelled.labels[keep], labelled.crowd[keep])


def compose_image(
    sources: Sequence[LabelledImage], rng: np.random.Generator, short_side: int, long_side: int, zoom: float
) -> LabelledImage:
    """Draw one image, or four as a mosaic, on a canvas of the first one's resized size. Each is zoomed and shifted."""
    canvas = Image.new("RGB", compute_resized_size(sources[0].image.size, short_side, long_side), _FILL_COLOR)
    is_mosaic = len(sources) > 1
    x_edges = _sample_cell_edges(rng, canvas.width, is_mosaic)
    y_edges = _sample_cell_edges(rng, canvas.height, is_mosaic)
    cells = [(left, top, right, bottom) for top, bottom in pairwise(y_edges) for left, right in pairwise(x_edges)]
    annotations = []
    for source, cell in zip(sources, np.array(cells), strict=True):
        scale = zoom ** rng.uniform(-1, 1) * (_MOSAIC_SCALE if is_mosaic else 1)
        size_wh = np.ceil(scale * np.array(compute_resized_size(source.image.size, short_side, long_side)))
        boxes, is_kept = _paste_image(canvas, source, size_wh.astype(int), cell, rng)
        annotations.append((boxes[is_kept], source.labels[is_kept], source.crowd[is_kept]))
    return LabelledImage(canvas, *map(np.concatenate, zip(*annotations, strict=True)))


def jitter_colors(labelled: LabelledImage, rng: np.random.Generator, strength: float) -> LabelledImage:
    image = labelled.image
    for enhancer in ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color:
        image = enhancer(image).enhance(rng.uniform(1 - strength, 1 + strength))
    return replace(labelled, image=image)


def _sample_cell_edges(rng: np.random.Generator, length: int, is_split: bool) -> list[int]:
    return [0, round(length * rng.uniform(*_MOSAIC_SPLIT_RANGE)), length] if is_split else [0, length]


def _paste_image(
    canvas: Image.Image, source: LabelledImage, size_wh: np.ndarray, cell_xyxy: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw `source` at `size_wh`, covering the cell or inside it. Return its clipped boxes, and which are visible."""
    slack_wh = cell_xyxy[2:] - cell_xyxy[:2] - size_wh
    origin = cell_xyxy[:2] + np.rint(rng.random(2) * slack_wh).astype(int)
    start = np.maximum(origin, cell_xyxy[:2])
    end = np.minimum(origin + size_wh, cell_xyxy[2:])
    if (end > start).all():  # The cell of a canvas that is one pixel wide or high can be empty.
        region = (np.array([start, end]) - origin) * source.image.size / size_wh
        patch = source.image.resize((end - start).tolist(), Image.Resampling.BILINEAR, tuple(region.flat))
        canvas.paste(patch, start.tolist())
    corners = source.boxes.reshape(-1, 2, 2) * (size_wh / source.image.size) + origin
    clipped = corners.clip(start, end)
    is_visible = np.ptp(clipped, axis=1).prod(1) >= _MIN_VISIBLE_FRACTION * np.ptp(corners, axis=1).prod(1)
    return clipped.reshape(-1, 4).astype(np.float32), is_visible
