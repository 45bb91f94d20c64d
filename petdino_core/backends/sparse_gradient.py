"""The gradient of deformable attention's value tables as a sparse matmul. `embedding_bag`'s sorts, and is slower."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from scipy.sparse import csc_array


class TableGradient(torch.autograd.Function):
    """Passes through `sums`, which were computed from the detached `tables`, and supplies the tables' gradient."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, tables: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(indices, weights)
        ctx.cell_count = tables.shape[1]
        return sums.view_as(sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices, weights, sums_gradient = (x.numpy() for x in (*ctx.saved_tensors, gradient.contiguous()))
        table_count, query_count, term_count = indices.shape
        column_starts = np.arange(0, query_count * term_count + 1, term_count, dtype=indices.dtype)
        tables_gradient = gradient.new_empty(table_count, ctx.cell_count, gradient.shape[2])

        def scatter_gradient(index: int) -> None:
            entries = weights[index].ravel(), indices[index].ravel() - index * ctx.cell_count, column_starts
            matrix = csc_array(entries, shape=(ctx.cell_count, query_count))
            tables_gradient.numpy()[index] = matrix @ sums_gradient[index]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(scatter_gradient, range(table_count)))
        return gradient, tables_gradient, None, None
