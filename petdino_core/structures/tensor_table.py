"""Aligned tensors that are indexed and concatenated together."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


class TensorTable:
    """A base for dataclasses whose fields are all tensors with one row for each item."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """`tables` must not be empty."""
        return cls(**{name: torch.cat([vars(table)[name] for table in tables]) for name in vars(tables[0])})
