"""Training the Judge with the core's loop: first only the Q-Former, then everything with the language model's loss."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from petdino_agentdet.agents import FrozenEncoders
from petdino_agentdet.knowledge_base import KnowledgeBase
from petdino_agentdet.model_directory import CONFIG_FILE, ModelDirectory
from petdino_agentdet.network import IGNORE_INDEX, JudgeNetwork
from petdino_agentdet.pretrained import resolve_source
from petdino_agentdet.recipe import RECIPE_DIRECTORY, Recipe
from petdino_agentdet.training_samples import SampleBatch, SampleBuilder
from petdino_core.data import Dataset
from petdino_core.progress import no_progress
from petdino_core.runtime import Runtime
from petdino_core.training import (
    MicroBatchIndices,
    RunDirectory,
    Schedule,
    Task,
    TrainingResult,
    fit,
    read_settings,
    scan_images,
    start_accelerator,
)

type StageProgress = Callable[[int], AbstractContextManager[Any]]
"""Takes a stage's step count, and yields a callback for each step."""


class JudgeTask(Task):
    def __init__(self, network: JudgeNetwork, sample_builder: SampleBuilder, is_alignment: bool) -> None:
        super().__init__()
        self.network = network  # This attribute's name prefixes the parameter keys in checkpoint.pt.
        self.sample_builder = sample_builder
        self.recipe = sample_builder.recipe
        self.is_alignment = is_alignment

    def load_batch(self, micro_batch: MicroBatchIndices) -> SampleBatch:
        return self.sample_builder.load_batch(micro_batch)

    def forward(self, batch: SampleBatch) -> dict[str, Tensor]:
        network = self.network
        if not batch.samples:
            loss_names = ["edges", "inside"] if self.is_alignment else ["edges", "inside", "language"]
            return dict.fromkeys(loss_names, 0 * network.qformer.queries.sum())
        prompts = [sample.prompt for sample in batch.samples]
        targets = [sample.make_target_tokens(self.recipe.most_boxes) for sample in batch.samples]
        queries, maps = network.run_qformer(prompts)
        padded_targets = [F.pad(target, (0, queries.shape[1] - len(target)), value=IGNORE_INDEX) for target in targets]
        target_tokens = torch.stack(padded_targets).to(maps.device)
        target_masks = torch.stack([sample.make_target_mask() for sample in batch.samples]).to(maps.device)
        losses = network.qformer.compute_alignment_losses(queries, maps, target_tokens, target_masks)
        if not self.is_alignment:
            losses["language"] = network.compute_language_loss(prompts, queries, targets)
        return losses

    def get_lr_multipliers(self) -> dict[str, float]:
        multiplier = 1 if self.is_alignment else self.recipe.qformer_rate_multiple
        return {name: multiplier for name, _ in self.network.qformer.named_parameters("network.qformer")}


class JudgeTrainer:
    """The constructor validates its arguments and writes nothing; `run` then trains or resumes."""

    def __init__(
        self,
        recipe_source: str | Path,
        dataset: Dataset,
        knowledge_base: KnowledgeBase,
        output_directory: Path,
        overrides: Mapping[str, Any] | Sequence[str] = (),
        runtime: Runtime | None = None,
    ) -> None:
        recipe = read_settings(Recipe, recipe_source, RECIPE_DIRECTORY, overrides)
        runtime = runtime or Runtime.choose()
        sources = {"language": resolve_source(recipe.parts.language), "vision": resolve_source(recipe.parts.vision)}
        network_settings = recipe.parts.model_copy(update=sources)
        self.recipe = recipe.model_copy(update={"parts": network_settings})
        self.knowledge_base = knowledge_base
        input_fingerprints = {
            "data": dataset.fingerprint,
            "images": scan_images(dataset, no_progress).digest,
            "knowledge base": knowledge_base.fingerprint,
        }
        self.run_directory = RunDirectory(output_directory, self.recipe.get_identity() | input_fingerprints)
        self.run_directory.check()
        self.accelerator = start_accelerator(self.recipe, runtime)
        runtime = replace(runtime, device=self.accelerator.device)
        with self.accelerator.local_main_process_first():  # Only one process on each machine downloads.
            encoders = FrozenEncoders.load(knowledge_base.header, runtime)
            judge_encoder = encoders.load_judge_encoder(network_settings.vision, network_settings.side, runtime)
            self.sample_builder = SampleBuilder(dataset, knowledge_base, encoders, judge_encoder, self.recipe)
            torch.manual_seed(self.recipe.seed)
            self.network = JudgeNetwork(network_settings, judge_encoder.width, knowledge_base, runtime)

    def export_model(self) -> ModelDirectory:
        """Return a model with a copy of the current weights."""
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.network.get_trainable_weights().items()}
        return ModelDirectory(self.recipe.parts, self.recipe.inference, weights, self.knowledge_base)

    def run(self, progress: StageProgress = lambda _: nullcontext()) -> TrainingResult:
        is_main_process = self.accelerator.is_main_process
        with self.run_directory.lock() if is_main_process else nullcontext():
            if self.recipe.alignment_epochs:
                result = self._run_stage(progress, is_alignment=True)
                if not result.finished:
                    return result
            result = self._run_stage(progress, is_alignment=False)
            # An existing model already has these weights, and its settings may have been edited.
            if result.finished and is_main_process and not (self.run_directory.path / CONFIG_FILE).exists():
                self.export_model().save(self.run_directory.path)
        return result

    def _run_stage(self, progress: StageProgress, is_alignment: bool) -> TrainingResult:
        recipe = self.recipe
        run_directory = self.run_directory
        if is_alignment:
            overrides = {
                "epochs": recipe.alignment_epochs,
                "steps": None,
                "rate": recipe.alignment_rate,
                "trackers": (),
            }
            recipe = recipe.model_copy(update=overrides)
            run_directory = replace(run_directory, path=run_directory.path / "alignment")
        schedule = Schedule(recipe, [len(self.sample_builder.image_indices)], self.accelerator.num_processes)
        task = JudgeTask(self.network, self.sample_builder, is_alignment)
        with progress(schedule.step_count) if self.accelerator.is_main_process else nullcontext() as on_step:
            return fit(task, schedule, run_directory, self.accelerator, on_step)
