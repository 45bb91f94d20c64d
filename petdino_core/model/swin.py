"""The Swin backbone, with channels last.

The patch embedding and the first attention stay in float32: they would cause three quarters of bfloat16's error.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from petdino_core.model.config import SwinConfig
from petdino_core.model.layers import (
    DotProductAttention,
    Float32Linear,
    Layer,
    Linear,
    Mlp,
    make_parameter,
    merge_heads,
)

PATCH_SIZE = 4


def pad_maps(maps: Tensor, side: int) -> Tensor:
    """Pad maps [B, height, width, C] with zeros to multiples of `side`, in a form that symbolic sizes can simplify."""
    bottom, right = ((length + side - 1) // side * side - length for length in maps.shape[1:3])
    return F.pad(maps, (0, 0, 0, right, 0, bottom))


def split_patches(maps: Tensor, side: int) -> Tensor:
    """Pad maps [B, height, width, C] with zeros, and view them as squares [B, rows, columns, side, side, C]."""
    _, height, width, _ = maps.shape
    if height % side or width % side:
        maps = pad_maps(maps, side)
    return maps.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)


def partition_windows(maps: Tensor, side: int, shift: int) -> Tensor:
    """Pad maps [B, height, width, C] with zeros, shift them cyclically, and cut them into [windows, side², C]."""
    maps = pad_maps(maps, side).roll((-shift, -shift), (1, 2))
    return split_patches(maps, side).reshape(-1, side * side, maps.shape[3])


def merge_windows(windows: Tensor, shape: torch.Size, side: int, shift: int) -> Tensor:
    """Invert `partition_windows` for maps of `shape`."""
    batch_size, height, width, channels = shape
    squares = windows.view(batch_size, -1, (width + side - 1) // side, side, side, channels)
    maps = squares.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return maps.roll((shift, shift), (1, 2))[:, :height, :width]


def label_window_regions(shape: torch.Size, side: int, shift: int, device: torch.device) -> Tensor:
    """Return [windows, side²] region ids. Where the shift wraps around, only cells of one region attend together."""
    batch_size, height, width, _ = shape
    rows = (torch.arange(height + -height % side, device=device) < shift).to(torch.int8)
    columns = (torch.arange(width + -width % side, device=device) < shift).to(torch.int8)
    regions = rows[:, None] + 2 * columns
    return partition_windows(regions[None, :, :, None], side, shift)[..., 0].repeat(batch_size, 1)


class SwinBlock(Layer):
    drop_path = 0.0

    def __init__(self, width: int, head_count: int, window: int, shift: int, is_first: bool) -> None:
        super().__init__()
        self.head_count = head_count
        self.window = window
        self.shift = shift
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = (Float32Linear if is_first else Linear)(width, 3 * width)
        self.position_bias = make_parameter((2 * window - 1) ** 2, head_count)
        self.attend = DotProductAttention()
        self.out = Linear(width, width)
        self.ffn_norm = nn.LayerNorm(width)
        self.ffn = Mlp(width, 4 * width, width, activation="gelu")

    def forward(self, maps: Tensor) -> Tensor:
        """Map [B, height, width, C] to the same shape."""
        qkv = self.qkv(partition_windows(self.attention_norm(maps), self.window, self.shift))
        regions = label_window_regions(maps.shape, self.window, self.shift, maps.device) if self.shift else None
        attended = self.attend_windows(qkv, self.gather_position_bias(), regions)
        attended = merge_windows(attended, maps.shape, self.window, self.shift)
        return self.update_tokens(maps, attended, self.draw_drop_path_scales(maps))

    def gather_position_bias(self) -> Tensor:
        """Return the relative position bias [1, H, window², window²]."""
        cells = torch.arange(self.window**2, device=self.position_bias.device)
        offsets = cells // self.window * (2 * self.window - 1) + cells % self.window
        indices = offsets[:, None] - offsets + 2 * self.window * (self.window - 1)
        return self.position_bias.T[None, :, indices].contiguous()

    def draw_drop_path_scales(self, maps: Tensor) -> Tensor | None:
        """In training, return [2, B, 1, 1, 1]: a scale for each residual branch and image."""
        if not (self.training and self.drop_path):
            return None
        keep_probability = 1 - self.drop_path
        return maps.new_empty(2, len(maps), 1, 1, 1).bernoulli_(keep_probability) / keep_probability

    def attend_windows(self, qkv: Tensor, bias: Tensor, regions: Tensor | None) -> Tensor:
        """Attend within each window, from qkv [windows, window², 3 * C] to [windows, window², C]."""
        bias = bias.to(qkv.dtype)
        if regions is not None:
            other_region = regions[:, None, :, None] != regions[:, None, None]
            bias = bias.add(other_region.to(bias.dtype), alpha=-100)
        queries, keys, values = qkv.unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return merge_heads(self.attend(queries, keys, values, bias))

    def update_tokens(self, x: Tensor, attended: Tensor, scales: Tensor | None) -> Tensor:
        """Add both residual branches to tokens [..., C]."""
        update = self.out(attended)
        x = x + (update if scales is None else update * scales[0])
        update = self.ffn(self.ffn_norm(x))
        return x + (update if scales is None else update * scales[1])


class SwinStage(nn.Module):
    """Downsamples the map, by embedding pixels or by merging cells, and then runs its blocks."""

    def __init__(self, config: SwinConfig, index: int) -> None:
        super().__init__()
        self.width = width = config.width * 2**index
        self.patch_size = 2 if index else PATCH_SIZE
        if index:
            self.embed = nn.Sequential(nn.LayerNorm(2 * width), Linear(2 * width, width, bias=False))
        else:
            self.embed = nn.Sequential(Float32Linear(3 * PATCH_SIZE**2, width), nn.LayerNorm(width))
        self.blocks = nn.Sequential()
        for depth in range(config.depths[index]):
            shift = config.window // 2 if depth % 2 else 0
            self.blocks.append(SwinBlock(width, config.heads[index], config.window, shift, index == depth == 0))
        self.output_norm = nn.LayerNorm(width) if index >= config.first_output else None

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the next stage's input, and the neck's if this is an output stage."""
        maps = self.blocks(self.embed_patches(split_patches(maps, self.patch_size)))
        return maps, None if self.output_norm is None else self.normalize_output(maps)

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self.embed(patches.flatten(3)).float()

    def normalize_output(self, maps: Tensor) -> Tensor:
        assert self.output_norm is not None
        return self.output_norm(maps)


class Swin(nn.Module):
    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.stages = nn.ModuleList(SwinStage(config, index) for index in range(len(config.depths)))

    def forward(self, maps: Tensor) -> list[Tensor]:
        """Map normalized pixels [B, height, width, 3] to the feature maps of the output stages."""
        outputs = []
        for stage in self.stages:
            maps, output = stage(maps)
            if output is not None:
                outputs.append(output)
        return outputs
