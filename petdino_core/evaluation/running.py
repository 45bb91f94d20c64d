"""Runs a plan: prompts, predictions from every rank, then metrics and files on the main process."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from petdino_core import distributed
from petdino_core.bank import Bank
from petdino_core.data import Dataset, Sample
from petdino_core.detector import Detector
from petdino_core.errors import PetDinoError, UsageError
from petdino_core.evaluation import cache, outputs, processors
from petdino_core.evaluation.metrics import Metrics, compute_suite_metrics, score_job
from petdino_core.evaluation.output_directory import Identity, OutputDirectory
from petdino_core.evaluation.planning import Job, Plan, make_plan
from petdino_core.evaluation.processors import ImagePredictions, SampleProcessor
from petdino_core.evaluation.results import SplitPredictions
from petdino_core.inference.pipeline import Skipped, run_pipeline
from petdino_core.inference.store import ResultStore
from petdino_core.progress import ProgressTracker, no_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    """The contents of metrics.json."""


def evaluate(
    detector: Detector,
    dataset: Dataset | str | Path,
    protocol: str,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: ProgressTracker = no_progress,
    **options: Any,
) -> Evaluation:
    """Score a detector on a dataset or a suite. `options` are those of `make_plan`: bank, prompts_from, seed and so on.

    With `out`, it writes the files of `petdino eval` and can resume. It replaces another evaluation's files, or edited
    ones, only with `overwrite`. Under torch.distributed, call it on every rank.
    """
    return run_plan(make_plan(dataset, protocol, progress=progress, **options), detector, out, progress, overwrite)


def run_plan(
    plan: Plan,
    detector: Detector,
    out: str | Path | None = None,
    progress: ProgressTracker = no_progress,
    overwrite: bool = False,
) -> Evaluation:
    if plan.protocol == "text" and "text" not in detector.prompt_kinds:
        raise UsageError(f"The model {detector.name} takes no text prompts; use --protocol visual-g or visual-i.")
    with ExitStack() as stack:

        def lock_output(job: Job | None, subdirectory: str = "") -> OutputDirectory | None:
            def lock_on_main_process(path: Path) -> OutputDirectory:
                directory = OutputDirectory(path, Identity.from_job(plan, job, detector), overwrite)
                stack.enter_context(directory.lock())
                return directory

            if out is None:
                return None
            return distributed.run_on_main_process(lambda: lock_on_main_process(Path(out, subdirectory)))

        if plan.suite:
            suite_directory = lock_output(None)
            directories = {name: lock_output(job, name) for name, job in plan.jobs.items()}
            metrics_by_name = {}
            for number, (name, job) in enumerate(plan.jobs.items(), 1):
                logger.info("%s (%d of %d)", name, number, len(plan.jobs))
                metrics_by_name[name] = _run_job(plan, job, detector, directories[name], progress)
            metrics = compute_suite_metrics(plan, detector, metrics_by_name)
            if suite_directory:
                write_files = partial(outputs.write_suite_files, metrics=metrics)
                distributed.run_on_main_process(lambda: suite_directory.replace_files(write_files))
        else:
            (job,) = plan.jobs.values()
            metrics = _run_job(plan, job, detector, lock_output(job), progress)
    for remark in detector.remarks():
        logger.warning("%s", remark)
    return Evaluation(metrics)


def _run_job(
    plan: Plan, job: Job, detector: Detector, directory: OutputDirectory | None, progress: ProgressTracker
) -> Metrics:
    if job.bank:
        job.bank.check_fingerprint(detector.fingerprint, detector.name)
    cache_path = None
    if directory:
        cache_key = distributed.run_on_main_process(lambda: cache.compute_cache_key(plan, job, detector))
        cache_path = directory.cache_path / cache_key
    with cache.open_store(cache_path) if cache_path else nullcontext() as store:
        if job.examples:
            job = replace(job, bank=_extract_bank(plan, job.examples, detector, cache_path, progress))
        vector_by_label = _match_bank_classes(job.bank, job) if job.bank else {}
        processor = _make_processor(plan, job, detector, vector_by_label)
        if job.bank and not plan.scores_example_images:
            processor = processors.HeldOutProcessor(detector, processor, {x.digest for x in job.bank.origins})
        shard = _predict_shard(job.dataset, processor, store, progress)
    shards = distributed.gather(shard)

    def score_and_write() -> Metrics:
        predictions = SplitPredictions.merge(shards)
        metrics, scores = score_job(plan, job, detector, predictions, vector_by_label.keys(), progress)
        if directory:
            indices = sorted(predictions.annotations)
            directory.replace_files(
                lambda path: outputs.write_job_files(path, job.dataset, indices, scores, metrics), cache_key
            )
        return metrics

    return distributed.run_on_main_process(score_and_write)


def _extract_bank(
    plan: Plan, examples: Dataset, detector: Detector, cache_path: Path | None, progress: ProgressTracker
) -> Bank:
    path = cache_path and cache_path / "bank.safetensors"
    if path and distributed.run_on_main_process(path.exists):
        return Bank.load(path)
    promptable = detector.require_promptable()
    bank = promptable.extract_prompts(examples, plan.shots, plan.seed, fit=False, progress=progress, share_ranks=True)
    if path and not bank.skipped:
        distributed.run_on_main_process(lambda: bank.save(path, overwrite=True))
    return bank


def _match_bank_classes(bank: Bank, job: Job) -> dict[int, Tensor]:
    """Return the bank's prompts by dataset label. Classes match by name, or by id for the authors' example lists."""
    dataset = job.dataset
    label_by_name = {name: label for label, name in enumerate(dataset.class_names)}
    if job.examples and job.examples.categories[0].borrowed:
        label_by_id = {category.id: label for label, category in enumerate(dataset.categories)}
        if unknown_ids := [category.id for category in job.examples.categories if category.id not in label_by_id]:
            raise PetDinoError(f"{job.examples.name} is not for {dataset.name}, which has no class {unknown_ids[0]}.")
        label_by_name = {category.name: label_by_id[category.id] for category in job.examples.categories}
    names = [bank.class_names[label] for label in bank.prompted_labels.tolist()]
    vector_by_name = dict(zip(names, bank.prompts, strict=True))
    vectors = {label: vector_by_name[name] for name, label in label_by_name.items() if name in vector_by_name}
    if not vectors:
        expected = _format_names(dataset.class_names)
        raise PetDinoError(f"The prompts ({_format_names(names)}) share no class with {dataset.name} ({expected}).")
    if unprompted := [label for label in np.flatnonzero(dataset.count_boxes_by_class()) if label not in vectors]:
        logger.warning("No prompt, so AP 0: %s.", _format_names([dataset.class_names[label] for label in unprompted]))
    return vectors


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _make_processor(plan: Plan, job: Job, detector: Detector, vector_by_label: dict[int, Tensor]) -> SampleProcessor:
    if plan.protocol == "text":
        chunks = processors.make_text_chunks(job.dataset)
    elif job.bank is None:
        return processors.VisualIProcessor(detector.require_promptable(), plan.seed, plan.top_k)
    elif job.bank.is_plain_mean:
        chunks = processors.make_visual_chunks(job.dataset, vector_by_label)
    else:
        return processors.BankProcessor(detector, detector.prepare(bank=job.bank), job.dataset.class_names)
    return processors.AllClassesProcessor(detector, chunks, plan.top_k)


def _predict_shard(
    dataset: Dataset,
    processor: SampleProcessor,
    store: ResultStore[Sample, ImagePredictions] | None,
    progress: ProgressTracker,
) -> SplitPredictions:
    indices = distributed.get_shard_indices(len(dataset))
    predictions = SplitPredictions(dataset)
    resumed_count = 0
    outcomes = run_pipeline(dataset.subset(indices), processor, store, progress, f"Detecting in {dataset.split}")
    with closing(outcomes):
        for index, outcome in zip(indices, outcomes, strict=True):
            if isinstance(outcome, Skipped):
                logger.warning("Skipped: %s", outcome.error)
                predictions.errors.append(str(outcome.error))
                continue
            resumed_count += outcome.image is None
            if outcome.result.is_example_image:
                predictions.example_image_count += 1
                continue
            outcome.result.rows["image"] = index
            predictions.add_rows(outcome.result.rows)
            predictions.annotations[index] = outcome.item.annotations()
            predictions.examples += [(index, box_index) for box_index in outcome.result.example_indices]
    if resumed_count:
        logger.info("%d of %d images were already done.", resumed_count, len(indices))
    return predictions
