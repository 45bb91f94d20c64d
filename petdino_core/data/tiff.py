"""Reading TIFF files with tifffile, which covers the sample types and band counts that Pillow does not."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image
lazy import tifffile

from petdino_core.data.pixels import TRANSPOSE_BY_ORIENTATION, split_array

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_READ_BUFFER_BYTES = 1 << 24


class TiffImage:
    """The first page of a TIFF file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = tifffile.TiffFile(file, is_ome=False)  # OME metadata would open the other files of a series.
        if not self._file.pages:
            raise ValueError("it is truncated or has no image")
        self._page = self._file.pages.first
        self.stored_size = self._page.imagewidth, self._page.imagelength
        orientation = self._page.tags.valueof("Orientation")
        self.orientation = int(orientation) if orientation in TRANSPOSE_BY_ORIENTATION else 1

    @property
    def has_intensity_samples(self) -> bool:
        """Whether the samples are grey or RGB values of at least 8 bits, and not a palette, CMYK, YCbCr or bilevel."""
        return self._page.photometric <= tifffile.PHOTOMETRIC.RGB and self._page.bitspersample >= 8

    def count_pages(self) -> int:
        """Count the planes without overviews and masks. ImageJ may describe a whole stack in one page's tags."""
        page_count = sum(not page.aspage().subfiletype & 0b101 for page in self._file.pages)
        return max(page_count, self._file.series[0].size // self._page.size, self._page.imagedepth)

    def read_strips(self) -> Iterator[Image.Image]:
        """Decode the first three bands as RGB, or the first as grey if there are fewer, with any alpha band."""
        page = self._page
        if max(np.add(page.dataoffsets, page.databytecounts)) > self._file.filehandle.size:
            raise ValueError("it is truncated")
        planes = page.asarray(squeeze=False, buffersize=_READ_BUFFER_BYTES)[:, 0]  # [separate, H, W, contiguous]
        pixels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        if pixels.dtype.kind == "c":
            pixels = np.abs(pixels)

        band_count = page.samplesperpixel
        first_extra_band = band_count - len(page.extrasamples)
        color_count = 3 if band_count >= 3 else 1
        band_types = dict(enumerate(page.extrasamples, first_extra_band))
        alpha_type = band_types.get(color_count, tifffile.EXTRASAMPLE.UNSPECIFIED)
        has_alpha = alpha_type != tifffile.EXTRASAMPLE.UNSPECIFIED
        return split_array(
            pixels[..., : color_count + 1 if has_alpha else color_count],
            inverted=page.tags.valueof("PhotometricInterpretation") == tifffile.PHOTOMETRIC.MINISWHITE,
            premultiplied=alpha_type == tifffile.EXTRASAMPLE.ASSOCALPHA,
            nodata=page.nodata if "GDAL_NODATA" in page.tags else None,
        )
