"""Sampling, ridge regression and gradient descent for the heads. Nothing here uses torch's global generator."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from petdino_adaptation.pooling import get_sizes


class Linear(nn.Module):
    """A linear layer that starts at zero. `train_module` initializes it."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(output_width, input_width))
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


def train_module(
    module: nn.Module, compute_loss: Callable[[], Tensor], step_count: int, learning_rate: float, generator: Generator
) -> None:
    """Initialize the `Linear` layers of `module`, and minimize the loss of random batches with AdamW."""
    for layer in module.modules():
        if isinstance(layer, Linear):
            bound = layer.weight.shape[1] ** -0.5
            nn.init.uniform_(layer.weight, -bound, bound, generator)
    optimizer = torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, step_count, pct_start=0.1)
    with torch.enable_grad():
        for _ in range(step_count):
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()
            schedule.step()


def solve_ridge(gram: Tensor, products: Tensor, penalty: float) -> Tensor:
    """Return the weights [D, K] for XᵀX [D, D] and XᵀY [D, K]."""
    return products.cholesky_solve(torch.linalg.cholesky(gram + penalty * torch.eye(len(gram))))


def allocate_samples(boxes_by_view: Sequence[Tensor], total: int) -> list[int]:
    """Divide `total` among the views. A crowded view gets more, but less for each box, since its boxes are alike."""
    weights = torch.tensor([len(boxes) for boxes in boxes_by_view]) ** 0.7
    return (total * weights / weights.sum()).ceil().long().tolist()


def sample_rows(rows: Tensor, count: int, generator: Generator) -> Tensor:
    """Return `count` rows in which each of `rows` occurs about equally often, or none if there are none."""
    if not len(rows):
        return rows
    return rows[torch.randperm(len(rows), generator=generator)[torch.arange(count) % len(rows)]]


def jitter_boxes(boxes: Tensor, max_deviation: float, generator: Generator) -> Tensor:
    """Shift and scale each box by normal noise, whose relative deviation is uniform up to `max_deviation`."""
    deviations = max_deviation * torch.rand(len(boxes), 1, generator=generator)
    shifts, stretches, zooms = (deviations * torch.randn(len(boxes), 5, generator=generator)).split([2, 2, 1], 1)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 + 0.6 * shifts * get_sizes(boxes)
    radii = get_sizes(boxes) / 2 * (stretches + 0.7 * zooms).exp()
    return torch.cat([centres - radii, centres + radii], 1)
