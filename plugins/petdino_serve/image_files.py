"""Receives an image into a temporary file, so that a waiting request holds no memory, and checks its header."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from tempfile import NamedTemporaryFile

lazy import tifffile

from petdino_core.data import read_header
from petdino_serve.limits import Limits, RequestError, check_limit

FORMAT_NAMES = "JPEG, PNG, WebP, BMP, GIF, TIFF, AVIF, HEIC, JPEG 2000, PPM or PGM"
_SIGNATURES = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|BM|GIF8|(?P<tiff>II[*+]\0|MM\0[*+])|....(ftyp|jP  )|P[2356]", re.DOTALL
)
"""Pillow opens dozens of other formats. It passes one of them, PostScript, to an interpreter."""
_MAX_TIFF_BYTES_PER_PIXEL = 16


def check_content_length(headers: Mapping[str, str], limits: Limits) -> None:
    """Reject a file by its declared length, before any of it is read."""
    _check_byte_count(int(headers.get("Content-Length", 0)), limits)


@asynccontextmanager
async def receive_image(chunks: AsyncIterable[bytes], limits: Limits) -> AsyncGenerator[Path]:
    """Yield the path of a file whose header is valid and within `limits`. It is deleted on exit."""
    with NamedTemporaryFile(prefix="petdino-request-", delete_on_close=False) as file:
        try:
            async with asyncio.timeout(limits.transfer_timeout):
                async for chunk in chunks:
                    _check_byte_count(file.tell() + len(chunk), limits)
                    file.write(chunk)
        except TimeoutError as error:
            message = f"The image was not received within the timeout of {limits.transfer_timeout:g} s."
            raise RequestError(HTTPStatus.REQUEST_TIMEOUT, message) from error
        file.close()
        await asyncio.to_thread(_check_header, Path(file.name), limits)
        yield Path(file.name)


def _check_byte_count(byte_count: int, limits: Limits) -> None:
    check_limit(byte_count / 1e6, limits.max_megabytes, "The image file", "megabytes", "--max-megabytes")


def _check_header(path: Path, limits: Limits) -> None:
    with path.open("rb") as file:
        signature = _SIGNATURES.match(file.read(16))
    if not signature:
        message = f"The image is not a {FORMAT_NAMES} file; send the file's bytes alone, not a form, JSON or base64."
        raise RequestError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    width, height = read_header(path).size
    subject = f"The image of {width}x{height} pixels"
    check_limit(width * height / 1e6, limits.max_megapixels, subject, "megapixels", "--max-megapixels")
    if signature["tiff"]:  # All bands are decoded, and a TIFF may have any number of them.
        with tifffile.TiffFile(path, is_ome=False) as tiff:
            decoded_megabytes = tiff.pages.first.nbytes / 1e6
        limit = _MAX_TIFF_BYTES_PER_PIXEL * limits.max_megapixels
        check_limit(decoded_megabytes, limit, subject, "megabytes in all bands", "--max-megapixels")
