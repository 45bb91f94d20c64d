"""Chooses the plain, fitted or adapted bank by cross-validation on the example images, and calibrates it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain

import numpy as np

from petdino_core.bank import Bank, ExampleRecord
from petdino_core.data import crop_image
from petdino_core.extraction.adapting import BankAdapter, HeldOutView, get_method_name
from petdino_core.extraction.fitting import (
    MatchedCandidates,
    choose_ridge_penalty,
    crop_marks,
    fit_bank,
    match_candidates,
)
from petdino_core.extraction.matching import ImageMatches, RankedMatches, match_detections
from petdino_core.hub import HubError
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle, encode_in_batches
from petdino_core.inference.interface import VisualPredictor, get_batch_size
from petdino_core.inference.prompts import Prompts
from petdino_core.inference.tiling import assign_windows, make_windows
from petdino_core.progress import ProgressTracker
from petdino_core.structures.marks import Mark, stack_boxes
lazy from petdino_core.extraction.calibration import calibrate_bank  # SciPy is slow to import.

MAX_CLASSES = 500
MAX_ADAPTED_CLASSES = 100
ADAPTATION_MARGIN = 20
"""An adaptation rarely hurts, so it is kept unless it loses this much AP over the root of the held-out box count."""
MIN_IMAGES = 3
FOLD_COUNT = 5
MAX_FITTED_VIEWS = 200
"""Images or tiles that a fit uses. Later examples only contribute to the means."""
MAX_RETAINED_VIEWS = 64
MAX_RETAINED_BYTES = 2_000_000_000
"""Both limit the encodings retained for cross-validation, beyond those of the first `FOLD_COUNT` images."""
VIEWS_PER_CLASS = 2
"""Raises `MAX_FITTED_VIEWS` and `MAX_RETAINED_VIEWS` for many classes."""
MAX_TILES_PER_IMAGE = 32


@dataclass(frozen=True, eq=False)
class _RetainedImage:
    record: ExampleRecord
    handle: ImageHandle


@dataclass(frozen=True, eq=False)
class _Folds:
    """The retained images, split for cross-validation. Each method takes one bank for each fold, made without it."""

    predictor: VisualPredictor
    images: list[list[_RetainedImage]]
    is_scored: np.ndarray
    """[C] A class is scored in a fold only if the fold's bank also has an example of it."""
    progress: ProgressTracker

    @property
    def digests(self) -> list[set[str]]:
        return [{image.record.digest for image in fold} for fold in self.images]

    def test_banks(self, banks: list[Bank], description: str, multi_label: bool = True) -> list[ImageMatches]:
        batches = []
        for fold, bank in zip(self.images, banks, strict=True):
            prompts = Prompts(self.predictor, bank=bank)
            is_scored = self.is_scored & (bank.count_examples() > 0)
            batches += [(batch, prompts, is_scored) for batch in _split_batches(self.predictor, fold)]
        matches = []
        for batch, prompts, is_scored in self.progress(batches, description):
            results = detect_batch([image.handle for image in batch], prompts, multi_label=multi_label)
            for image, detections in zip(batch, results, strict=True):
                matches.append(match_detections(detections, image.record, is_scored))
        return matches

    def calibrate_bank(
        self, bank: Bank, banks: list[Bank], ranking: RankedMatches, ap_by_kind: dict[str, float], threshold: float
    ) -> Bank:
        """`ranking` has the multi-label matches of `banks`, and `threshold` is the default for their scores."""
        matches = self.test_banks(banks, "Setting thresholds", multi_label=False)
        return calibrate_bank(bank, matches, ranking, ap_by_kind=ap_by_kind, default_threshold=threshold)


class BankFitter:
    """Receives each example while its encodings are cached, and retains a bounded number of them."""

    def __init__(self, predictor: VisualPredictor, tile_size: int, class_count: int, adapt: bool) -> None:
        """`class_count` is the expected number of classes."""
        self.predictor = predictor
        self.tile_size = tile_size
        method_name = get_method_name()
        self.adapter = BankAdapter(method_name, predictor.runtime) if adapt and method_name else None
        class_views = VIEWS_PER_CLASS * min(class_count, MAX_CLASSES)
        self.max_fitted_views = max(MAX_FITTED_VIEWS, class_views)
        self.max_retained_views = min(
            max(MAX_RETAINED_VIEWS, class_views), MAX_RETAINED_BYTES // predictor.encoding_bytes
        )
        self.retained: dict[str, _RetainedImage] = {}
        self.candidates: dict[str, MatchedCandidates] = {}
        """Like `retained`, by image digest."""
        self.view_count = 0

    @property
    def is_full(self) -> bool:
        return self.view_count >= self.max_fitted_views

    def add_image(self, image: ImageHandle, record: ExampleRecord, get_current_bank: Callable[[], Bank]) -> None:
        if self.is_full or record.digest in self.retained or record.digest in self.candidates:
            return
        if len(image.make_views(self.tile_size)) > MAX_TILES_PER_IMAGE:
            image, record = self._crop_densest_region(image, record)
        views = image.make_views(self.tile_size)
        self.view_count += len(views)
        if self.view_count <= self.max_retained_views or len(self.retained) < FOLD_COUNT:
            list(encode_in_batches(views[: image.cache_size], {"visual"}))
            image.release_pixels()
            self.retained[record.digest] = _RetainedImage(record, image)
        else:
            (self.candidates[record.digest],) = match_candidates([image], [record.marks], get_current_bank())

    def fit_and_calibrate(self, bank: Bank, progress: ProgressTracker) -> Bank:
        """Return the kind of bank that held-out images favour, with thresholds and an estimate."""
        images = [image for image in self.retained.values() if _is_scorable(image.record.marks)]
        labelled_count = sum(bool(image.record.marks) for image in images)
        if labelled_count < MIN_IMAGES:
            return _add_too_few_note(bank, MIN_IMAGES - labelled_count)
        images_by_fold = [images[start::FOLD_COUNT] for start in range(min(FOLD_COUNT, len(images)))]
        folds = _Folds(self.predictor, images_by_fold, bank.count_examples() > 1, progress)
        plain_banks = [bank.exclude_images(digests) for digests in folds.digests]
        plain_matches = folds.test_banks(plain_banks, "Testing the plain mean")
        if not any(len(matches.target_labels) for matches in plain_matches):
            return _add_too_few_note(bank, 1)

        candidates = self._match_retained(bank, progress) | self.candidates
        ridge = choose_ridge_penalty(list(candidates.values()))
        fitted_banks = []
        for plain_bank, digests in progress(list(zip(plain_banks, folds.digests, strict=True)), "Fitting"):
            tables = [table for digest, table in candidates.items() if digest not in digests]
            fitted_banks.append(fit_bank(self.predictor, plain_bank, tables, ridge))
        fitted_matches = folds.test_banks(fitted_banks, "Testing the fit")
        rankings = {"plain": RankedMatches(plain_matches), "fitted": RankedMatches(fitted_matches)}
        ap_by_kind = {kind: _compute_ap(ranking) for kind, ranking in rankings.items()}
        if ap_by_kind["fitted"] > ap_by_kind["plain"]:
            bank = fit_bank(self.predictor, bank, list(candidates.values()), ridge)

        banks = fitted_banks if bank.kind == "fitted" else plain_banks
        bank = folds.calibrate_bank(bank, banks, rankings[bank.kind], ap_by_kind, self.predictor.threshold)
        if not self.adapter or len(bank.prompted_labels) > MAX_ADAPTED_CLASSES:
            return bank
        try:
            return _choose_adaptation(self.adapter, bank, banks, folds, ap_by_kind)
        except HubError as error:
            return replace(bank, notes=(f"The bank is not adapted, since a download failed: {error}", *bank.notes))

    def _match_retained(self, bank: Bank, progress: ProgressTracker) -> dict[str, MatchedCandidates]:
        tables = []
        for batch in progress(_split_batches(self.predictor, list(self.retained.values())), "Collecting candidates"):
            tables += match_candidates([x.handle for x in batch], [x.record.marks for x in batch], bank)
        return dict(zip(self.retained, tables, strict=True))

    def _crop_densest_region(self, image: ImageHandle, record: ExampleRecord) -> tuple[ImageHandle, ExampleRecord]:
        """Return the region, 5 overlapping tiles wide, that contains the most marks."""
        regions = make_windows(image.size, 4 * self.tile_size)
        x1, y1, x2, y2 = regions[int(assign_windows(stack_boxes(record.marks), regions).bincount(minlength=1).argmax())]
        region = x1, y1, min(x2, image.size[0]), min(y2, image.size[1])
        boxes, is_ignored = crop_marks(record.marks, region)
        rows = zip(record.marks, boxes.tolist(), is_ignored.tolist(), strict=True)
        marks = tuple(Mark(mark.name, tuple(box), is_crowd) for mark, box, is_crowd in rows)
        record = replace(record, name=f"{record.name}, measuring from {x1},{y1}", marks=marks)
        return ImageHandle(self.predictor, crop_image(image.load_pixels(), region)), record


def _choose_adaptation(
    adapter: BankAdapter, bank: Bank, banks: list[Bank], folds: _Folds, ap_by_kind: dict[str, float]
) -> Bank:
    """Adapt the calibrated `bank`, unless adapting `banks`, its version for each fold, clearly lowers their AP."""
    views_by_fold: list[list[HeldOutView]] = [[] for _ in banks]
    images = [(index, image) for index, fold in enumerate(folds.images) for image in fold]
    for index, image in folds.progress(images, "Collecting features"):
        views_by_fold[index] += adapter.collect_views(image.handle, image.record.marks, banks[index])
    adapted_banks = []
    for index in folds.progress(range(len(banks)), "Adapting to each fold"):
        views = list(chain(*views_by_fold[:index], *views_by_fold[index + 1 :]))
        adapted_banks.append(adapter.adapt_bank(banks[index], views))
    ranking = RankedMatches(folds.test_banks(adapted_banks, "Testing the adaptation"))
    ap_by_kind = ap_by_kind | {"adapted": _compute_ap(ranking)}
    if ap_by_kind["adapted"] < ap_by_kind[bank.kind] - ADAPTATION_MARGIN / math.sqrt(ranking.target_counts.sum()):
        return replace(bank, estimate=bank.estimate and replace(bank.estimate, ap_by_kind=ap_by_kind))

    all_views = list(chain(*views_by_fold))
    (adapted,) = (adapter.adapt_bank(bank, views) for views in folds.progress([all_views], "Adapting to all examples"))
    if adapted.adaptation is None:
        return bank
    adapted_names = [bank.class_names[label] for label in adapted.adaptation.labels]
    adapted = folds.calibrate_bank(adapted, adapted_banks, ranking, ap_by_kind, adapter.method.threshold)
    return replace(
        adapted, thresholds={**bank.thresholds, **{name: adapted.thresholds[name] for name in adapted_names}}
    )


def _add_too_few_note(bank: Bank, missing_count: int) -> Bank:
    note = (
        f"Too few examples to fit, set thresholds or estimate accuracy: that takes {MIN_IMAGES} labelled images, "
        f"with some class in two of them, so label at least {missing_count} more. "
        "This is the plain mean, with the model's own threshold."
    )
    return replace(bank, notes=(note,))


def _compute_ap(ranking: RankedMatches) -> float:
    return 100 * float(ranking.compute_aps().mean())


def _split_batches(predictor: VisualPredictor, images: list[_RetainedImage]) -> list[tuple[_RetainedImage, ...]]:
    return list(batched(images, get_batch_size(predictor), strict=False))


def _is_scorable(marks: Sequence[Mark]) -> bool:
    """An image with only negatives may contain unmarked objects."""
    return not marks or any(mark.name for mark in marks)
