"""A run's totals, accumulated from the stream of results, and report.html."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from petdino_core.labelling.annotated_images import AnnotatedImages
from petdino_core.labelling.processor import DetectionProcessor
from petdino_core.labelling.results import ImageResult, SkippedImage
from petdino_core.visualization.pages import write_page


@dataclass
class Summary:
    thresholds: dict[str, float]
    """By class name, in the prompts' order."""
    counts: Counter[str] = field(default_factory=Counter)
    """Boxes of each class, including classes that only reviewed labels have."""
    image_counts: Counter[str] = field(default_factory=Counter)
    """Images with at least one detection of each class."""
    uncertainties: dict[str, float] = field(default_factory=dict, repr=False)
    """For each image that was read, the fraction of its decisions that were borderline."""
    reviewed_count: int = 0
    """Images whose boxes are all reviewed labels."""
    reused_count: int = 0
    """Images on which the model did not have to run."""
    skipped: list[SkippedImage] = field(default_factory=list)

    @property
    def image_count(self) -> int:
        return len(self.uncertainties)

    def add_result(self, result: ImageResult) -> None:
        counts = result.detections.counts()
        self.counts.update(counts)
        self.image_counts.update({name: int(count > 0) for name, count in counts.items()})
        self.uncertainties[result.name], _ = result.compute_uncertainty()
        self.reviewed_count += result.is_reviewed
        self.reused_count += result.is_reused


def write_report(path: Path, summary: Summary, processor: DetectionProcessor, images: AnnotatedImages) -> None:
    def make_card(name: str) -> dict[str, Any]:
        result = processor.load_result(name)
        counts = enumerate(result.detections.counts().items())
        return {
            "name": name,
            "urls": [quote(os.fsencode(image_path)) for image_path in images.get_current_paths(result)],
            "counts": [(label, class_name, count) for label, (class_name, count) in counts if count],
            "uncertainty": summary.uncertainties[name],
            "is_reviewed": result.is_reviewed,
        }

    cards = map(make_card, sorted(summary.uncertainties, key=summary.uncertainties.__getitem__, reverse=True))
    values = {"summary": summary, "model": processor.predictor.name, "bank": processor.prompts.bank, "cards": cards}
    write_page(path, "run.html", directory_name=processor.root.name, **values)
