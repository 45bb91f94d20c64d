"""Gives a bank its thresholds, its accuracy estimate and its notes, from held-out example images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from petdino_core.bank import Bank
from petdino_core.extraction.diagnostics import find_label_issues
from petdino_core.extraction.estimation import count_missing_images, estimate_aps, make_estimate
from petdino_core.extraction.matching import ImageMatches, RankedMatches
from petdino_core.extraction.thresholds import choose_thresholds

_MAX_LISTED_CLASSES = 10


def calibrate_bank(
    bank: Bank,
    single_label: Sequence[ImageMatches],
    multi_label: RankedMatches,
    *,
    ap_by_kind: dict[str, float],
    default_threshold: float,
) -> Bank:
    """`single_label` (as by `detect`) and `multi_label` (as by `rank`) are from the same held-out images."""
    held_out = RankedMatches(single_label)
    thresholds = choose_thresholds(held_out, default_threshold)
    example_counts = bank.count_examples()
    notes = []
    estimate = None
    if missing_count := count_missing_images(multi_label, example_counts):
        noun = "image" if missing_count == 1 else "images"
        notes.append(f"Too few examples to estimate accuracy: label about {missing_count} more {noun}.")
    else:
        ap50, ap = estimate_aps(multi_label, example_counts)
        estimate = make_estimate(bank.class_names, held_out, multi_label, thresholds, ap50, ap, ap_by_kind)
    if untested := [bank.class_names[label] for label in np.setdiff1d(bank.prompted_labels, multi_label.scored_labels)]:
        notes.append(f"Not tested on a held-out image, so their accuracy is unknown: {_format_names(untested)}.")
    return replace(
        bank,
        thresholds={bank.class_names[label]: float(thresholds[label]) for label in bank.prompted_labels.tolist()},
        estimate=estimate,
        notes=(*notes, *find_label_issues(single_label, thresholds)),
    )


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_CLASSES])
    return listed if len(names) <= _MAX_LISTED_CLASSES else f"{listed} and {len(names) - _MAX_LISTED_CLASSES} more"
