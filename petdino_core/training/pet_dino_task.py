"""PET-DINO as a task for the training loop."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from petdino_core.checkpoints.checkpoint import Checkpoint, read_tokenizer
from petdino_core.evaluation import evaluate, make_plan, run_plan
from petdino_core.pet_dino import PetDino
from petdino_core.runtime import Runtime
from petdino_core.tokenization import CaptionTokenizer
from petdino_core.training.batches import BatchLoader, PromptedBatch
from petdino_core.training.initialization import InitialModel, get_unfreezing_progress
from petdino_core.training.loss import LOSS_TERMS
from petdino_core.training.objective import compute_batch_losses
from petdino_core.training.prompting import CueBank
from petdino_core.training.recipe import Recipe
from petdino_core.training.schedule import MicroBatchIndices
from petdino_core.training.splits import Splits
from petdino_core.training.task import Task

SELECTION_METRICS = ("visual-g/AP", "text/AP")


class PetDinoTask(Task):
    loads_in_processes = True

    def __init__(
        self, recipe: Recipe, initial_model: InitialModel, splits: Splits, runtime: Runtime, shares_crop: bool
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.splits = splits
        self.runtime = runtime
        self.network, self.inherited, self.lr_multipliers = initial_model
        self.tokenizer = CaptionTokenizer(read_tokenizer(self.inherited.tokenizer_file))
        self.loader = BatchLoader(splits.train, recipe, self.network.config, self.tokenizer, shares_crop)
        width = self.network.config.width
        self.cue_banks = [CueBank(len(dataset.class_names), recipe.cues_per_class, width) for dataset in splits.train]
        self.cue_bank_modules = nn.ModuleList(self.cue_banks)  # `to` moves only registered modules.
        self._unfreezing_plan = [
            (parameter, get_unfreezing_progress(name, recipe))
            for name, parameter in self.network.named_parameters()
            if self.lr_multipliers[name] > 0
        ]
        self.begin_step(1)  # The optimizer and DDP must find every parameter that trains at any stage.

    def load_batch(self, micro_batch: MicroBatchIndices) -> PromptedBatch:
        return self.loader.load_batch(micro_batch)

    def forward(self, batch: PromptedBatch) -> dict[str, Tensor]:
        cue_bank = self.cue_banks[batch.dataset_index]
        losses, denoising_losses = compute_batch_losses(self.network, batch, self.recipe, cue_bank, self.tokenizer)
        route = "text" if batch.is_text else "visual"
        terms = {f"{route}/{name}": term for name, term in zip(LOSS_TERMS, losses.sum(0), strict=True)}
        return terms | {f"{route}/denoising": denoising_losses.sum()}

    def get_lr_multipliers(self) -> dict[str, float]:
        return {f"network.{name}": multiplier for name, multiplier in self.lr_multipliers.items()}

    def begin_step(self, progress: float) -> None:
        for parameter, unfreezing_progress in self._unfreezing_plan:
            parameter.requires_grad_(progress >= unfreezing_progress)

    def get_rank_state(self) -> dict[str, Any]:
        return {"cue_banks": [bank.get_queues() for bank in self.cue_banks]}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        for bank, bank_state in zip(self.cue_banks, state["cue_banks"], strict=True):
            bank.load_queues(bank_state)

    def validate(self) -> dict[str, float]:
        """Score each route that is trained. The text protocol also needs every class name to be tokenizable."""
        detector = PetDino(self.get_checkpoint(), self.runtime)
        dataset = self.splits.validation
        results = {}
        if self.recipe.visual_steps:
            # `--val` may name the training images, and a validation must not end the run.
            visual_plan = make_plan(dataset, "visual-g", prompts_from=self.splits.prompt_dataset)
            results["visual-g"] = run_plan(replace(visual_plan, scores_example_images=True), detector)
        if self.recipe.text_steps and len(self.loader.tokenize_class_names(dataset)) == len(dataset.class_names):
            results["text"] = evaluate(detector, dataset, "text")
        metrics = {f"{key}/{name}": result.metrics[name] for key, result in results.items() for name in ("AP", "AP50")}
        return {name: value for name, value in metrics.items() if value is not None}

    def get_checkpoint(self) -> Checkpoint:
        """Return the current weights, without copying them."""
        checkpoint = replace(self.inherited, config=self.network.config, tensors=self.network.state_dict())
        return replace(checkpoint, origin=f"trained from {self.inherited.origin}", known_fingerprint=None)
