"""The paper's results for the published weights (Tables 1 to 3: Swin-T, trained on Objects365)."""

from collections.abc import Mapping
from typing import Any

from petdino_core.data import Dataset
from petdino_core.evaluation.planning import DEFAULT_SHOTS, Job, Plan
from petdino_core.evaluation.scoring import MAX_DETECTIONS

_RESULTS = {
    "visual-i": {"table": 1, "COCO": 64.0, "LVIS": 61.8, "ODinW35": 38.8},
    "visual-g": {"table": 2, "COCO": 40.3, "LVIS": 29.6, "ODinW35": 20.4},
    "text": {"table": 3, "COCO": 49.8, "LVIS": 37.8, "ODinW35": 20.6},
}


def get_paper_result(plan: Plan, metrics: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the published AP, if the model, the benchmark and the settings all equal the paper's."""
    jobs = list(plan.jobs.values())
    benchmark = _identify_benchmark(jobs[0].dataset) if plan.suite is None else {"odinw35": "ODinW35"}.get(plan.suite)
    same_model = (metrics["model"], metrics["precision"]) == ("swin-t", "fp32")
    same_settings = (plan.shots, plan.max_detections) == (DEFAULT_SHOTS, MAX_DETECTIONS) and not metrics[
        "images_unreadable"
    ]
    if not (benchmark and same_model and same_settings and all(map(_uses_paper_prompts, jobs))):
        return None
    if plan.suite and not all(job.dataset.split.startswith("val") for job in jobs):
        return None
    results = _RESULTS[plan.protocol]
    return {"benchmark": benchmark, "table": results["table"], "AP": results[benchmark]}


def _identify_benchmark(dataset: Dataset) -> str | None:
    """Identify a benchmark by its image and class counts and its first image and class, not by file names."""
    if not dataset.federated and (len(dataset), len(dataset.class_names)) == (5000, 80):
        return "COCO" if dataset.class_names[0] == "person" and dataset.image_ids.min() == 139 else None
    return "LVIS" if dataset.federated and (len(dataset), len(dataset.class_names)) == (4809, 1203) else None


def _uses_paper_prompts(job: Job) -> bool:
    """Whether the examples are the training split, or the authors' sample of it."""
    if job.examples is None:
        return job.bank is None
    same_classes = job.examples.class_names == job.dataset.class_names
    return (same_classes and job.examples.fingerprint != job.dataset.fingerprint) or job.examples.categories[0].borrowed
