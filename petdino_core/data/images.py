"""Decoding images to upright 8-bit RGB."""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
lazy import imagecodecs
lazy import pillow_heif
lazy import torch

from petdino_core.data.pixels import TRANSPOSE_BY_ORIENTATION, join_strips, split_array, split_image, use_large_blocks
from petdino_core.data.tiff import TIFF_SIGNATURES, TiffImage
from petdino_core.errors import PetDinoError, UsageError

type ImageLike = str | Path | bytes | Image.Image | np.ndarray | torch.Tensor

MAX_PIXELS = 500_000_000
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".avif", ".heic", ".heif"}
    | {".jp2", ".ppm", ".pgm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mpg", ".mpeg"}
    | {".ts", ".mts", ".m2ts"}
)
OUTPUT_MARKER = ".petdino-output"
"""The name of a file in each output directory, which excludes that directory from searches for inputs."""

_DECODER_ERRORS = (OSError, ValueError, TypeError, SyntaxError, EOFError, RuntimeError, LookupError, struct.error)
_pixel_limit_lock = threading.Lock()


class UnreadableImageError(PetDinoError):
    def __init__(self, source: object, reason: str) -> None:
        super().__init__(source, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.args[0]}: {self.reason}."


@dataclass(frozen=True)
class ImageHeader:
    size: tuple[int, int]
    """Width and height of the upright image."""
    orientation: int
    """The EXIF orientation, from 1 (stored upright) to 8."""

    @property
    def stored_size(self) -> tuple[int, int]:
        """Width and height before the orientation is applied."""
        return self.size[::-1] if self.orientation > 4 else self.size


def is_image_name(name: str | Path) -> bool:
    """Test the suffix, ignoring case. Hidden files, such as the `._a.jpg` that macOS leaves, are not images."""
    path = Path(name)
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def is_video_name(name: str | Path) -> bool:
    return Path(name).suffix.lower() in VIDEO_SUFFIXES


def read_header(path: str | Path) -> ImageHeader:
    """Return an image's size and orientation without decoding its pixels."""
    with _translate_errors(path), Path(path).open("rb") as file:
        if _is_tiff(file):
            tiff = TiffImage(file)
            size, orientation = tiff.stored_size, tiff.orientation
        else:
            image = _open_with_pillow(file)
            size, orientation = image.size, _get_orientation(image)
        _check_size(size)
        return ImageHeader(size[::-1] if orientation > 4 else size, orientation)


def read_image(source: ImageLike) -> Image.Image:
    """Convert a file, its contents, a Pillow image, an array [H, W] or [H, W, C], or a tensor [C, H, W] to upright RGB.

    Transparency becomes white.
    """
    if isinstance(source, np.ndarray):
        with _translate_errors(f"the array of shape {source.shape}"):
            pixels = np.atleast_3d(source) if source.ndim == 2 else source
            if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
                raise ValueError("an image is [height, width] or [height, width, channels], with 1, 3 or 4 channels")
            return join_strips(split_array(pixels), (pixels.shape[1], pixels.shape[0]))
    if isinstance(source, Image.Image):
        with _translate_errors("the image"):
            return _convert_upright(source, close=False)
    if isinstance(source, bytes | bytearray):
        with _translate_errors(f"the image of {len(source):,} bytes"):
            return _decode_file(io.BytesIO(source))
    if isinstance(source, str | PathLike):
        with _translate_errors(source), Path(source).open("rb") as file:
            return _decode_file(file)
    if isinstance(source, torch.Tensor):
        return read_image(_convert_tensor(source))
    raise UsageError(
        "image must be one path, the bytes of an image file, a Pillow image, a NumPy array [height, width, channels] "
        f"or a tensor [channels, height, width], not a {type(source).__name__}."
    )


def _convert_tensor(tensor: torch.Tensor) -> np.ndarray:
    """Follow torchvision's convention: channels first, as uint8 or as floats from 0 to 1."""
    if tensor.ndim != 3 or len(tensor) not in (1, 3, 4):
        raise UsageError(
            f"An image tensor must be [channels, height, width] with 1, 3 or 4 channels, not {list(tensor.shape)}. "
            "Give a batch as list(tensor)."
        )
    if tensor.is_floating_point() and ((tensor > -0.001) & (tensor < 1.001)).all():
        tensor = (tensor.float() * 255).round().byte()
    if tensor.dtype != torch.uint8:
        raise UsageError(f"An image tensor must be uint8, or floats from 0 to 1; this {tensor.dtype} one is neither.")
    return tensor.permute(1, 2, 0).numpy(force=True)


@contextmanager
def _translate_errors(source: object) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UnreadableImageError(source, "there is not enough memory to decode it") from error
    except UnidentifiedImageError as error:
        if is_video_name(str(source)):
            raise UnreadableImageError(source, "it is a video, which only `petdino detect` reads") from error
        raise UnreadableImageError(source, "it is empty, damaged or not an image") from error
    except (*_DECODER_ERRORS, Image.DecompressionBombError) as error:
        raise UnreadableImageError(source, getattr(error, "strerror", None) or str(error).rstrip(".\n")) from error


def _read_prefix(file: BinaryIO, byte_count: int) -> bytes:
    file.seek(0)
    prefix = file.read(byte_count)
    file.seek(0)
    return prefix


def _is_tiff(file: BinaryIO) -> bool:
    return _read_prefix(file, 4) in TIFF_SIGNATURES


def _open_with_pillow(file: BinaryIO) -> Image.Image:
    """Parse the header. The caller applies `MAX_PIXELS`, since Pillow's limit rejects a 200-megapixel photo."""
    prefix = _read_prefix(file, 32)
    if prefix[4:8] == b"ftyp" and b"avif" not in prefix and (b"hei" in prefix or b"hev" in prefix):
        try:
            return pillow_heif.HeifImageFile(file)
        except ImportError as error:
            raise ValueError('HEIC needs the heic extra: pip install ".[heic]"') from error
    with _pixel_limit_lock:  # The limit is a global, and `Image.open` has no parameter for it.
        pixel_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return Image.open(file)
        finally:
            Image.MAX_IMAGE_PIXELS = pixel_limit


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels; cut it into smaller images")
    if not min(size):
        raise ValueError("it has no pixels")


def _check_page_count(page_count: int) -> None:
    if page_count > 1:
        raise ValueError(f"it is a stack of {page_count} pages; save each page as a file of its own")


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow orients a TIFF on loading.
    if image.format == "PNG" and "exif" not in image.info:
        return 1  # Pillow would decode the whole file to find a tag after the pixel data, which viewers ignore.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in TRANSPOSE_BY_ORIENTATION else 1


def _decode_file(file: BinaryIO) -> Image.Image:
    if _is_tiff(file):
        tiff = TiffImage(file)
        _check_size(tiff.stored_size)
        _check_page_count(tiff.count_pages())
        if tiff.has_intensity_samples:
            return join_strips(tiff.read_strips(), tiff.stored_size, tiff.orientation)
    image = _open_with_pillow(file)
    _check_size(image.size)
    if image.format not in ("TIFF", "MPO", "HEIF"):  # Their further frames are previews, or were counted above.
        _check_page_count(getattr(image, "n_frames", 1))
    if (strips := _read_high_depth_strips(image, file)) is not None:
        return join_strips(strips, image.size, _get_orientation(image))
    return _convert_upright(image, close=True)


def _read_high_depth_strips(image: Any, file: BinaryIO) -> Iterator[Image.Image] | None:
    """Decode samples of more than 8 bits. Pillow keeps only the high byte of colour, which makes 12-bit data black."""
    if image.format == "PNG" and ";16" in str(image.tile[0].args):
        pixels = imagecodecs.png_decode(_read_prefix(file, -1))
    elif image.format == "PPM" and (image.tile[0].codec_name, image.tile[0].args) == ("ppm", ("RGB", 65535)):
        shape = image.height, image.width, 3
        pixels = np.ndarray(shape, ">u2", _read_prefix(file, -1), image.tile[0].offset)
    elif image.format == "JPEG2000" and _read_jpeg2000_depth(content := _read_prefix(file, -1)) > 8:
        pixels = imagecodecs.jpeg2k_decode(content)
    else:
        return None
    return split_array(np.atleast_3d(pixels))


def _read_jpeg2000_depth(content: bytes) -> int:
    """Return the first component's bit depth, from the SIZ segment at the start of the codestream."""
    return (content[content.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


def _convert_upright(image: Image.Image, close: bool) -> Image.Image:
    """Return `image` itself if it is upright RGB. Otherwise convert it, and free its pixels if `close`."""
    _check_size(image.size)
    orientation = _get_orientation(image)
    with use_large_blocks(image.size):
        image.load()
    if image.mode == "RGB" and orientation == 1 and not image.has_transparency_data:
        return image
    if image.mode.startswith(("I", "F")):
        return join_strips(split_array(np.atleast_3d(np.asarray(image))), image.size, orientation)
    return join_strips(split_image(image, close), image.size, orientation)
