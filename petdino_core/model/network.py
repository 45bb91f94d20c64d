"""The whole network.

pixels -> extract_features -> enhancer, by either route -> query selection -> decoder -> boxes and logits
example boxes -> embed_examples -> visual prompts
caption -> bert -> enhancer -> text prompts
"""

import torch
from torch import Tensor, nn

from petdino_core.model.config import NetworkConfig
from petdino_core.model.decoder import Decoder, NoisedQueries
from petdino_core.model.enhancer import Enhancer
from petdino_core.model.grid import Grid, make_grid
from petdino_core.model.heads import Prediction, PromptEmbeddings, QuerySelection
from petdino_core.model.layers import make_constant
from petdino_core.model.neck import Neck
from petdino_core.model.swin import Swin
from petdino_core.model.text import Bert, Captions
from petdino_core.model.visual_prompts import ExampleBoxes, PromptEncoder

PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)


class Network(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = Swin(config.swin)
        self.neck = Neck(config.swin.output_widths, config.width)
        self.bert = Bert(config.bert)
        self.enhancer = Enhancer(config)
        self.prompt_encoder = PromptEncoder(config) if config.prompt_layers else None
        self.selection = QuerySelection(config.width, config.queries)
        self.decoder = Decoder(config)

    def forward(self, pixels: Tensor, prompts: Tensor | Captions) -> tuple[Tensor, Tensor]:
        """Return boxes [B, Q, 4] and logits [B, Q, P], for visual prompts [B, P, D] or the P tokens of captions."""
        tokens, grid = self.extract_features(pixels)
        if isinstance(prompts, Tensor):
            memory = self.enhancer.run_visual_route(tokens, grid)
            embeddings = PromptEmbeddings(prompts)
        else:
            memory, embeddings = self.fuse_text(tokens, grid, self.bert(prompts), prompts)
        prediction = self.decode(memory, grid, embeddings)[-1]
        return prediction.boxes, prediction.compute_logits(embeddings)

    def extract_features(self, pixels: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Grid]:
        """Map uint8 RGB pixels [B, height, width, 3] to the image tokens [B, N, D] that both routes start from."""
        # Whole rows broadcast much faster than triples.
        mean = make_constant(PIXEL_MEAN, pixels.device).repeat(pixels.shape[2])
        std = make_constant(PIXEL_STD, pixels.device).repeat(pixels.shape[2])
        normalized = pixels.flatten(2).to(torch.float32, copy=True).sub_(mean).div_(std).view(pixels.shape)
        if padding_mask is not None:
            normalized.masked_fill_(padding_mask[..., None], 0)
        levels = self.neck(self.backbone(normalized))
        grid = self.make_grid(tuple((level.shape[1], level.shape[2]) for level in levels), pixels.device, padding_mask)
        return torch.cat([level.flatten(1, 2) for level in levels], dim=1), grid

    def make_grid(self, shapes_hw: tuple[tuple[int, int], ...], device: torch.device, mask: Tensor | None) -> Grid:
        """A method, so that a backend can cache it."""
        return make_grid(shapes_hw, device, mask)

    def fuse_text(
        self, tokens: Tensor, grid: Grid, words: Tensor, captions: Captions
    ) -> tuple[Tensor, PromptEmbeddings]:
        """Return the text route's memory and prompts, given BERT's output `words` for the captions."""
        memory, vectors = self.enhancer.run_text_route(tokens, grid, words, captions)
        return memory, PromptEmbeddings(vectors, captions.padding_mask, is_text=True)

    def embed_examples(self, tokens: Tensor, memory: Tensor, grid: Grid, examples: ExampleBoxes) -> Tensor:
        """Return visual prompts [B, C, D], given the image tokens before and after the enhancer."""
        assert self.prompt_encoder is not None
        return self.prompt_encoder(memory if self.config.prompt_source == "enhancer" else tokens, grid, examples)

    def decode(
        self, memory: Tensor, grid: Grid, prompts: PromptEmbeddings, noised: NoisedQueries | None = None
    ) -> list[Prediction]:
        """Return the proposals, followed by each decoder layer's prediction."""
        proposals = self.selection(memory, grid, prompts)
        return [proposals, *self.decoder(proposals.boxes, memory, grid, prompts, noised)]
