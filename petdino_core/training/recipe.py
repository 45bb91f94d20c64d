"""A PET-DINO recipe: the loop's settings, and the method's."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from petdino_core.checkpoints.checkpoint import BERT
from petdino_core.model.config import NetworkConfig
from petdino_core.training.settings import Fraction, Section, Settings

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
VERSION_2_FIELDS = (
    *("auto_schedule", "unfreeze_enhancer_at", "unfreeze_backbone_at", "backbone_stages"),
    *("zoom", "mosaic", "color_jitter", "keep_best", "max_stale_validations"),
)
"""A run with recipe version 1 records none of these, and has their defaults."""
_PAPER = NetworkConfig()
_STEPS_PER_ROOT_IMAGE = 50


class Scratch(Section):
    """The network to build when `inherit` is false."""

    backbone: str = "microsoft/swin-tiny-patch4-window7-224"
    """A pretrained Swin in transformers' format: a Hub id or a directory."""
    first_stage: Annotated[int, Field(ge=0, le=3)] = _PAPER.swin.first_output
    """The index of the first backbone stage that feeds the neck."""
    bert: str = BERT
    """A pretrained BERT in transformers' format: a Hub id or a directory."""
    width: PositiveInt = _PAPER.width
    """The width of tokens, queries and prompts."""
    ffn_width: PositiveInt = _PAPER.ffn_width
    """The hidden width of the feed-forward layers."""
    heads: PositiveInt = _PAPER.heads
    """Attention heads."""
    enhancer_layers: PositiveInt = _PAPER.enhancer_layers
    """Layers in the feature enhancer."""
    decoder_layers: PositiveInt = _PAPER.decoder_layers
    """Layers in the decoder."""
    prompt_layers: PositiveInt = _PAPER.prompt_layers
    """Layers in the visual prompt encoder."""
    queries: PositiveInt = _PAPER.queries
    """Decoder queries: the maximum number of detections in one forward pass."""
    short_side: PositiveInt = _PAPER.short_side
    """Images are resized to this short side, subject to `long_side`."""
    long_side: PositiveInt = _PAPER.long_side
    """The maximum long side after resizing."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        self.get_network_config()
        return self

    def get_network_config(self) -> NetworkConfig:
        return NetworkConfig(**self.model_dump(exclude={"backbone", "first_stage", "bert"}))


class Recipe(Settings):
    model: str = "openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_v3det"
    """The weights to inherit; `--model` replaces it."""
    inherit: bool = True
    """If false, start from `scratch` instead (Table 7)."""
    scratch: Scratch = Scratch()
    prompt_source: Literal["enhancer", "neck"] | None = None
    """`neck` takes prompts before the enhancer (Table 5). By default, the inherited model's value."""
    auto_schedule: bool = False
    """Unless they are set, derive `rate` from the network's size and `steps` from the number of images."""

    ibp: bool = True
    """Intra-Batch Parallel Prompting: an image also gets the other images' prompts (Table 6)."""
    dmd: bool = True
    """Dynamic Memory-Driven Prompting: an image also gets prompts from the Visual Cues Bank (Table 6)."""
    cues_per_class: PositiveInt = 16
    """The length of each class's queue in the Visual Cues Bank."""
    cue_classes: PositiveInt = 40
    """The number of classes sampled from the Visual Cues Bank for each image."""
    bank_batch_prompts: bool = True
    """The Visual Cues Bank stores the intra-batch prompts as well as each image's own."""
    visual_steps: NonNegativeInt = 8
    """Visual-prompt steps in each cycle."""
    text_steps: NonNegativeInt = 1
    """Text-prompt steps in each cycle, after the visual steps."""
    negative_names: NonNegativeInt = 85
    """The maximum number of absent classes in a caption."""
    partial_captions: Fraction = 0
    """The probability that a caption names only some of the classes present, as a user's may."""
    denoising_queries: NonNegativeInt = 100
    """The approximate number of noised positive boxes per image, each paired with a negative; 0 disables denoising."""

    backbone_rate: NonNegativeFloat = 0
    """The backbone's learning rate as a multiple of `rate`; 0 freezes it."""
    bert_rate: NonNegativeFloat = 0
    """BERT's learning rate as a multiple of `rate`; 0 freezes it."""
    other_rate: NonNegativeFloat = 0
    """The same multiple for inherited neck, fusion and text layers. All other layers train at `rate`."""
    backbone_stages: PositiveInt = 4
    """The number of backbone stages that `backbone_rate` applies to, from the last. Earlier ones are frozen."""
    unfreeze_enhancer_at: Fraction = 0
    """The neck and the feature enhancer are frozen until this fraction of the run."""
    unfreeze_backbone_at: Fraction = 0
    """The backbone and BERT are frozen until this fraction of the run."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The stochastic depth probability in the backbone's last block, unless it is frozen."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""

    smallest_scale: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The short side is sampled between this fraction of the model's short side and all of it."""
    flip: bool = True
    """Flip each image horizontally with probability 0.5."""
    crop: bool = True
    """Crop each image with probability 0.5."""
    zoom: Annotated[float, Field(ge=1, le=10)] = 1
    """Enlarge or shrink each image within its frame by up to this factor, at a random position."""
    mosaic: Fraction = 0
    """The probability that an image is combined with three others in a 2x2 mosaic, until the first `decay_at`."""
    color_jitter: Annotated[float, Field(ge=0, lt=1)] = 0
    """Change brightness, contrast and saturation by up to this fraction each. Hue is kept."""
    background: bool = False
    """Train on images without a box. If false, they are treated as unlabelled and excluded."""
    min_datasets: PositiveInt = 1
    """The number of datasets that the recipe mixes. Fewer are rejected."""
    hold_out: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The fraction of images held out for validation if the dataset has no validation split."""
    validation_images: PositiveInt = 1000
    """The maximum number of images in a validation."""
    keep_best: bool = False
    """Return the weights of the best validation, which may be the starting weights. Needs `validations` above 0."""
    max_stale_validations: PositiveInt = 5
    """With `keep_best`, stop after this many validations in a row that are worse than the best."""
    make_bank: bool = False
    """Extract `bank.safetensors` with the final weights."""

    resumable_fields: ClassVar[set[str]] = Settings.resumable_fields | {
        "model",
        "activation_checkpointing",
        "make_bank",
        "min_datasets",
    }

    @model_validator(mode="after")
    def _check_cycle(self) -> Self:
        if not self.visual_steps + self.text_steps:
            raise ValueError("visual_steps and text_steps cannot both be 0")
        return self

    @property
    def selects_weights(self) -> bool:
        return self.keep_best and self.validations > 0

    def resolve_schedule(self, config: NetworkConfig, image_count: int) -> Self:
        """Apply `auto_schedule`, given the network and the number of training images."""
        fields: dict[str, float] = {}
        if self.auto_schedule and "rate" not in self.model_fields_set:
            # An AdamW step changes the output roughly in proportion to the rate, the width and the depth.
            fields["rate"] = self.rate * _compute_size(_PAPER) / _compute_size(config)
        if self.auto_schedule and not {"steps", "epochs"} & self.model_fields_set:
            epoch_steps = self.epochs * math.ceil(image_count / self.batch)
            fields["steps"] = round(max(epoch_steps, _STEPS_PER_ROOT_IMAGE * math.sqrt(image_count)))
        return self.replace_fields(**fields)

    def is_text_step(self, step: int) -> bool:
        return step % (self.visual_steps + self.text_steps) >= self.visual_steps


def _compute_size(config: NetworkConfig) -> int:
    return config.width * (config.enhancer_layers + config.decoder_layers)
