"""Converting pixel data of any depth to upright 8-bit RGB in strips of rows, which bounds the memory use."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from tempfile import TemporaryFile

import numpy as np
from PIL import Image

TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_STRIP_PIXELS = 1 << 20
_MAX_SAMPLED_PIXELS = 1 << 21
_LARGE_IMAGE_PIXELS = 64_000_000
_LARGE_BLOCK_BYTES = 1 << 26
_USUAL_NODATA = -9999
_block_size_lock = threading.Lock()


@contextmanager
def use_large_blocks(size: tuple[int, int]) -> Iterator[None]:
    """Make Pillow allocate a large image in blocks that are returned to the operating system when it is freed.

    glibc keeps freed blocks of up to 32 MB, and so Pillow's default ones, in each worker thread's arena.
    """
    if size[0] * size[1] <= _LARGE_IMAGE_PIXELS:
        yield
        return
    with _block_size_lock:
        block_size = Image.core.get_block_size()
        Image.core.set_block_size(_LARGE_BLOCK_BYTES)
        try:
            yield
        finally:
            Image.core.set_block_size(block_size)


def crop_image(image: Image.Image, box: tuple[int, int, int, int]) -> Image.Image:
    """Crop an RGB image. Unlike `image.crop`, this does not apply Pillow's global pixel limit to the result."""
    left, top, right, bottom = box
    cropped = Image.new(image.mode, (right - left, bottom - top))
    cropped.paste(image, (-left, -top))
    return cropped


def split_image(image: Image.Image, close: bool) -> Iterator[Image.Image]:
    """Yield an 8-bit image as RGB strips. If `close`, free its pixels after the last one."""
    for top, bottom in _make_row_ranges(image.size):
        yield _convert_to_rgb(image.crop((0, top, image.width, bottom)))
    if close:
        image.close()


def split_array(
    pixels: np.ndarray, *, inverted: bool = False, premultiplied: bool = False, nodata: float | None = None
) -> Iterator[Image.Image]:
    """Yield [H, W, C] grey, grey and alpha, RGB or RGBA values as RGB strips. If `inverted`, 0 is white."""
    height, width, channel_count = pixels.shape
    color, alpha = np.split(pixels, [3 if channel_count >= 3 else 1], axis=2)
    color_levels = _infer_levels(color, inverted, nodata)
    alpha_levels = _infer_levels(alpha, False, None)
    modes = ("L", "La", "RGB", "RGBa") if premultiplied else ("L", "LA", "RGB", "RGBA")
    mode = modes[channel_count - 1]
    for top, bottom in _make_row_ranges((width, height)):
        parts = _scale_to_uint8(color[top:bottom], *color_levels), _scale_to_uint8(alpha[top:bottom], *alpha_levels)
        strip = Image.frombytes(mode, (width, bottom - top), np.dstack(parts).tobytes())
        yield _convert_to_rgb(strip.convert(mode.upper()))


def join_strips(strips: Iterable[Image.Image], stored_size: tuple[int, int], orientation: int = 1) -> Image.Image:
    """Assemble the strips of `split_image` or `split_array`, and apply the EXIF `orientation`."""
    width, height = stored_size
    if width * height > _LARGE_IMAGE_PIXELS:
        spooled = _spool_strips(strips)
        strips = chain([next(spooled)], spooled)  # Frees the source before the result is allocated.
    with use_large_blocks(stored_size):
        image = Image.new("RGB", (height, width) if orientation > 4 else stored_size, None)
    top = 0
    for strip in strips:
        offset = height - top - strip.height if orientation in (3, 4, 6, 7) else top
        top += strip.height
        if orientation != 1:
            strip = strip.transpose(TRANSPOSE_BY_ORIENTATION[orientation])
        image.paste(strip, (offset, 0) if orientation > 4 else (0, offset))
    return image


def _spool_strips(strips: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Pass the strips through a temporary file, which exhausts their source before the first is yielded."""
    sizes = []
    with TemporaryFile() as file:
        for strip in strips:
            file.write(strip.tobytes())
            sizes.append(strip.size)
        file.seek(0)
        for width, height in sizes:
            yield Image.frombytes("RGB", (width, height), file.read(3 * width * height))


def _make_row_ranges(size: tuple[int, int]) -> list[tuple[int, int]]:
    width, height = size
    row_count = max(1, _STRIP_PIXELS // width)
    return [(top, min(top + row_count, height)) for top in range(0, height, row_count)]


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _infer_levels(pixels: np.ndarray, inverted: bool, nodata: float | None) -> tuple[float, float]:
    """Return the values of black and white.

    Intensities are scaled by their bit depth, since min-max scaling would amplify the noise in a uniform image.
    Measurements such as decibels or kelvins have no bit depth, and are scaled by their range.
    """
    if pixels.dtype == np.uint8:
        return (255, 0) if inverted else (0, 255)
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / _MAX_SAMPLED_PIXELS))
    values = pixels[::step, ::step].astype(float).ravel()
    values = values[(np.abs(values) < 1e30) & (values != _USUAL_NODATA) & (values != nodata)]
    if not values.size:
        return 0, 1
    # The quantiles ignore a few hot pixels.
    low, peak = np.quantile(values, [0.0001, 0.9999], method="inverted_cdf").tolist()
    has_usual_float_range = 1 / 16 <= peak < 2 or 64 <= peak < 256
    is_measurement = low < -0.1 * abs(peak) or not (has_usual_float_range or np.array_equal(values, values.round()))
    if is_measurement and peak > low:
        return (peak, low) if inverted else (low, peak)
    white_level = _infer_white_level(peak, pixels.dtype)
    if inverted:
        return white_level, white_level - _infer_white_level(white_level - low, pixels.dtype)
    return 0, white_level


def _infer_white_level(peak: float, dtype: np.dtype) -> float:
    if dtype.kind in "fb" and peak < 2:
        return 1
    if dtype.itemsize == 2 and peak < 192:
        return 1023  # A camera's dark frame, more likely than 8-bit data in a 16-bit file.
    return next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if peak < 2**bits), peak)


def _scale_to_uint8(pixels: np.ndarray, black_level: float, white_level: float) -> np.ndarray:
    if pixels.dtype == np.uint8 and black_level == 0:
        return pixels
    with np.errstate(over="ignore"):
        values = (pixels.astype(np.float32) - black_level) * (255 / (white_level - black_level))
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
