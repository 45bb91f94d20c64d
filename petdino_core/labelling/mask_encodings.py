"""Masks as the exports hold them: COCO's run lengths, Label Studio's brush, and polygons."""

from typing import Any

import numpy as np
lazy from pycocotools.mask import frPyObjects
lazy from scipy import ndimage
lazy from scipy.spatial import KDTree
lazy from skimage.measure import approximate_polygon, find_contours

from petdino_core.structures.masks import Mask

_VERTEX_OFFSET = 0.4
"""A vertex is this far into its boundary pixel, so that readers that round and readers that truncate both fill it."""
_MAX_TOLERANCE_PIXELS = 1.5
_MAX_AREA_ERROR = 0.015
"""Polygons are simplified until their tolerance times their perimeter is this fraction of their area."""
_BRUSH_LENGTH_BITS = (3, 4, 8, 16)


def encode_coco_rle(mask: Mask) -> dict[str, Any]:
    """Return the compressed form, which keeps holes and separate parts exactly."""
    width, height = mask.image_size
    x1, y1, _, _ = mask.bounds
    lengths = _compute_run_lengths(mask.decode_crop().T, y1, x1, height, width)
    rle = frPyObjects({"size": [height, width], "counts": lengths}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def encode_brush_rle(mask: Mask) -> list[int]:
    """Return the bytes of Label Studio's bit stream, which holds runs of RGBA values that are all 0 or all 255."""
    width, height = mask.image_size
    word_bits = 8
    length_bits = _BRUSH_LENGTH_BITS[-1]
    fields = [f"{4 * width * height:032b}{word_bits - 1:05b}", *(f"{bits - 1:04b}" for bits in _BRUSH_LENGTH_BITS)]
    for index, pixel_count in enumerate(_compute_run_lengths(mask.decode_crop(), *mask.bounds[:2], width, height)):
        value = 255 * (index % 2)
        for remaining_count in range(4 * pixel_count, 0, -(2**length_bits)):
            # 1 marks a repeated value, and 11 selects the last of `_BRUSH_LENGTH_BITS`.
            fields.append(f"111{min(remaining_count, 2**length_bits) - 1:0{length_bits}b}{value:0{word_bits}b}")
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) == ord("1")).tolist()


def trace_polygons(mask: Mask, *, join_parts: bool) -> list[np.ndarray]:
    """Return x, y vertices [V, 2] for each connected part, or for all of them together.

    Neither YOLO nor LabelMe has holes, so each hole or further part is joined by a line that is traced both ways.
    """
    pixels = np.pad(mask.decode_crop(), 1)
    labels, part_count = (pixels, 1) if join_parts else ndimage.label(pixels, np.ones((3, 3)))
    origin = np.array(mask.bounds[:2]) - 1 + _VERTEX_OFFSET
    return [origin + _trace_polygon(labels == label) for label in range(1, part_count + 1)]


def _compute_run_lengths(crop: np.ndarray, left: int, top: int, width: int, height: int) -> list[int]:
    """Return alternating counts of false and true pixels, in row order, of an image that is false outside `crop`."""
    rows, columns = np.nonzero(np.diff(crop, prepend=False, append=False))
    # A run that continues on the next row ends and starts at one position, which is therefore no boundary.
    positions, counts = np.unique((top + rows) * width + left + columns, return_counts=True)
    lengths = np.diff(positions[counts == 1], prepend=0, append=width * height).tolist()
    return lengths if lengths[-1] else lengths[:-1]


def _trace_polygon(pixels: np.ndarray) -> np.ndarray:
    """Return one polygon through the boundary pixels of `pixels`, whose own border is false."""
    # At this level, each vertex rounds to its true pixel.
    contours = [contour.round()[:, ::-1] for contour in find_contours(pixels, 0.9, fully_connected="high")]
    path = _join_contours(contours)
    path = path[np.diff(path, axis=0, prepend=[[-1, -1]]).any(1)]
    if not np.ptp(path, axis=0).all():  # One row or column: a rectangle gives it an area.
        (x1, y1), (x2, y2) = path.min(0) - 0.3, path.max(0)
        return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    tolerance = min(_MAX_TOLERANCE_PIXELS, _MAX_AREA_ERROR * pixels.sum() / len(path))
    vertices = approximate_polygon(path, tolerance)[:-1]
    return vertices if len(vertices) >= 3 else path


def _join_contours(contours: list[np.ndarray]) -> np.ndarray:
    """Splice each closed contour into the first at their nearest vertices, the nearest contour first."""
    path, *remaining = contours
    while remaining:
        distances, path_indices = KDTree(path).query(np.concatenate(remaining))
        offsets = np.cumsum([0, *map(len, remaining)])
        nearest = distances.argmin()
        contour_index = offsets.searchsorted(nearest, "right") - 1
        contour = remaining.pop(contour_index)
        start = nearest - offsets[contour_index]
        joint = path_indices[nearest]
        path = np.concatenate([path[: joint + 1], contour[start:], contour[: start + 1], path[joint:]])
    return path
