"""Trains a bank's adaptation on its example images, with the plugin that `PETDINO_ADAPTATION` names."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from petdino_core.bank import Adaptation, Bank
from petdino_core.extraction.fitting import crop_marks
from petdino_core.inference.adaptation import LabelledView, get_features, load_method, select_classes
from petdino_core.inference.detection import detect_views
from petdino_core.inference.image_handle import ImageHandle, View
from petdino_core.inference.prompts import Prompts
from petdino_core.inference.tiling import TileDetections
from petdino_core.runtime import Runtime
from petdino_core.structures.boxes import compute_area
from petdino_core.structures.marks import Mark

DEFAULT_METHOD = "dense"


def get_method_name() -> str:
    """An empty name disables adaptation."""
    return os.environ.get("PETDINO_ADAPTATION", DEFAULT_METHOD)


@dataclass(frozen=True, eq=False)
class HeldOutView:
    """An example image or tile, with the detections of a bank that lacks its image."""

    view: View
    features: Any
    marks: Sequence[Mark]
    detections: TileDetections


class BankAdapter:
    def __init__(self, method_name: str, runtime: Runtime) -> None:
        self.method_name = method_name
        self.method = load_method(method_name, runtime)

    def collect_views(self, image: ImageHandle, marks: Sequence[Mark], bank: Bank) -> Iterator[HeldOutView]:
        """`bank` has no example from `image`."""
        for view, encoding, detections in detect_views(
            image.make_views(bank.tile), Prompts(image.predictor, bank=bank)
        ):
            yield HeldOutView(view, get_features(self.method, view, encoding), marks, detections)
        image.release_pixels()

    def adapt_bank(self, bank: Bank, views: Sequence[HeldOutView]) -> Bank:
        """Train on the bank's classes that have a box in `views`. If there is none, return `bank`."""
        label_by_name = {bank.class_names[label]: label for label in bank.prompted_labels.tolist()}
        objects = [_find_objects(view, label_by_name) for view in views]
        labels = torch.cat([view_labels for _, view_labels, _ in objects]).unique()
        if not len(labels):
            return bank
        images = list(dict.fromkeys(view.view.image for view in views))
        labelled_views = [
            LabelledView(
                features=view.features,
                image_index=images.index(view.view.image),
                boxes=boxes,
                labels=torch.searchsorted(labels, view_labels),
                ignored_boxes=ignored_boxes,
                is_background=not view.marks,
                detections=select_classes(view.detections, view.view, labels),
            )
            for view, (boxes, view_labels, ignored_boxes) in zip(views, objects, strict=True)
        ]
        tensors = self.method.fit(labelled_views, len(labels))
        thresholds = {label_by_name[name]: value for name, value in bank.thresholds.items()}
        adaptation = Adaptation(
            method=self.method_name,
            labels=labels.tolist(),
            prompt_thresholds={label: thresholds[label] for label in labels.tolist() if label in thresholds},
            tensors=tensors,
        )
        return replace(bank, adaptation=adaptation)


def _find_objects(view: HeldOutView, label_by_name: dict[str, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes and labels of the objects in the view, and the boxes to ignore. Negatives are background."""
    marks = [mark for mark in view.marks if mark.name]
    boxes, is_ignored = crop_marks(marks, view.view.window)
    labels = torch.tensor([label_by_name.get(mark.name or "", -1) for mark in marks], dtype=torch.long)
    is_object = ~is_ignored & (labels >= 0)
    return boxes[is_object], labels[is_object], boxes[~is_object & (compute_area(boxes) > 0)]
