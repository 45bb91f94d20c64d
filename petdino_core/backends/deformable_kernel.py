"""Multi-scale deformable sampling as a Triton kernel, forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from petdino_core.model.deformable import POINT_COUNT

FORWARD_CONFIG = {"BLOCK_Q": 32, "num_warps": 4}
BACKWARD_CONFIG = {"BLOCK_Q": 16, "num_warps": 4}


@triton.jit(do_not_specialize=["token_count", "query_count"])
def deformable_kernel(  # type: ignore[no-untyped-def]
    values, limits, points, weights, output, values_gradient, points_gradient, weights_gradient,
    token_count, query_count,
    H: tl.constexpr, L: tl.constexpr, P: tl.constexpr, E: tl.constexpr, BLOCK_Q: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One program takes BLOCK_Q queries of one head. With BACKWARD, `output` holds the gradient of the output."""
    head = tl.program_id(0) % H
    image = tl.program_id(1).to(tl.int64)
    query = tl.program_id(0) // H * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    is_query = query < query_count
    channel = tl.arange(0, E)[None, :]
    row = image * query_count + query
    x_offset = (row * 2 * H + head) * L * P
    y_offset = x_offset + H * L * P
    weight_offset = (row * H + head) * L * P
    level_offset = (image * token_count * H + head) * E
    output += (row * H + head) * E + channel
    total = tl.load(output, is_query, 0).to(tl.float32) if BACKWARD else tl.zeros((BLOCK_Q, E), tl.float32)
    for level in range(L):
        width = tl.load(limits + level * P).to(tl.int32) - 1
        height = tl.load(limits + (H * L + level) * P).to(tl.int32) - 1
        for point in tl.static_range(P):
            sample = level * P + point
            x = tl.load(points + x_offset + sample, is_query, -2) - 1
            y = tl.load(points + y_offset + sample, is_query, -2) - 1
            weight = tl.load(weights + weight_offset + sample, is_query, 0)
            left = tl.floor(x)
            top = tl.floor(y)
            weight_gradient = tl.zeros((BLOCK_Q, E), tl.float32)
            x_gradient = weight_gradient
            y_gradient = weight_gradient
            for corner in tl.static_range(4):
                column = left + corner % 2
                line = top + corner // 2
                x_weight = x - left if corner % 2 else 1 - (x - left)
                y_weight = y - top if corner // 2 else 1 - (y - top)
                # Compared as floats, so that NaN and huge coordinates are masked before the cast.
                is_inside = (column >= 0) & (column < width) & (line >= 0) & (line < height)
                cell = (line.to(tl.int32) * width + column.to(tl.int32)) * (H * E) + channel
                value = tl.load(values + level_offset + cell, is_inside, 0).to(tl.float32)
                scale = weight * x_weight * y_weight
                if BACKWARD:
                    tl.atomic_add(values_gradient + level_offset + cell, total * scale, is_inside, sem="relaxed")
                    product = value * total
                    weight_gradient += product * (x_weight * y_weight)
                    x_gradient += product * (y_weight * (corner % 2 * 2 - 1))
                    y_gradient += product * (x_weight * (corner // 2 * 2 - 1))
                else:
                    total += value * scale
            if BACKWARD:
                tl.store(weights_gradient + weight_offset + sample, tl.sum(weight_gradient, 1)[:, None], is_query)
                tl.store(points_gradient + x_offset + sample, tl.sum(x_gradient, 1)[:, None] * weight, is_query)
                tl.store(points_gradient + y_offset + sample, tl.sum(y_gradient, 1)[:, None] * weight, is_query)
        level_offset += height * width * (H * E)
    if not BACKWARD:
        tl.store(output, total, is_query)


def _launch_kernel(inputs: list[Tensor], output: Tensor, gradients: list[Tensor] | None) -> None:
    batch_size, token_count, head_count, head_width = inputs[0].shape
    _, query_count, _, sample_count = inputs[2].shape
    config = BACKWARD_CONFIG if gradients else FORWARD_CONFIG
    with torch.cuda.device_of(output):
        deformable_kernel[triton.cdiv(query_count, config["BLOCK_Q"]) * head_count, batch_size](
            *(tensor.contiguous() for tensor in inputs), output, *(gradients or (None,) * 3), token_count, query_count,
            head_count, sample_count // (head_count * POINT_COUNT), POINT_COUNT, head_width,
            BACKWARD=bool(gradients), **config,
        )  # fmt: skip


@torch.library.custom_op("petdino::sample_deformable", mutates_args=())
def sample_deformable(values: Tensor, limits: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Sample values [B, N, H, E], with E a power of two, like `DeformableAttention.sample_values`."""
    output = _allocate_output(values, limits, points, weights)
    _launch_kernel([values, limits, points, weights], output, None)
    return output


@torch.library.custom_op("petdino::sample_deformable_backward", mutates_args=())
def _sample_backward(values: Tensor, limits: Tensor, points: Tensor, weights: Tensor, gradient: Tensor) -> list[Tensor]:
    gradients = _allocate_gradients(values, limits, points, weights, gradient)
    _launch_kernel([values, limits, points, weights], gradient.contiguous(), gradients)
    return gradients


def _allocate_output(values: Tensor, limits: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    return values.new_empty(*points.shape[:2], *values.shape[2:])


def _allocate_gradients(values: Tensor, limits: Tensor, points: Tensor, weights: Tensor, _: Tensor) -> list[Tensor]:
    return [points.new_zeros(values.shape), points.new_empty(points.shape), weights.new_empty(weights.shape)]


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    values_gradient, points_gradient, weights_gradient = _sample_backward(*ctx.saved_tensors, gradient)
    return values_gradient.to(gradient.dtype), None, points_gradient, weights_gradient


sample_deformable.register_fake(_allocate_output)
sample_deformable.register_autograd(_compute_gradients, setup_context=_save_inputs)
_sample_backward.register_fake(_allocate_gradients)
