"""Each image's result, and its serialisation for the result store, detections.jsonl and counts.csv."""

import base64
import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from typing import Any

import numpy as np

from petdino_core.data.images import UnreadableImageError
from petdino_core.labelling.label_store import ReviewedImage
from petdino_core.labelling.user_annotations import Box, UserAnnotations
from petdino_core.structures.detections import Detections
from petdino_core.structures.masks import Mask

MIN_STORED_SCORE = 0.01
MIN_STORED_COUNT = 1000
"""A run stores every candidate down to `MIN_STORED_SCORE`, and this many of the best whatever their score."""
BORDERLINE_ODDS_RATIO = 1.5
"""A candidate is borderline if its odds are within this factor of the threshold's."""

type ImageOutcome = ImageResult | SkippedImage
type PackedCandidates = dict[str, Any]
"""The image's `size`, the highest score that was `dropped`, and base64 float32 `rows` of box, score and label."""


@dataclass(frozen=True, eq=False)
class ImageResult:
    name: str
    """Relative to the inputs' common directory."""
    digest: str
    size: tuple[int, int]
    candidates: Detections
    thresholds: np.ndarray
    """[C] the minimum score of each class."""
    is_reused: bool
    """Whether the candidates came from the store, without running the model."""

    annotations: UserAnnotations | None
    class_names: tuple[str, ...]
    """The candidates' classes, followed by those that only the run's reviewed labels have."""
    masks: tuple[Mask, ...] | None = None
    """One for each of `boxes`, in a run with a segmenter."""

    @property
    def is_reviewed(self) -> bool:
        return self.annotations is not None and self.annotations.complete

    @cached_property
    def boxes(self) -> list[Box]:
        """The candidates that reach their threshold, overridden by the user's annotations."""
        predictions = self.candidates[self.candidates.scores >= self.thresholds[self.candidates.labels]]
        boxes = [Box(row["label"], row["box"], row["score"]) for row in make_records(predictions)]
        return self.annotations.merge_detections(boxes) if self.annotations else boxes

    @cached_property
    def detections(self) -> Detections:
        """`boxes` as arrays, in which the user's have the score 1."""
        labels = {name: label for label, name in enumerate(self.class_names)}
        return Detections(
            np.array([box.corners for box in self.boxes], float).reshape(-1, 4),
            np.array([1.0 if box.score is None else box.score for box in self.boxes]),
            np.array([labels[box.name] for box in self.boxes], int),
            self.class_names,
            self.masks,
        )

    def compute_uncertainty(self) -> tuple[float, int]:
        """Return the fraction of decisions that were borderline, damped if there are few, and their count."""
        if self.is_reviewed:
            return 0.0, 0
        scores = self.candidates.scores
        thresholds = self.thresholds[self.candidates.labels]
        score_odds = scores * (1 - thresholds)  # Cross-multiplied, which avoids dividing by zero.
        threshold_odds = thresholds * (1 - scores)
        confident_count = int((score_odds >= BORDERLINE_ODDS_RATIO * threshold_odds).sum())
        borderline_count = int((score_odds * BORDERLINE_ODDS_RATIO > threshold_odds).sum()) - confident_count
        return borderline_count / max(1, borderline_count + confident_count + 1), max(0, borderline_count)

    def format_line(self) -> str:
        """Return its line of detections.jsonl."""
        width, height = self.size
        record = {"image": self.name, "width": width, "height": height, "detections": make_records(self.detections)}
        return json.dumps(record | {"reviewed": True} if self.is_reviewed else record) + "\n"


@dataclass(frozen=True, eq=False)
class ResultBuilder:
    """Combines stored candidates with thresholds and reviewed labels."""

    prompted_names: tuple[str, ...]
    thresholds: np.ndarray
    """[C] the minimum score of each prompted class."""
    reviewed: Mapping[str, ReviewedImage]
    """By file digest."""

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        reviewed_names = {box.name for image in self.reviewed.values() for box in image.annotations.boxes}
        return (*self.prompted_names, *sorted(reviewed_names.difference(self.prompted_names)))

    def build_result(self, name: str, digest: str, packed: PackedCandidates, is_reused: bool = True) -> ImageResult:
        candidates = unpack_candidates(packed, self.prompted_names)
        annotations = self.reviewed[digest].annotations if digest in self.reviewed else None
        size = tuple(packed["size"])
        return ImageResult(name, digest, size, candidates, self.thresholds, is_reused, annotations, self.class_names)


@dataclass(frozen=True)
class SkippedImage:
    name: str
    reason: str

    @classmethod
    def from_error(cls, name: str, error: Exception) -> SkippedImage:
        return cls(name, error.reason if isinstance(error, UnreadableImageError) else str(error))


def make_records(detections: Detections) -> list[dict[str, Any]]:
    scores = detections.scores.astype(float).round(4).tolist()
    boxes = detections.boxes.astype(float).round(2).tolist()
    rows = zip(detections.names, scores, boxes, strict=True)
    return [{"label": name, "score": score, "box": box} for name, score, box in rows]


def pack_candidates(candidates: Detections, size: tuple[int, int], min_threshold: float) -> PackedCandidates:
    """Stored labels index the sorted class names, so that the order of the prompts may change."""
    candidates = candidates[~np.isnan(candidates.scores)]
    kept_count = max(MIN_STORED_COUNT, int((candidates.scores >= min(MIN_STORED_SCORE, min_threshold)).sum()))
    labels = _argsort_names(candidates.class_names).argsort()[candidates.labels]
    rows = np.column_stack([candidates.boxes, candidates.scores, labels])[:kept_count]
    max_dropped = float(candidates.scores[kept_count:].max(initial=-1))
    return {"size": size, "dropped": max_dropped, "rows": base64.b64encode(rows.astype("<f4").tobytes()).decode()}


def unpack_candidates(packed: PackedCandidates, class_names: tuple[str, ...]) -> Detections:
    rows = np.frombuffer(base64.b64decode(packed["rows"]), "<f4").reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], _argsort_names(class_names)[rows[:, 5].astype(int)], class_names)


def _argsort_names(class_names: Sequence[str]) -> np.ndarray:
    return np.array(sorted(range(len(class_names)), key=class_names.__getitem__))


def format_counts_csv(outcomes: Iterable[ImageOutcome], class_names: Sequence[str]) -> Iterator[str]:
    """A skipped image has empty cells for counts, since a zero would be a result."""
    yield format_csv_row(["image", *class_names, "not read", "uncertainty"])
    for outcome in outcomes:
        if isinstance(outcome, SkippedImage):
            yield format_csv_row([outcome.name, *("" for _ in class_names), outcome.reason, ""])
        else:
            counts = map(str, outcome.detections.counts().values())
            yield format_csv_row([outcome.name, *counts, "", f"{outcome.compute_uncertainty()[0]:.3f}"])


def format_csv_row(cells: Sequence[str]) -> str:
    """An apostrophe stops a spreadsheet from evaluating a name as a formula."""
    text = StringIO()
    csv.writer(text).writerow(f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell for cell in cells)
    return text.getvalue()
