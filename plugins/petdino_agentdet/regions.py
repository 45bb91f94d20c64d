"""Image regions. Throughout the plugin, a box is x1, y1, x2, y2, normalized to the image's width and height."""

from abc import ABC, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from skimage.measure import label, regionprops
from skimage.segmentation import slic
from torch import Tensor

from petdino_core.data import LabelledImage, crop_image
from petdino_core.runtime import Runtime
from petdino_core.structures import apply_nms
from petdino_masks.sam2 import Sam2Segmenter

FULL_IMAGE_BOX = torch.tensor([0.0, 0.0, 1.0, 1.0])
_SLIC_SIZE = 64
_SAM_INPUT_SIDE = 512
"""A quarter of SAM's usual pixels. Regions are pooled from a grid of patches, so they need no fine outlines."""
_MIN_PREDICTED_IOU = 0.5
_DUPLICATE_IOU = 0.9


def get_normalized_boxes(labelled: LabelledImage) -> Tensor:
    return (torch.tensor(labelled.boxes) / torch.tensor(labelled.image.size * 2)).clamp(0, 1)


def crop_region(image: Image.Image, box: Tensor) -> Image.Image:
    """The crop is at least one pixel wide and high."""
    x1, y1, x2, y2 = (box * torch.tensor(image.size * 2)).tolist()
    return crop_image(image, (int(x1), int(y1), max(round(x2), int(x1) + 1), max(round(y2), int(y1) + 1)))


class RegionProposer(ABC):
    """Over-segments an image or a labelled box. A region is the bounding box of a segment."""

    def propose_regions(self, image: Image.Image, box: Tensor | None = None) -> Tensor:
        """Return [N, 4]: `box`, by default the whole image, and then the regions inside it."""
        outer_box = FULL_IMAGE_BOX if box is None else box
        relative_boxes = self.segment_crop(crop_region(image, outer_box), is_whole_image=box is None)
        return outer_box[:2].repeat(2) + relative_boxes * (outer_box[2:] - outer_box[:2]).repeat(2)

    @abstractmethod
    def segment_crop(self, crop: Image.Image, is_whole_image: bool) -> Tensor:
        """Return distinct boxes [N, 4] relative to `crop`, of which the first is all of it."""


class SlicProposer(RegionProposer):
    """Superpixels at several scales."""

    def segment_crop(self, crop: Image.Image, is_whole_image: bool) -> Tensor:
        pixels = np.asarray(crop.resize((_SLIC_SIZE, _SLIC_SIZE), Image.Resampling.BOX), np.float32)
        bounds_yxyx = [(0, 0, _SLIC_SIZE, _SLIC_SIZE)]
        for segment_count in (4, 16, 36) if is_whole_image else (4, 9):
            segments = slic(pixels, segment_count, compactness=20, max_num_iter=5)
            bounds_yxyx += [region.bbox for region in regionprops(segments)]
        return torch.tensor(list(dict.fromkeys(bounds_yxyx)))[:, [1, 0, 3, 2]] / _SLIC_SIZE


class SamProposer(RegionProposer):
    """SAM 2's three masks, from a part to a whole object, at each point of a grid."""

    def __init__(self, source: str, runtime: Runtime) -> None:
        self._sam = Sam2Segmenter(source, runtime, _SAM_INPUT_SIDE)

    def segment_crop(self, crop: Image.Image, is_whole_image: bool) -> Tensor:
        grid_size = 5 if is_whole_image else 3
        centres = (torch.arange(grid_size) + 0.5) / grid_size
        boxes = [FULL_IMAGE_BOX]
        scores = [torch.inf]
        for masks, ious in self._sam.decode_prompts(
            self._sam.encode_image(crop), torch.cartesian_prod(centres, centres)
        ):
            for pixels, iou in zip((masks > 0).numpy(), ious.tolist(), strict=True):
                if iou >= _MIN_PREDICTED_IOU and pixels.any():
                    y1, x1, y2, x2 = max(regionprops(label(pixels)), key=lambda part: part.area).bbox
                    boxes.append(torch.tensor([x1, y1, x2, y2]) / len(pixels))
                    scores.append(iou)
        candidates = torch.stack(boxes)
        labels = torch.zeros(len(boxes), dtype=torch.long)
        return candidates[apply_nms(candidates, torch.tensor(scores), labels, _DUPLICATE_IOU, _DUPLICATE_IOU)]


def compute_coverage(boxes: Tensor, grid_size: int) -> Tensor:
    """Return [N, G, G]: the fraction of each grid cell that each box covers."""
    edge_offsets = (boxes[:, :, None] * grid_size - torch.arange(grid_size, device=boxes.device)).clamp(0, 1)
    x_coverage, y_coverage = (edge_offsets[:, 2:] - edge_offsets[:, :2]).unbind(1)
    return y_coverage[:, :, None] * x_coverage[:, None]


def pool_regions(patches: Tensor, boxes: Tensor) -> Tensor:
    """Return [N, D]: the L2-normalized mean of the patch features [D, G, G] in each box."""
    return F.normalize(compute_coverage(boxes, patches.shape[1]).flatten(1) @ patches.flatten(1).T)
