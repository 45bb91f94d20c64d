"""The two frozen networks, run directly from their published tensors.

Importing transformers would take longer than a first detection does, and its DETR needs timm.
"""

import math
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from petdino_core.backends import apply_linear
from petdino_core.model import Activation
from petdino_core.runtime import Runtime


class _Network:
    """Matmuls run in the runtime's precision; norms, residual sums and outputs stay in float32."""

    norm_epsilon = 1e-5
    head_count: int

    def __init__(self, file: Path, runtime: Runtime) -> None:
        self.runtime = runtime
        self.tensors = {name.removeprefix("model."): t.to(runtime.device) for name, t in load_file(file).items()}
        self._prepared_weights: dict[str, tuple[Tensor, Tensor]] = {}

    def get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def project(self, tokens: Tensor, name: str, activation: Activation = "none") -> Tensor:
        if name not in self._prepared_weights:
            weight, bias = self.get_parameters(name)
            self._prepared_weights[name] = weight.to(self.runtime.dtype), bias.to(self.runtime.dtype)
        with self.runtime.inference():
            return apply_linear(tokens, *self._prepared_weights[name], activation)

    def normalize(self, tokens: Tensor, name: str) -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], *self.get_parameters(name), self.norm_epsilon)

    def attend(self, *queries_keys_values: Tensor) -> Tensor:
        """Apply multi-head attention to projected tokens [B, N, D]."""
        queries, keys, values = (t.unflatten(2, (self.head_count, -1)).transpose(1, 2) for t in queries_keys_values)
        if not queries.is_cpu:
            return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        return torch.stack(list(map(self._attend_in_chunks, queries, keys, values, strict=True)))

    def _attend_in_chunks(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # Matmuls on chunks that fit the cache take half the time of the CPU's fused kernel.
        heads = []
        with self.runtime.inference():
            for query, key, value in zip(queries * keys.shape[2] ** -0.5, keys.contiguous(), values.mT, strict=True):
                chunks = query.contiguous().split(256 * torch.get_num_threads())
                value = value.contiguous()
                heads.append(torch.cat([apply_linear(apply_linear(chunk, key).softmax(1), value) for chunk in chunks]))
        return torch.cat(heads, 1)


class Dinov2(_Network):
    """DINOv2 ViT-S/14."""

    norm_epsilon = 1e-6
    head_count = 6
    patch_size = 14

    def __init__(self, file: Path, runtime: Runtime) -> None:
        super().__init__(file, runtime)
        self.get_positions = lru_cache(maxsize=8)(self._interpolate_positions)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map normalized pixels [B, 3, 14 H, 14 W] to the last layer's patch tokens [B, H, W, 384]."""
        patches = F.conv2d(
            pixels, *self.get_parameters("embeddings.patch_embeddings.projection"), stride=self.patch_size
        )
        size_hw = patches.shape[2:]
        class_tokens = self.tensors["embeddings.cls_token"].expand(len(pixels), -1, -1)
        tokens = torch.cat([class_tokens, patches.flatten(2).mT], 1) + self.get_positions(size_hw)
        for depth in range(12):
            tokens = self._apply_block(tokens, f"encoder.layer.{depth}")
        return self.normalize(tokens[:, 1:], "layernorm").unflatten(1, size_hw)

    def _interpolate_positions(self, size_hw: tuple[int, int]) -> Tensor:
        embeddings = self.tensors["embeddings.position_embeddings"][0]
        side = math.isqrt(len(embeddings))
        grid = F.interpolate(embeddings[1:].T.reshape(1, -1, side, side), size_hw, mode="bicubic")
        return torch.cat([embeddings[:1], grid[0].flatten(1).T])

    def _apply_block(self, tokens: Tensor, name: str) -> Tensor:
        normed = self.normalize(tokens, f"{name}.norm1").to(self.runtime.dtype)
        parts = (self.project(normed, f"{name}.attention.attention.{part}") for part in ("query", "key", "value"))
        update = self.project(self.attend(*parts), f"{name}.attention.output.dense")
        tokens = tokens.addcmul(update, self.tensors[f"{name}.layer_scale1.lambda1"])
        hidden = self.project(self.normalize(tokens, f"{name}.norm2"), f"{name}.mlp.fc1", "gelu")
        return tokens.addcmul(self.project(hidden, f"{name}.mlp.fc2"), self.tensors[f"{name}.layer_scale2.lambda1"])


class Detr(_Network):
    """DETR with a ResNet-50."""

    head_count = 8
    class_count = 91
    stride = 32

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map normalized pixels [B, 3, H, W] to boxes_cxcywh [B, 100, 4] and class probabilities [B, 100, 91]."""
        maps = F.conv2d(self._apply_resnet(pixels).float(), *self.get_parameters("input_projection"))
        memory = maps.flatten(2).mT
        positions = _make_sine_positions(*maps.shape[2:]).to(maps.device)
        for depth in range(6):
            name = f"encoder.layers.{depth}"
            memory = self._apply_attention(memory, positions, memory, positions, f"{name}.self_attn")
            memory = self._apply_feed_forward(memory, name)
        query_positions = self.tensors["query_position_embeddings.weight"]
        queries = query_positions.new_zeros(len(pixels), *query_positions.shape)
        for depth in range(6):
            name = f"decoder.layers.{depth}"
            queries = self._apply_attention(queries, query_positions, queries, query_positions, f"{name}.self_attn")
            queries = self._apply_attention(queries, query_positions, memory, positions, f"{name}.encoder_attn")
            queries = self._apply_feed_forward(queries, name)
        boxes = queries = self.normalize(queries, "decoder.layernorm")
        for depth, activation in enumerate((F.relu, F.relu, F.sigmoid)):
            boxes = activation(F.linear(boxes, *self.get_parameters(f"bbox_predictor.layers.{depth}")))
        return boxes, F.linear(queries, *self.get_parameters("class_labels_classifier")).softmax(2)[..., :-1]

    def _apply_resnet(self, pixels: Tensor) -> Tensor:
        root = "backbone.conv_encoder.model"
        maps = F.max_pool2d(self._convolve(pixels, f"{root}.conv1", f"{root}.bn1", 2).relu_(), 3, 2, 1)
        for stage, block_count in enumerate((3, 4, 6, 3), 1):
            for block in range(block_count):
                name = f"{root}.layer{stage}.{block}"
                stride = 2 if stage > 1 and block == 0 else 1
                hidden = self._convolve(maps, f"{name}.conv1", f"{name}.bn1").relu_()
                hidden = self._convolve(hidden, f"{name}.conv2", f"{name}.bn2", stride).relu_()
                if block == 0:
                    maps = self._convolve(maps, f"{name}.downsample.0", f"{name}.downsample.1", stride)
                maps = self._convolve(hidden, f"{name}.conv3", f"{name}.bn3").add_(maps).relu_()
        return maps

    def _convolve(self, maps: Tensor, name: str, norm: str, stride: int = 1) -> Tensor:
        """Apply a convolution, with the batch norm that follows it folded in on first use."""
        if name not in self._prepared_weights:
            gain, bias = self.get_parameters(norm)
            dtype = self.runtime.dtype
            gain = gain * (self.tensors[f"{norm}.running_var"] + self.norm_epsilon).rsqrt()
            weight = self.tensors[f"{name}.weight"] * gain[:, None, None, None]
            bias = bias - self.tensors[f"{norm}.running_mean"] * gain
            self._prepared_weights[name] = weight.to(dtype, memory_format=torch.channels_last), bias.to(dtype)
        weight, bias = self._prepared_weights[name]
        return F.conv2d(maps.to(weight.dtype), weight, bias, stride, padding=weight.shape[-1] // 2)

    def _apply_attention(
        self, tokens: Tensor, positions: Tensor, source: Tensor, source_positions: Tensor, name: str
    ) -> Tensor:
        update = self.attend(
            self.project(tokens + positions, f"{name}.q_proj"),
            self.project(source + source_positions, f"{name}.k_proj"),
            self.project(source, f"{name}.v_proj"),
        )
        return self.normalize(tokens + self.project(update, f"{name}.out_proj"), f"{name}_layer_norm")

    def _apply_feed_forward(self, tokens: Tensor, name: str) -> Tensor:
        update = self.project(self.project(tokens, f"{name}.fc1", "relu"), f"{name}.fc2")
        return self.normalize(tokens + update, f"{name}.final_layer_norm")


def _make_sine_positions(height: int, width: int) -> Tensor:
    """Return [H W, 256]: DETR's encoding of each cell's row and column."""
    cells = torch.cartesian_prod(torch.arange(1, height + 1) / height, torch.arange(1, width + 1) / width)
    angles = 2 * math.pi * cells[..., None] / 10000 ** (torch.arange(64) / 64)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
