"""Modules that the backbone, the text encoder, the enhancer, the prompt encoder and the decoder share."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

type Activation = Literal["none", "relu", "gelu"]


def make_parameter(*shape: int) -> nn.Parameter:
    """Allocate a parameter. Its values come from a checkpoint or from `initialize_parameters`."""
    return nn.Parameter(torch.empty(shape))


def make_constant(values: Sequence[float], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Build a short vector without a host-to-device copy, which would synchronize a GPU."""
    return torch.cat([torch.full((1,), value, dtype=dtype, device=device) for value in values])


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which the current autocast context multiplies matrices."""
    device_type = x.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32


def apply_activation(x: Tensor, activation: Activation) -> Tensor:
    """Apply `activation` to the output of a matmul, which ReLU overwrites."""
    if activation == "relu":
        return F.relu_(x)
    return F.gelu(x) if activation == "gelu" else x


def split_heads(x: Tensor, head_count: int) -> Tensor:
    """Reshape [B, T, H * E] to [B, H, T, E]."""
    return x.unflatten(-1, (head_count, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """Reshape [B, H, T, E] to [B, T, H * E]."""
    return x.transpose(1, 2).flatten(2)


def embed_sine(values: Tensor, width: int, temperature: float = 10000) -> Tensor:
    """Map values [...] to interleaved sines and cosines [..., width] of 2π times each."""
    periods = temperature ** (torch.arange(0, width, 2, device=values.device) / width)
    angles = values[..., None] * (2 * math.pi) / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class Layer(nn.Module):
    """A layer that supports activation checkpointing."""

    checkpointing = False

    def __call__(self, *arguments: Any) -> Any:
        call: Callable[..., Any] = super().__call__
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(call, *arguments, use_reentrant=False)
        return call(*arguments)


class Linear(nn.Module):
    """A linear layer together with its activation, so that a backend can fuse them."""

    def __init__(self, input_width: int, output_width: int, activation: Activation = "none", bias: bool = True) -> None:
        super().__init__()
        self.weight = make_parameter(output_width, input_width)
        self.bias = make_parameter(output_width) if bias else None
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return apply_activation(F.linear(x, self.weight, self.bias), self.activation)


class Float32Linear(Linear):
    """A linear layer that ignores autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class BatchedLinear(nn.Module):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply x [B, N, K] by each image's own weight [B, M, K], and add its own bias [B, M]."""
        return x @ weight.mT if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)


class DotProductAttention(nn.Module):
    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend on [B, H, T, E] in the inputs' dtype. A float mask is added to the logits; a boolean one allows."""
        with torch.autocast(queries.device.type, enabled=False):
            return F.scaled_dot_product_attention(queries, keys, values, mask)


class Mlp(nn.Sequential):
    def __init__(self, *widths: int, activation: Activation = "relu") -> None:
        hidden_layers = [Linear(inputs, outputs, activation) for inputs, outputs in pairwise(widths[:-1])]
        super().__init__(*hidden_layers, Linear(widths[-2], widths[-1]))


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = Linear(width, width)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.out = Linear(width, width)
        self.attend = DotProductAttention()

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask` [B, queries or 1, keys] is true where a query may attend."""
        attended = self.attend(
            split_heads(self.query(queries), self.head_count),
            split_heads(self.key(keys), self.head_count),
            split_heads(self.value(values), self.head_count),
            None if attention_mask is None else attention_mask[:, None],
        )
        return self.out(merge_heads(attended))


class SelfAttentionLayer(Layer):
    """A post-norm transformer layer whose tokens attend within their group: one name, or the boxes of one class."""

    def __init__(
        self, width: int, ffn_width: int, head_count: int, activation: Activation = "relu", eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.attention = Attention(width, head_count)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.ffn = Mlp(width, ffn_width, width, activation=activation)
        self.ffn_norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, group_ids: Tensor, positions: Tensor | None = None) -> Tensor:
        keys = x if positions is None else x + positions
        same_group = group_ids[:, :, None] == group_ids[:, None]
        x = self.attention_norm(x + self.attention(keys, keys, x, same_group))
        return self.ffn_norm(x + self.ffn(x))


class BoxEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.mlp = Mlp(2 * width, width, width)

    def forward(self, boxes: Tensor, valid_ratio: Tensor) -> Tensor:
        """Embed boxes [B, Q, 4] in the frame of the padded batch, of which each image fills `valid_ratio` [B, 2]."""
        cx, cy, w, h = (boxes * valid_ratio.repeat(1, 2)[:, None]).unbind(-1)
        return self.mlp(embed_sine(torch.stack([cy, cx, w, h], dim=-1), self.width // 2).flatten(-2))
