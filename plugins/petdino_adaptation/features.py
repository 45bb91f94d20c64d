"""The frozen features of a view, and the labelled views that the heads train on.

Below `method.py`, boxes are x1, y1, x2, y2 in tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from petdino_core.inference import ScoredBoxes
from petdino_core.structures import compute_area, compute_intersection, compute_iou

GRADIENT_SCALE = 4
"""Cells of the gradient maps along one side of a token."""


@dataclass(frozen=True, eq=False)
class ViewFeatures:
    tokens: Tensor
    """[H, W, 384] of unit length."""
    gradients: Tensor
    """[4 H, 4 W, 2] the magnitude of the colour gradient along x and along y."""
    tokens_per_pixel: Tensor
    """[4] converts a box from pixels."""

    @classmethod
    def from_image(cls, image: Image.Image, tokens: Tensor) -> ViewFeatures:
        height, width = tokens.shape[:2]
        resized = image.resize((GRADIENT_SCALE * width, GRADIENT_SCALE * height), Image.Resampling.BOX)
        pixels = torch.from_numpy(np.array(resized)) / 255
        along_x = F.pad((pixels[:, 2:] - pixels[:, :-2]).norm(dim=2), (1, 1))
        along_y = F.pad((pixels[2:] - pixels[:-2]).norm(dim=2), (0, 0, 1, 1))
        scales = torch.tensor([width / image.width, height / image.height])
        return cls(tokens, torch.stack([along_x, along_y], 2), scales.tile(2))


@dataclass(frozen=True, eq=False)
class TrainingView:
    features: ViewFeatures
    image_index: int
    """Views of one image are held out together."""
    boxes: Tensor
    labels: Tensor
    ignored_boxes: Tensor
    """Regions that are neither a known object nor background."""
    detections: ScoredBoxes
    """By a bank without this image."""

    def match_boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's highest IoU [N] with an object, and that object's box [N, 4]."""
        objects = F.pad(self.boxes, (0, 0, 0, 1))
        ious, indices = compute_iou(boxes[:, None], objects).max(1)
        return ious, objects[indices]

    def find_ignored(self, boxes: Tensor) -> Tensor:
        """Return [N]: which boxes lie mostly in an ignored region, and match no object."""
        is_inside = compute_intersection(boxes[:, None], self.ignored_boxes) > compute_area(boxes)[:, None] / 2
        return is_inside.any(1) & (self.match_boxes(boxes)[0] < 0.5)
