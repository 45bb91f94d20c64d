"""Finds probable labelling errors in the held-out detections."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from petdino_core.extraction.matching import ImageMatches, RankedMatches

MAX_LISTED = 5


def find_label_issues(images: Sequence[ImageMatches], thresholds: np.ndarray) -> Iterator[str]:
    """Yield a sentence for each pair of confused classes, for each suspect example, and for missing labels."""
    ranked = RankedMatches(images)
    names = images[0].detections.class_names
    target_counts = ranked.target_counts.sum(0)
    recall = ranked.count_detections(thresholds)[1].sum(0) / target_counts.clip(1)
    correct_scores = [ranked.scores[ranks[ranked.is_correct[ranks, 0]]] for ranks in ranked.ranks_by_label]
    quartiles = np.array([np.quantile(scores, 0.25) if len(scores) else np.inf for scores in correct_scores])
    confusions = Counter[tuple[int, int]]()
    unmarked_counts = Counter[str]()
    suspects = []
    for image in images:
        scores, labels = image.detections.scores, image.detections.labels
        is_confident = scores >= np.maximum(quartiles, thresholds)[labels]
        unmarked_counts[image.image_name] += int((is_confident & (image.ious.max(1, initial=0) < 0.1)).sum())
        for label, box, ious in zip(image.target_labels.tolist(), image.target_boxes, image.ious.T, strict=True):
            location = f"{image.image_name}: the {names[label]} at {','.join(f'{side:.0f}' for side in box)}"
            rows = np.flatnonzero((ious >= 0.5) & (scores >= thresholds[labels]))
            if len(rows) and label not in labels[rows]:
                predicted = int(labels[rows[0]])
                confusions[label, predicted] += 1
                if is_confident[rows[0]]:
                    suspects.append((scores[rows[0]], f"{location} looks like {names[predicted]}."))
            elif recall[label] >= 0.75 and not (scores[ious >= 0.3] >= thresholds[label] / 4).any():
                suspects.append((0, f"{location} is unlike the other examples."))
    for (label, predicted), count in confusions.most_common(MAX_LISTED):
        total = target_counts[label]
        if count >= max(2, total / 10):
            yield f"Confused: {count} of {total} held-out {names[label]} were taken for {names[predicted]}."
    for _, sentence in sorted(suspects, reverse=True)[:MAX_LISTED]:
        yield f"Check {sentence}"
    if unmarked_counts.total() >= max(3, target_counts.sum() / 10):
        image_name = unmarked_counts.most_common(1)[0][0]
        yield (
            f"{unmarked_counts.total()} confident detections have no label, most of all in {image_name}. "
            "If they are objects, precision and AP are higher than estimated."
        )
