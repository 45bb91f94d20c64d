"""The plugin's interface to the core, which converts boxes between pixels and tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from petdino_adaptation.features import TrainingView, ViewFeatures
from petdino_adaptation.network import Network
from petdino_core.inference import LabelledView, Refiner, ScoredBoxes
from petdino_core.runtime import Runtime
from petdino_core.structures import compute_area, compute_intersection, compute_iou
from petdino_lite import Dinov2, Encoding, compute_tokens, load_dinov2


class DenseAdaptation:
    """Implements `AdaptationMethod`. DINOv2 runs on the model's device, and the heads on the CPU."""

    threshold = 0.3
    step_count = 400
    """Of gradient descent, for each of the two heads that use it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def extract_features(self, image: Image.Image, encoding: Any) -> ViewFeatures:
        """lite's encoding already has the tokens."""
        tokens = encoding.tokens if isinstance(encoding, Encoding) else compute_tokens(self._dinov2, image)
        return ViewFeatures.from_image(image, tokens)

    def fit(self, views: Sequence[LabelledView], class_count: int) -> dict[str, Tensor]:
        threshold = _compute_typical_score(views)
        network = Network(class_count)
        network.fit([_make_training_view(view, threshold) for view in views], self.step_count)
        return network.state_dict()

    def load_refiner(self, tensors: Mapping[str, Tensor], class_count: int) -> Refiner:
        network = Network(class_count)
        network.load_state_dict(tensors)

        def refine_detections(features: ViewFeatures, detections: ScoredBoxes) -> tuple[Tensor, Tensor]:
            boxes, scores = network(features, _convert_detections(detections, features))
            return boxes / features.tokens_per_pixel, scores

        return refine_detections

    @cached_property
    def _dinov2(self) -> Dinov2:
        return load_dinov2(self.runtime)


def _compute_typical_score(views: Sequence[LabelledView]) -> float:
    """Return the median of the model's scores for the objects that it finds, or NaN if it finds none."""
    scores = []
    for view in views:
        is_match = compute_iou(view.boxes[:, None], view.detections.boxes) > 0.5
        if is_match.any():
            scores.append((is_match * view.detections.scores).amax(1)[is_match.any(1)])
    return float(torch.cat(scores).median()) if scores else torch.nan


def _make_training_view(view: LabelledView, typical_score: float) -> TrainingView:
    """A confident detection that is clear of every object is ignored, since it may be an unlabelled object."""
    detected = view.detections.boxes
    smaller_areas = compute_area(detected)[:, None].minimum(compute_area(view.boxes))
    is_clear = (compute_intersection(detected[:, None], view.boxes) < 0.3 * smaller_areas).all(1)
    is_ambiguous = is_clear & (view.detections.scores >= typical_score) & (not view.is_background)
    scale = view.features.tokens_per_pixel
    ignored_boxes = torch.cat([view.ignored_boxes, detected[is_ambiguous]]) * scale
    detections = _convert_detections(view.detections, view.features)
    return TrainingView(view.features, view.image_index, view.boxes * scale, view.labels, ignored_boxes, detections)


def _convert_detections(detections: ScoredBoxes, features: ViewFeatures) -> ScoredBoxes:
    return replace(detections, boxes=detections.boxes * features.tokens_per_pixel)
