"""The base class of mask plugins, and the store that computes each box's mask once."""

import base64
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from petdino_core import plugins
from petdino_core.data.images import ImageLike
from petdino_core.data.pixels import crop_image
from petdino_core.inference.store import Table
from petdino_core.inference.tiling import Window, make_windows
from petdino_core.runtime import Runtime
from petdino_core.structures.detections import Detections
from petdino_core.structures.masks import Mask

MASKS_TABLE = "masks"
_MAX_OBJECTS_PER_SIDE = 32
"""A box is segmented in a smaller tile if its longer side fits into its window's more often than this."""

type Corners = Sequence[float]


class Segmenter(ABC):
    """A model that finds the object in a box. A plugin sets the attributes and implements `predict`."""

    fingerprint: str
    """Changes with anything that changes the masks, except the device and the precision."""
    input_side: int
    """The side of the model's input in pixels, which is also that of the smallest tile."""

    @abstractmethod
    def predict(self, image: Image.Image, boxes: Sequence[Window]) -> Iterator[np.ndarray]:
        """Encode an upright RGB image once. Yield, for each box, the object's pixels [y2 - y1, x2 - x1] inside it."""

    def segment_boxes(self, image: Image.Image, boxes: Sequence[Corners]) -> list[Mask]:
        """Return each box's mask, which is the whole box if the model finds nothing in it."""
        pixel_boxes = [_round_box(box, image.size) for box in boxes]
        indices_by_window = defaultdict(list)
        for index, box in enumerate(pixel_boxes):
            indices_by_window[choose_window(box, image.size, self.input_side)].append(index)
        masks = {}
        for window, indices in indices_by_window.items():
            tile = image if window == (0, 0, *image.size) else crop_image(image, window)
            tile_boxes = [_shift_box(pixel_boxes[index], -window[0], -window[1]) for index in indices]
            for index, pixels in zip(indices, self.predict(tile, tile_boxes), strict=True):
                pixels = pixels if pixels.any() else np.ones_like(pixels)
                masks[index] = Mask.from_crop(pixels, *pixel_boxes[index][:2], image.size)
        return [masks[index] for index in range(len(boxes))]

    def add_masks(self, detections: Detections, image: ImageLike | None = None) -> Detections:
        """Return `detections` with `masks`. `image` defaults to the file that they are from."""
        masks = self.segment_boxes(detections.load_image(image), detections.boxes.tolist())
        return replace(detections, masks=tuple(masks))


def load_segmenter(model: str | None = None, device: str | None = None, precision: str = "auto") -> Segmenter:
    """`model` is the name of a plugin, or the Hub id or directory of a SAM 2 model. The default is SAM 2.1 Tiny."""
    runtime = Runtime.choose(device, precision)
    if model in plugins.list_names("segmenters"):
        return plugins.load_plugin("segmenters", str(model))(None, runtime)
    return plugins.load_plugin("segmenters", "sam2")(model, runtime)


def choose_window(box: Window, size_wh: tuple[int, int], input_side: int) -> Window:
    """Return the whole image or, for a small box, a tile around it. The result does not depend on other boxes."""
    max_window_side = _MAX_OBJECTS_PER_SIDE * max(box[2] - box[0], box[3] - box[1])
    tile_size = input_side * 2 ** max(0, math.floor(math.log2(max_window_side / input_side)))
    if max(size_wh) <= max(max_window_side, 1.5 * tile_size):
        return 0, 0, *size_wh
    # The box is narrower than the overlap of the tiles, so one of them holds all of it.
    x1, y1, x2, y2 = max(make_windows(size_wh, tile_size), key=lambda window: _compute_margin(box, window))
    return x1, y1, min(x2, size_wh[0]), min(y2, size_wh[1])


def _compute_margin(box: Window, window: Window) -> list[int]:
    """Return the distances from the sides of `box` to those of `window`, smallest first, and negative outside it."""
    return sorted([box[0] - window[0], box[1] - window[1], window[2] - box[2], window[3] - box[3]])


def _round_box(box: Corners, size_wh: tuple[int, int]) -> Window:
    """Return the nearest box of whole pixels that is inside the image and is not empty."""
    x1, y1 = np.clip(np.round(box[:2]), 0, np.subtract(size_wh, 1)).astype(int).tolist()
    x2, y2 = np.clip(np.round(box[2:]), (x1 + 1, y1 + 1), size_wh).astype(int).tolist()
    return x1, y1, x2, y2


def _shift_box(box: Window, x_offset: int, y_offset: int) -> Window:
    return box[0] + x_offset, box[1] + y_offset, box[2] + x_offset, box[3] + y_offset


@dataclass(frozen=True, eq=False)
class MaskStore:
    segmenter: Segmenter
    table: Table
    """By file digest and segmenter: for each box of whole pixels, its mask's bounds and base64 data."""

    def get_masks(
        self, digest: str, size_wh: tuple[int, int], boxes: Sequence[Corners], load_image: Callable[[], Image.Image]
    ) -> tuple[Mask, ...]:
        """Return each box's mask. Only if one is not yet stored is the image loaded and the segmenter run."""
        image_key = f"{digest} {self.segmenter.fingerprint}"
        stored = self.table.get(image_key, {})
        box_keys = [",".join(map(str, _round_box(box, size_wh))) for box in boxes]
        if missing := {key: box for key, box in zip(box_keys, boxes, strict=True) if key not in stored}:
            masks = self.segmenter.segment_boxes(load_image(), list(missing.values()))
            for key, mask in zip(missing, masks, strict=True):
                stored[key] = mask.bounds, base64.b64encode(mask.data).decode()
            self.table[image_key] = stored
        return tuple(Mask(size_wh, tuple(bounds), base64.b64decode(data)) for bounds, data in map(stored.get, box_keys))
