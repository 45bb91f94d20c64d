"""The heads that map a query to a box and to scores, and query selection, which uses them to propose boxes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from petdino_core.model.grid import Grid
from petdino_core.model.layers import BatchedLinear, Linear, Mlp, make_parameter


@dataclass(frozen=True, eq=False)
class PromptEmbeddings:
    vectors: Tensor
    """[B, P, D] visual prompts, or the enhanced tokens of a caption."""
    padding_mask: Tensor | None = None
    """[B, P]"""
    is_text: bool = False


@dataclass(frozen=True, eq=False)
class Prediction:
    """The output of query selection or of one decoder layer."""

    features: Tensor
    """[B, Q, D]"""
    boxes: Tensor
    """[B, Q, 4]"""
    bias: Tensor

    def compute_logits(self, prompts: PromptEmbeddings) -> Tensor:
        """Return [B, Q, P], with minus infinity for padding."""
        return compute_similarity(self.features, prompts) + self.bias


def compute_similarity(
    features: Tensor, prompts: PromptEmbeddings, matmul: Callable[[Tensor, Tensor], Tensor] = lambda x, y: x @ y.mT
) -> Tensor:
    """Score features [B, Q, D] against the prompts, giving [B, Q, P]. It uses float32, since near ties decide ranks."""
    with torch.autocast(features.device.type, enabled=False):
        scores = matmul(features, prompts.vectors * features.shape[-1] ** -0.5)
    return scores if prompts.padding_mask is None else scores.masked_fill(prompts.padding_mask[:, None], -torch.inf)


def invert_sigmoid(x: Tensor, eps: float) -> Tensor:
    return (x.clamp_min(eps) / (1 - x).clamp_min(eps)).log()


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.box_mlp = Mlp(width, width, width, 4)
        self.bias = make_parameter(1)

    def forward(self, features: Tensor, box_logits: Tensor) -> Prediction:
        """Refine the boxes whose inverse sigmoid is `box_logits` [B, Q, 4]."""
        return Prediction(features, (box_logits + self.box_mlp(features)).sigmoid(), self.bias)


class QuerySelection(nn.Module):
    def __init__(self, width: int, query_count: int) -> None:
        super().__init__()
        self.query_count = query_count
        self.projection = Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.head = Head(width)
        self.matmul = BatchedLinear()

    def forward(self, memory: Tensor, grid: Grid, prompts: PromptEmbeddings) -> Prediction:
        """Propose a box from each of the image tokens [B, N, D] that best match any prompt."""
        return self.propose_boxes(memory, grid, self.select_tokens(memory, grid, prompts))

    def select_tokens(self, memory: Tensor, grid: Grid, prompts: PromptEmbeddings) -> Tensor:
        """Return [B, Q] token indices, best first. A very small map has fewer tokens than `query_count`."""
        with torch.no_grad():
            scores = self.score_tokens(memory, grid.anchors, prompts)
        return scores.topk(torch.sym_min(self.query_count, scores.shape[1])).indices

    def score_tokens(self, tokens: Tensor, anchors: Tensor, prompts: PromptEmbeddings) -> Tensor:
        return compute_similarity(self._project_tokens(tokens, anchors), prompts, self.matmul).amax(-1)

    def propose_boxes(self, memory: Tensor, grid: Grid, token_indices: Tensor) -> Prediction:
        tokens = _gather_rows(memory, token_indices)
        anchors = _gather_rows(grid.anchors, token_indices)
        box_logits = anchors.logit().masked_fill(_find_invalid_anchors(anchors), torch.inf)
        return self.head(self._project_tokens(tokens, anchors), box_logits)

    def _project_tokens(self, tokens: Tensor, anchors: Tensor) -> Tensor:
        return self.norm(self.projection(tokens * ~_find_invalid_anchors(anchors)).float())


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Select from rows [B or 1, N, C] by indices [B, Q]. Unlike `take_along_dim`, this traces with a symbolic N."""
    return rows.expand(indices.shape[0], -1, -1).gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def _find_invalid_anchors(anchors: Tensor) -> Tensor:
    """Mask the anchors at the edge of the image or in its padding.

    Some centres equal a limit exactly. The margin masks them even on a runtime that divides by a rounded reciprocal.
    """
    return ((anchors < 0.01 + 1e-6) | (anchors > 0.99 - 1e-6)).any(-1, keepdim=True)
