"""The architecture. The defaults are the paper's Swin-T model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class SwinConfig:
    width: int = 96
    """The width of the first stage. Each later stage doubles it."""
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    first_output: int = 1
    """This stage and all later ones feed the neck."""

    @property
    def output_widths(self) -> list[int]:
        return [self.width * 2**stage for stage in range(self.first_output, len(self.depths))]


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    vocabulary: int = 30522
    positions: int = 512
    width: int = 768
    ffn_width: int = 3072
    layers: int = 12
    heads: int = 12


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    swin: SwinConfig = field(default_factory=SwinConfig)
    bert: BertConfig = field(default_factory=BertConfig)
    width: int = 256
    ffn_width: int = 2048
    """Fusion, the text layers and the prompt encoder have half of it."""
    heads: int = 8
    """Fusion, the text layers and the prompt encoder have half as many."""
    enhancer_layers: int = 6
    decoder_layers: int = 6
    prompt_layers: int = 3
    """0 in a model that has only the text route."""
    prompt_source: Literal["enhancer", "neck"] = "enhancer"
    """The features that visual prompts are read from. The paper's Table 5 compares the two."""
    queries: int = 900
    denoising_labels: int = 256
    """The size of the label embedding that denoising trains; 0 if the checkpoint has none."""
    short_side: int = 800
    long_side: int = 1333
    """An image is scaled to `short_side`, unless that would make its longer side exceed `long_side`."""

    def __post_init__(self) -> None:
        if self.width % 32 or self.heads < 2 or self.heads % 2 or self.width % self.heads:
            raise ValueError("width must be a multiple of 32 and of heads, and heads must be even")

    @property
    def levels(self) -> int:
        return len(self.swin.output_widths) + 1

    @property
    def encoding_bytes(self) -> int:
        """The approximate size in float32 of the largest image's tokens, before and after the enhancer."""
        token_count = self.short_side * self.long_side // (12 * 4**self.swin.first_output)
        return 2 * 4 * token_count * self.width


def compute_resized_size(size_wh: Sequence[float], short_side: int, long_side: int) -> tuple[int, int]:
    scale = min(long_side / max(size_wh), short_side / min(size_wh))
    return max(1, int(size_wh[0] * scale)), max(1, int(size_wh[1] * scale))
