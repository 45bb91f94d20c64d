"""Projects the backbone's maps to one width, and adds a coarser level."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.model.layers import Linear


class Neck(nn.Module):
    def __init__(self, input_widths: list[int], width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(Linear(input_width, width) for input_width in input_widths)
        self.norms = nn.ModuleList(nn.GroupNorm(32, width) for _ in input_widths)
        self.coarsest = Linear(input_widths[-1] * 3 * 3, width)
        self.coarsest_norm = nn.GroupNorm(32, width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Inputs and outputs have channels last."""
        # A 3x3 convolution of stride 2, as a matmul: a GPU's convolutions round float32 to TF32 by default.
        patches = F.pad(maps[-1], (0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2).flatten(3)
        projections = [*self.projections, self.coarsest]
        return self.project_levels([*maps, patches], projections, [*self.norms, self.coarsest_norm])

    def project_levels(self, maps: list[Tensor], projections: list[nn.Module], norms: list[nn.Module]) -> list[Tensor]:
        return [project_level(*level) for level in zip(maps, projections, norms, strict=True)]


def project_level(x: Tensor, projection: nn.Module, norm: nn.Module) -> Tensor:
    """With channels last, torch's group norm has ten times the rounding error, which varies with the thread count."""
    assert isinstance(norm, nn.GroupNorm)

    def average_groups(x: Tensor) -> Tensor:
        means = x.mean((1, 2), keepdim=True).unflatten(3, (norm.num_groups, -1))
        return means.mean(4, keepdim=True).expand_as(means).flatten(3)

    x = projection(x).float()
    x = x - average_groups(x)
    return torch.addcmul(norm.bias, x, norm.weight * (average_groups(x.square()) + norm.eps).rsqrt())
