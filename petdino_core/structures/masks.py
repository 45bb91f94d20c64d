"""An object's pixels, stored compactly."""

import zlib
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Mask:
    """Only the pixels inside its bounds are stored, so its memory does not depend on the image's size."""

    image_size: tuple[int, int]
    """Width and height of the upright image."""
    bounds: tuple[int, int, int, int]
    """x1, y1, x2, y2: the smallest box around its pixels. x2 and y2 are excluded."""
    data: bytes = field(repr=False)
    """The pixels inside `bounds` in row order, packed eight to a byte and compressed with zlib."""

    @classmethod
    def from_crop(cls, pixels: np.ndarray, left: int, top: int, image_size: tuple[int, int]) -> Mask:
        """`pixels` [H, W] has at least one true value, and its first pixel is at `left`, `top` in the image."""
        rows = np.flatnonzero(pixels.any(1)).tolist()
        columns = np.flatnonzero(pixels.any(0)).tolist()
        crop = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        bounds = left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1
        return cls(image_size, bounds, zlib.compress(np.packbits(crop).tobytes()))

    @property
    def area(self) -> int:
        """The number of its pixels."""
        return int.from_bytes(zlib.decompress(self.data)).bit_count()

    def decode_crop(self) -> np.ndarray:
        """Return the boolean pixels inside `bounds`."""
        x1, y1, x2, y2 = self.bounds
        bits = np.unpackbits(np.frombuffer(zlib.decompress(self.data), np.uint8), count=(y2 - y1) * (x2 - x1))
        return bits.reshape(y2 - y1, x2 - x1).view(bool)

    def to_array(self) -> np.ndarray:
        """Return [H, W] booleans for the whole image."""
        x1, y1, x2, y2 = self.bounds
        pixels = np.zeros(self.image_size[::-1], bool)
        pixels[y1:y2, x1:x2] = self.decode_crop()
        return pixels
