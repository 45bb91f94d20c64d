"""Uploads and enlarges images in the loader threads, on a stream that overlaps with the network's."""

from functools import cache, lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_PRECISION_BITS = 22
"""Pillow rounds its filter's weights to this many fractional bits."""


def upload_resized_image(image: Image.Image, size_wh: tuple[int, int], device: torch.device) -> Tensor:
    """Return uint8 pixels [height, width, 3] on `device`, ready for its default stream."""
    if image.width > size_wh[0] or image.height > size_wh[1]:  # Reducing it first leaves less to copy.
        image = image.resize(size_wh, Image.Resampling.BILINEAR)
    pinned = torch.empty(image.height, image.width, 3, dtype=torch.uint8, pin_memory=True)
    pinned.numpy()[:] = np.asarray(image)
    stream = _get_upload_stream(device)
    with torch.cuda.stream(stream):
        pixels = enlarge_pixels(pinned.to(device, non_blocking=True), size_wh)
    stream.synchronize()
    pixels.record_stream(torch.cuda.default_stream(device))
    return pixels


def enlarge_pixels(pixels: Tensor, size_wh: tuple[int, int]) -> Tensor:
    """Enlarge uint8 pixels [height, width, 3] in integers, with exactly the result of Pillow's bilinear filter."""
    for output_length in size_wh:
        pixels = pixels.transpose(0, 1)
        if len(pixels) != output_length:
            indices, weights = _make_filter(len(pixels), output_length, pixels.device)
            sums = (pixels[indices] * weights[:, :, None, None]).sum(1, dtype=torch.int32)
            pixels = sums.add_(1 << (_PRECISION_BITS - 1)).bitwise_right_shift_(_PRECISION_BITS).byte()
    return pixels.contiguous()


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@lru_cache(256)
def _make_filter(input_length: int, output_length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the indices and the fixed-point weights [output_length, 2] of each output's neighbours."""
    centres = (np.arange(output_length)[:, None] + 0.5) * (input_length / output_length)
    indices = np.floor(centres - 0.5).astype(int) + np.arange(2)
    weights = (1 - np.abs(indices + 0.5 - centres)) * ((indices >= 0) & (indices < input_length))
    weights = np.floor(weights / weights.sum(1, keepdims=True) * 2**_PRECISION_BITS + 0.5).astype(np.int32)
    return torch.from_numpy(indices.clip(0, input_length - 1)).to(device), torch.from_numpy(weights).to(device)
