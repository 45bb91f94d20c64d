"""The Judge's output vocabulary: four coordinate tokens for each box, in hundredths of the longer side, and then END.

The plugin's token ids start at 0. The language model's own ids are shifted by `TEXT_OFFSET`.
"""

from collections.abc import Sequence
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_COORDINATE = 100
"""The tokens from 0 to this are coordinates."""
END = MAX_COORDINATE + 1
IMAGE_START, IMAGE_END, REFERENCES_START, REFERENCES_END, TEXT_OFFSET = range(END + 1, END + 6)
FOURIER_WIDTH = 32
_FRAME_TOLERANCE = 0.05
"""A box may exceed the frame by this fraction of the longer side, and is then clipped."""
_TARGET_SIGMA = 1.5


class ParseFailure(StrEnum):
    MALFORMED = "malformed"
    OUT_OF_FRAME = "out of frame"


def compute_frame(size_wh: tuple[int, int]) -> Tensor:
    """Return [4]: width, height, width, height, divided by the longer side."""
    return torch.tensor(size_wh * 2) / max(size_wh)


def encode_boxes(boxes: Tensor, frame: Tensor) -> Tensor:
    """Return the tokens [N, 4] of `boxes`. Each box is at least one coordinate step wide and high."""
    top_left, bottom_right = (boxes * frame * MAX_COORDINATE).round().long().split(2, 1)
    top_left = top_left.minimum((frame[:2] * MAX_COORDINATE - 0.5).long())
    return torch.cat([top_left, bottom_right.maximum(top_left + 1)], 1)


def parse_box(tokens: Sequence[int], frame: Tensor) -> Tensor | ParseFailure:
    """Return the box [4] that `tokens` encode."""
    if len(tokens) != 4 or max(tokens) > MAX_COORDINATE or tokens[0] >= tokens[2] or tokens[1] >= tokens[3]:
        return ParseFailure.MALFORMED
    corners = torch.tensor(tokens) / MAX_COORDINATE
    if (corners > frame + _FRAME_TOLERANCE).any() or (corners[:2] >= frame[:2]).any():
        return ParseFailure.OUT_OF_FRAME
    return (corners / frame).clamp(max=1)


def compute_fourier_features(coordinates: Tensor) -> Tensor:
    """Return [..., FOURIER_WIDTH] for coordinates from 0 to 1. They are smooth, so nearby tokens share training."""
    frequencies = torch.arange(1, FOURIER_WIDTH // 2 + 1, device=coordinates.device)
    angles = torch.pi * coordinates[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1) * frequencies.rsqrt().repeat(2)


def make_coordinate_basis(device: torch.device) -> Tensor:
    """Return [MAX_COORDINATE + 1, FOURIER_WIDTH]: the Fourier features of every coordinate token."""
    return compute_fourier_features(torch.linspace(0, 1, MAX_COORDINATE + 1, device=device))


def make_soft_targets(tokens: Tensor) -> Tensor:
    """Return distributions [N, END + 1]: one-hot for END, and a narrow Gaussian around a coordinate."""
    distances = torch.arange(MAX_COORDINATE + 1, device=tokens.device) - tokens[:, None]
    gaussians = (-(distances**2) / (2 * _TARGET_SIGMA**2)).softmax(1)
    return torch.where(tokens[:, None] == END, F.one_hot(tokens, END + 1), F.pad(gaussians, (0, 1)))
