"""Chooses images from a finished run or a plain directory."""

import logging
from dataclasses import dataclass

import numpy as np

from petdino_core import Detector, PetDinoError
from petdino_core.inference import Skipped
from petdino_core.labelling import FinishedRun, Inputs
from petdino_core.progress import ProgressTracker, no_progress
from petdino_select.descriptors import (
    DESCRIPTOR_WIDTH,
    REGION_COUNT,
    DescriptorProcessor,
    ImageRegions,
    can_embed_boxes,
    choose_regions,
    find_classes,
)
from petdino_select.ordering import order_images

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    names: list[str]
    """Relative to the inputs' directory, with the most useful to label first."""
    uncertainties: list[float]
    """Of each of `names`. They are 0 without a run."""
    skipped: list[str]
    """The images that could not be read, or that have changed since the run."""


def select_images(
    detector: Detector,
    source: FinishedRun | Inputs,
    count: int | None = None,
    seed: int = 0,
    progress: ProgressTracker = no_progress,
) -> Selection:
    """Choose up to `count` unreviewed images of a run, or the first images to label among plain inputs."""
    if not can_embed_boxes(detector):
        logger.warning("The model %s takes no example boxes, so images are compared by colour.", detector.name)
    if isinstance(source, FinishedRun):
        inputs = source.inputs
        items, uncertainties, has_class = _read_predictions(source, progress)
        is_reviewed = np.array([name in source.reviewed_names for name in inputs.names])
    else:
        inputs = source
        items = [ImageRegions(inputs.root / name) for name in inputs.names]
        uncertainties = np.zeros(len(items))
        has_class = np.zeros((len(items), 0), bool)
        is_reviewed = np.zeros(len(items), bool)

    descriptors = np.zeros((len(items), REGION_COUNT, DESCRIPTOR_WIDTH), np.float16)
    is_skipped = np.zeros(len(items), bool)
    for index, outcome in enumerate(DescriptorProcessor(detector).describe_images(items, inputs.root, progress)):
        if isinstance(outcome, Skipped):
            logger.warning("Skipped: %s", outcome.error)
            is_skipped[index] = True
        else:
            descriptors[index] = outcome.result
    if is_skipped.all():
        raise PetDinoError(f"No image in {inputs.root} could be used.")
    has_class[is_skipped] = False
    # A skipped image has no regions or classes, so counting it as reviewed only excludes it.
    indices = order_images(uncertainties, descriptors, is_reviewed | is_skipped, count, seed, has_class)
    names = np.array(inputs.names, object)
    return Selection(names[indices].tolist(), uncertainties[indices].tolist(), names[is_skipped].tolist())


def _read_predictions(run: FinishedRun, progress: ProgressTracker) -> tuple[list[ImageRegions], np.ndarray, np.ndarray]:
    """Return each image's regions, uncertainty and predicted classes, holding one image's candidates at a time."""
    items = []
    uncertainties = []
    has_class = []
    for result in progress(run.iterate_results(), "Reading the run", len(run.inputs.names)):
        boxes = choose_regions(result.candidates)
        items.append(ImageRegions(run.inputs.root / result.name, boxes, result.digest))
        uncertainties.append(result.compute_uncertainty()[0])
        has_class.append(find_classes(result.candidates, result.thresholds))
    return items, np.array(uncertainties), np.array(has_class)
