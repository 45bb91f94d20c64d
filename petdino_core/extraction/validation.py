"""Estimates a bank's accuracy on a validation split, for weights that were trained on the bank's own images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from petdino_core.bank import Bank, ExampleRecord
from petdino_core.data import Dataset, Sample
from petdino_core.extraction.estimation import estimate_aps, make_estimate
from petdino_core.extraction.matching import ImageMatches, RankedMatches, match_detections
from petdino_core.inference.detection import detect_batch
from petdino_core.inference.image_handle import ImageHandle
from petdino_core.inference.image_list import PromptProcessor
from petdino_core.inference.interface import Predictor
from petdino_core.inference.pipeline import Completed, run_pipeline
from petdino_core.inference.prompts import Prompts
from petdino_core.progress import ProgressTracker
from petdino_core.structures.marks import Mark

MIN_IMAGES = 2


@dataclass(frozen=True, eq=False)
class _ImageResult:
    digest: str
    single_label: ImageMatches
    multi_label: ImageMatches


@dataclass(frozen=True, eq=False)
class _ValidationProcessor(PromptProcessor):
    dataset_class_names: Sequence[str]

    def open_image(self, item: Sample) -> ImageHandle:
        item.annotations()  # Raises if the annotations are for an image of another shape.
        return ImageHandle(self.predictor, item.path)

    def process_batch(self, items: Sequence[Sample], images: Sequence[ImageHandle]) -> list[_ImageResult]:
        is_scored = np.ones(len(self.prompts.class_names), bool)
        outputs = [detect_batch(images, self.prompts, multi_label=multi_label) for multi_label in (False, True)]
        results = []
        for sample, image, *detections in zip(items, images, *outputs, strict=True):
            record = ExampleRecord(sample.name, None, image.digest, self._read_marks(sample))
            results.append(_ImageResult(image.digest, *(match_detections(x, record, is_scored) for x in detections)))
            image.clear_cache()
        return results

    def _read_marks(self, sample: Sample) -> tuple[Mark, ...]:
        """Return the boxes of the classes that the bank has."""
        annotations = sample.annotations()
        rows = zip(annotations.labels.tolist(), annotations.boxes.tolist(), annotations.crowd.tolist(), strict=True)
        marks = (Mark(self.dataset_class_names[label], tuple(box), crowd) for label, box, crowd in rows)
        return tuple(mark for mark in marks if mark.name in self.prompts.class_names)


def estimate_on_dataset(predictor: Predictor, bank: Bank, dataset: Dataset, progress: ProgressTracker) -> Bank:
    """Replace the bank's estimate by its results on `dataset`, without its own images. The thresholds are kept."""
    prompts = Prompts(predictor, bank=bank)
    processor = _ValidationProcessor(prompts, dataset.class_names)
    own_digests = {record.digest for record in bank.origins}
    outcomes = run_pipeline(dataset, processor, None, progress, "Testing the bank")
    results = [x.result for x in outcomes if isinstance(x, Completed) and x.result.digest not in own_digests]
    matches = [result.multi_label for result in results]
    if sum(len(image.target_labels) > 0 for image in matches) < MIN_IMAGES:
        note = f"No estimate: that takes {MIN_IMAGES} validation images of these classes that were not trained on."
        return replace(bank, estimate=None, notes=(*bank.notes, note))

    multi_label = RankedMatches(matches)
    ap50, ap = estimate_aps(multi_label, bank.count_examples())
    single_label = RankedMatches([result.single_label for result in results])
    ap_by_kind = {str(bank.kind): 100 * float(multi_label.compute_aps().mean())}
    estimate = make_estimate(bank.class_names, single_label, multi_label, prompts.thresholds, ap50, ap, ap_by_kind)
    note = f"The estimate is from the training run's validation images, in {dataset.name}."
    return replace(bank, estimate=estimate, notes=(*bank.notes, note))
