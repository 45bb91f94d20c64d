"""The Q-Former: a few learned queries summarize an image's patches for one class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_agentdet.box_tokens import (
    FOURIER_WIDTH,
    compute_fourier_features,
    make_coordinate_basis,
    make_soft_targets,
)

HINT_CHANNELS = 5
"""Input maps besides the patches: Pinner's three similarity maps, a flag for their presence, and the draft box."""


class QFormer(nn.Module):
    """The attribute names are keys of stored weights.

    `patches`, `hints`, `name` and `places` project the patch features, hint maps, class name and positions.
    `inside` and `edges` are the heads of the alignment losses.
    """

    def __init__(self, patch_width: int, name_width: int, width: int, layer_count: int, query_count: int) -> None:
        super().__init__()
        self.patches = nn.Linear(patch_width, width)
        self.hints = nn.Linear(HINT_CHANNELS, width)
        self.name = nn.Sequential(nn.LayerNorm(name_width), nn.Linear(name_width, width))
        self.match = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.neighbours = nn.Conv2d(width, width, 3, padding=1)
        self.places = nn.Linear(2 * FOURIER_WIDTH, width)
        self.norm = nn.LayerNorm(width)
        self.queries = nn.Parameter(torch.randn(query_count, width))
        layer = nn.TransformerDecoderLayer(width, width // 32, 2 * width, 0, "gelu", batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, layer_count, nn.LayerNorm(width))
        for parameter in self.decoder.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)  # The layers start as identical copies.
        self.inside = nn.Linear(width, 1)
        self.edges = nn.Linear(width, FOURIER_WIDTH + 1)

    def forward(self, patches: Tensor, hints: Tensor, names: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Map patches [B, D, G, G] and hints [B, HINT_CHANNELS, G, G] to queries [B, Q, W] and maps [B, G, G, W]."""
        patches = self.patches(F.layer_norm(patches.permute(0, 2, 3, 1), patches.shape[1:2]))
        maps = self.match(patches * self.name(names)[:, None, None] + self.hints(4 * hints.permute(0, 2, 3, 1)))
        maps = maps + F.gelu(self.neighbours(maps.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        centres = (torch.arange(maps.shape[1], device=maps.device) + 0.5) / maps.shape[1]
        x_features, y_features = compute_fourier_features(frames[:, :2, None] * centres).unbind(1)
        positions = self.places(torch.cat(torch.broadcast_tensors(x_features[:, None], y_features[:, :, None]), -1))
        memory = (self.norm(maps) + 2 * positions).flatten(1, 2)
        return self.decoder(self.queries.expand(len(maps), -1, -1), memory), maps

    def compute_alignment_losses(
        self, queries: Tensor, maps: Tensor, target_tokens: Tensor, target_masks: Tensor
    ) -> dict[str, Tensor]:
        """Each query predicts one of `target_tokens` [B, Q], negative for padding, and each patch `target_masks`."""
        is_target = target_tokens >= 0
        coefficients, end_logits = self.edges(queries[is_target]).float().split(FOURIER_WIDTH, 1)
        token_logits = torch.cat([coefficients @ make_coordinate_basis(queries.device).T, 4 * end_logits], 1)
        mask_logits = self.inside(maps)[..., 0].float()
        mask_losses = F.binary_cross_entropy_with_logits(mask_logits, target_masks, reduction="none")
        token_loss = F.cross_entropy(token_logits, make_soft_targets(target_tokens[is_target]), reduction="sum")
        return {"edges": token_loss, "inside": 20 * mask_losses.mean((1, 2)).sum()}
