"""Estimates a bank's accuracy on new images from its detections on images that it has not learnt from."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from petdino_core.extraction.matching import RankedMatches
from petdino_core.structures.estimate import ClassEstimate, Estimate, Interval

MIN_TESTED_OBJECTS = 10
IMAGE_VARIANCE = 0.8
"""The variance of AP between images, relative to that between objects. `tests/benchmarks/estimates.py` fits it."""
_QUANTILES = 0.05, 0.95


def count_missing_images(held_out: RankedMatches, example_counts: np.ndarray) -> int:
    """Return about how many more images an estimate needs, or 0. `example_counts` [C] counts each class's images.

    It needs `MIN_TESTED_OBJECTS`, and a second image of at least half of the classes that have an example.
    """
    object_count = int(held_out.target_counts.sum())
    objects_per_image = max(1, object_count / len(held_out.target_counts))
    for_objects = math.ceil((MIN_TESTED_OBJECTS - object_count) / objects_per_image)
    for_classes = np.count_nonzero(example_counts == 1) - np.count_nonzero(example_counts) // 2
    return max(0, for_objects, int(for_classes))


def estimate_aps(
    held_out: RankedMatches, example_counts: np.ndarray, image_variance: float = IMAGE_VARIANCE
) -> tuple[Interval, Interval]:
    """Return AP50 and AP over all classes, as `eval` would compute them.

    The value is the mean over the tested classes, scaled by the fraction of classes that have an example. An untested
    class is unknown, so the lower bound counts it as 0. A class without an example scores 0 only if it occurs, so the
    upper bound leaves it out.
    """
    aps = held_out.compute_aps()
    object_counts = held_out.target_counts.sum(0)[held_out.scored_labels]
    sample_size = 1 / ((1 / object_counts).mean() / len(aps) + image_variance / len(held_out.target_counts))
    prompted_fraction = np.count_nonzero(example_counts) / len(example_counts)
    tested_fraction = len(aps) / len(example_counts)

    def make_interval(mean: float) -> Interval:
        low, high = _compute_bounds(mean, sample_size)
        return Interval.from_fractions(prompted_fraction * mean, tested_fraction * low, max(mean, high))

    return make_interval(aps[:, 0].mean()), make_interval(aps.mean())


def make_estimate(
    class_names: Sequence[str],
    held_out: RankedMatches,
    multi_label: RankedMatches,
    thresholds: np.ndarray,
    ap50: Interval,
    ap: Interval,
    ap_by_kind: dict[str, float],
) -> Estimate:
    """Add the precision and recall at `thresholds` [C], overall and for each class, to the AP estimates."""
    detected, correct = held_out.count_detections(thresholds)
    precisions = 100 * (correct.sum(0) / detected.sum(0).clip(1))
    recalls = 100 * (correct.sum(0) / held_out.target_counts.sum(0).clip(1))
    classes = {
        class_names[label]: ClassEstimate(float(precisions[label]), float(recalls[label]), 100 * float(aps[0]))
        for label, aps in zip(multi_label.scored_labels.tolist(), multi_label.compute_aps(), strict=True)
    }
    precision = _estimate_ratio(correct.sum(1), detected.sum(1))
    recall = _estimate_ratio(correct.sum(1), held_out.target_counts.sum(1))
    return Estimate(len(detected), precision, recall, ap50, ap, ap_by_kind, classes)


def _estimate_ratio(successes: np.ndarray, totals: np.ndarray) -> Interval:
    """Estimate a ratio of sums over images. Errors in one image are correlated, which lowers the sample size."""
    image_count = len(totals)
    ratio = successes.sum() / max(totals.sum(), 1)
    variance = ((successes - ratio * totals) ** 2).sum() / max(totals.sum(), 1) ** 2 * image_count / (image_count - 1)
    sample_size = min(totals.sum(), ratio * (1 - ratio) / variance if variance else np.inf)
    sample_size *= (ndtri(_QUANTILES[1]) / stdtrit(image_count - 1, _QUANTILES[1])) ** 2
    return Interval.from_fractions(ratio, *_compute_bounds(ratio, sample_size))


def _compute_bounds(fraction: float, sample_size: float) -> np.ndarray:
    """Return the Jeffreys interval of a proportion."""
    return betaincinv(sample_size * fraction + 0.5, sample_size * (1 - fraction) + 0.5, _QUANTILES)
