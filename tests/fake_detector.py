"""Images of coloured rectangles, and a model that finds them exactly, for tests of the code around a model."""

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw
from scipy import ndimage

from petdino_core.detector import Candidates, Promptable
from petdino_core.runtime import Runtime

BRIGHT_RED_BOX, DARK_RED_BOX, BLUE_BOX = (10, 10, 40, 50), (60, 20, 90, 60), (110, 70, 150, 100)
SHAPES = [("#ff0000", BRIGHT_RED_BOX), ("#990000", DARK_RED_BOX), ("#0000ff", BLUE_BOX)]
"""A red that scores 0.99, a red that scores 0.6, and a blue."""


def write_image(path, shapes=SHAPES, size=(160, 120), is_rotated=False):
    """With `is_rotated`, the pixels are stored sideways with an EXIF orientation."""
    image = Image.new("RGB", size)
    for colour, (x1, y1, x2, y2) in shapes:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill=colour)
    if is_rotated:
        image = image.transpose(Image.Transpose.ROTATE_90)
        image.getexif()[0x0112] = 6
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=image.getexif(), quality=100, subsampling=0)
    return path


class FakeDetector(Promptable):
    """A patch scores by its brightness in the prompt's colour. A name that is no colour means red."""

    name = fingerprint = "painted"
    prompt_kinds = frozenset({"text", "visual"})
    threshold = 0.5
    encoding_bytes = 1_000_000
    runtime = Runtime.choose("cpu", "fp32")

    def __init__(self):
        self.encodings = 0

    def encode(self, image):
        self.encodings += 1
        return np.asarray(image) / 255

    def predict(self, encoded, prompts):
        if not isinstance(prompts, torch.Tensor):
            prompts = torch.tensor([ImageColor.getrgb(p if p in ImageColor.colormap else "red") for p in prompts]) / 255
        patches = ndimage.find_objects(ndimage.label(encoded.max(2) > 0.05)[0])
        boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in patches] + [[0, 0, 0, 0]] * 20).float()
        features = self._sample_colors(encoded, boxes)
        yield Candidates(boxes, self.score(features, prompts).sigmoid(), torch.arange(len(prompts)), features)

    def embed(self, encoded, boxes_by_class):
        return torch.stack([self._sample_colors(encoded, boxes).mean(0) for boxes in boxes_by_class])

    def score(self, features, prompts):
        return (1 - (features[:, None] - prompts).norm(dim=2)).clamp(1e-4, 0.99).logit()

    def _sample_colors(self, encoded, boxes):
        x, y = boxes.view(-1, 2, 2).mean(1).long().numpy().T
        return torch.tensor(encoded[y, x]).float()
