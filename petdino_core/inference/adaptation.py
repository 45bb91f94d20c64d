"""The interface of adaptation plugins, whose learnt stages refine a model's detections in each image or tile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from petdino_core import plugins
from petdino_core.bank import Adaptation
from petdino_core.errors import PetDinoError
from petdino_core.inference.image_handle import View
from petdino_core.inference.postprocessing import TOP_K
from petdino_core.inference.tiling import TileDetections, crop_boxes
from petdino_core.runtime import Runtime
from petdino_core.structures.boxes import clip_boxes, compute_area
from petdino_core.structures.tensor_table import TensorTable

_PAIRS_BEFORE_NMS = 1000


@dataclass(frozen=True, eq=False)
class ScoredBoxes(TensorTable):
    """A model's detections in the pixels of one view. An object may have several labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


@dataclass(frozen=True, eq=False)
class LabelledView:
    """An example image or one of its tiles. Boxes are in its pixels, and labels count the adapted classes from 0."""

    features: Any
    image_index: int
    boxes: Tensor
    labels: Tensor
    ignored_boxes: Tensor
    """Crowds, truncated objects, and objects of other classes."""
    is_background: bool
    """Whether the image is known to have no object. Any other may have unlabelled ones."""
    detections: ScoredBoxes
    """By a bank without this image."""


type Refiner = Callable[[Any, ScoredBoxes], tuple[Tensor, Tensor]]
"""Maps a view's features and detections to boxes [N, 4] and scores [N, C] from 0 to 1. NMS follows."""


class AdaptationMethod(Protocol):
    """An entry point in `petdino.adaptations` is called with the model's `Runtime`, and returns this."""

    threshold: float
    """The default for its scores."""

    def extract_features(self, image: Image.Image, encoding: Any) -> Any:
        """Return what the stages read of a view. `encoding` is the model's. The result may be cached."""

    def fit(self, views: Sequence[LabelledView], class_count: int) -> dict[str, Tensor]:
        """Train the stages, and return the CPU tensors that the bank stores. Every class has a box."""

    def load_refiner(self, tensors: Mapping[str, Tensor], class_count: int) -> Refiner:
        """Raise `RuntimeError` if `tensors` are not a result of `fit`."""


@cache
def load_method(name: str, runtime: Runtime) -> AdaptationMethod:
    return plugins.load_plugin("adaptations", name)(runtime)


def get_features(method: AdaptationMethod, view: View, encoding: Any) -> Any:
    return view.get_derived(method, lambda pixels: method.extract_features(pixels, encoding))


def select_classes(detections: TileDetections, view: View, labels: Tensor) -> ScoredBoxes:
    """Return the detections of the sorted `labels`, numbered by their index there, in the pixels of `view`."""
    rows = detections[torch.isin(detections.labels, labels)]
    return ScoredBoxes(crop_boxes(rows.boxes, view.window), rows.scores, torch.searchsorted(labels, rows.labels))


class LoadedAdaptation:
    def __init__(self, adaptation: Adaptation, runtime: Runtime) -> None:
        self.method = load_method(adaptation.method, runtime)
        self.labels = torch.tensor(adaptation.labels)
        try:
            self.refiner = self.method.load_refiner(adaptation.tensors, len(self.labels))
        except RuntimeError as error:
            raise PetDinoError(
                f"The bank's {adaptation.method!r} adaptation is damaged; run extract-prompts again."
            ) from error

    def refine_detections(
        self, view: View, encoding: Any, detections: TileDetections, multi_label: bool
    ) -> TileDetections:
        """Replace the multi-label `detections` of the adapted classes, and keep those of other classes."""
        features = get_features(self.method, view, encoding)
        boxes, scores = self.refiner(features, select_classes(detections, view, self.labels))
        window = torch.tensor(view.window, dtype=torch.float32)
        boxes = clip_boxes(boxes + window[:2].tile(2), torch.tensor([0, 0, *view.image.size]))
        if multi_label:
            scores, pairs = scores.flatten().topk(min(scores.numel(), max(_PAIRS_BEFORE_NMS, len(boxes))))
            boxes = boxes[pairs // len(self.labels)]
            columns = pairs % len(self.labels)
        else:
            scores, columns = scores.max(1)
        refined = TileDetections(boxes, scores, self.labels[columns], window.expand_as(boxes))
        refined = refined[(scores > 0) & (compute_area(boxes) > 0)]
        merged = TileDetections.concatenate([refined, detections[~torch.isin(detections.labels, self.labels)]])
        return merged[merged.find_distinct(multi_label)[: max(TOP_K, len(detections))]]
