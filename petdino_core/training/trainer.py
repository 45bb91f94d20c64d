"""A PET-DINO training run, from its recipe to a model directory."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from petdino_core import distributed
from petdino_core.bank import Bank
from petdino_core.data import Dataset
from petdino_core.errors import UsageError
from petdino_core.extraction.validation import estimate_on_dataset
from petdino_core.files import compute_file_digest, write_atomically
from petdino_core.loading import load
from petdino_core.progress import ProgressTracker, no_progress
from petdino_core.runtime import Runtime
from petdino_core.training.accelerator import start_accelerator
from petdino_core.training.image_scan import scan_images
from petdino_core.training.initialization import build_initial_model
from petdino_core.training.loop import StepReport, TrainingResult, fit
from petdino_core.training.pet_dino_task import SELECTION_METRICS, PetDinoTask
from petdino_core.training.recipe import RECIPE_DIRECTORY, VERSION_2_FIELDS, Recipe
from petdino_core.training.run_directory import RunDirectory, report_write_errors
from petdino_core.training.schedule import Schedule
from petdino_core.training.settings import read_settings
from petdino_core.training.splits import DatasetSource, choose_splits
from petdino_core.training.weight_selection import WeightSelection

logger = logging.getLogger(__name__)


class Trainer:
    """The constructor validates its arguments and writes nothing; `run` then trains or resumes."""

    def __init__(
        self,
        recipe: str | Path,
        data: DatasetSource | Sequence[DatasetSource],
        out: str | Path,
        *,
        model: str | Path | None = None,
        val: DatasetSource | None = None,
        settings: Mapping[str, Any] | Sequence[str] = (),
        device: str | None = None,
        precision: str = "auto",
        workers: int | None = None,
        progress: ProgressTracker = no_progress,
    ) -> None:
        record = RunDirectory(Path(out), {}).read_record()
        recipe_version = record.get("recipe_version", 1) if record else 2
        replacements = {"finetune": _restore_finetune_recipe(record)} if recipe_version == 1 else {}
        self.recipe = read_settings(Recipe, recipe, RECIPE_DIRECTORY, settings, replacements)
        if model is not None:
            self.recipe = self.recipe.replace_fields(model=str(model), inherit=True)
        runtime = Runtime.choose(distributed.select_rank_device(device), precision, workers=workers)
        self.accelerator = start_accelerator(self.recipe, runtime)
        self.runtime = replace(runtime, device=self.accelerator.device)
        self._progress = progress
        sources = [data] if isinstance(data, Dataset | str | Path) else data
        self.splits = choose_splits(sources, val, self.recipe, progress)
        self.schedule = Schedule(self.recipe, list(map(len, self.splits.train)), self.accelerator.num_processes)
        if self.recipe.ibp and self.recipe.visual_steps and self.recipe.batch < 2 * self.schedule.micro_batch_count:
            raise UsageError(
                f"IBP needs two images in each forward pass, but batch={self.recipe.batch} is split into "
                f"{self.schedule.micro_batch_count}; raise batch and images_per_device, or pass --set ibp=false."
            )
        with self.accelerator.local_main_process_first():  # One rank on each machine downloads the weights.
            self.initial_model = build_initial_model(self.recipe, self.runtime.device)
        self.recipe = self.recipe.resolve_schedule(self.initial_model.network.config, sum(self.schedule.dataset_sizes))
        self.schedule = Schedule(self.recipe, self.schedule.dataset_sizes, self.schedule.world_size)
        inputs = {
            "recipe_version": recipe_version,
            "data": [dataset.fingerprint for dataset in self.splits.train],
            "weights": self.initial_model.inherited.fingerprint,
            "network": json.loads(json.dumps(asdict(self.initial_model.network.config))),
        }
        defaults = Recipe().model_dump(include=set(VERSION_2_FIELDS))
        self.run_directory = RunDirectory(Path(out), self.recipe.get_identity() | inputs, defaults)
        self.run_directory.check()

    def run(self, on_step: Callable[[StepReport], None] | None = None) -> TrainingResult:
        run_directory, schedule = self._scan_images()
        shares_crop = schedule.aspect_ratios is not None
        task = PetDinoTask(self.recipe, self.initial_model, self.splits, self.runtime, shares_crop)
        selection = None
        if self.recipe.selects_weights:
            selection = WeightSelection(SELECTION_METRICS, self.recipe.max_stale_validations)
        self.accelerator.wait_for_everyone()
        with run_directory.lock() if self.accelerator.is_main_process else nullcontext():
            result = fit(task, schedule, run_directory, self.accelerator, on_step, self.runtime.worker_count, selection)
            if result.finished and self.accelerator.is_main_process:
                self._export_model(task, result)
                if self.recipe.make_bank and self.recipe.visual_steps:
                    self._export_bank()
        return result

    def _scan_images(self) -> tuple[RunDirectory, Schedule]:
        """Add the images' contents to the run's identity, and their aspect ratios to its schedule."""
        scans = distributed.run_on_main_process(lambda: [scan_images(x, self._progress) for x in self.splits.train])
        record = distributed.run_on_main_process(self.run_directory.read_record)
        is_grouped = record.get("aspect_ratio_grouping", not record)  # A run that began without it keeps its order.
        identity = {"images": [scan.digest for scan in scans], "aspect_ratio_grouping": is_grouped}
        identity |= distributed.run_on_main_process(self._identify_validation)
        run_directory = replace(self.run_directory, identity=self.run_directory.identity | identity)
        distributed.run_on_main_process(run_directory.check)
        aspect_ratios = [scan.aspect_ratios for scan in scans] if is_grouped else None
        schedule = Schedule(self.recipe, self.schedule.dataset_sizes, self.schedule.world_size, aspect_ratios)
        return run_directory, schedule

    def _identify_validation(self) -> dict[str, Any]:
        """Until a run with `keep_best` has selected its weights, they depend on how it validates."""
        if not self.recipe.keep_best or (self.run_directory.path / "config.json").exists():
            return {}
        validation = self.splits.validation
        fingerprints = [validation.fingerprint, scan_images(validation, no_progress).digest]
        return {"validations": self.recipe.validations, "validation data": fingerprints}

    def _export_model(self, task: PetDinoTask, result: TrainingResult) -> None:
        directory = self.run_directory.path
        with report_write_errors(directory):
            # An existing model has these weights, and its config.json may have been edited.
            if not all((directory / name).exists() for name in ("config.json", "model.safetensors", "tokenizer.json")):
                task.get_checkpoint().save(directory)
            with write_atomically(directory / "validation.json") as path:
                path.write_text(json.dumps(result.metrics, indent=2) + "\n")

    def _export_bank(self) -> None:
        """Extract a bank with the final weights, unless its user has changed the existing one."""
        path = self.run_directory.path / "bank.safetensors"
        model = self.run_directory.path.absolute()
        detector = load(model, str(self.runtime.device), self.runtime.precision, workers=self.runtime.workers)
        is_changed = path.exists() and compute_file_digest(path) != self.run_directory.read_record().get("bank")
        if is_changed and Bank.load(path).fingerprint == detector.fingerprint:
            logger.warning("Kept %s, which may hold your changes; delete it to extract and test it again.", path)
            return
        promptable = detector.require_promptable()
        # Learnt stages are trained and chosen on detections in unseen images, and these weights have seen them all.
        examples = self.splits.bank_dataset
        bank = promptable.extract_prompts(examples, seed=self.recipe.seed, adapt=False, progress=self._progress)
        training_paths = {sample.path for dataset in self.splits.train for sample in dataset}
        validation = self.splits.validation
        indices = [index for index, sample in enumerate(validation) if sample.path not in training_paths]
        bank = estimate_on_dataset(detector, bank, validation.subset(indices), self._progress)
        with report_write_errors(path):
            bank.save(path, overwrite=True)
        self.run_directory.update_record({"bank": compute_file_digest(path)})


def _restore_finetune_recipe(record: dict[str, Any]) -> dict[str, Any]:
    """Return the values that `finetune` had when a run with recipe version 1 began. It resumes with those."""
    current_values = read_settings(Recipe, "finetune", RECIPE_DIRECTORY, ()).model_dump(include=Recipe.resumable_fields)
    # Without `inherit`, the run of a recipe that starts from scratch is still rejected.
    return current_values | {name: record[name] for name in Recipe.model_fields.keys() - {"inherit"} if name in record}


def train(
    recipe: str | Path, data: DatasetSource | Sequence[DatasetSource], out: str | Path, **options: Any
) -> TrainingResult:
    """Train by a built-in recipe or a TOML file into `out`, which `load` then accepts. `options` are `Trainer`'s."""
    return Trainer(recipe, data, out, **options).run()
