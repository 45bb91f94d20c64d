"""The Judge's architecture, training and inference settings. The field names are keys of recipes and stored runs."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from petdino_agentdet.blackboard import ExecutionOrder
from petdino_core.training import Section, Settings

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"

type Probability = Annotated[float, Field(ge=0, le=1)]


class NetworkSettings(Section):
    language: str = "Qwen/Qwen3-8B"
    """A Hub id or a directory, as is `vision`."""
    vision: str = "Salesforce/blip2-opt-2.7b"
    """Only its image tower is loaded, which is EVA-CLIP's ViT-g."""
    side: int = Field(default=224, ge=32)
    """The side of the vision encoder's square input, in pixels."""
    queries: PositiveInt = 32
    qformer_width: PositiveInt = Field(default=768, multiple_of=32)
    qformer_layers: PositiveInt = 6
    lora_rank: PositiveInt = 8
    lora_alpha: PositiveInt = 32
    lora_dropout: Probability = 0.05


class InferenceSettings(Section):
    order: ExecutionOrder = "blackboard"
    references: bool = True
    """Whether Pinner posts references."""
    scout_threshold: Probability = 0.05
    """The Judge is prompted for the classes to which Scout gives at least this probability."""
    beams: int = Field(default=4, ge=1, le=100)
    longest_answer: int = Field(default=128, ge=4)
    """The maximum number of generated tokens for a class, four for each box."""
    least_chance: Probability = 0.1
    """Generation stops when the probability of a further box falls below this."""
    refine: bool = True

    @property
    def max_box_count(self) -> int:
        return self.longest_answer // 4


class Recipe(Settings):
    """The defaults follow the supplement's Table 6, where it gives a value."""

    seed: NonNegativeInt = 42
    epochs: PositiveFloat = 15
    batch: PositiveInt = 8
    images_per_device: PositiveInt = 2
    rate: PositiveFloat = 2e-5
    warmup_steps: NonNegativeInt = 50
    clip_norm: PositiveFloat = 1
    validations: Literal[0] = 0
    """Generation is slow, so training does not validate; use `eval`."""

    parts: NetworkSettings = NetworkSettings()
    inference: InferenceSettings = InferenceSettings()
    alignment_epochs: NonNegativeFloat = 5
    """Epochs of the first stage, which trains only the Q-Former."""
    alignment_rate: PositiveFloat = 2e-4
    qformer_rate_multiple: PositiveFloat = 1
    """The Q-Former's learning rate in the second stage, as a multiple of `rate`."""
    references_dropped: Probability = 0.3
    """The probability that a training prompt has no references."""
    refinements: Probability = 0.3
    """The probability that a class with a box also gets a refinement prompt."""
    most_boxes: PositiveInt = 31
    """Target sequences are truncated to this many boxes."""
    cache_gigabytes: NonNegativeFloat = 4
    """The limit on cached patch features of the training images."""

    resumable_fields: ClassVar[set[str]] = Settings.resumable_fields | {"cache_gigabytes"}
