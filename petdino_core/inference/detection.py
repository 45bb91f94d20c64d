"""Turns a model's candidates into detections: box correction, NMS, negatives, adaptation and tile merging."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from petdino_core.backends.nms import suppress_on_device
from petdino_core.bank import Bank, correct_boxes
from petdino_core.inference.adaptation import LoadedAdaptation
from petdino_core.inference.image_handle import ImageHandle, View, encode_in_batches
from petdino_core.inference.interface import CandidateBatch, Predictor, VisualPredictor, retry_with_smaller_batches
from petdino_core.inference.postprocessing import (
    TOP_K,
    SelectedCandidates,
    copy_to_host,
    select_best_pairs,
    select_best_prompts,
)
from petdino_core.inference.prompts import Prompts, Route
from petdino_core.inference.tiling import MIN_TILE_SIZE, TileDetections, crop_boxes, get_nms_thresholds, merge_tile
from petdino_core.structures.boxes import clip_boxes, compute_area, compute_iou
from petdino_core.structures.detections import Detections

logger = logging.getLogger(__name__)

CROWDED_RATIO = 0.75
"""If this fraction of a pass's queries are distinct confident detections, there are probably too few queries."""
MIN_CROWD_SIZE = 10
"""Fewer detections are not a crowd, even for a model that returns only confident candidates."""
MIN_NEGATIVE_IOU = 0.3


@dataclass(eq=False)
class _Result:
    detections: TileDetections = field(default_factory=TileDetections.make_empty)
    is_crowded: bool = False


@dataclass(frozen=True, eq=False)
class _Pass:
    detections: TileDetections
    is_crowded: bool
    candidates: tuple[Tensor, Tensor] | None = None
    """If the bank has negatives: all boxes [Q, 4] in the view's pixels, and which match a negative, on the device."""


def detect_batch(images: Sequence[ImageHandle], prompts: Prompts, *, multi_label: bool = False) -> list[Detections]:
    """Return each image's detections, best first and with no threshold, so that callers can apply any.

    With `multi_label`, an object may appear under several classes. A crowded image is repeated with smaller tiles.
    """

    def detect_tiles(batch: Sequence[ImageHandle], tile_size: int) -> list[_Result]:
        return retry_with_smaller_batches(
            prompts.predictor, lambda: _detect_tiles(batch, prompts, tile_size, multi_label)
        )

    detections = []
    for image, result in zip(images, detect_tiles(images, prompts.tile_size), strict=True):
        smaller_size = round(0.6 * (prompts.tile_size or max(image.size)))
        if result.is_crowded and prompts.forced_tile_size is None and smaller_size >= MIN_TILE_SIZE:
            (result,) = detect_tiles([image], smaller_size)
        if result.is_crowded:
            name = image.path or "The image"
            logger.warning("%s may hold more objects than the model can return at once; give a smaller --tile.", name)
        rows = result.detections[result.detections.scores.argsort(descending=True, stable=True)]
        arrays = rows.boxes.numpy(), rows.scores.numpy(), rows.labels.numpy()
        detections.append(Detections(*arrays, prompts.class_names, image_path=image.path))
    return detections


def detect_views(views: Sequence[View], prompts: Prompts) -> Iterator[tuple[View, Any, TileDetections]]:
    """Yield each view with its encoding and its multi-label detections, with no merging of tiles."""
    for indices, encodings in encode_in_batches(views, {route.kind for route in prompts.routes}):
        batch_views = [views[index] for index in indices]
        for view, encoding, result in zip(
            batch_views, encodings, _detect_encoded(batch_views, encodings, prompts, True), strict=True
        ):
            yield view, encoding, result.detections


def _detect_tiles(images: Sequence[ImageHandle], prompts: Prompts, tile_size: int, multi_label: bool) -> list[_Result]:
    results = [_Result() for _ in images]
    tiles = [(view, results[index]) for index, image in enumerate(images) for view in image.make_views(tile_size)]
    views = [view for view, _ in tiles]
    for indices, encodings in encode_in_batches(views, {route.kind for route in prompts.routes}):
        tile_results = _detect_encoded([views[index] for index in indices], encodings, prompts, multi_label)
        for index, tile_result in zip(indices, tile_results, strict=True):
            view, result = tiles[index]
            detections = tile_result.detections
            if tile_size:
                detections = merge_tile(result.detections, detections, view.window, view.image.size, multi_label)
            result.detections = detections
            result.is_crowded |= tile_result.is_crowded
    return results


def _detect_encoded(
    views: Sequence[View], encodings: Sequence[Any], prompts: Prompts, multi_label: bool
) -> list[_Result]:
    passes_by_view: list[list[_Pass]] = [[] for _ in views]
    for route in prompts.routes:
        route_passes = _run_passes(views, encodings, prompts.predictor, route, multi_label or bool(route.adaptation))
        for view, encoding, passes, all_passes in zip(views, encodings, route_passes, passes_by_view, strict=True):
            if route.adaptation:
                passes = [_adapt_passes(route.adaptation, view, encoding, passes, multi_label)]
            all_passes += passes
    return [_merge_passes(passes, multi_label) for passes in passes_by_view]


def _run_passes(
    views: Sequence[View], encodings: Sequence[Any], predictor: Predictor, route: Route, multi_label: bool
) -> list[list[_Pass]]:
    """Return each view's forward passes."""
    passes: list[list[_Pass]] = [[] for _ in views]
    bank = route.bank
    for batch in predictor.predict_batch(encodings, [route.prompts] * len(encodings)):
        distinct = _select_distinct(batch, [views[index] for index in batch.image_indices], bank, multi_label)
        is_negative = None
        if bank and len(bank.negatives) and batch.features is not None:
            is_negative = _match_negatives(cast(VisualPredictor, predictor), bank, batch.features)
            distinct = replace(distinct, scores=distinct.scores * ~is_negative.gather(1, distinct.query_indices))
        for row, (index, selected) in enumerate(zip(batch.image_indices, copy_to_host(distinct), strict=True)):
            windows = torch.tensor(views[index].window, dtype=torch.float32).expand_as(selected.boxes)
            detections = TileDetections(selected.boxes, selected.scores, route.labels[selected.labels], windows)
            is_crowded = _is_crowded(detections, predictor.threshold, batch.boxes.shape[1])
            candidates = None if is_negative is None else (batch.boxes[row], is_negative[row])
            passes[index].append(_Pass(detections, is_crowded, candidates))
    return passes


def _merge_passes(passes: Sequence[_Pass], multi_label: bool) -> _Result:
    detections = TileDetections.concatenate([x.detections for x in passes] or [TileDetections.make_empty()])
    if len(passes) > 1:
        detections = detections[detections.find_distinct(multi_label)]
    return _Result(detections, any(x.is_crowded for x in passes))


def _adapt_passes(
    adaptation: LoadedAdaptation, view: View, encoding: Any, passes: Sequence[_Pass], multi_label: bool
) -> _Pass:
    """Refine multi-label passes. A box is dropped if the candidate that it overlaps most matches a negative."""
    merged = _merge_passes(passes, multi_label=True)
    detections = adaptation.refine_detections(view, encoding, merged.detections, multi_label)
    for boxes, is_negative in (x.candidates for x in passes if x.candidates):
        ious, nearest = compute_iou(crop_boxes(detections.boxes, view.window)[:, None], boxes.cpu()).max(1)
        detections = detections[~(is_negative.cpu()[nearest] & (ious > MIN_NEGATIVE_IOU))]
    return _Pass(detections, merged.is_crowded)


def _select_distinct(
    batch: CandidateBatch, views: Sequence[View], bank: Bank | None, multi_label: bool
) -> SelectedCandidates:
    """Correct the boxes, convert them to image coordinates and apply NMS, all on the batch's device."""
    device = batch.boxes.device
    if bank and bank.box_fit is not None and batch.features is not None:
        box_fit = bank.box_fit.to(device, non_blocking=True)
        batch = replace(batch, boxes=correct_boxes(batch.boxes, batch.features, box_fit))
    query_count = batch.boxes.shape[1]
    selected = select_best_pairs(batch, max(TOP_K, query_count)) if multi_label else select_best_prompts(batch)
    bounds = torch.tensor([[view.window, (0, 0, *view.image.size)] for view in views], dtype=torch.float32)
    windows, image_bounds = bounds.to(device, non_blocking=True).split(1, dim=1)
    boxes = clip_boxes(clip_boxes(selected.boxes + windows[..., :2].tile(2), windows), image_bounds)
    is_valid = (selected.scores > 0) & (compute_area(boxes) > 0)
    is_kept = suppress_on_device(boxes, selected.labels, is_valid, *get_nms_thresholds(multi_label))
    return replace(selected, boxes=boxes, scores=selected.scores * is_kept)


def _match_negatives(predictor: VisualPredictor, bank: Bank, features: Tensor) -> Tensor:
    """Return [B, Q]: which candidates score higher for one of the bank's negatives than for any of its examples."""
    prompts = torch.cat([bank.negatives, bank.vectors, bank.means]).to(features.device, non_blocking=True)
    return torch.stack([predictor.score(rows, prompts).argmax(1) for rows in features]) < len(bank.negatives)


def _is_crowded(detections: TileDetections, threshold: float, query_count: int) -> bool:
    confident_boxes = detections.boxes[detections.scores >= threshold]
    limit = max(CROWDED_RATIO * query_count, MIN_CROWD_SIZE)
    return len(confident_boxes) > limit and len(confident_boxes.unique(dim=0)) > limit
