"""Runs pycocotools or lvis on one class at a time, which gives the same metrics with less memory."""

import io
import logging
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from petdino_core.errors import PetDinoError

type Records = list[dict[str, Any]]
SECONDARY_CAP = 1000
"""The authors' cap for every COCO metric except AP itself."""


class ClassScore(NamedTuple):
    precision: np.ndarray
    """[10 IoU thresholds, 101 recalls, 4 sizes: all, small, medium, large], or -1 where the class has no box."""
    ap_precision: np.ndarray
    """[10, 101] the precision that AP is computed from."""
    matches: dict[int, int]
    """At IoU 0.5, from a detection's id to its object's id, or to 0 for a false positive, unless it is ignored."""


def score_coco_class(images: Records, objects: Records, detections: Records, cap: int) -> ClassScore:
    with redirect_stdout(io.StringIO()):
        ground_truth, results = COCO(), COCO()
        for index, annotations in ((ground_truth, objects), (results, detections)):
            index.dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
            index.createIndex()
        scorer = COCOeval(ground_truth, results, "bbox")
        scorer.params.maxDets = [cap, max(cap, SECONDARY_CAP)]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"][:, :, 0]
    outcomes = [(e["dtIds"], e["dtMatches"][0], e["dtIgnore"][0]) for e in scorer.evalImgs[: len(images)]]
    return ClassScore(precision[..., 1], precision[:, :, 0, 0], _collect_matches(outcomes))


def score_lvis_class(images: Records, objects: Records, detections: Records) -> ClassScore:
    lvis = load_lvis()
    indexes = []
    # Their constructors require a file, cap each image, and fail on an empty list.
    for index_class, annotations in ((lvis.LVIS, objects), (lvis.LVISResults, detections)):
        index = index_class.__new__(index_class)
        index.logger = logging.getLogger("lvis")
        index.dataset = {"images": images, "annotations": annotations, "categories": [{"id": 1, "frequency": "f"}]}
        index._create_index()
        indexes.append(index)
    scorer = lvis.LVISEval(*indexes, "bbox")
    scorer.evaluate()
    vars(np)["float"] = float  # lvis 0.5.3 uses this alias, which NumPy has removed.
    try:
        scorer.accumulate()
    finally:
        del vars(np)["float"]
    precision = scorer.eval["precision"][:, :, 0]
    outcomes = [(e["dt_ids"], e["dt_matches"][0], e["dt_ignore"][0]) for e in scorer.eval_imgs[: len(images)] if e]
    return ClassScore(precision, precision[..., 0], _collect_matches(outcomes))


def _collect_matches(outcomes: list[tuple[Any, Any, Any]]) -> dict[int, int]:
    return {id: int(match) for image in outcomes for id, match, ignored in zip(*image, strict=True) if not ignored}


@cache
def load_lvis() -> ModuleType:
    """`lvis.eval` without the package's `__init__`, which configures logging and needs OpenCV, and thereby libGL."""
    if "lvis" in sys.modules:
        return import_module("lvis.eval")
    if not (spec := find_spec("lvis")):
        raise PetDinoError(
            "LVIS is scored by the lvis package; in petdino's source directory, run: pip install '.[lvis]'"
        )
    sys.modules["lvis"] = module_from_spec(spec)
    try:
        return import_module("lvis.eval")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "lvis"]:
            del sys.modules[name]
