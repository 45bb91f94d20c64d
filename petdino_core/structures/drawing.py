"""Draws masks, boxes and captions on an image, downscaled for display."""

import base64
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from petdino_core.structures.masks import Mask

DISPLAY_SIDE = 1600
"""The default limit on the longer side of an annotated image, in pixels."""
PALETTE = (
    *("#00e5a0", "#ff5c8a", "#ffd23f", "#4db8ff", "#ff8c42", "#c792ff"),
    *("#b6f23c", "#3ff0f0", "#ff7bf0", "#9aa8ff", "#ff6b5c", "#f2dfb4"),
)
_SYSTEM_FONTS = ("Arial Unicode.ttf", "msyh.ttc", "NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "arial.ttf")
_MASK_OPACITY = 0.45


def get_label_color(label: int) -> str:
    """Return a class's colour, which is light enough for black text."""
    return PALETTE[label % len(PALETTE)]


def downscale_image(image: Image.Image, max_side: int = DISPLAY_SIDE) -> Image.Image:
    """Return a copy whose longer side is at most `max_side`."""
    factor = math.ceil(max(image.size) / max_side)
    if factor > 2:
        return image.reduce(factor)  # Several times faster than resampling.
    downscaled = image.copy()
    downscaled.thumbnail((max_side, max_side), Image.Resampling.BILINEAR)
    return downscaled


def draw_boxes(
    image: Image.Image,
    boxes: np.ndarray,
    labels: Sequence[int] | np.ndarray,
    captions: Sequence[str] | None = None,
    *,
    masks: Sequence[Mask] | None = None,
    max_side: int = DISPLAY_SIDE,
    size: tuple[int, int] | None = None,
) -> Image.Image:
    """Return a downscaled copy with boxes [N, 4] and any `masks` in their labels' colours, the first on top.

    `size` is that of the image that the boxes belong to, where `image` is already a smaller copy of it.
    """
    annotated = downscale_image(image, max_side)
    for mask, label in reversed(list(zip(masks or (), labels, strict=False))):
        _draw_mask(annotated, mask, label)
    corners = np.asarray(boxes, float).reshape(-1, 2, 2) * np.divide(annotated.size, size or image.size)
    corners = np.sort(corners, axis=1).reshape(-1, 4).round().tolist()
    canvas = ImageDraw.Draw(annotated)
    line_width = max(2, round(max(annotated.size) / 450)) if max(annotated.size) > 300 else 1
    for box, label in reversed(list(zip(corners, labels, strict=True))):
        canvas.rectangle(box, outline=get_label_color(label), width=line_width)
    for box, label, caption in reversed(list(zip(corners, labels, captions or (), strict=False))):
        _draw_caption(annotated, caption, label, box[0], box[1] - _get_caption_height(annotated))
    return annotated


def draw_legend(annotated: Image.Image, rows: Sequence[tuple[str, int]]) -> None:
    """Draw each text in its label's colour, one below the other in the top left corner."""
    for index, (text, label) in enumerate(rows):
        _draw_caption(annotated, text, label, 0, index * _get_caption_height(annotated))


def make_data_url(image: Image.Image) -> str:
    """Encode an image for embedding in a page."""
    encoded = BytesIO()
    image.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def _draw_mask(annotated: Image.Image, mask: Mask, label: int) -> None:
    scale = np.tile(np.divide(annotated.size, mask.image_size), 2)
    x1, y1, x2, y2 = np.multiply(mask.bounds, scale).round().astype(int).tolist()
    alpha = Image.fromarray(mask.decode_crop() * np.uint8(255 * _MASK_OPACITY))
    alpha = alpha.resize((max(1, x2 - x1), max(1, y2 - y1)), Image.Resampling.BOX)
    annotated.paste(get_label_color(label), (x1, y1), alpha)


def _get_caption_height(annotated: Image.Image) -> int:
    return max(12, max(annotated.size) // 60)


def _draw_caption(annotated: Image.Image, text: str, label: int, left: float, top: float) -> None:
    height = _get_caption_height(annotated)
    text = " ".join(text.split())
    font = _load_font(round(height * 0.8), text.isascii())
    width = font.getlength(text) + 6
    left = max(0, min(left, annotated.width - width))
    top = max(0, top)
    canvas = ImageDraw.Draw(annotated)
    canvas.rectangle((left, top, left + width, top + height - 1), fill=get_label_color(label))
    canvas.text((left + 3, top + height / 2), text, fill="black", font=font, anchor="lm")


@cache
def _load_font(size: int, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's default font covers little beyond ASCII, so other text uses a system font."""
    for name in () if is_ascii else _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
