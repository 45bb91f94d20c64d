"""Swin's shifted-window attention as a Triton kernel that reads the map in place. It has no backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_CELLS = 64


@triton.jit
def _locate_cells(cell, window_index, height, width, shift, WINDOW: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return each cell's token index, whether it holds a token and not padding, and its mask region."""
    window_columns = tl.cdiv(width, WINDOW)
    y = (window_index // window_columns * WINDOW + cell // WINDOW + shift) % (tl.cdiv(height, WINDOW) * WINDOW)
    x = (window_index % window_columns * WINDOW + cell % WINDOW + shift) % (window_columns * WINDOW)
    is_token = (cell < WINDOW * WINDOW) & (y < height) & (x < width)
    return (y * width + x)[:, None], is_token[:, None], (y < shift).to(tl.int32) + 2 * (x < shift).to(tl.int32)


@triton.jit(do_not_specialize=["height", "width", "shift", "head_count"])
def window_kernel(  # type: ignore[no-untyped-def]
    qkv, qkv_bias, position_bias, output, height, width, shift, head_count,
    E: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program takes BLOCK queries of one window and head. A padding cell's key and value are the qkv bias."""
    head = tl.program_id(0) % head_count
    window_index = tl.program_id(0) // head_count
    channel_count = head_count * E
    first_token = tl.program_id(2).to(tl.int64) * height * width
    qkv += first_token * 3 * channel_count
    channel = head * E + tl.arange(0, E)[None, :]
    padding_key = tl.load(qkv_bias + channel_count + channel)
    padding_value = tl.load(qkv_bias + 2 * channel_count + channel)
    query_cell = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    query_token, is_query, query_region = _locate_cells(query_cell, window_index, height, width, shift, WINDOW)
    queries = tl.load(qkv + query_token * 3 * channel_count + channel, is_query, 0)
    position_bias += (head * tl.num_programs(1) * BLOCK + query_cell[:, None]) * tl.num_programs(1) * BLOCK

    maximum = tl.full((BLOCK,), -1e30, tl.float32)
    denominator = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, E), tl.float32)
    for start in tl.static_range(0, WINDOW * WINDOW, BLOCK):
        cell = start + tl.arange(0, BLOCK)
        token, is_token, region = _locate_cells(cell, window_index, height, width, shift, WINDOW)
        pointers = qkv + token * 3 * channel_count + channel
        keys = tl.where(is_token, tl.load(pointers + channel_count, is_token, 0), padding_key)
        values = tl.where(is_token, tl.load(pointers + 2 * channel_count, is_token, 0), padding_value)
        logits = tl.dot(queries, tl.trans(keys), input_precision="tf32x3") * E**-0.5
        logits += tl.load(position_bias + cell[None, :])
        logits += tl.where(query_region[:, None] == region[None, :], 0.0, -100.0)
        logits = tl.where(cell[None, :] < WINDOW * WINDOW, logits, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(logits, 1))
        rescale = tl.exp(maximum - new_maximum)
        exponentials = tl.exp(logits - new_maximum[:, None])
        maximum = new_maximum
        denominator = denominator * rescale + tl.sum(exponentials, 1)
        total = total * rescale[:, None] + tl.dot(exponentials.to(values.dtype), values, input_precision="tf32x3")
    output += first_token * channel_count
    tl.store(output + query_token * channel_count + channel, total / denominator[:, None], is_query)


@torch.library.custom_op("petdino::attend_windows", mutates_args=())
def attend_windows(qkv: Tensor, qkv_bias: Tensor, position_bias: Tensor, window: int, shift: int) -> Tensor:
    """Map qkv [B, height, width, 3 * C] to [B, height, width, C], given a bias [H, window², window²].

    A head's width must be a power of two, and at least 16.
    """
    output = _allocate_output(qkv)
    batch_size, height, width, channel_count = output.shape
    head_count = len(position_bias)
    padding = -window * window % BLOCK_CELLS
    position_bias = torch.nn.functional.pad(position_bias, (0, padding, 0, padding)).contiguous()
    window_count = triton.cdiv(height, window) * triton.cdiv(width, window)
    with torch.cuda.device_of(output):
        window_kernel[window_count * head_count, position_bias.shape[1] // BLOCK_CELLS, batch_size](
            qkv.contiguous(), qkv_bias.to(qkv.dtype), position_bias, output, height, width, shift, head_count,
            channel_count // head_count, window, BLOCK_CELLS,
        )  # fmt: skip
    return output


def _allocate_output(qkv: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)


attend_windows.register_fake(_allocate_output)
