"""Initial values for a network that is trained from scratch, or for the parts that a checkpoint lacks."""

import math

import torch
from torch import nn

from petdino_core.model.deformable import POINT_COUNT, DeformableAttention
from petdino_core.model.enhancer import Fusion
from petdino_core.model.heads import Head
from petdino_core.model.layers import Linear
from petdino_core.model.swin import SwinBlock
from petdino_core.model.text import Bert

_PRIOR_SCORE = 0.01
"""The initial score of every query."""


@torch.no_grad()
def initialize_parameters(module: nn.Module) -> None:
    """Draw every parameter from torch's global generator. A module overrides its children."""
    for child in module.children():
        initialize_parameters(child)
    match module:
        case Linear():
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                module.bias.zero_()
        case nn.LayerNorm() | nn.GroupNorm():
            module.reset_parameters()
        case DeformableAttention():
            _initialize_offsets(module)
        case Head():
            module.bias.fill_(math.log(_PRIOR_SCORE / (1 - _PRIOR_SCORE)))
            module.box_mlp[-1].get_parameter("weight").zero_()
        case Fusion():
            module.image_gain.fill_(1e-4)
            module.text_gain.fill_(1e-4)
        case SwinBlock():
            for parameter in module.parameters():
                if parameter.ndim == 2:
                    parameter.normal_(std=0.02)
        case _:
            for parameter in module.parameters(recurse=False):
                parameter.normal_(std=0.02 if isinstance(module, Bert) else 1)


def _initialize_offsets(attention: DeformableAttention) -> None:
    """Space the points of each head evenly along its own direction."""
    assert attention.offsets.bias is not None
    angles = torch.arange(attention.head_count) * (2 * math.pi / attention.head_count)
    directions = torch.stack([angles.cos(), angles.sin()])
    directions /= directions.abs().amax(0)
    steps = directions[:, :, None, None] * torch.arange(1, POINT_COUNT + 1)
    attention.offsets.bias.view(2, attention.head_count, -1, POINT_COUNT).copy_(steps)
    attention.offsets.weight.zero_()
    attention.weights.weight.zero_()
