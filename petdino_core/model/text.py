"""The text encoder. A name's tokens attend only to each other, so its encoding is independent of the other names."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.model.config import BertConfig
from petdino_core.model.layers import SelfAttentionLayer, make_parameter


class Captions(NamedTuple):
    """One caption for each image: [CLS], each name followed by a dot, and [SEP]. Every tensor is [B, T]."""

    token_ids: Tensor
    positions: Tensor
    """Counted from 0 in each group."""
    group_ids: Tensor
    """A name with its dot is one group, [CLS] and [SEP] are one each, and padding is -1."""
    labels: Tensor
    """The index in the caption of the name that a token belongs to, or -1."""

    @property
    def padding_mask(self) -> Tensor:
        return self.group_ids < 0


class Bert(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embedding = make_parameter(config.vocabulary, config.width)
        self.position_embedding = make_parameter(config.positions, config.width)
        self.type_embedding = make_parameter(2, config.width)
        self.norm = nn.LayerNorm(config.width, eps=1e-12)
        self.layers = nn.ModuleList(
            SelfAttentionLayer(config.width, config.ffn_width, config.heads, "gelu", eps=1e-12)
            for _ in range(config.layers)
        )

    def forward(self, captions: Captions) -> Tensor:
        x = F.embedding(captions.token_ids, self.word_embedding) + self.type_embedding[0]
        x = self.norm(x + F.embedding(captions.positions, self.position_embedding))
        for layer in self.layers:
            x = layer(x, captions.group_ids)
        return x
