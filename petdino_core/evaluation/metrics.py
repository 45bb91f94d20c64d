"""The contents of metrics.json: scores, settings, detection caps and excluded images."""

import logging
from collections.abc import Container, Mapping, Sequence
from importlib.metadata import version
from statistics import fmean
from typing import Any

import numpy as np

from petdino_core.detector import Detector
from petdino_core.evaluation.paper import get_paper_result
from petdino_core.evaluation.planning import Job, Plan
from petdino_core.evaluation.processors import CLASSES_PER_CHUNK
from petdino_core.evaluation.results import FIXED_AP_CAP, SplitPredictions
from petdino_core.evaluation.scorers import SECONDARY_CAP
from petdino_core.evaluation.scoring import Scores, score_predictions
from petdino_core.progress import ProgressTracker

logger = logging.getLogger(__name__)

type Metrics = dict[str, Any]

_MAIN_METRICS = ("AP", "AP50", "AP75")


def get_settings(plan: Plan, detector: Detector) -> Metrics:
    return {
        "protocol": plan.protocol,
        "model": detector.name,
        "model_fingerprint": detector.fingerprint,
        "precision": detector.runtime.precision,
        "seed": plan.seed,
        "shots": plan.shots if any(job.examples for job in plan.jobs.values()) else None,
        "petdino": version("petdino"),
    }


def score_job(
    plan: Plan,
    job: Job,
    detector: Detector,
    predictions: SplitPredictions,
    prompted_labels: Container[int],
    progress: ProgressTracker,
) -> tuple[Metrics, Scores]:
    dataset, bank = job.dataset, job.bank
    scores = score_predictions(predictions, plan.max_detections, progress)
    metrics = {name: value for name, value in scores.metrics.items() if name != "per_class"}
    if plan.protocol == "visual-i":
        without_examples = score_predictions(predictions, plan.max_detections, ignore_examples=True).metrics
        metrics["example_ignored"] = {name: without_examples[name] for name in _MAIN_METRICS}
    unprompted = [name for label, name in enumerate(dataset.class_names) if label not in prompted_labels]
    metrics |= get_settings(plan, detector) | {
        "bank": bank and bank.kind,
        "tile": bank and bank.tile,
        "negatives": bank and len(bank.negatives),
        "prompts_from": job.examples and f"{job.examples.name} ({job.examples.split})",
        "dataset": dataset.name,
        "split": dataset.split,
        "dataset_fingerprint": dataset.fingerprint,
        "metric": "LVIS Fixed AP" if dataset.federated else "COCO AP",
        "images": len(predictions.annotations),
        "images_without_boxes": sum(not len(image.labels) for image in predictions.annotations.values()),
        "images_in_prompts": predictions.example_image_count,
        "images_missing": len(dataset.missing),
        "images_unreadable": sorted([*predictions.errors, *(bank.skipped if bank and job.examples else ())]),
        "caps": _describe_caps(plan, job, scores.ground_truth),
        "classes_without_prompt": unprompted if bank else [],
    }
    metrics["paper"] = None if plan.suite else get_paper_result(plan, metrics)
    metrics["per_class"] = scores.metrics["per_class"]
    return metrics, scores


def compute_suite_metrics(plan: Plan, detector: Detector, metrics_by_name: Mapping[str, Metrics]) -> Metrics:
    members = list(metrics_by_name.values())
    first = members[0]
    metrics = _average_metrics(members)
    if plan.protocol == "visual-i":
        metrics["example_ignored"] = _average_metrics([member["example_ignored"] for member in members])
    metrics |= get_settings(plan, detector) | {name: first[name] for name in ("bank", "tile", "negatives", "metric")}
    metrics |= {"dataset": plan.suite, "split": first["split"]}
    for name in ("images", "images_without_boxes", "images_in_prompts", "images_missing"):
        metrics[name] = sum(member[name] for member in members)
    metrics["images_unreadable"] = [message for member in members for message in member["images_unreadable"]]
    metrics["caps"] = first["caps"] | {"images_over": sum(member["caps"].get("images_over", 0) for member in members)}
    return metrics | {"paper": get_paper_result(plan, metrics), "sets": metrics_by_name}


def _average_metrics(members: Sequence[Metrics]) -> Metrics:
    """Return the unweighted mean of values rounded to one decimal, as the authors compute it."""
    values = {name: [round(m[name], 1) for m in members if m[name] is not None] for name in _MAIN_METRICS}
    return {name: round(fmean(defined), 10) if defined else None for name, defined in values.items()}


def _describe_caps(plan: Plan, job: Job, ground_truth: np.ndarray) -> Metrics:
    """Return the limits on detections, and the number of images whose objects exceed them."""
    top_k = None if job.bank and not job.bank.is_plain_mean else plan.top_k
    if job.dataset.federated:
        return {"top_pairs": top_k, "classes_per_pass": top_k and CLASSES_PER_CHUNK, "per_class": FIXED_AP_CAP}
    objects = ground_truth[~ground_truth["crowd"]]
    pairs, pair_counts = np.unique(objects[["image", "label"]], return_counts=True)
    object_counts = np.bincount(objects["image"], minlength=1)
    over_top_k = np.flatnonzero(object_counts > (top_k or np.inf))
    exceeding_count = len(np.union1d(pairs["image"][pair_counts > plan.max_detections], over_top_k))
    if exceeding_count:
        message = "%d images have more objects than the caps allow; use --max-detections %d to score them all."
        logger.warning(message, exceeding_count, object_counts.max())
    return {
        "top_pairs": top_k,
        "per_image_and_class": plan.max_detections,
        "per_image_and_class_except_AP": max(plan.max_detections, SECONDARY_CAP),
        "images_over": exceeding_count,
    }
